"""Recurrent primitives: a cell that is run along a sequence, and the mask of a padded batch."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy import linalg

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.layer import Gain, rounded_up, scaled
from deel_style_lip.linalg import norms, recurrence
from deel_style_lip.program.primitives import base
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.primitives.base import SQUARED, NoBound, Primitive, Rounding
from deel_style_lip.program.primitives.piecewise import Sort

_LONGEST_MATRIX = 512  # steps, up to which the exact norm of a `SimpleRNN` is found


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """[hₜ; yₜ] = activation([hₜ₋₁; xₜ] @ kernel + bias), along axis 1. A masked step keeps h.

    Attributes:
        units: the size of h. The kernel's other columns, if it has any, give y.
        go_backwards, return_sequences, return_state: as in Keras. The sequence is that of y, or of
            h if there is no y. Otherwise the output is the last h.
    """

    units: int
    go_backwards: bool = False
    return_sequences: bool = False
    return_state: bool = False

    def run(
        self,
        x: Tensor,
        state: Tensor | None,
        mask: Tensor | None,
        weights: tuple[Tensor, Tensor | None],
        activation: Callable[[Tensor], Tensor],
        measured: bool = False,
    ) -> list[Tensor]:
        """The outputs; and last, if `measured`, the mean of ‖hₜ₋₁‖ over the steps."""
        (kernel, bias), units, dtype = weights, self.units, backend.dtype_of(x)

        def in_order(sequence: Tensor) -> Tensor:
            sequence = ops.transpose(sequence, (1, 0, 2))
            return ops.flip(sequence, axis=0) if self.go_backwards else sequence

        def driven(columns: slice) -> Tensor:
            """The part of the sum that does not depend on the state, for all steps at once."""
            product = _product(steps, kernel[units:, columns])
            return product if bias is None else product + bias[columns]

        steps, recurrent, has_outputs = in_order(x), kernel[:units, :units], kernel.shape[1] > units
        marks = [] if mask is None else [in_order(ops.expand_dims(ops.cast(mask, dtype), 2))]
        state = ops.zeros((ops.shape(x)[0], units), dtype) if state is None else state
        loop = recurrence.measured_states if measured else recurrence.states
        state, kept, *sizes = loop(
            state, driven(slice(units)), marks, recurrent, activation, self.return_sequences
        )
        output = state
        if kept is not None:
            if has_outputs:
                kept = _product(kept, kernel[:units, units:]) + driven(slice(units, None))
            else:
                kept = ops.concatenate([kept[1:], ops.expand_dims(state, 0)])
            output = ops.transpose(kept, (1, 0, 2))
            output = activation(output) if has_outputs else output
            output = output * ops.transpose(marks[0], (1, 0, 2)) if marks else output
        return [output, *[state] * self.return_state, *sizes]

    def shapes(self, shape: Shape, columns: int) -> list[Shape]:
        """Those of the outputs, for this shape of x and this width of the kernel."""
        last = (shape[0], self.units)
        output = (*shape[:2], columns - self.units or self.units) if self.return_sequences else last
        return [output, *[last] * self.return_state]


def _product(sequence: Tensor, matrix: Tensor) -> Tensor:
    """As one product of two matrices, which is faster than one for each step."""
    flat = ops.matmul(ops.reshape(sequence, (-1, matrix.shape[0])), matrix)
    return ops.reshape(flat, (*ops.shape(sequence)[:2], matrix.shape[1]))


@dataclasses.dataclass(frozen=True, eq=False)
class Scan(Primitive):
    """A `Recurrence` with its weights. It takes x, then any first state, then any mask.

    A last, hidden output bounds the mean size of what a step adds up, so that the allowance for
    rounding can grow with the length and no faster. It moves no faster than the other outputs.

    Attributes:
        cell: the dense map of one step.
        activation: of each entry or of pairs, and without weights.
    """

    recurrence: Recurrence
    cell: Linear
    activation: Primitive
    takes_state: bool = False
    takes_mask: bool = False

    hidden_outputs = 1

    @abc.abstractmethod
    def _amplification(self, length: int | None) -> float:
        """How much an error in one step can grow on its way to the outputs."""

    @property
    @abc.abstractmethod
    def _input_weight(self) -> float:
        """What xₜ counts for beside hₜ₋₁. The constant in x is at least this."""

    @property
    def input_scale(self) -> float:
        """A factor on x."""
        return 1.0

    def apply(self, *inputs: Tensor) -> list[Tensor]:
        x, state, mask = self._named(inputs)
        weights, activation = self._tensors(x), self.activation.apply
        driving = scaled(x, self.input_scale)
        *outputs, states = self.recurrence.run(driving, state, mask, weights, activation, True)
        lengths = ops.sqrt(ops.sum(ops.square(ops.stop_gradient(x)), axis=2))
        constant = self._offset / self._norm + 1e-18
        sizes = states + self._input_weight * ops.mean(lengths, axis=1, keepdims=True) + constant
        return [*outputs, sizes / 4]

    def one_step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """This step's output and the next state, for x without a time axis."""
        joined = ops.concatenate([state, scaled(x, self.input_scale)], axis=1)
        both, units = self.activation.apply(self.cell.apply(joined)), self.recurrence.units
        return (both[:, units:] if both.shape[1] > units else both), both[:, :units]

    def _tensors(self, x: Tensor) -> Any:
        weights = (self.cell.kernel, self.cell.bias)
        return [w if w is None else ops.convert_to_tensor(base.like(w, x)) for w in weights]

    def outputs(self, inputs: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        shapes = self.recurrence.shapes(inputs[0].shape, self.cell.kernel.shape[1])
        return [keras.KerasTensor(shape, inputs[0].dtype) for shape in (*shapes, (None, 1))]

    def rounding(self, shape: Shape) -> Rounding:
        dense, unit = self.cell.rounding((None, len(self.cell.kernel))), self._unit_rounding
        count = dense.count + 4 + self.cell.uncertainty / self._norm + unit.count
        # `apply` divides by 4, so that the hidden output is within the constant of the others.
        per_step = 4 * count * self._norm * max(self._slope, 1) * self._amplification(shape[1])
        return Rounding(
            1,
            of_output=1.01,  # for the rounding of the mean itself
            axes=(1,),
            largest=min(unit.largest, SQUARED),
            single=unit.single,
            per_entry=per_step,
        )

    @property
    def _slope(self) -> float:
        return self.activation.gain((None, self.cell.kernel.shape[1])).constant

    @property
    def _unit_rounding(self) -> Rounding:
        return self.activation.rounding((None, self.cell.kernel.shape[1])) or Rounding(0)

    @functools.cached_property
    def _norm(self) -> float:
        """A bound on the map of [h; `_input_weight`·x], or on any part of it; at least 1."""
        kernel, units = base.array(self.cell.kernel), self.recurrence.units
        kernel[units:] *= self.input_scale / self._input_weight
        return max(norms.proven_norm(kernel), 1.0)

    @property
    def _offset(self) -> float:
        """The size of the constants in one step: the bias, and those inside the activation."""
        each = base.root_mean_square(self.cell.bias) + self._unit_rounding.absolute
        return each * math.sqrt(self.cell.kernel.shape[1])

    def _named(self, inputs: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return (
            inputs[0],
            inputs[1] if self.takes_state else None,
            inputs[-1] if self.takes_mask else None,
        )

    def _weights(self, of_input: float, of_state: float) -> tuple[float, ...]:
        return of_input, *[of_state] * self.takes_state, *[1.0] * self.takes_mask


@dataclasses.dataclass(frozen=True, eq=False)
class LipschitzScan(Scan):
    """The whole kernel has a norm of about 1, so that a step adds no energy to a change.

    Then ‖Δhₜ‖² + ‖Δyₜ‖² ≤ ‖Δhₜ₋₁‖² + ‖Δxₜ‖², and the sum of that over the steps is the bound.

    Attributes:
        scale: a factor on x.
        stock_activation: Keras's name for the activation, unless that is a sort.
    """

    scale: float = 1.0
    stock_activation: str = "relu"

    @property
    def input_scale(self) -> float:
        return self.scale

    @property
    def _input_weight(self) -> float:
        return self.scale

    def gain(self, shape: Shape) -> Gain:
        weights = self._weights(rounded_up(self.scale) if self.scale != 1 else 1.0, 1.0)
        return Gain(self._amplification(shape[1]), stacks=True, weights=weights)

    def _amplification(self, length: int | None) -> float:
        if (norm := self.cell.norm * self._slope) <= 1:
            return 1.0
        if length is None:
            raise NoBound(f"its kernel has the norm {norm}, above 1, and its length is unknown")
        return rounded_up(norm**length)

    def stock(self, name: str) -> Callable[..., Any]:
        """A `SimpleRNN`, whose state holds h and y as ReLUs from which a dense layer reads them."""
        kernel, units = base.array(self.cell.kernel), self.recurrence.units
        width, dtype = kernel.shape[1], self.cell.kernel.dtype.name
        into: np.ndarray = np.eye(width)
        back = into
        if isinstance(self.activation, Sort):  # with s, d = (a ± b)/2, the pair is s ∓ |d|
            into = np.kron(np.eye(width // 2), [[1, -1, 1, -1], [1, -1, -1, 1]]) / 2
            back = np.kron(np.eye(width // 2), [[1, 1], [-1, -1], [-1, 1], [-1, 1]])
        recurrent = keras.layers.SimpleRNN(
            len(back),
            "relu" if isinstance(self.activation, Sort) else self.stock_activation,
            return_sequences=self.recurrence.return_sequences,
            return_state=True,
            go_backwards=self.recurrence.go_backwards,
            name=name,
            dtype=dtype,
        )
        recurrent.zero_output_for_mask = self.recurrence.return_sequences
        recurrent.build((None, None, len(kernel) - units))
        bias = np.zeros(width) if self.cell.bias is None else self.cell.bias
        recurrent.set_weights(
            [
                self.scale * kernel[units:] @ into,
                back[:, :units] @ kernel[:units] @ into,
                bias @ into,
            ]
        )

        def through(matrix: np.ndarray, part: str) -> Callable[..., Any]:
            dense = dataclasses.replace(self.cell.operator, units=matrix.shape[1])  # type: ignore[call-arg]
            return dense.stock_layer(matrix.astype(dtype), None, f"{name}_{part}")

        def function(*inputs: Tensor) -> list[Tensor]:
            x, state, mask = self._named(inputs)
            state = (
                state if state is None else through(np.linalg.pinv(back[:, :units]), "first")(state)
            )
            sequence, last = recurrent(x, initial_state=state, mask=mask)
            state = through(back[:, :units], "state")(last)
            output = through(back[:, units:], "outputs")(sequence) if width > units else state
            return [output, *[state] * self.recurrence.return_state]

        return function


@dataclasses.dataclass(frozen=True, eq=False)
class PlainScan(Scan):
    """Keras's `SimpleRNN`: ‖Δhₜ‖ ≤ ρ‖Δhₜ₋₁‖ + v‖Δxₜ‖, with ρ and v from its two kernels."""

    @functools.cached_property
    def _rates(self) -> tuple[float, float]:
        parts = np.split(base.array(self.cell.kernel), [self.recurrence.units])
        recurrent, driving = (norms.proven_norm(part) * self._slope for part in parts)
        return recurrent, driving

    @property
    def _input_weight(self) -> float:
        return max(self._rates[1], 1e-30)

    def gain(self, shape: Shape) -> Gain:
        (rate, _), length = self._rates, shape[1]
        of_input = math.sqrt(self._sum_of_powers(rate**2, length))
        if self.recurrence.return_sequences:
            of_input = self._sum_of_powers(rate, length)
            if length is not None and length <= _LONGEST_MATRIX and of_input < 1e100:
                steps = linalg.toeplitz(rate ** np.arange(length), np.zeros(length))
                of_input = min(of_input, norms.proven_norm(steps))
        of_state = rate * self._amplification(length)
        weights = self._weights(rounded_up(of_input * self._input_weight), max(of_state, 1.0))
        if not np.isfinite(weights).all():
            raise NoBound("its constant is too large for float64")
        return Gain(max(weights), weights=tuple(weight / max(weights) for weight in weights))

    def _amplification(self, length: int | None) -> float:
        rate = self._rates[0]
        whole = math.sqrt(self._sum_of_powers(rate**2, length))
        if self.recurrence.return_sequences or length is None:
            return rounded_up(whole if self.recurrence.return_sequences else 1.0)
        return rounded_up(min(whole, max(float(np.float64(rate) ** (length - 1)), 1.0)))

    def _sum_of_powers(self, rate: float, length: int | None) -> float:
        if length is not None:
            with np.errstate(over="ignore"):
                return float(np.sum(rate ** np.arange(length)))
        if self._rates[0] >= 1 - 2.0**-20:
            raise NoBound(
                f"its recurrent kernel and activation stretch by {self._rates[0]:.4g}, so that its "
                "constant grows with a length that is unknown. Fix the length, or use "
                "`deel_style_lip.layers.LipschitzRNN`"
            )
        return 1 / (1 - rate)


@dataclasses.dataclass(frozen=True, eq=False)
class Presence(Primitive):
    """The mask of `keras.layers.Masking`: 1 for each step that is not all `value`, and else 0.

    It counts as constant. Padding is no data and does not move, and `distance` says how far the
    other steps can move before one would be taken for padding.
    """

    value: float

    def apply(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return ops.max(ops.cast(ops.not_equal(x, self.value), x.dtype), axis=-1)

    def gain(self, shape: Shape) -> Gain:
        return Gain(0.0)

    def rounding(self, shape: Shape) -> None:
        return None

    def stock(self, name: str) -> Callable[..., Any]:
        return lambda x: ops.any(ops.not_equal(x, self.value), axis=-1)

    def distance(self, x: Tensor) -> Tensor:
        """For each sample, less a little for the rounding of the input and of this sum."""
        sizes = ops.minimum(ops.sqrt(ops.sum(ops.square(x - self.value), axis=-1)), 1e18)
        nearest = ops.min(sizes + (1 - self.apply(x)) * 1e37, axis=1)
        return nearest * (1 - 2.0**-8) - 2.0**-22 * abs(self.value) * math.sqrt(x.shape[-1])


@dataclasses.dataclass(frozen=True, eq=False)
class Masked(Primitive):
    """`keras.layers.Masking` itself, which sets the padding to 0. Its `presence` is constant."""

    presence: Presence

    def apply(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * ops.expand_dims(self.presence.apply(*inputs), -1)

    def gain(self, shape: Shape) -> Gain:
        return Gain(1.0)

    def rounding(self, shape: Shape) -> None:
        return None
