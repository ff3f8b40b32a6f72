"""The base of every layer with a kernel: an operator joined to a parametrization."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import arguments, backend, parametrizations
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.contract import Gain, LipschitzLayer, scaled
from deel_style_lip.linalg import orthonormal
from deel_style_lip.operators import Operator, in_layout

_SERIALIZERS = {
    "kernel_initializer": keras.initializers,
    "bias_initializer": keras.initializers,
    "kernel_regularizer": keras.regularizers,
    "bias_regularizer": keras.regularizers,
    "kernel_constraint": keras.constraints,
    "bias_constraint": keras.constraints,
}


class KernelLayer(LipschitzLayer):
    """activation(operator(inputs, effective kernel) + bias).

    Its weights are `[kernel, bias]`, shaped as in the stock layer. `kernel` is free: whatever
    is put there, the layer applies `effective_kernel()`. The keywords are those of
    `keras.layers.Dense`; `activation` may also be a layer, such as `GroupSort2()`.
    """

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

    def build(self, input_shape: Shape) -> None:
        axis = self.operator.channel_axis
        channels = input_shape[axis]
        if not channels:
            raise ValueError(
                f"Layer {self.name!r} needs a known number of channels on axis {axis}, but "
                f"received an input of shape {input_shape}."
            )
        self.input_spec.axes = {axis: channels}
        self.kernel = self.add_weight(
            name="kernel",
            shape=self.operator.kernel_shape(channels),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=_Retraction(self.parametrization, self.kernel_constraint),
            dtype=backend.at_least_float32(self.variable_dtype),
            autocast=False,  # the constraint needs float32 under any policy
        )
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=self.kernel.shape[-1:],
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )
        if isinstance(self.activation, keras.Layer) and not self.activation.built:
            self.activation.build(self.compute_output_shape(input_shape))

    def effective_kernel(self) -> Tensor:
        """The kernel that the layer applies, that its bound measures and that an export holds."""
        constrained = _through_matrix(self.parametrization.constrain, self.kernel)
        return scaled(constrained, self.k_coef_lip / self.operator.overlap)

    def forward(self, inputs: Tensor) -> Tensor:
        kernel = ops.cast(self.effective_kernel(), self.compute_dtype)

        def affine(x: Tensor) -> Tensor:
            y = self.operator.apply(ops.cast(x, self.compute_dtype), kernel)
            return ops.add(y, self.bias) if self.use_bias else y

        return in_layout(self.operator.data_format, affine, inputs)

    def gain(self, input_shape: Shape) -> Gain:
        return self.operator.gain(ops.convert_to_numpy(self.effective_kernel()))

    def frozen(self) -> Callable[[Tensor], Tensor]:
        stock = self._stock_layer(self.operator.channels_last())
        return functools.partial(in_layout, self.operator.data_format, stock)

    def vanilla_export(self) -> keras.Layer:
        """A new stock layer with the effective kernel, the bias and the same activation."""
        return self._stock_layer(self.operator, activation=self.activation)

    def condense(self) -> None:
        self.kernel.assign(_through_matrix(self.parametrization.constrain, self.kernel))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.operator.output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **self.operator.config(), "use_bias": self.use_bias}
        config["activation"] = keras.activations.serialize(self.activation)
        for name, module in _SERIALIZERS.items():
            config[name] = module.serialize(getattr(self, name))
        return config

    def _stock_layer(self, operator: Operator, **kwargs: Any) -> keras.Layer:
        if not self.built:
            raise ValueError(f"Layer {self.name!r} has no weights yet. Call it on an input first.")
        stock = operator.stock_layer(
            use_bias=self.use_bias,
            kernel_initializer="zeros",
            dtype=self.kernel.dtype,
            name=self.name,
            **kwargs,
        )
        shape: list[int | None] = [None] * len(self.kernel.shape)
        shape[operator.channel_axis] = self.kernel.shape[-2]
        stock.build(tuple(shape))
        stock.kernel.assign(self.effective_kernel())
        if self.use_bias:
            stock.bias.assign(np.array(self.bias))  # a copy: JAX would share the buffer
        return stock


class SpectralLayer(KernelLayer):
    """A kernel layer under spectral normalisation and, by default, Björck orthonormalisation.

    Args:
        eps_bjorck: the ‖I − WᵀW‖_F at which Björck stops; `None` for spectral normalisation alone.
            A larger value lets the singular values fall further below 1, never rise above it.
        bjorck_order: the order of the Björck iteration.
        maxiter_bjorck: a cap on its steps. `None` allows as many as are useful.
        eps_spectral: with `eps_bjorck=None`, how far below 1 the largest singular value may stay.
        maxiter_spectral: the steps of power iteration.
    """

    def __init__(
        self,
        operator: Operator,
        *,
        eps_bjorck: float | None = 1e-4,
        bjorck_order: int = orthonormal.DEFAULT_ORDER,
        maxiter_bjorck: int | None = None,
        eps_spectral: float = 1e-6,
        maxiter_spectral: int = 3,
        **kwargs: Any,
    ) -> None:
        if eps_bjorck is not None:
            eps_bjorck = arguments.fraction("eps_bjorck", eps_bjorck)
        if maxiter_bjorck is not None:
            maxiter_bjorck = arguments.positive_integer("maxiter_bjorck", maxiter_bjorck)
        bjorck_order = arguments.positive_integer("bjorck_order", bjorck_order)
        eps_spectral = arguments.fraction("eps_spectral", eps_spectral)
        maxiter_spectral = arguments.positive_integer("maxiter_spectral", maxiter_spectral)

        parametrization: parametrizations.Parametrization
        if eps_bjorck is None:
            parametrization = parametrizations.Spectral(eps_spectral, maxiter_spectral)
        else:
            parametrization = parametrizations.Bjorck(
                orthonormal.BjorckIteration(
                    bjorck_order, eps_bjorck, maxiter_bjorck, maxiter_spectral
                )
            )
        super().__init__(operator, parametrization, **kwargs)
        self.eps_bjorck = eps_bjorck
        self.bjorck_order = bjorck_order
        self.maxiter_bjorck = maxiter_bjorck
        self.eps_spectral = eps_spectral
        self.maxiter_spectral = maxiter_spectral

    def get_config(self) -> dict[str, Any]:
        names = ("eps_bjorck", "bjorck_order", "maxiter_bjorck", "eps_spectral", "maxiter_spectral")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


class _Retraction(keras.constraints.Constraint):
    """What the optimizer does to the kernel after each step: the user's constraint, then ours."""

    def __init__(self, parametrization: parametrizations.Parametrization, first: Any) -> None:
        self.parametrization = parametrization
        self.first = first

    def __call__(self, kernel: Tensor) -> Tensor:
        kernel = kernel if self.first is None else self.first(kernel)
        return _through_matrix(self.parametrization.retract, kernel)


def _through_matrix(function: Callable[[Tensor], Tensor], kernel: Tensor) -> Tensor:
    """Applies `function` to the kernel seen as a matrix with one column per output channel."""
    kernel = ops.convert_to_tensor(kernel)
    return ops.reshape(function(ops.reshape(kernel, (-1, kernel.shape[-1]))), kernel.shape)
