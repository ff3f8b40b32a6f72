"""The function from inputs to logits, predictions and certified radii.

`certify` and every served file run it. docs/certificates.md derives the formula.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import classifier, rounding, tasks
from deel_style_lip.certificates.proof import Proof
from deel_style_lip.linalg.scores import per_class
from deel_style_lip.program.inference import Runner
from deel_style_lip.program.steps import Step, Value

_SQUASHING_ROUNDINGS = 24  # a lead of this many roundings of 1 survives a softmax or a sigmoid


class Rivals(NamedTuple):
    """For each input, its prediction and a row with an entry for each class.

    Attributes:
        radii: within which that class cannot win.
        error, growth: at a distance r, rounding moves the lead over it by error + r·growth at most.
    """

    prediction: Tensor
    radii: Tensor
    error: Tensor
    growth: Tensor


class RadiusFunction:
    """A snapshot of a classifier in stock ops. Its arguments are those of `certify`.

    Attributes:
        program: the steps up to the logits.
        input_shape: the model's, with a free batch size.
        dtype: that of its inputs and results: float32, or float64 if the model's input is.
        outputs: the number of logits.
        bound: the Lipschitz bound of the logits.
        input_scale, logit_scale: the units of its arithmetic; see `rounding.expected_scales`.
        tie: the lead that a final softmax or sigmoid may round away.
    """

    def __init__(self, model: keras.Layer, task: str | None = None, float32: bool = False) -> None:
        self.proof = proof = Proof(model, float32)
        source, self.outputs = classifier.ends(proof.program)
        self.program, self.squashing = classifier.logits_of(proof.program)
        tasks.check_classes(model, self.program, self.squashing, task)
        proof.check_predict()
        self.input_shape, self.dtype, self.subject = source.shape, source.dtype, proof.subject
        self.bound = proof.constants.bound(self.program)
        self.runner = Runner(self, self.program)

        head = classifier.Head.of(self.program, proof.constants)
        self._wide = max(self.dtype, self.program.outputs[0].dtype)  # float64, if either is
        # The body's error moves both logits of a pair together, and the head's may move them apart.
        head_error = np.zeros_like(proof.allowance.overflow)
        # Inputs, features and logits each count in their own scale, which is 1 in most models.
        self.input_scale, feature_scale, self.logit_scale = (
            proof.allowance.scales[value]
            for value in (source, head.features, *self.program.outputs)
        )
        with np.errstate(all="ignore"):
            for step in head.steps:
                head_error *= proof.constants.own[step].constant
                head_error += proof.allowance.local.get(step, 0) * math.sqrt(min(self.outputs, 2))
            if any(math.isinf(proof.constants.magnified[step]) for step in head.steps):
                head_error += math.inf
            self._distances = head.distances(
                self.outputs, feature_scale / self.logit_scale, self._wide
            )
            body_bound = proof.constants.bounds[head.features] * self.input_scale / feature_scale
            self._body_bound = np.array(body_bound).astype(self._wide)
            self._forms = [
                proof.allowance.errors[head.features] / feature_scale,
                head_error / self.logit_scale,
                proof.allowance.overflow,
            ]
        tie = _SQUASHING_ROUNDINGS * rounding.unit("float32") * bool(self.squashing)
        self.tie = tie / self.logit_scale

    def __call__(self, inputs: Tensor) -> dict[str, Tensor]:
        return self.decide(self.program.interpret([inputs], Step.apply))

    def decide(self, tensors: Mapping[Value, Tensor]) -> dict[str, Tensor]:
        """The results, from the values of one run of the program."""
        prediction, radii, *_ = self.by_rival(tensors)
        return {
            "logits": ops.cast(tensors[self.program.outputs[0]], self.dtype),
            "prediction": prediction,
            "radius": ops.cast(ops.min(radii, axis=-1), self.dtype),
        }

    def by_rival(self, tensors: Mapping[Value, Tensor]) -> Rivals:
        scores = per_class(ops.cast(tensors[self.program.outputs[0]], self._wide))
        top = ops.max(scores, axis=-1, keepdims=True)
        # Of integers: on floats Keras reads the sign bit, with an op that LiteRT and ONNX lack.
        prediction = ops.argmax(ops.cast(scores >= top, "int32"), axis=-1)
        distances, leads = self._distances(prediction), top - scores
        if self.logit_scale != 1:
            leads = ops.minimum(leads / self.logit_scale, np.finfo(self._wide).max)
        offsets, slopes = self.proof.allowance.evaluate(self._forms, tensors, self._wide)
        body_error, head_error, overflow = ops.split(offsets, 3, axis=1)
        error, growth = body_error * distances + head_error, slopes[0] * distances + slopes[1]
        # Twice: rounding can help the prediction here, and hurt it at the perturbed input.
        spare = leads - (2 * error + self.tie)
        rates = self._body_bound * distances + growth
        # In place of the class itself stands the distance at which something could overflow.
        own = ops.equal(ops.arange(scores.shape[1]), prediction[:, None])
        radii = ops.where(own, 1 - overflow, spare) / ops.where(own, slopes[2], rates)
        # Use `isnan`: tf2onnx turns other conditions into multiplications, which keep NaN.
        radii = ops.maximum(ops.where(ops.isnan(radii), 0.0, radii), 0.0)
        # Less a little, for the rounding of these last lines.
        radii *= self.input_scale * (1 - 16 * rounding.unit(self.dtype))
        return Rivals(prediction, radii, error, growth)

    def logits(self, inputs: Tensor) -> Tensor:
        """The logits alone, which have a gradient."""
        return ops.cast(*self.program.run(inputs), self.dtype)
