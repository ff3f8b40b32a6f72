"""The base of every layer with a kernel: an operator joined to a parametrization."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core import holding, parametrizations
from deel_style_lip.core.layer import scaled
from deel_style_lip.core.operators import Dense, Operator, in_layout
from deel_style_lip.linalg import power_iteration
from deel_style_lip.program.primitive_layer import PrimitiveLayer
from deel_style_lip.program.primitives import piecewise
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.primitives.base import Primitive

_SAFETY = (4, 32)  # the least and the largest factor on the measured uncertainty of a kernel
_SERIALIZERS = {
    "kernel_initializer": keras.initializers,
    "bias_initializer": keras.initializers,
    "kernel_regularizer": keras.regularizers,
    "bias_regularizer": keras.regularizers,
    "kernel_constraint": keras.constraints,
    "bias_constraint": keras.constraints,
}


class KernelLayer(PrimitiveLayer):
    """activation(operator(inputs, effective kernel) + bias).

    Its weights are `[kernel, bias]`, then any that the parametrization adds. They are free:
    whatever is put there, the layer applies `effective_kernel()`. The keywords are those of
    `keras.layers.Dense`; `activation` may also be a layer, such as `GroupSort2()`.
    """

    has_kernel = True
    is_linear = True  # whether it is the operator and the bias alone

    def __init__(
        self,
        operator: Operator,
        parametrization: parametrizations.Parametrization,
        *,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(activation, type):
            name = activation.__name__
            raise TypeError(f"`activation` received the class {name}. Write `{name}()`.")
        self.operator = operator
        self.parametrization = parametrization
        self.activation = keras.activations.get(activation)
        self.use_bias = bool(use_bias)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)
        self.input_spec = operator.input_spec()
        self.supports_masking = isinstance(operator, Dense)
        for name, value in operator.config().items():  # the attributes of the stock layer
            setattr(self, name, value)

    def build(self, input_shape: Shape) -> None:
        operator, parametrization = self.operator, self.parametrization
        self.channels = self._known_channels(input_shape, operator.channel_axis)
        self.input_spec.axes = {operator.channel_axis: self.channels}
        with self._named():
            parametrization.check_input(operator, input_shape)
            free_shape = parametrization.free_shape(operator, self.channels)
        output_shape = self.forward_shape(input_shape)
        self.kernel = self._add_exact_weight(
            name="kernel",
            shape=free_shape,
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=_Retraction(operator, parametrization, self.kernel_constraint),
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=(operator.output_shape(input_shape)[operator.channel_axis],),
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )
        self.extras = [
            self._add_exact_weight(**extra)
            for extra in parametrization.extras(operator, self.channels)
        ]
        if isinstance(self.activation, keras.Layer) and not self.activation.built:
            self.activation.build(output_shape)

    def effective_kernel(self) -> Tensor:
        """The kernel that the layer applies, that its bound measures and that an export holds."""
        return self._constrained(self.kernel, *self.extras)

    def forward(self, inputs: Tensor) -> Tensor:
        with self._named():
            self.parametrization.check_input(self.operator, tuple(inputs.shape))
        held = holding.held_kernel(self)
        kernel = ops.cast(self.effective_kernel() if held is None else held, self.compute_dtype)
        function = functools.partial(self._applied, kernel)
        return in_layout(self.operator.data_format, function, ops.cast(inputs, self.compute_dtype))

    def primitives(self, input_shape: Shape) -> list[Primitive]:
        with self._named():
            self.parametrization.check_input(self.operator, input_shape)
        kernel = np.array(self.effective_kernel())
        bias = None if self.bias is None else np.array(self.bias, kernel.dtype)
        linear = Linear(self.operator.channels_last(), kernel, bias, self._uncertainty(kernel))
        return piecewise.in_layout(self.operator.data_format, input_shape, self._around(linear))

    def vanilla_export(self) -> keras.Layer:
        """A new stock layer with the effective kernel, the bias and the same activation.

        Where no one Keras layer does the job, as with circular padding, it is a small model.
        """
        if self.built and self.is_linear and self.operator.is_stock:
            return self.operator.stock_layer(
                self.effective_kernel(), self.bias, activation=self.activation, name=self.name
            )
        function = self.frozen()
        shape: list[int | None] = [None] * len(self.get_build_config()["input_shape"])
        shape[self.operator.channel_axis] = self.channels
        inputs = keras.Input(batch_shape=shape, dtype=self.kernel.dtype)
        activation = keras.activations.get(self.activation)
        return keras.Model(inputs, activation(function(inputs)), name=self.name)

    def condense(self) -> None:
        weights = [self.kernel, *self.extras]
        values = self.parametrization.condensed(self.operator, *weights)
        for weight, value in zip(weights, values, strict=True):
            if value is not weight:
                weight.assign(value)

    def forward_shape(self, input_shape: Shape) -> Shape:
        with self._named():
            return self.operator.output_shape(input_shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        shape = self.forward_shape(input_shape)
        if isinstance(self.activation, keras.Layer):  # which may change the channels
            return self.activation.compute_output_spec(keras.KerasTensor(shape)).shape
        return shape

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **self.operator.config(), "use_bias": self.use_bias}
        config["activation"] = keras.activations.serialize(self.activation)
        for name, module in _SERIALIZERS.items():
            config[name] = module.serialize(getattr(self, name))
        return config

    @property
    def _kernel_norm(self) -> float:
        return self.k_coef_lip

    @property
    def _factor(self) -> float:
        return self._kernel_norm / self.parametrization.stretch(self.operator)

    def _constrained(self, *weights: Tensor) -> Tensor:
        kernel = self.parametrization.kernel(self.operator, self.channels, *weights)
        return scaled(kernel, self._factor)

    def _uncertainty(self, kernel: np.ndarray) -> float:
        """Runtimes round the constraint differently, and a nearly singular kernel amplifies that.

        This measures it, as what a rounding of the free weights does to the map. See `Linear`.
        """
        rng, epsilon = np.random.default_rng(0), np.finfo(kernel.dtype).eps
        nudged = [
            np.array(w) * (1 + epsilon * rng.integers(-1, 2, w.shape, np.int8).astype(kernel.dtype))
            for w in (self.kernel, *self.extras)
        ]
        change = np.array(self._constrained(*map(ops.convert_to_tensor, nudged))) - kernel
        sigmas, _ = power_iteration([change.reshape(-1, change.shape[-1]) / epsilon], 5)
        roundings = 2 * float(sigmas[0])
        # One trial says the less, the more the rounding is amplified.
        return self.operator.overlap * roundings * float(np.clip(roundings, *_SAFETY))

    def _applied(self, kernel: Tensor, x: Tensor) -> Tensor:
        """The layer's function of a channels-last tensor."""
        y = self.parametrization.linear(self.operator, x, kernel, self.kernel, self._factor)
        return y if self.bias is None else ops.add(y, self.bias)

    def _around(self, linear: Linear) -> list[Primitive]:
        """`_applied` in primitives, given those of the operator and the bias."""
        return [linear]

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{type(self).__name__} {self.name!r}: {error}") from None


class SpectralLayer(KernelLayer):
    """A kernel layer under spectral normalisation and, by default, Björck orthonormalisation.

    It also takes the keywords of `parametrizations.SpectralOptions`.
    """

    def __init__(self, operator: Operator, **kwargs: Any) -> None:
        options = parametrizations.SpectralOptions.taken_from(kwargs)
        super().__init__(operator, options.parametrization(), **kwargs)
        self.options = options
        for name, value in dataclasses.asdict(options).items():
            setattr(self, name, value)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **dataclasses.asdict(self.options)}


@dataclasses.dataclass(eq=False)
class _Retraction(keras.constraints.Constraint):
    """What the optimizer does to the kernel after each step: the user's constraint, then ours."""

    operator: Operator
    parametrization: parametrizations.Parametrization
    first: Any

    def __call__(self, kernel: Tensor) -> Tensor:
        kernel = kernel if self.first is None else self.first(kernel)
        return self.operator.map_matrices(self.parametrization.retract, kernel)
