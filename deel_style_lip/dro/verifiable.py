"""Training a model so that `verify` can prove its predictions."""

import math
from typing import Any

import keras
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.core.layer import serializable
from deel_style_lip.data import labels
from deel_style_lip.dro import objectives
from deel_style_lip.dro.terms import Terms
from deel_style_lip.dro.wrapper import PenalizedModel
from deel_style_lip.linalg import scores
from deel_style_lip.training.adversary import attacked
from deel_style_lip.user_io import arguments


@serializable
class VerifiableModel(PenalizedModel):
    """Wraps a classifier so that `fit` trains it for `verify`. The two share their weights.

    Compile it with a cross-entropy or a hinge. In training, that loss sees the logits at an attack
    of radius `epsilon`, with `strength`·`epsilon`·L·‖w_y − wⱼ‖ added to that of each rival j. Here
    L is the product of the norms before the last dense layer, by power iteration, and w are that
    layer's class vectors. Metrics, and the loss outside training, are those of the clean inputs.

    Args:
        model: any that `certify` accepts, of stock layers or ours. It may be trained already.
        epsilon: the radius of the attack. It pays to take a third more than you will verify.
        strength: from 0, which is adversarial training, towards 1, which is as hard as `certify`.
        steps: those of the attack.
        norm, input_range: as for `verify`.
        augmentation: a layer to apply to each training batch before the attack.
        iterations, name: as for `RobustModel`.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, activation="softmax")])
    >>> trainer = VerifiableModel(model, epsilon=0.1)
    >>> trainer.compile("adam", "sparse_categorical_crossentropy")
    >>> list(trainer.fit(np.eye(2), np.arange(2), verbose=0).history)
    ['loss']
    """

    def __init__(
        self,
        model: keras.Layer,
        epsilon: float,
        strength: float = 0.1,
        *,
        steps: int = 2,
        norm: str = "l2",
        input_range: tuple[float, float] | None = None,
        augmentation: keras.Layer | None = None,
        iterations: int = 3,
        name: str | None = None,
    ) -> None:
        super().__init__(model, "pairwise", iterations, name)
        self.epsilon = arguments.positive_number("epsilon", epsilon)
        self.strength = arguments.positive_number("strength", strength, zero=True)
        self.steps = arguments.positive_integer("steps", steps)
        self.norm = arguments.one_of("norm", norm, ("l2", "linf"))
        self.input_range = arguments.value_range("input_range", input_range)
        self.augmentation = augmentation
        if len(self.inputs) > 1 or (self.norm == "linf" and None in self.inputs[0].shape[1:]):
            raise ValueError("A VerifiableModel takes one input, which for L∞ has a known size.")

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if training:
            (inputs,) = keras.tree.flatten(x)
            y_pred = self._worst_outputs(ops.cast(inputs, self.inputs[0].dtype), y)
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def get_config(self) -> dict[str, Any]:
        settings = ("epsilon", "strength", "steps", "norm", "input_range")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in settings},
            "augmentation": keras.saving.serialize_keras_object(self.augmentation),
        }

    def _worst_outputs(self, x: Tensor, y: Any) -> Tensor:
        terms = self._terms
        marks = labels.decode(y, terms.outputs, exclusive=True)[0]

        def logits_at(point: Tensor, training: bool) -> tuple[Tensor, Tensor]:
            logits = terms.logits(self(point, training=training))
            return ops.cast(marks, logits.dtype), logits

        def rivalry(point: Tensor) -> Tensor:
            """Its gradient points where that of cross-entropy does, but never vanishes."""
            truth, logits = scores.as_classes(*logits_at(point, False))
            return ops.logsumexp(scores.rivals(truth, logits), axis=-1) - scores.own(truth, logits)

        if self.augmentation is not None:
            x = self.augmentation(x, training=True)
        x = attacked(rivalry, x, self.epsilon, self.steps, self.norm, self.input_range)
        truth, logits = logits_at(x, True)
        body, kernel, vectors = terms.body(list(self._vectors), self.iterations)
        self._keep(vectors)
        # A change in every entry at once is a long one in L2, but seldom in the steepest direction.
        length = math.prod(self.inputs[0].shape[1:]) ** 0.25 if self.norm == "linf" else 1
        offsets = ops.cast(body, logits.dtype) * scores.class_distances(truth, kernel)
        signs = 1 - truth if terms.outputs > 1 else 1 - 2 * truth
        return terms.outputs_of(logits + self.strength * self.epsilon * length * offsets * signs)

    def _terms_for(self, loss: Any) -> Terms:
        terms = Terms(self.model, loss, "pairwise", math.inf, None)
        if not isinstance(terms.objective, objectives.Margin):
            raise ValueError("A VerifiableModel is a classifier: use a cross-entropy or a hinge.")
        return terms
