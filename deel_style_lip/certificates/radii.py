"""The function from inputs to predictions and what is proven about them.

`certify` and every served file run it. docs/certificates.md derives the formula.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import rounding
from deel_style_lip.certificates.curves import NORMS
from deel_style_lip.certificates.decision import Decision
from deel_style_lip.certificates.movement import Movement
from deel_style_lip.certificates.proof import Proof
from deel_style_lip.certificates.sensitivity import Rates, Sensitivity
from deel_style_lip.data import tolerances
from deel_style_lip.data.task import Settings
from deel_style_lip.program.inference import Runner, inputs_of
from deel_style_lip.program.steps import Step, Value
from deel_style_lip.user_io import arguments

Results = dict[str, Tensor]


class Rivals(NamedTuple):
    """Each prediction, and along a last axis an entry for each class.

    Attributes:
        radii: within which that class cannot win. The prediction's own entry is `Rates.limit`.
        leads: of the prediction over that class, in the `logit_scale`.
    """

    prediction: Tensor
    radii: Tensor
    leads: Tensor
    rates: Rates


class RadiusFunction:
    """A snapshot of a model and its decision, in stock ops.

    Args:
        model, float32: as for `certify`.
        settings: the user's. The model's own record fills in what they leave open.
        columns: the names of the data's, for a `tolerance` by name on a model that records none.

    Attributes:
        settings: as they are after that.
        inputs: how a user's data becomes the one array that this function takes.
        tolerance: an array that broadcasts to one sample of that, or `None`.
        movement: how far that lets each value of the program move.
        program: the steps up to the logits.
        dtype: that of its inputs and results: float32, or float64 if the model's input is.
        bound: the Lipschitz bound of the logits, with the tolerances.
        input_scale, logit_scale: the units of its arithmetic; see `rounding.expected_scales`.
    """

    def __init__(
        self,
        model: keras.Layer,
        settings: Settings | None = None,
        float32: bool = False,
        columns: Sequence[Any] | None = None,
    ) -> None:
        given, recorded = settings or Settings(), Settings.of_model(model)
        self.proof = proof = Proof(model, float32)
        self.settings = given.over(recorded)
        self.decision = Decision.of(model, proof.program, self.settings)
        proof.check_predict()
        self.inputs, self.program = inputs_of(model, proof.program), self.decision.program
        self.dtype, self.subject = self.inputs.dtype, proof.subject
        self.tolerance = tolerances.resolved(
            given.tolerance, recorded.tolerance, self.inputs, columns
        )
        self.movement = self._moved_by(self.tolerance)
        self.bound = self.movement.bound
        self._use_norm(self.settings.norm or "l2")

    def in_norm(self, norm: str) -> "RadiusFunction":
        """The same function, with its radii in another norm."""
        if arguments.one_of("norm", norm, tuple(NORMS)) == self.norm:
            return self
        other = copy.copy(self)
        other._use_norm(norm)
        return other

    def __call__(self, inputs: Tensor) -> Results:
        return self.decide(self.run(inputs))

    def run(self, inputs: Tensor) -> dict[Value, Tensor]:
        """All the values of the program."""
        return self.program.interpret(self.inputs.split(inputs), Step.apply)

    def logits(self, inputs: Tensor) -> Tensor:
        """The logits alone, which have a gradient."""
        return ops.cast(self.run(inputs)[self.program.outputs[0]], self.dtype)

    def compare_once(self, inputs: np.ndarray) -> None:
        """See `Proof.compare_once`."""
        self.proof.compare_once(self.inputs.split(inputs, np))

    def decide(self, tensors: Mapping[Value, Tensor]) -> Results:
        """The results, from the values of one run of the program."""
        if self.decision.task == "regression":
            return self._intervals(tensors)
        logits = ops.cast(tensors[self.program.outputs[0]], self.dtype)
        prediction, radii, *_ = self.by_rival(tensors)
        radius = ops.cast(ops.min(radii, axis=-1), self.dtype)
        return {"logits": logits, "prediction": prediction, "radius": radius}

    def by_rival(self, tensors: Mapping[Value, Tensor]) -> Rivals:
        wide, decision = self._sensitivity.dtype, self.decision
        scores = decision.scores(ops.cast(tensors[self.program.outputs[0]], wide))
        top = ops.max(scores, axis=-1, keepdims=True)
        # Of integers: on floats Keras reads the sign bit, with an op that LiteRT and ONNX lack.
        prediction = ops.argmax(ops.cast(scores >= top, "int32"), axis=-1)
        leads, rates = top - scores, self.rates(tensors, prediction)
        if self.logit_scale != 1 or np.any(decision.offset):
            leads = ops.minimum(leads / self.logit_scale, np.finfo(wide).max)
        # Twice: rounding can help the prediction here, and hurt it at the perturbed input.
        spare = leads - (2 * rates.error + self.tie)
        limit = rates.limit
        if decision.task == "pixels":  # at the limit, their shared budget must reach them all
            limit /= self._root_of_entries(prediction)
        own = ops.equal(ops.arange(decision.classes), ops.expand_dims(prediction, -1))
        radii = ops.where(own, self._radius(limit), self._radius(spare / rates.whole))
        return Rivals(prediction, radii, leads, rates)

    def rates(self, tensors: Mapping[Value, Tensor], prediction: Tensor = None) -> Rates:
        stretch: Any = 1.0
        if self.norm == "linf":  # the unit box lies in the ball of radius √(entries that move)
            share = 1.0 if self.tolerance is None else float(np.mean(self.tolerance > 0))
            source = self.inputs.joined([tensors[value] for value in self.program.inputs])
            stretch = self._root_of_entries(source) * math.sqrt(share)
        return self._sensitivity.rates(tensors, prediction, stretch)

    def _intervals(self, tensors: Mapping[Value, Tensor]) -> Results:
        """Within ε < `radius`, each output stays within `error` + ε·`slope` of `prediction`."""
        outputs, rates = tensors[self.program.outputs[0]], self.rates(tensors)
        up, tiny = 1 + 16 * rounding.unit(self.dtype), float(np.finfo(self.dtype).tiny)
        # Twice the error, as for a lead. The last term is for the cast of the outputs.
        error = 2 * up * self.logit_scale * rates.error[..., 0] + tiny
        error += (up - 1) / 8 * ops.abs(ops.cast(outputs, error.dtype))
        slope = rates.whole[..., 0] * max(up * self.logit_scale / self.input_scale, 2 * tiny) + tiny
        found = {
            "prediction": outputs,
            "error": error,
            "slope": slope + ops.zeros_like(error),
            "radius": ops.reshape(self._radius(rates.limit), (-1,)),
        }
        return {key: ops.cast(value, self.dtype) for key, value in found.items()}

    def _radius(self, scaled: Tensor) -> Tensor:
        # Use `isnan`: tf2onnx turns other conditions into multiplications, which keep NaN.
        radii = ops.maximum(ops.where(ops.isnan(scaled), 0.0, scaled), 0.0)
        # Less a little, for the rounding of the last few operations.
        radii *= self.input_scale * (1 - 16 * rounding.unit(self.dtype))
        return ops.minimum(radii, np.finfo(self.dtype).max)

    def _root_of_entries(self, batch: Tensor) -> Any:
        """That of the number of entries in one sample, rounded up."""
        dtype, sizes = self._sensitivity.dtype, ops.shape(batch)[1:]
        count = math.prod(
            size if isinstance(size, int) else ops.cast(size, dtype) for size in sizes
        )
        return count**0.5 * (1 + 2.0**-20)

    def _moved_by(self, tolerance: np.ndarray | None) -> Movement:
        if tolerance is None:
            return Movement(self.proof, self.program, None)
        if self.inputs.are_several:
            tolerance = np.broadcast_to(tolerance, self.inputs.shape[1:])  # type: ignore[arg-type]
        return Movement(self.proof, self.program, self.inputs.split(tolerance[None], np))

    def _use_norm(self, norm: str) -> None:
        self.norm, movement = arguments.one_of("norm", norm, tuple(NORMS)), self.movement
        if self.norm != "l2" and self.tolerance is None:  # which shows if the model is linear
            movement = self._moved_by(tolerances.checked(1, self.inputs.shape[1:]))
        self._sensitivity = Sensitivity(self.proof, self.decision, movement, self.norm)
        self.input_scale, self.logit_scale = movement.scale, self._sensitivity.logit_scale
        self.speeds = movement.speeds
        tie = self.decision.beside_scores(self.decision.tie / self.logit_scale)
        self.tie = np.asarray(tie, self._sensitivity.dtype)
        self.runner = Runner(self, self.program, inputs=self.inputs)
