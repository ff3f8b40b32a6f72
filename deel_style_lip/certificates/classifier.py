"""The parts of a classifier's graph: its logits, and the body and the linear head before them."""

import dataclasses
import math

import keras
import numpy as np
from scipy.spatial import distance

from deel_style_lip import program
from deel_style_lip.core.layer import Gain
from deel_style_lip.program import Call, Graph
from deel_style_lip.program.rules import activations

MOST_CLASSES = 10_000  # the table of distances between classes grows with the square of this
IDENTITIES = (  # on a tensor of shape (batch, classes)
    keras.activations.linear,
    keras.layers.Identity,
    keras.layers.Dropout,
    keras.layers.Flatten,
    keras.layers.Reshape,
)


@dataclasses.dataclass(frozen=True)
class Split:
    """A graph of one output as `scale`·head(body(x)).

    Attributes:
        head: the last call, if it is x ↦ x @ `matrix` + bias. Otherwise the body is everything.
    """

    body: Graph
    head: Call | None
    matrix: np.ndarray | None
    scale: float

    @classmethod
    def of(cls, traced: Graph, gains: dict[Call, Gain]) -> "Split":
        body, scale = without_tail(traced)
        if not body.calls or (matrix := gains[body.calls[-1]].matrix) is None:
            return cls(body, None, None, scale)
        return cls(body.without_last(), body.calls[-1], matrix, scale)

    def class_distances(self, outputs: int) -> np.ndarray:
        """‖w_t − w_j‖ for all pairs of classes. One output f counts as the two logits (0, f)."""
        if self.matrix is None and outputs > 1:
            return np.full((outputs, outputs), math.sqrt(2))
        vectors = np.ones((1, 1)) if self.matrix is None else self.matrix.T.astype(np.float64)
        if outputs == 1:
            vectors = np.concatenate([np.zeros_like(vectors), vectors])
        return distance.cdist(vectors, vectors) * (1 + vectors.shape[1] * 2.0**-52)


def ends(traced: Graph, name: str) -> tuple[keras.KerasTensor, int]:
    """The one input of a classifier, and the number of its outputs."""
    inputs = keras.tree.flatten(traced.inputs)
    if len(inputs) != 1:
        raise ValueError(
            f"A certificate needs one input and one output, but model {name!r} has "
            f"{len(inputs)} inputs."
        )
    return inputs[0], output_count(traced, name)


def output_count(traced: Graph, name: str) -> int:
    shapes = [output.shape for output in keras.tree.flatten(traced.outputs)]
    if len(shapes) != 1 or len(shapes[0]) != 2 or not shapes[0][1]:
        raise ValueError(
            f"A classifier has one output of shape (batch, classes), but model {name!r} has "
            f"outputs of shape {shapes}."
        )
    if shapes[0][1] > MOST_CLASSES:
        raise ValueError(
            f"At most {MOST_CLASSES} classes can be certified, but model {name!r} has "
            f"{shapes[0][1]}."
        )
    return shapes[0][1]


def logits_graph(traced: Graph, outputs: int) -> Graph:
    """The graph up to a final softmax or sigmoid, which does not change the class."""
    trimmed, _ = without_tail(traced)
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


def without_tail(traced: Graph) -> tuple[Graph, float]:
    """Takes off the end what changes no radius: identities, and the models' `k_coef_lip`."""
    scale = 1.0
    while traced.calls:
        last = traced.calls[-1]
        if last.kind is program.ContainerScale:
            scale *= last.operation.scale
        elif last.kind not in IDENTITIES or last.inputs[0].ndim != 2 or last.kwargs.get("training"):
            break
        traced = traced.without_last()
    return traced, scale


def _refuse_probability(traced: Graph) -> None:
    """One output is read by its sign, but a reshaped or merged probability is decided at 0.5."""
    reaching = set(map(id, keras.tree.flatten(traced.outputs)))
    for call in reversed(traced.calls):
        if reaching.isdisjoint(map(id, call.outputs)) or _has_kernel(call):
            continue
        if call.kind in activations.PROBABILITIES:
            raise ValueError(
                f"The one output comes from the probabilities of {call.name!r}, so its threshold "
                "is not known. End the model with logits, a sigmoid, or a softmax of all classes."
            )
        reaching.update(map(id, call.inputs))


def _has_kernel(call: Call) -> bool:
    """Whether the call makes new scores of its input. A constant matrix may only average it."""
    layer = call.operation
    return isinstance(layer, keras.Layer) and any("kernel" in w.name for w in layer.weights)
