"""The function from inputs to logits, predictions and certified radii.

`certify` and the SavedModel both run it. docs/certificates.md derives the formula.
"""

import dataclasses
import functools
import math
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.spatial import distance

from deel_style_lip import bounds, export, graph
from deel_style_lip.backend import Tensor
from deel_style_lip.contract import Gain, scaled
from deel_style_lip.graph import Call, Graph
from deel_style_lip.stock_rules import activations

MOST_CLASSES = 10_000  # the table of distances between classes grows with the square of this
_IDENTITIES = (  # on a tensor of shape (batch, classes)
    keras.activations.linear,
    keras.layers.Identity,
    keras.layers.Dropout,
    keras.layers.Flatten,
    keras.layers.Reshape,
)
_NORM_FLOOR = 1e-9  # covers all that underflows


class RadiusFunction:
    """A snapshot of a classifier in stock ops: later changes to the model do not reach it.

    Attributes:
        input_shape: the model's, with a free batch size.
        dtype: that of its inputs and results: float32, or float64 if the model's input is.
        outputs: the number of logits.
        bound: the Lipschitz bound of the logits.
        from_16_bits: whether the model itself computes in a 16-bit type, unlike this function.
    """

    def __init__(self, model: keras.Layer) -> None:
        traced = graph.trace(model)
        source, self.outputs = classifier_ends(traced, model.name)
        logits = _logits_graph(traced, self.outputs)
        self.input_shape = source.shape
        self.dtype = export.export_dtype(source.dtype)
        self._gains = bounds.gains_of(logits)
        self.bound = bounds.bound_of(logits, self._gains)
        self._functions = export.freeze(logits)

        self._body, self._scale = _without_tail(logits)
        last = self._body.calls[-1] if self._body.calls else None
        matrix = None if last is None else self._gains[last].matrix
        self._head = None if matrix is None else last
        if self._head is not None:
            self._body = self._body.without_last()
        self._distances = _class_distances(matrix, self.outputs).astype(self.dtype)

        dtypes = {source.dtype, *(x.dtype for call in logits.calls for x in call.outputs)}
        self._unit = 2.0**-53 if dtypes == {"float64"} else 2.0**-24
        self.from_16_bits = bool(dtypes & {"float16", "bfloat16"})
        if self.from_16_bits:
            warnings.warn(
                f"Model {model.name!r} computes in 16 bits. Its radii hold for its float32 export "
                "(`vanilla_export`, `export_saved_model`), not for the model under that policy.",
                stacklevel=3,
            )

    def entries_per_sample(self, shape: tuple[int, ...]) -> int:
        """About how many numbers a call holds for each input of this shape."""
        shapes = [x.shape[1:] for call in self._gains for x in call.outputs]
        free = max(shape)  # no free size is known to be larger than the input's largest
        return math.prod(shape) + sum(math.prod(size or free for size in s) for s in shapes)

    def __call__(self, inputs: Tensor) -> dict[str, Tensor]:
        start = _Signal(inputs, bound=1.0, drift=self._unit, dtype=self.dtype)
        start.error = self._unit * start.norm  # the caller's data may have been float64
        (features,) = self._body.run([start], self._visit)

        logits, head_error, head_drift = features.value, 0.0, 0.0
        if self._head is not None:
            # Taken apart from the body's error, which moves both logits of a pair together.
            exact = dataclasses.replace(features, error=0.0, drift=0.0)
            (head,) = self._visit(self._head, [exact])
            logits = head.value
            pair = math.sqrt(min(self.outputs, 2))
            head_error, head_drift = pair * head.error[:, None], pair * head.drift

        logits = ops.cast(logits, self.dtype)
        scores = logits if self.outputs > 1 else ops.pad(logits, [(0, 0), (1, 0)])
        prediction = ops.argmax(scores, axis=-1)
        distances = ops.take(self._distances, prediction, axis=0)
        margins = ops.max(scores, axis=-1, keepdims=True) - scores
        # Twice: rounding can help the prediction here, and hurt it at the perturbed input.
        spare = margins - 2 * (distances * features.error[:, None] + head_error)
        slopes = distances * (features.bound + features.drift) + head_drift + 1e-30
        radii = ops.where(spare > 0, spare / slopes, 0.0)  # 0 for NaN, too
        own = ops.equal(ops.arange(scores.shape[1]), prediction[:, None])
        radius = ops.min(ops.where(own, math.inf, radii), axis=-1)
        return {
            "logits": scaled(logits, self._scale),
            "prediction": prediction,
            "radius": radius * (1 - 16 * self._unit),  # for the rounding of these last lines
        }

    def _visit(self, call: Call, inputs: list["_Signal"]) -> list["_Signal"]:
        gain = self._gains[call]
        bound = gain.of([x.bound for x in inputs])
        error, drift = gain.of([x.error for x in inputs]), gain.of([x.drift for x in inputs])
        values = call.apply(self._functions[call], [x.value for x in inputs])
        outputs = [_Signal(value, bound, drift, self.dtype, error) for value in values]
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


def classifier_ends(traced: Graph, name: str) -> tuple[keras.KerasTensor, int]:
    """The one input of a classifier, and the number of its outputs."""
    inputs, outputs = (keras.tree.flatten(end) for end in (traced.inputs, traced.outputs))
    shapes = [output.shape for output in outputs]
    if len(inputs) != 1 or len(shapes) != 1 or len(shapes[0]) != 2 or not shapes[0][1]:
        raise ValueError(
            "A certificate needs one input and one output of shape (batch, classes), but model "
            f"{name!r} has {len(inputs)} input(s) and outputs of shape {shapes}."
        )
    if shapes[0][1] > MOST_CLASSES:
        raise ValueError(
            f"At most {MOST_CLASSES} classes can be certified, but model {name!r} has "
            f"{shapes[0][1]}."
        )
    return inputs[0], shapes[0][1]


def _logits_graph(traced: Graph, outputs: int) -> Graph:
    """The graph up to a final softmax or sigmoid, which does not change the class."""
    trimmed, _ = _without_tail(traced)
    if not trimmed.calls:
        return traced
    last = trimmed.calls[-1]
    softmax = last.kind in activations.SOFTMAXES and np.ravel(
        activations.softmax_axis(last)
    ).tolist() in ([1], [-1])
    sigmoids = activations.SIGMOIDS + (activations.CLIPPED_SIGMOIDS if outputs == 1 else ())
    if softmax and outputs == 1:
        raise ValueError(f"Layer {last.name!r} is a softmax of one output, which is constant.")
    if softmax or last.kind in sigmoids:
        return trimmed.without_last()
    if outputs == 1:
        _refuse_probability(trimmed)
    return traced


def _refuse_probability(traced: Graph) -> None:
    """One output is read by its sign, but a reshaped or sliced probability is decided at 0.5."""
    for call in reversed(traced.calls):
        if isinstance(call.operation, keras.Layer) and call.operation.weights:
            return
        if call.kind in activations.PROBABILITIES:
            raise ValueError(
                f"The one output comes from the probabilities of {call.name!r}, so its threshold "
                "is not known. End the model with logits, a sigmoid, or a softmax of all classes."
            )


def _without_tail(traced: Graph) -> tuple[Graph, float]:
    """Takes off the end what changes no radius: identities, and the models' `k_coef_lip`."""
    scale = 1.0
    while traced.calls:
        last = traced.calls[-1]
        if last.kind is graph.ContainerScale:
            scale *= last.operation.scale
        elif (
            last.kind not in _IDENTITIES or last.inputs[0].ndim != 2 or last.kwargs.get("training")
        ):
            break
        traced = traced.without_last()
    return traced, scale


def _class_distances(head: np.ndarray | None, outputs: int) -> np.ndarray:
    """‖w_t − w_j‖ for all pairs of classes. One output f counts as the two logits (0, f)."""
    if head is None and outputs > 1:
        return np.full((outputs, outputs), math.sqrt(2))
    vectors = np.ones((1, 1)) if head is None else head.T.astype(np.float64)
    if outputs == 1:
        vectors = np.concatenate([np.zeros_like(vectors), vectors])
    return distance.cdist(vectors, vectors) * (1 + vectors.shape[1] * 2.0**-52)
