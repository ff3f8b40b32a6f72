"""The function from inputs to logits, predictions and certified radii.

`certify` and the SavedModel both run it. docs/certificates.md derives the formula.
"""

import dataclasses
import functools
import math
import warnings
from typing import Any

import keras
from keras import ops

from deel_style_lip import program
from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import bounds, classifier
from deel_style_lip.core.layer import Gain, scaled
from deel_style_lip.linalg.scores import per_class
from deel_style_lip.program import Call, stock_model

_NORM_FLOOR = 1e-9  # covers all that underflows


class RadiusFunction:
    """A snapshot of a classifier in stock ops: later changes to the model do not reach it.

    Attributes:
        input_shape: the model's, with a free batch size.
        dtype: that of its inputs and results: float32, or float64 if the model's input is.
        outputs: the number of logits.
        graph: the calls up to the logits.
        gains: the proven gain of each of them.
        bound: the Lipschitz bound of the logits.
        subject: what the radii hold for: the model, or the float32 export of a 16-bit model.
    """

    def __init__(self, model: keras.Layer) -> None:
        traced = program.trace(model)
        source, self.outputs = classifier.ends(traced, model.name)
        logits = self.graph = classifier.logits_graph(traced, self.outputs)
        self.input_shape = source.shape
        self.dtype = stock_model.export_dtype(source.dtype)
        self.gains = bounds.gains_of(logits)
        self.bound = bounds.bound_of(logits, self.gains)
        self._functions = stock_model.freeze(logits)

        self._split = classifier.Split.of(logits, self.gains)
        self._distances = self._split.class_distances(self.outputs).astype(self.dtype)

        dtypes = {source.dtype, *(x.dtype for call in logits.calls for x in call.outputs)}
        self._unit = 2.0**-53 if dtypes == {"float64"} else 2.0**-24
        self.subject = repr(model.name)
        if dtypes & {"float16", "bfloat16"}:
            self.subject = f"the float32 export of {self.subject}"
            warnings.warn(
                f"Model {model.name!r} computes in 16 bits. Its radii hold for its float32 export "
                "(`vanilla_export`, `export_saved_model`), not for the model under that policy.",
                stacklevel=3,
            )

    def __call__(self, inputs: Tensor) -> dict[str, Tensor]:
        start = _Signal(inputs, bound=1.0, drift=self._unit, dtype=self.dtype)
        start.error = self._unit * start.norm  # the caller's data may have been float64
        (features,) = self._split.body.run([start], self._visit)

        logits, head_error, head_drift = features.value, 0.0, 0.0
        if self._split.head is not None:
            # Taken apart from the body's error, which moves both logits of a pair together.
            exact = dataclasses.replace(features, error=0.0, drift=0.0)
            (head,) = self._visit(self._split.head, [exact])
            logits = head.value
            pair = math.sqrt(min(self.outputs, 2))
            head_error, head_drift = pair * head.error[:, None], pair * head.drift

        logits = ops.cast(logits, self.dtype)
        scores = per_class(logits)
        top = ops.max(scores, axis=-1, keepdims=True)
        # Of integers: on floats Keras reads the sign bit, with an op that LiteRT and ONNX lack.
        prediction = ops.argmax(ops.cast(scores >= top, "int32"), axis=-1)
        distances = ops.take(self._distances, prediction, axis=0)
        margins = top - scores
        # Twice: rounding can help the prediction here, and hurt it at the perturbed input.
        spare = margins - 2 * (distances * features.error[:, None] + head_error)
        slopes = distances * (features.bound + features.drift) + head_drift + 1e-30
        radii = spare / slopes
        # By name: under any other test, tf2onnx selects by products, which let a NaN through.
        radii = ops.maximum(ops.where(ops.isnan(radii), 0.0, radii), 0.0)
        own = ops.equal(ops.arange(scores.shape[1]), prediction[:, None])
        radius = ops.min(ops.where(own, math.inf, radii), axis=-1)
        return {
            "logits": scaled(logits, self._split.scale),
            "prediction": prediction,
            "radius": radius * (1 - 16 * self._unit),  # for the rounding of these last lines
        }

    def logits(self, inputs: Tensor) -> Tensor:
        """The logits alone, which have a gradient."""
        return ops.cast(stock_model.run(self.graph, self._functions, [inputs])[0], self.dtype)

    def _visit(self, call: Call, inputs: list["_Signal"]) -> list["_Signal"]:
        gain = self.gains[call]
        bound = gain.of([x.bound for x in inputs])
        error, drift = gain.of([x.error for x in inputs]), gain.of([x.drift for x in inputs])
        values = call.apply(self._functions[call], [x.value for x in inputs])
        outputs = [_Signal(value, bound, drift, self.dtype, error) for value in values]
        if gain.keeps_norm:
            outputs[0].norm = gain.constant * inputs[0].norm
        if gain.roundings != 0:
            relative = self._unit * self._roundings(gain, inputs)
            for output in outputs:
                sizes = gain.of([x.norm for x in inputs]) + output.norm
                if gain.offset:
                    sizes += gain.offset * ops.sqrt(output.entries)
                output.error = error + relative * sizes
                output.drift = drift + relative * 2 * bound
        return outputs

    def _roundings(self, gain: Gain, inputs: list["_Signal"]) -> Any:
        if gain.roundings is not None:
            return gain.roundings
        return 16 + sum(x.entries for x in inputs)


@dataclasses.dataclass
class _Signal:
    """A batch of values inside the model, with what is known of them.

    Attributes:
        bound: the Lipschitz bound from the model's input to here.
        error: for each sample, a bound on the norm of the rounding error so far.
        drift: how fast `error` can grow as the input moves.
    """

    value: Tensor
    bound: float
    drift: Any
    dtype: str
    error: Any = 0.0

    @property
    def entries(self) -> Tensor:
        return ops.cast(math.prod(ops.shape(self.value)[1:]), self.dtype)

    @functools.cached_property
    def norm(self) -> Tensor:
        squares = ops.square(ops.cast(self.value, self.dtype))
        return ops.sqrt(ops.sum(squares, axis=tuple(range(1, len(squares.shape))))) + _NORM_FLOOR
