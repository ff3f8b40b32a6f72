"""A loss on the very radii that `certify` proves."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, internals, replicas
from deel_style_lip.core.layer import serializable
from deel_style_lip.linalg import scores
from deel_style_lip.losses.base import LipschitzLoss
from deel_style_lip.program import heads, walk
from deel_style_lip.user_io import arguments


@serializable
class RadiusLoss(LipschitzLoss):
    """Trains for certified accuracy at the radius `epsilon`, with one output or one per class.

    With rⱼ = (z_y − zⱼ)/(L‖w_y − wⱼ‖) the signed radius against rival j, it is T(1 − e^(−γc))/γ,
    where c = log(1 + Σⱼ exp((`epsilon` − rⱼ)/T)). The class vectors w are those of the model's last
    dense layer; without one they are orthonormal, as for `certify`. Outside `compile`, as in a loop
    of your own, name the model with `for_model`.

    Args:
        epsilon: the radius that you care about, in the units of the model's input.
        temperature: T, how far around `epsilon` a point still counts; by default a quarter of it.
        gamma: how fast the loss gives up on points that it cannot certify; 0 for never. For each
            sample, γ is this times the batch's accuracy on its class. So it rises as the model
            learns, and no class is ever given up whole.
        lip_const: L, the constant of the model before that last layer.
        multi_label: whether each output is a yes or a no of its own. The loss is then the mean of
            that for one output.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    >>> loss = RadiusLoss(1.0, temperature=2, gamma=0).for_model(model)
    >>> round(float(loss([1], [[1.0]])), 4)
    1.3863
    """

    def __init__(
        self,
        epsilon: float,
        *,
        temperature: float | None = None,
        gamma: float = 0.3,
        lip_const: float = 1.0,
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.multiclass = not multi_label
        self._parameter("epsilon", epsilon, zero=True)
        if temperature is None:
            temperature = arguments.positive_number("epsilon", epsilon) / 4
        self._parameter("temperature", temperature)
        self._parameter("gamma", gamma, zero=True)
        self._parameter("lip_const", lip_const)
        self._kernel: Callable[[], Tensor | None] | None = None

    def for_model(self, model: keras.Layer, output: int = 0) -> "RadiusLoss":
        """A loss with the same variables, which reads the class vectors of this model's output."""

        @functools.cache
        def head() -> heads.DenseHead | None:
            graph = walk.trace(model)  # only now, since the model may not have been built before
            return heads.dense_head(graph.calls, keras.tree.flatten(graph.outputs)[output])

        bound: Any = object.__new__(type(self))  # Keras's own copy goes through a file
        vars(bound).update(vars(self))
        bound._kernel = lambda: (found := head()) and found.kernel()
        return bound

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        return self.among(None, truth, logits)

    def among(self, counted: Tensor | None, truth: Tensor, logits: Tensor) -> Tensor:
        kernel, counted = self._class_vectors(), 1 if counted is None else counted
        if self.multiclass:
            distances = scores.class_distances(truth, kernel)
            truth, logits = scores.as_classes(truth, logits)
            return self._of_choices(truth, logits, distances, truth * counted)
        lengths = (
            1.0 if kernel is None else scores.class_lengths(ops.cast(kernel, logits.dtype))[:, None]
        )
        truth, logits = ops.stack([1 - truth, truth], axis=-1), scores.per_class(logits[..., None])
        return ops.mean(self._of_choices(truth, logits, lengths, truth), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({} if self.multiclass else {"multi_label": True})

    def _of_choices(self, truth: Tensor, logits: Tensor, distances: Any, members: Tensor) -> Tensor:
        """The loss of each choice along the last axis. `members` is the truth that has a label."""
        radii = (scores.own(truth, logits)[..., None] - logits) / (
            self._value("lip_const") * distances
        )
        temperature = self._value("temperature")
        # The true class's own entry is the 1 inside the logarithm.
        costs = ops.logsumexp((1 - truth) * (self._value("epsilon") - radii) / temperature, axis=-1)
        gamma = ops.maximum(self._value("gamma") * _class_accuracy(members, logits), 1e-9)
        return -temperature * ops.expm1(-gamma * costs) / gamma

    @backend.without_autograph
    def _class_vectors(self) -> Tensor | None:
        """This package's models call `for_model` in `compile`. A plain Keras model cannot."""
        if self._kernel is not None:
            return self._kernel()
        model = internals.running_model()
        if model is not None and (output := heads.output_of(model, model.loss, self)) is not None:
            return self.for_model(model, output)._class_vectors()
        warnings.warn(
            "This RadiusLoss is for no one output of a model, so it takes the class vectors as "
            "orthonormal. Use `RadiusLoss(...).for_model(model)`, or one loss for each output.",
            stacklevel=2,
        )
        return None


def _class_accuracy(truth: Tensor, logits: Tensor) -> Tensor:
    """For each sample, the share of its class that the whole batch gets right."""
    right = ops.cast(scores.lead(truth, logits) > 0, truth.dtype)
    counts = ops.stack([ops.sum(truth * right[..., None], axis=0), ops.sum(truth, axis=0)])
    hits, sizes = ops.unstack(replicas.total(counts))
    return scores.own(truth, hits / ops.maximum(sizes, 1))
