"""The base of every layer with a known constant, and `Gain`, in which a layer declares it."""

import abc
import dataclasses
import re
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor, internals, tracing
from deel_style_lip.user_io import arguments

PACKAGE = "deel_style_lip"  # the prefix of our class names in saved files


def serializable[Class: type](cls: Class) -> Class:
    """Lets Keras load the class from a saved file."""
    return keras.saving.register_keras_serializable(PACKAGE)(cls)


@dataclasses.dataclass(frozen=True)
class Gain:
    """By how much one operation can stretch distances, and how much it can round.

    Attributes:
        constant: a proven upper bound on its L2 Lipschitz constant, in each of its inputs.
        roundings: how many floating-point roundings one output entry goes through, at most,
            weighted up if a partial result can exceed `constant` times the input. 0 says that it
            only moves or selects values. By default it is as many as the input has entries.
        stacks: whether it sets its inputs side by side, so that their changes add in squares.
        matrix: for x ↦ x @ matrix + bias, the matrix. A last layer that has one gets
            pairwise radii.
        weights: a factor on `constant` for each input, where they differ.
        broadcasts: whether `constant` holds only while the inputs' unknown sizes are equal.
        offset: the size, for each output entry, of a constant that is added inside and may cancel.
            Its rounding does not cancel with it.
        keeps_norm: whether the output's norm is `constant` times the input's, so that a
            certificate need not measure both.
    """

    constant: float
    roundings: int | None = None
    stacks: bool = False
    matrix: np.ndarray | None = None
    weights: tuple[float, ...] = ()
    broadcasts: bool = False
    offset: float = 0.0
    keeps_norm: bool = False

    def of(self, sizes: list[Any]) -> Any:
        """How far the output can move when the inputs move by `sizes`: floats or tensors."""
        if self.weights:
            sizes = [weight * size for weight, size in zip(self.weights, sizes, strict=True)]
        if self.stacks and len(sizes) > 1:
            return self.constant * sum(size * size for size in sizes) ** 0.5
        return self.constant * sum(sizes[1:], sizes[0])


def rounded_up(factor: float) -> float:
    """A bound on a factor that is rounded to float32 before it is applied."""
    return factor * (1 + 2.0**-22)


class LipschitzLayer(keras.Layer, metaclass=abc.ABCMeta):
    """A layer with a known constant. Subclasses write `forward` and `gain`, never `call`.

    Args:
        k_coef_lip: the Lipschitz constant that the layer keeps.
        **kwargs: the usual arguments of a Keras layer.
    """

    has_kernel: ClassVar[bool] = False  # whether it has an `effective_kernel()`

    def __init__(self, *, k_coef_lip: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.k_coef_lip = arguments.positive_number("k_coef_lip", k_coef_lip)
        self.activation: Callable[[Tensor], Tensor] | None = None

    @abc.abstractmethod
    def forward(self, inputs: Tensor) -> Tensor:
        """The layer's function at inference, before its activation."""

    @abc.abstractmethod
    def gain(self, input_shape: Shape) -> Gain:
        """A proven bound on `forward` with the present weights."""

    def target(self, constants: list[float]) -> tuple[float, float]:
        """What `forward` keeps under any weights, after inputs that have these constants.

        Returns the constant of the whole output, and that of each entry alone.
        """
        return (self.k_coef_lip * sum(constants),) * 2

    def forward_in_training(self, inputs: Tensor) -> Tensor:
        """What replaces `forward` under `training=True`. No bound covers it."""
        return self.forward(inputs)

    @property
    def differs_in_training(self) -> bool:
        """Whether the layer has a `forward_in_training` of its own."""
        return type(self).forward_in_training is not LipschitzLayer.forward_in_training

    def forward_shape(self, input_shape: Shape) -> Shape:
        """The shape that `forward` returns."""
        return tuple(self.compute_output_shape(input_shape))

    def frozen(self) -> Callable[[Tensor], Tensor]:
        """`forward` in stock Keras layers and ops, for symbolic and real tensors alike.

        A layer with weights must override this, to return something that holds a copy of them.
        """
        return self.forward

    def condense(self) -> None:
        """Overwrites the free weights with the constrained ones.

        The function stays the same, to the tolerance of the constraint.
        """

    def call(self, inputs: Tensor, training: bool | None = False) -> Tensor:
        # Any graph but that of a training step may be exported later.
        with tracing.custom_ops(training is True or tracing.custom_ops_allowed()):
            outputs = self.forward_in_training(inputs) if training else self.forward(inputs)
        return outputs if self.activation is None else self.activation(outputs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "k_coef_lip": self.k_coef_lip}

    def _add_exact_weight(self, **kwargs: Any) -> keras.Variable:
        """A weight on which the constant rests, so that it is float32 or more under any policy."""
        dtype = backend.at_least_float32(self.variable_dtype)
        return self.add_weight(**kwargs, dtype=dtype, autocast=False)

    def _known_channels(self, input_shape: Shape, axis: int, multiple: int = 1) -> int:
        channels = input_shape[axis] if len(input_shape) > 1 else None
        if not channels or channels % multiple:
            wanted = f"channel count divisible by {multiple}" if channels else "known channel count"
            raise ValueError(
                f"{type(self).__name__} needs a {wanted}, but layer {self.name!r} received "
                f"{channels} channels, on axis {axis} of shape {tuple(input_shape)}. Change the "
                "width of the layer before it."
            )
        return channels


def graph_name(name: str) -> str:
    """A layer's name as a TensorFlow graph takes it. Keras itself takes any.

    >>> graph_name("dense_1"), graph_name("<my layer>")
    ('dense_1', '.my_layer_')
    """
    return re.sub(r"^[_-]", ".", re.sub(r"[^A-Za-z0-9_.-]", "_", name))


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


class ScaledContainer:
    """Mixin: a model multiplies its outputs by `k_coef_lip`."""

    k_coef_lip: float

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        outputs = super().call(inputs, training=training, mask=mask)  # type: ignore[misc]
        return keras.tree.map_structure(lambda y: scaled(y, self.k_coef_lip), outputs)


def condense(model: keras.Layer) -> None:
    """Condenses each of our layers inside the model, at any depth."""
    for layer in internals.all_layers(model):
        if isinstance(layer, LipschitzLayer) and layer.built:
            layer.condense()
