"""The pass that bounds a program's rounding error, in any runtime and anywhere in a ball.

docs/certificates.md derives it. Each error is a linear form: a vector of float64 factors on a few
quantities that are measured for each input, chiefly the norms of the values inside the program.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import ml_dtypes
import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.certificates.bounds import Constants
from deel_style_lip.certificates.entrywise import Scalings
from deel_style_lip.program import lowering
from deel_style_lip.program.primitives.affine import Linear, Scale, Sum
from deel_style_lip.program.primitives.base import NoBound, Rounding, root_mean_square
from deel_style_lip.program.primitives.piecewise import Move, copying
from deel_style_lip.program.steps import Program, Step, Value

_NORM_FLOOR = 1e-9  # added to each measured norm, for the squares that underflow
_SMALLEST_FACTOR = 1e-28  # its product with a norm is still a normal float32
_ROUNDED_UP = 1 + 2.0**-10  # for the rounding of the allowance itself
_USUAL_EXPONENT, _LARGEST_EXPONENT = 20, 110  # of a scale, in base 2
_MOST_UNKNOWN = 1 / 8  # the largest n·u that is allowed where n depends on an unknown size


@dataclasses.dataclass(frozen=True)
class _Quantity:
    """The norm of a value or, without `norm`, the root of its number of entries; 1 if it has none.

    With `counted`, it is multiplied by that step's γ, which depends on an unknown size.
    """

    value: Value | None = None
    norm: bool = False
    counted: Step | None = None


class Allowance:
    """The errors of a program, as linear forms that `evaluate` turns into numbers.

    Args:
        program, constants: what to bound.
        finest: a rounding counts as at least this large, even in float64.

    Attributes:
        errors: for each value, how far any runtime's can be from the exact one.
        local: for each step that rounds, the error that it adds.
        overflow: nothing overflows, and so the errors hold, while this is below 1.
        scales: see `expected_scales`.
        scaled_inputs: the values that are an input in other units, and the steps that make them so.
    """

    def __init__(self, program: Program, constants: Constants, finest: float = 0.0) -> None:
        self._program, self._constants, self._finest = program, constants, finest
        self.roundings = {step: _rounding(step) for step in program.steps}
        self.scales = expected_scales(program, constants)
        self._places: dict[_Quantity, int] = {}
        self._length = sum(len(step.inputs) + 2 * len(step.outputs) for step in program.steps)
        self._length += 2 * len(program.inputs) + 1
        self._summands: dict[Value, np.ndarray] = {}
        self.local: dict[Step, np.ndarray] = {}
        self.overflow = np.zeros(self._length)
        self.scaled_inputs = {
            x: Scalings() for x in program.inputs if unit(x.dtype) >= unit(keras.config.floatx())
        }
        with np.errstate(all="ignore"):  # what is not finite gives radius 0
            self.errors = program.interpret(list(map(self._of_input, program.inputs)), self._visit)

    def _of_input(self, value: Value) -> np.ndarray:
        """The caller's data may be rounded to the input's dtype, and by `predict` to `floatx`.

        Subnormal numbers may be read as 0.
        """
        dtype = max(value.dtype, keras.config.floatx(), key=unit)
        self.overflow += self._norm(value) / _largest(dtype)
        flushed = float(np.finfo(dtype).tiny) * self._root_of_entries(value, None)
        return self._norm(value) * unit(dtype) + flushed

    def _visit(self, step: Step, errors: list[np.ndarray]) -> list[np.ndarray]:
        passed = self._constants.gains[step].of(errors)
        if (rounding := self.roundings[step]) is None:
            self._reordered(step, np.zeros(self._length))
            return [passed] * len(step.outputs)
        dtype, count = step.outputs[0].dtype, _count(rounding, [x.shape for x in step.inputs])
        u = max(_unit_of(step, rounding), self._finest)
        counted = step if count is None else None
        share = _MOST_UNKNOWN if count is None else count * u
        gamma = share / (1 - share) if share < 1 / 4 else math.inf
        shares = self._constants.own[step].weights or [1.0] * len(errors)
        weights = np.multiply(shares, rounding.of_input * copying(step.copies))
        measured = sum(
            w * self._norm(x, counted) for w, x in zip(weights, step.inputs, strict=True)
        )
        # Any sum may be flushed to 0, and the next step may flush its input.
        absolute = rounding.absolute + 4 * float(np.finfo(dtype).tiny) / u
        for y in step.outputs[len(step.results) :] or step.outputs:
            measured += rounding.of_output * self._norm(y, counted)
            measured += absolute * self._root_of_entries(y, counted)
        # Elsewhere in the ball, or in another runtime, a norm may be larger by twice the error.
        feedback = 2 * gamma * rounding.of_output * len(step.outputs)
        local = (1 if counted else gamma) * measured + feedback * passed
        local += 2 * gamma * sum(w * error for w, error in zip(weights, errors, strict=True))
        local += u * _ROUNDED_UP * self._reordered(step, measured + 2 * passed)
        self.local[step] = local = local / (1 - feedback) if feedback < 1 else local + math.inf
        largest = min(rounding.largest, _largest("float32" if rounding.single else dtype))
        self.overflow += local / (u * largest)
        if math.isfinite(rounding.largest_error):
            self.overflow += errors[0] / rounding.largest_error
        if (by_entry := self._of_a_scaled_input(step, u)) is not None:
            passed, local = 0 * passed, by_entry  # an infinite error stays so, as NaN
        return [passed + self._constants.magnified[step] * local] * len(step.outputs)

    def _of_a_scaled_input(self, step: Step, u: float) -> np.ndarray | None:
        """The whole error so far, where the step scales an input's columns very differently."""
        before, output = self.scaled_inputs.get(step.inputs[0]), step.outputs[0]
        if not (run := before and before.then(step)):
            return None
        self.scaled_inputs[output] = run
        if not run.differ_widely:
            return None
        constant = root_mean_square(run.constant) * self._root_of_entries(output, None)
        return u * _ROUNDED_UP * (run.count * self._norm(output) + constant)

    def _reordered(self, step: Step, own: np.ndarray) -> np.ndarray:
        """The size of the earlier terms of a run of additions, which a compiler may reorder.

        Each later addition can then round at that size, though the terms cancel in the model.
        """
        primitive, none = getattr(step.primitive, "inner", step.primitive), np.zeros(self._length)
        if isinstance(primitive, Linear):
            self._summands[step.outputs[0]] = own
        if not isinstance(primitive, Scale | Sum | Move):
            return none
        earlier = self._constants.own[step].of([self._summands.get(x, none) for x in step.inputs])
        shift = getattr(primitive, "shift", None)
        adds = isinstance(primitive, Sum) or shift is not None
        if shift is not None:
            own = own + 2 * root_mean_square(shift) * self._root_of_entries(step.outputs[0], None)
        self._summands.update(dict.fromkeys(step.outputs, earlier + own if adds else earlier))
        return earlier if adds else none

    def _norm(self, value: Value, counted: Step | None = None) -> np.ndarray:
        step = self._program.producers.get(value)
        if step and isinstance(step.primitive, Move) and step.primitive.permutes:
            return self._norm(step.inputs[0], counted)
        return self._form(_Quantity(value, True, counted))

    def _root_of_entries(self, value: Value, counted: Step | None) -> np.ndarray:
        sizes: Any = value.shape[1:]
        if counted or None in sizes:
            return self._form(_Quantity(value, False, counted))
        return math.sqrt(math.prod(sizes)) * self._form(_Quantity())

    def _form(self, quantity: _Quantity) -> np.ndarray:
        form = np.zeros(self._length)
        form[self._places.setdefault(quantity, len(self._places))] = 1
        return form

    def evaluate(
        self,
        forms: Sequence[Any],
        tensors: Mapping[Value, Tensor],
        dtype: str,
        speeds: Mapping[Value, float] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Within a distance r of an input, each form is at most its offset plus r times its slope.

        Args:
            forms: for quantities that are not among the `tensors`, their factors are ignored.
            tensors: the values of one run.
            dtype: in which to compute.
            speeds: how far each value can move for each unit of r. Without them, slopes mean
                nothing.

        Returns:
            The offsets, of shape (batch, forms), and the slopes, of shape (forms,).
        """
        table = np.nan_to_num(np.array(forms), nan=math.inf, posinf=math.inf)
        used = [
            q for q, i in self._places.items() if table[:, i].any() and q.value in {None, *tensors}
        ]
        table = table[:, [self._places[quantity] for quantity in used]] * _ROUNDED_UP
        scales = {q.value: self.scales[q.value] for q in used if q.value and q.norm}
        squares = {value: _squares(tensors[value], scale, dtype) for value, scale in scales.items()}
        one = ops.ones_like(next(iter(squares.values())))
        columns = [squares[q.value] if q.value and q.norm else one for q in used]
        measured = ops.sqrt(ops.stack(columns, axis=1)) + _NORM_FLOOR
        # A norm grows across the ball as fast as its value can move.
        growth = [speeds[q.value] if speeds and q.value and q.norm else 0.0 for q in used]
        factors = [self._factor(quantity, tensors, dtype) for quantity in used]
        with np.errstate(all="ignore"):
            table *= [factor if isinstance(factor, float) else 1.0 for factor in factors]
            rates = np.where(table > 0, table * growth, 0)
            table *= [scales[q.value] if q.value and q.norm else 1.0 for q in used]
            offsets, slopes = (
                np.maximum(
                    np.nan_to_num(t, nan=math.inf, posinf=math.inf), _SMALLEST_FACTOR
                ).astype(dtype)
                for t in (table, rates)
            )
        if not all(isinstance(factor, float) for factor in factors):
            unknown = ops.stack(
                [ops.cast(1 if isinstance(f, float) else f, dtype) for f in factors]
            )
            offsets, slopes = unknown * offsets, unknown * slopes
        # Not as a matrix product, which a GPU may round.
        return ops.sum(measured[:, None, :] * offsets, axis=-1), ops.sum(slopes, axis=-1)

    def _factor(self, quantity: _Quantity, tensors: Mapping[Value, Tensor], dtype: str) -> Any:
        """All of the quantity but the computed norm: a float, where the sizes are known."""

        def sizes(value: Value) -> list[Any]:
            found = ops.shape(tensors[value]) if None in value.shape[1:] else value.shape
            return [float(n) if isinstance(n, int) else ops.cast(n, dtype) for n in (1, *found[1:])]

        if quantity.value is None:
            return 1.0
        entries = math.prod(sizes(quantity.value))
        # A long sum of squares can come out too small.
        factor = (1 + (entries + 8) * unit(dtype) if quantity.norm else entries) ** 0.5
        if (step := quantity.counted) and (rounding := self.roundings[step]):
            share = _count(rounding, list(map(sizes, step.inputs))) * _unit_of(step, rounding)
            factor = factor * share / ops.relu(ops.cast(1 - share / _MOST_UNKNOWN, dtype))
        return factor


def expected_scales(program: Program, constants: Constants) -> dict[Value, float]:
    """For each value, a power of two to divide it by so that float32 can hold its squares.

    A model for data in extreme units scales it before its first kernel, and scales back after its
    last. The scale of any other value is 1. A wrong guess costs radius, and never soundness.
    """
    first = next((step for step in program.steps if isinstance(step.primitive, Linear)), None)
    ends = (first.inputs[0], first.outputs[0]) if first else program.inputs

    def exponent(factor: float) -> float:
        return math.log2(factor) if 0 < factor < math.inf else 0.0

    def visit(step: Step, exponents: list[float]) -> list[float]:
        own = exponent(constants.own[step].constant) if isinstance(step.primitive, Scale) else 0
        return [0 if isinstance(step.primitive, Linear) else max(exponents) + own] * len(
            step.outputs
        )

    start = -min((exponent(constants.bounds[value]) for value in ends), key=abs)
    exponents = program.interpret([start] * len(program.inputs), visit)
    return {value: scale_of(e) for value, e in exponents.items()}


def scale_of(exponent: float) -> float:
    """About 2 to this power, if that is far from 1, and otherwise 1."""
    is_far = abs(exponent) > _USUAL_EXPONENT
    return 2.0 ** round(np.clip(exponent, -_LARGEST_EXPONENT, _LARGEST_EXPONENT) * is_far)


def unit(dtype: str) -> float:
    """The most that one rounding changes a number, as a share of it."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def _unit_of(step: Step, rounding: Rounding) -> float:
    return unit("float32" if rounding.single else step.outputs[0].dtype)


def _largest(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).max) / 16


def _rounding(step: Step) -> Rounding | None:
    try:
        return step.primitive.rounding(step.inputs[0].shape)
    except NoBound as reason:
        raise lowering.refusal(step.call, reason) from None


def _count(rounding: Rounding, shapes: list[Any]) -> Any:
    """The number of roundings for inputs of these shapes, or `None` if a size is unknown."""
    if rounding.axes == ():
        return rounding.count
    parts = (
        [s[1:] for s in shapes]
        if rounding.axes is None
        else [[shapes[0][a] for a in rounding.axes]]
    )
    if any(size is None for part in parts for size in part):
        return None
    return rounding.count + rounding.per_entry * sum(map(math.prod, parts))


def _squares(x: Tensor, scale: float, dtype: str) -> Tensor:
    squares = ops.square(ops.cast(x, dtype) if scale == 1 else ops.cast(x, dtype) / scale)
    return ops.sum(squares, axis=tuple(range(1, len(squares.shape))))
