"""The losses whose Lipschitz constant is known, under every name that they go by."""

import dataclasses
import itertools
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import losses
from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import bounds, classifier
from deel_style_lip.core.layer import Gain
from deel_style_lip.linalg import norms, scores
from deel_style_lip.program import Call, Graph

_MOST_SIGNED_OUTPUTS = 12  # up to here, every sign of an absolute error is tried
_ROUNDED_UP = 1 + 2.0**-48


@dataclasses.dataclass(frozen=True)
class Margin:
    """T·softplus((`offset` − the true class's lead)/T), with its rivals joined by a soft maximum.

    That is cross-entropy at T = 1 with no offset, and a hinge at T = 0. Its gradient in the logits
    is a mix of 0 and the vectors e_j − e_y, and tends to each of them.
    """

    name: str
    temperature: float
    offset: float
    one_output: bool = False  # whether the loss means something else on several

    def table(self, logits: Tensor) -> Tensor:
        """The loss that each sample would have under each label."""
        z, t = scores.per_class(logits), self.temperature
        top = ops.one_hot(ops.argmax(z, axis=-1), z.shape[1], dtype=z.dtype)
        best = ops.max(z, axis=-1, keepdims=True)
        if t == 0:
            second = ops.max(scores.rivals(top, z), axis=-1, keepdims=True)
            return ops.relu(self.offset - z + ops.where(top > 0, second, best))
        z = (z - best) / t
        second = ops.logsumexp(scores.rivals(top, z), axis=-1, keepdims=True)
        whole = ops.logsumexp(z, axis=-1, keepdims=True)
        # A class that is not on top holds at most half of the whole, so nothing cancels.
        others = whole + ops.log1p(-ops.exp(scores.rivals(top, z) - whole))
        return t * ops.softplus(self.offset / t - z + ops.where(top > 0, second, others))

    def slope(self, outputs: int) -> float:
        """The constant in the logits."""
        return math.sqrt(min(outputs, 2))

    def head_slope(self, split: classifier.Split, outputs: int) -> float:
        """The constant in the input of the head."""
        return float(split.class_distances(outputs).max())


@dataclasses.dataclass(frozen=True)
class AbsoluteError:
    """The mean of |f − y| over the outputs. It is also the distance between two targets."""

    name: str = "absolute error"

    def slope(self, outputs: int) -> float:
        return 1 / math.sqrt(outputs)

    def head_slope(self, split: classifier.Split, outputs: int) -> float:
        if split.matrix is None:
            return self.slope(outputs)
        matrix = split.matrix.astype(np.float64)
        if matrix.shape[1] != outputs or outputs > _MOST_SIGNED_OUTPUTS:
            return norms.proven_norm(matrix) * self.slope(outputs)
        signs = np.array(list(itertools.product((1.0, -1.0), repeat=outputs)))
        longest = np.einsum("si,ij,sj->s", signs, matrix.T @ matrix, signs).max()
        return math.sqrt(longest) / outputs * (1 + matrix.size * outputs * 2.0**-50)


Objective = Margin | AbsoluteError

CROSS_ENTROPY = Margin("cross-entropy", 1.0, 0.0)
_HINGE = Margin("hinge", 0.0, 1.0)
_BINARY_CROSS_ENTROPY = dataclasses.replace(CROSS_ENTROPY, one_output=True)
_NAMED: dict[str, Objective] = {
    "crossentropy": CROSS_ENTROPY,
    "categoricalcrossentropy": CROSS_ENTROPY,
    "sparsecategoricalcrossentropy": CROSS_ENTROPY,
    "binarycrossentropy": _BINARY_CROSS_ENTROPY,
    "hinge": _HINGE,
    "categoricalhinge": _HINGE,
    "absoluteerror": AbsoluteError(),
    "meanabsoluteerror": AbsoluteError(),
    "mae": AbsoluteError(),
}


def objective_of(loss: Any) -> Objective:
    """Reads a name, a Keras loss or one of ours. A subclass is not taken for its parent."""
    kind, config = type(loss), loss.get_config() if isinstance(loss, keras.Loss) else {}
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", kind.__name__)
    if isinstance(loss, str) or getattr(keras.losses, name, None) in (kind, loss):
        found = _NAMED.get(name.lower().replace("_", "").replace("-", ""))
        if found is _HINGE and kind is keras.losses.Hinge:
            found = dataclasses.replace(_HINGE, one_output=True)
    else:
        found = _ours(kind, config)
    plain = {"label_smoothing": 0, "ignore_class": None, "reduction": "sum_over_batch_size"}
    if config.get("reduction") == "mean":
        del config["reduction"]
    changed = [key for key, default in plain.items() if config.get(key, default) != default]
    if found is None or changed:
        raise ValueError(
            f"No Lipschitz constant is known for the loss {name!r}"
            f"{f' with this `{changed[0]}`' if found else ''}. Use 'crossentropy', 'hinge' or "
            "'absolute_error'. A squared error has no constant, and a KR term couples the samples."
        )
    return found


def _ours(kind: type, config: dict[str, Any]) -> Margin | None:
    name = kind.__name__
    if kind in (losses.TauCategoricalCrossentropy, losses.TauSparseCategoricalCrossentropy):
        return Margin(name, 1 / config["tau"], 0.0)
    if kind is losses.TauBinaryCrossentropy:
        return Margin(name, 1 / config["tau"], 0.0, one_output=True)
    if kind is losses.OffsetCrossentropy:
        return Margin(name, config["temperature"], config["offset"])
    if kind is losses.CategoricalHinge:
        return Margin(name, 0.0, config["min_margin"])
    if kind is losses.HingeMargin:
        return Margin(name, 0.0, config["min_margin"] / 2, one_output=True)
    return None


def scored_graph(objective: Objective, traced: Graph, name: str) -> tuple[Graph, int]:
    """The part of a model whose outputs the loss reads, and how many they are."""
    if isinstance(objective, AbsoluteError):
        shapes = [output.shape[1:] for output in keras.tree.flatten(traced.outputs)]
        if any(None in shape for shape in shapes):
            raise ValueError(
                f"A mean error needs outputs of known size, but those of {name!r} are {shapes}."
            )
        return traced, sum(map(math.prod, shapes))
    outputs = classifier.output_count(traced, name)
    if objective.one_output and outputs > 1:
        raise ValueError(
            f"This {objective.name} loss is for one output, but model {name!r} has {outputs}. "
            "Use 'crossentropy' or 'categorical_hinge'."
        )
    return classifier.logits_graph(traced, outputs), outputs


def proven_slope(
    objective: Objective, traced: Graph, gains: dict[Call, Gain], outputs: int
) -> float:
    """Λ: a bound on the constant of x ↦ loss(f(x), y), over all labels y."""
    if len(keras.tree.flatten(traced.outputs)) > 1:
        return bounds.bound_of(traced, gains).value * objective.slope(outputs) * _ROUNDED_UP
    split = classifier.Split.of(traced, gains)
    head = objective.head_slope(split, outputs)
    return head and bounds.bound_of(split.body, gains).value * split.scale * head * _ROUNDED_UP
