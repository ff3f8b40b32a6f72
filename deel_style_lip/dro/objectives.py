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
from deel_style_lip.certificates.head import Head
from deel_style_lip.linalg import norms, scores
from deel_style_lip.program.steps import Program

_MOST_SIGNED_OUTPUTS = 12  # up to here, every sign of an absolute error is tried
_ROUNDED_UP = 1 + 2.0**-48


@dataclasses.dataclass(frozen=True)
class Margin:
    """T·softplus((`offset` − the true class's lead)/T), with its rivals joined by a soft maximum.

    That is cross-entropy at T = 1 with no offset, and a hinge at T = 0. Its gradient in the logits
    is a mix of 0 and the vectors e_j − e_y, and tends to each of them.

    Attributes:
        outputs: `"one"` or `"several"`, if the loss means something else on the other.
        takes: `"logits"` or `"probabilities"`. With `"either"`, it is always that of the logits.
        zero_rival: whether 0 is one more rival, as in Keras's categorical hinge.
        signs: whether a label may be −1.
    """

    name: str
    temperature: float
    offset: float
    outputs: str = "any"
    takes: str = "logits"
    zero_rival: bool = False
    signs: bool = True

    @property
    def is_linear_in_labels(self) -> bool:
        """Whether the loss under a soft label is that label's mix of the losses under hard ones."""
        return self.temperature > 0 and self.offset == 0

    def table(self, logits: Tensor) -> Tensor:
        """The loss that each sample would have under each label."""
        z, t = scores.per_class(logits), self.temperature
        top = ops.one_hot(ops.argmax(z, axis=-1), z.shape[1], dtype=z.dtype)
        best = ops.max(z, axis=-1, keepdims=True)
        if t == 0:
            second = ops.max(scores.rivals(top, z), axis=-1, keepdims=True)
            rival = ops.where(top > 0, second, best)
            return ops.relu(self.offset - z + (ops.relu(rival) if self.zero_rival else rival))
        z = (z - best) / t
        second = ops.logsumexp(scores.rivals(top, z), axis=-1, keepdims=True)
        whole = ops.logsumexp(z, axis=-1, keepdims=True)
        # A class that is not on top holds at most half of the whole, so nothing cancels.
        others = whole + ops.log1p(-ops.exp(scores.rivals(top, z) - whole))
        return t * ops.softplus(self.offset / t - z + ops.where(top > 0, second, others))

    def slope(self, outputs: int) -> float:
        """The constant in the logits."""
        return math.sqrt(min(outputs, 2))

    def head_slope(self, head: Head, outputs: int) -> float:
        """The constant in the input of the head."""
        widest = head.widest_distance(outputs)
        if self.zero_rival and head.matrix is not None:
            return max(widest, norms.proven_norm(head.matrix.T[:, None]))
        return widest


@dataclasses.dataclass(frozen=True)
class AbsoluteError:
    """The mean of |f − y| over the outputs. It is also the distance between two targets."""

    name: str = "absolute error"
    by_output: bool = False  # whether it adds up the means of several outputs, as Keras does

    def slope(self, outputs: int) -> float:
        return 1 / math.sqrt(outputs)

    def head_slope(self, head: Head, outputs: int) -> float:
        if head.matrix is None:
            return self.slope(outputs)
        matrix = head.matrix
        if matrix.shape[1] != outputs or outputs > _MOST_SIGNED_OUTPUTS:
            return norms.proven_norm(matrix) * self.slope(outputs)
        signs = np.array(list(itertools.product((1.0, -1.0), repeat=outputs)))
        longest = np.einsum("si,ij,sj->s", signs, matrix.T @ matrix, signs).max()
        return math.sqrt(longest) / outputs * (1 + matrix.size * outputs * 2.0**-50)


Objective = Margin | AbsoluteError

_CROSS_ENTROPY = Margin("cross-entropy", 1.0, 0.0, takes="either")
_HINGE = Margin("hinge", 0.0, 1.0, takes="either")
_CATEGORICAL = Margin("cross-entropy", 1.0, 0.0, "several", "probabilities", signs=False)
_OUR_NAMES: dict[str, Objective] = {
    "crossentropy": _CROSS_ENTROPY,
    "hinge": _HINGE,
    "absoluteerror": AbsoluteError(),
}
_KERAS_NAMES: dict[str, Objective] = {
    "categoricalcrossentropy": _CATEGORICAL,
    "sparsecategoricalcrossentropy": _CATEGORICAL,
    "binarycrossentropy": dataclasses.replace(_CATEGORICAL, outputs="one"),
    "hinge": Margin("hinge", 0.0, 1.0, "one"),
    "categoricalhinge": Margin("hinge", 0.0, 1.0, "several", zero_rival=True, signs=False),
    "meanabsoluteerror": AbsoluteError(by_output=True),
    "mae": AbsoluteError(by_output=True),
}
# The options of a loss that are understood only at these values. An unknown one is refused.
_PLAIN: dict[str, list[Any]] = {"label_smoothing": [0], "ignore_class": [None], "axis": [-1, 1]}
_PLAIN["reduction"] = ["sum_over_batch_size", "mean"]
_UNDERSTOOD = ("name", "dtype", "from_logits", "tau", "temperature", "offset", "min_margin")


def objective_of(loss: Any, compiled: bool = False) -> Objective:
    """Reads a name, a Keras loss or one of ours. A subclass is not taken for its parent.

    With `compiled`, a name means what it does to Keras's `compile`.
    """
    kind, config = type(loss), loss.get_config() if isinstance(loss, keras.Loss) else {}
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", kind.__name__)
    if isinstance(loss, str) or getattr(keras.losses, name, None) in (kind, loss):
        ours = _OUR_NAMES if isinstance(loss, str) and not compiled else {}
        found = {**_KERAS_NAMES, **ours}.get(name.lower().replace("_", "").replace("-", ""))
    else:
        found = _ours(kind, config)
    changed = [k for k, v in config.items() if k not in _UNDERSTOOD and v not in _PLAIN.get(k, [])]
    if found is None or changed:
        raise ValueError(
            f"No Lipschitz constant is known for the loss {name!r}"
            f"{f' with this `{changed[0]}`' if found else ''}. Use a cross-entropy, a hinge or an "
            "absolute error. A squared error has no constant, and a KR term couples the samples."
        )
    if isinstance(found, Margin) and config.get("from_logits"):
        return dataclasses.replace(found, takes="logits")
    return found


def _ours(kind: type, config: dict[str, Any]) -> Margin | None:
    name = kind.__name__
    if kind in (losses.TauCategoricalCrossentropy, losses.TauSparseCategoricalCrossentropy):
        return Margin(name, 1 / config["tau"], 0.0, "several")
    if kind is losses.TauBinaryCrossentropy:
        return Margin(name, 1 / config["tau"], 0.0, "one")
    if kind is losses.OffsetCrossentropy:
        return Margin(name, config["temperature"], config["offset"])
    if kind is losses.CategoricalHinge:
        return Margin(name, 0.0, config["min_margin"], "several")
    if kind is losses.HingeMargin:
        return Margin(name, 0.0, config["min_margin"] / 2, "one")
    return None


def scored_program(objective: Objective, program: Program) -> tuple[Program, int]:
    """The part of a model whose outputs the loss reads, and how many they are.

    The constant is that of the loss on those outputs, so that must be what Keras computes.
    """
    name = program.name
    if isinstance(objective, AbsoluteError):
        shapes: Any = [output.shape[1:] for output in program.outputs]
        if any(None in shape for shape in shapes):
            raise ValueError(
                f"A mean error needs outputs of known size, but those of {name!r} are {shapes}."
            )
        if objective.by_output and len(shapes) > 1:
            raise ValueError(
                f"Keras adds up the mean errors of the {len(shapes)} outputs of {name!r}. Use "
                "'absolute_error', which is their mean as one vector."
            )
        return program, sum(map(math.prod, shapes))
    outputs, (logits, squashing) = classifier.output_count(program), classifier.logits_of(program)
    fitting = "softmax" if outputs > 1 else "sigmoid"
    if objective.outputs == ("one" if outputs > 1 else "several"):
        raise ValueError(
            f"This {objective.name} loss is for {objective.outputs} output(s), but model {name!r} "
            f"has {outputs}. Use 'crossentropy'; or 'hinge' for one output, and "
            "'categorical_hinge' for several."
        )
    if objective.takes == "probabilities" and squashing != fitting:
        raise ValueError(
            f"This cross-entropy takes probabilities, but model {name!r} does not end in a "
            f"{fitting}. End it with one, or with logits and pass `from_logits=True` to the loss."
        )
    if source := classifier.probabilities_in(program if objective.takes == "logits" else logits):
        raise ValueError(
            f"This loss takes logits, but model {name!r} ends in {source.call.name!r}."
        )
    return logits, outputs


def proven_slope(
    objective: Objective, program: Program, constants: bounds.Constants, outputs: int
) -> float:
    """Λ: a bound on the constant of x ↦ loss(f(x), y), over all labels y."""
    if len(program.outputs) > 1:
        return bounds.of_outputs(program, constants.bounds) * objective.slope(outputs) * _ROUNDED_UP
    head = Head.of(program, constants.chains)
    slope = objective.head_slope(head, outputs)
    return slope and constants.bounds[head.features] * slope * _ROUNDED_UP
