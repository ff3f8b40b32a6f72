"""Adversarial training, the paper's baseline. It proves nothing."""

from typing import Any

import keras
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.core.layer import serializable
from deel_style_lip.training import containers
from deel_style_lip.training.adversary import attacked
from deel_style_lip.user_io import arguments


@serializable
class AdversarialSequential(containers.Sequential):
    """A `Sequential` that trains on the result of an L2 PGD attack on each batch (Madry et al.).

    Its metrics, and its loss outside training, are those of the clean inputs.

    Args:
        layers, name, k_coef_lip, **kwargs: as for `Sequential`.
        epsilon: the radius of the attack.
        steps: how many it takes, each of 2.5·`epsilon`/`steps`.
    """

    def __init__(self, *args: Any, epsilon: float = 1.0, steps: int = 5, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._aim(epsilon, steps)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if training:
            y_pred = self(self._attacked(x, y), training=True)
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "epsilon": self.epsilon, "steps": self.steps}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        model: Any = super().from_config(config, custom_objects)
        model._aim(config["epsilon"], config["steps"])
        return model

    def _aim(self, epsilon: float, steps: int) -> None:
        self.epsilon = arguments.positive_number("epsilon", epsilon)
        self.steps = arguments.positive_integer("steps", steps)

    def _attacked(self, x: Tensor, y: Tensor) -> Tensor:
        x, loss = ops.cast(x, self.inputs[0].dtype), keras.losses.get(self.loss)
        return attacked(lambda p: loss(y, self(p, training=False)), x, self.epsilon, self.steps)
