"""A recurrent layer whose constant does not grow with the length of the sequence."""

import dataclasses
import inspect
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip.backend import Shape, Tensor, tracing
from deel_style_lip.core import holding
from deel_style_lip.core.layer import Gain, scaled, serializable
from deel_style_lip.layers.dense import SpectralDense
from deel_style_lip.layers.sorting import GroupSort2
from deel_style_lip.program import classes
from deel_style_lip.program.primitive_layer import PrimitiveLayer
from deel_style_lip.program.primitives import smooth
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.primitives.base import NoBound, Primitive
from deel_style_lip.program.primitives.piecewise import Clip, Sort
from deel_style_lip.program.primitives.recurrent import LipschitzScan, Recurrence
from deel_style_lip.program.walk import Call
from deel_style_lip.user_io import arguments

_ACTIVATIONS = {
    "group_sort2": Sort(2),
    "relu": Clip(ops.relu, low=0.0),
    "tanh": smooth.FUNCTIONS["tanh"],
}
_NORM = 1 - 2.0**-18  # of the kernel. Rounding must not lift it above 1, since each step applies it
_INPUT_SHARE = (
    0.2  # of the input's block of the first kernel, beside an orthogonal block for the state
)


@serializable
class LipschitzRNNCell(keras.Layer):
    """One step of `LipschitzRNN`: [h; y] = activation([h; x] @ Q + bias), with Q orthonormal.

    Call it as `y, [h] = cell(x, [h])`. It derives Q in each call, so `LipschitzRNN` is faster than
    `keras.layers.RNN` around it, and only the former can be certified.

    Args:
        units: the size of the state h. It must be even for `"group_sort2"`.
        outputs: the size of y, likewise. With 0, the output is the new state.
        activation: `"group_sort2"`, `"relu"` or `"tanh"`.
        use_bias: whether to add a bias.
        k_coef_lip: a factor on x.
        **kwargs: the usual arguments of a layer.

    >>> y, (h,) = LipschitzRNNCell(4, outputs=2)(ops.array([[3.0]]), [ops.ones((1, 4)) * 2])
    >>> round(float(ops.norm(ops.concatenate([h[0], y[0]]))), 3)
    5.0
    """

    def __init__(
        self,
        units: int,
        outputs: int = 0,
        activation: Any = "group_sort2",
        use_bias: bool = True,
        *,
        k_coef_lip: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = self.state_size = arguments.positive_integer("units", units)
        self.outputs = arguments.positive_integer("outputs", outputs, least=0)
        self.output_size = self.outputs or self.units
        self.k_coef_lip = arguments.positive_number("k_coef_lip", k_coef_lip)
        is_sort = isinstance(activation, GroupSort2) and activation.k_coef_lip == 1
        self.activation = arguments.one_of(
            "activation", "group_sort2" if is_sort else activation, list(_ACTIVATIONS)
        )
        if self.activation == "group_sort2" and (self.units % 2 or self.outputs % 2):
            raise ValueError(
                f"Pairs need even sizes, but received {units} units and {outputs} outputs."
            )
        self.dense = SpectralDense(
            self.units + self.outputs,
            use_bias=use_bias,
            k_coef_lip=_NORM,
            kernel_initializer="orthogonal",
            dtype=self.dtype_policy,
            name="dense",
        )

    def build(self, input_shape: Shape) -> None:
        if not (features := input_shape[-1]):
            raise ValueError(
                f"Layer {self.name!r} needs a known number of features, but received {input_shape}."
            )
        self.dense.build((None, self.units + features))
        # It starts by keeping most of its state, so that gradients reach far back.
        units, draw = self.units, keras.initializers.Orthogonal(seed=None)
        kernel = _INPUT_SHARE * np.array(draw(self.dense.kernel.shape), np.float64)
        kernel[:units, :units] = np.array(keras.initializers.Orthogonal()((units, units)))
        left, _, right = np.linalg.svd(kernel, full_matrices=False)
        self.dense.kernel.assign(left @ right)

    def call(
        self, inputs: Tensor, states: Any, training: bool | None = False
    ) -> tuple[Tensor, Any]:
        (state,) = keras.tree.flatten(states)
        joined = ops.concatenate(
            [ops.cast(state, inputs.dtype), scaled(inputs, self.k_coef_lip)], axis=1
        )
        both = self.activate(self.dense(joined, training=training))
        state = both[:, : self.units]
        return both[:, self.units :] if self.outputs else state, keras.tree.pack_sequence_as(
            states, [state]
        )

    def activate(self, x: Tensor) -> Tensor:
        primitive = _ACTIVATIONS[self.activation]
        return primitive.exactly(x) if isinstance(primitive, Sort) else primitive.apply(x)

    def get_config(self) -> dict[str, Any]:
        names = ("units", "outputs", "activation", "k_coef_lip")
        own = {name: getattr(self, name) for name in names}
        return {**super().get_config(), **own, "use_bias": self.dense.use_bias}


@serializable
class LipschitzRNN(PrimitiveLayer):
    """A recurrent layer that is `k_coef_lip`-Lipschitz in the whole sequence, at any length.

    Each step computes [hₜ; yₜ] = activation([hₜ₋₁; xₜ] @ Q + bias), with Q orthonormal. The output
    is the last state or, with `return_sequences`, every yₜ. Unlike in a `SimpleRNN`, those are not
    the states: one change can stay in the state for ever, so that all the states together have no
    constant.

    Call it as any of Keras's, with `initial_state` and `mask`. `keras.layers.Bidirectional` can
    wrap it. A masked step keeps the state and gives zeros.

    Args:
        units: the size of the state, and of each output. It must be even for `"group_sort2"`.
        activation: `"group_sort2"`, which keeps the norm of gradients; `"relu"`; or `"tanh"`.
        use_bias: whether to add a bias.
        return_sequences: whether to return an output for each step. It widens the kernel.
        return_state: whether to also return the last state.
        go_backwards: whether to read the sequence from its end. The outputs are in that order.
        **kwargs: `k_coef_lip`, a factor on the input, and the usual arguments of a layer.

    Shapes: `(batch, steps, features)` to `(batch, units)` or `(batch, steps, units)`.

    >>> tuple(LipschitzRNN(8, return_sequences=True)(ops.ones((2, 5, 3))).shape)
    (2, 5, 8)
    """

    stateful = False  # read by `Bidirectional`

    def __init__(
        self,
        units: int,
        activation: Any = "group_sort2",
        use_bias: bool = True,
        *,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.return_sequences, self.return_state = bool(return_sequences), bool(return_state)
        self.go_backwards, self.supports_masking = bool(go_backwards), True
        self.cell = LipschitzRNNCell(
            units,
            units if return_sequences else 0,
            activation,
            use_bias,
            k_coef_lip=self.k_coef_lip,
            dtype=self.dtype_policy,
            name="cell",
        )
        self.units = self.cell.units

    def build(self, sequences_shape: Shape, initial_state_shape: Any = None) -> None:
        if len(sequences_shape) != 3:
            raise ValueError(
                f"Layer {self.name!r} takes (batch, steps, features), but received "
                f"{tuple(sequences_shape)}."
            )
        self.cell.build((None, sequences_shape[2]))

    def call(  # type: ignore[override]
        self,
        sequences: Tensor,
        initial_state: Any = None,
        mask: Any = None,
        training: bool | None = False,
        sequences_mask: Any = None,
    ) -> Any:
        # Beside a state, Keras passes the mask of the sequences under this other name.
        mask = sequences_mask if mask is None else mask
        with tracing.custom_ops(training is True or tracing.custom_ops_allowed()):
            return self.forward(sequences, initial_state, mask)

    def forward(self, inputs: Tensor, initial_state: Any = None, mask: Any = None) -> Any:
        dense, dtype = self.cell.dense, self.compute_dtype
        held = holding.held_kernel(dense)
        kernel = ops.cast(dense.effective_kernel() if held is None else held, dtype)
        bias = None if dense.bias is None else ops.cast(dense.bias, dtype)
        (state,) = keras.tree.flatten(initial_state)
        state = None if state is None else ops.cast(state, dtype)
        x, mask = scaled(ops.cast(inputs, dtype), self.k_coef_lip), keras.tree.flatten(mask)[0]
        outputs = self._recurrence.run(x, state, mask, (kernel, bias), self.cell.activate)
        return tuple(outputs) if self.return_state else outputs[0]

    def primitives(self, input_shape: Any) -> list[Primitive]:
        return [self._scan(takes_state=False, takes_mask=False)]

    def primitives_of(self, call: Call) -> list[Primitive]:
        if not call.args or len(call.args) > 2:
            raise NoBound("its sequences are passed by keyword, or its mask is not")
        given = inspect.signature(self.call).bind(*call.args, **call.kwargs).arguments
        (state,), mask = keras.tree.flatten(given.get("initial_state")), given.get("mask")
        if len(call.inputs) != 1 + (state is not None) + (mask is not None):
            raise NoBound(
                "its `initial_state` or `mask` is a constant, which suits one batch size only"
            )
        return [self._scan(state is not None, mask is not None)]

    def gain(self, input_shape: Any) -> Gain:
        return Gain(self.primitives(input_shape)[0].gain(input_shape).of([1.0]))

    def target(self, constants: list[float]) -> tuple[float, float]:
        return (self.k_coef_lip * constants[0] + sum(constants[1:]),) * 2

    def compute_output_shape(self, sequences_shape: Shape, initial_state_shape: Any = None) -> Any:
        shapes = self._recurrence.shapes(tuple(sequences_shape), self.cell.dense.units)
        return tuple(shapes) if self.return_state else shapes[0]

    def compute_mask(self, _: Any, mask: Any) -> Any:
        mask = keras.tree.flatten(mask)[0] if self.return_sequences else None
        return [mask, None] if self.return_state else mask

    def get_config(self) -> dict[str, Any]:
        own = {"activation": self.cell.activation, "use_bias": self.cell.dense.use_bias}
        return {**super().get_config(), **own, **dataclasses.asdict(self._recurrence)}

    def _scan(self, takes_state: bool, takes_mask: bool) -> LipschitzScan:
        cell, dense = self.cell, self.cell.dense
        is_intact = type(cell) is LipschitzRNNCell and type(dense) is SpectralDense
        if not is_intact or classes.patched(cell) or classes.patched(dense):
            raise NoBound("its cell was replaced")
        (linear,) = dense.primitives((None, dense.channels))
        assert isinstance(linear, Linear)
        if self.compute_dtype in ("float16", "bfloat16"):  # its export, a `SimpleRNN`, rounds more
            linear = dataclasses.replace(
                linear, uncertainty=linear.uncertainty + 8 * sum(linear.kernel.shape)
            )
        activation = _ACTIVATIONS[cell.activation]
        return LipschitzScan(
            self._recurrence,
            linear,
            activation,
            takes_state,
            takes_mask,
            self.k_coef_lip,
            cell.activation,
        )

    @property
    def _recurrence(self) -> Recurrence:
        return Recurrence(self.units, self.go_backwards, self.return_sequences, self.return_state)
