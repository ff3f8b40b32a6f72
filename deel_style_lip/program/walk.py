"""The one walk over a model: every call of a layer or op, in order, through nested models."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras import KerasTensor, tree
from keras.backend import is_float_dtype

from deel_style_lip.backend import internals
from deel_style_lip.core.layer import LipschitzLayer, ScaledContainer
from deel_style_lip.program import classes

# The stock layers that end by applying their `activation`.
_WITH_ACTIVATION = """Dense EinsumDense Conv1D Conv2D Conv3D Conv1DTranspose Conv2DTranspose
    Conv3DTranspose DepthwiseConv1D DepthwiseConv2D SeparableConv1D SeparableConv2D"""


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One use of a layer or op. Its symbolic tensors have the shapes of this use.

    Attributes:
        name: the operation's name, after those of the models around it.
        kwargs: they include `training=True` wherever Keras would pass that under `predict`.
        bare: whether the layer's own activation is left out, as a call of its own.
    """

    name: str
    operation: keras.Operation
    args: tuple
    kwargs: dict[str, Any]
    result: Any
    bare: bool = False

    @property
    def kind(self) -> Any:
        """The operation's exact class or, for an `Activation`, its function."""
        kind = type(self.operation)
        return self.operation.activation if kind is keras.layers.Activation else kind

    @property
    def stock_name(self) -> str | None:
        return classes.stock_name(self.kind)

    @property
    def kind_name(self) -> str:
        return getattr(self.kind, "__name__", type(self.kind).__name__)

    @property
    def inputs(self) -> list[KerasTensor]:
        return list(filter(_symbolic, tree.flatten((self.args, self.kwargs))))

    @property
    def outputs(self) -> list[KerasTensor]:
        return tree.flatten(self.result)

    def with_inputs(self, values: Iterable[Any]) -> "Call":
        """The same call, with `values` in place of its inputs."""
        remaining = iter(values)
        structure = (self.args, self.kwargs)
        leaves = [next(remaining) if _symbolic(leaf) else leaf for leaf in tree.flatten(structure)]
        args, kwargs = tree.pack_sequence_as(structure, leaves)
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def bound_to(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` as a function of the inputs alone, with this call's other arguments."""

        def bound(*inputs: Any) -> Any:
            call = self.with_inputs(inputs)
            return function(*call.args, **call.kwargs)

        return bound


@dataclasses.dataclass(frozen=True)
class Graph:
    """A model as a flat list of calls. `inputs` and `outputs` keep the model's structure."""

    name: str
    inputs: Any
    calls: list[Call]
    outputs: Any


class ContainerScale(keras.layers.Rescaling):
    """Stands in a graph for the `k_coef_lip` of a model."""


class Autocast(keras.layers.Identity):
    """Stands in a graph for the cast with which Keras brings an input to a layer's dtype."""


class KeepsMask(keras.layers.Identity):
    """Stands in a graph where a `Bidirectional` gives its output the mask of its input, `like`."""

    like: Any = None


def trace(model: keras.Layer, inputs: Any = None, training: bool = False) -> Graph:
    """Lists the calls of a built model or layer, for any batch size. It changes nothing.

    `inputs` are symbolic ones, in place of those that it was built on.
    """
    inputs = declared_inputs(model) if inputs is None else inputs
    walk = _Walk(training)
    nested = classes.runs_its_graph(model)
    outputs = walk.enter("", model, inputs) if nested else walk.visit("", model, inputs)
    return Graph(model.name, inputs, leading_to(outputs, walk.calls), outputs)


def leading_to(outputs: Any, calls: list[Call]) -> list[Call]:
    """Drops the calls that the outputs do not need, such as a nested model's unused output."""
    needed, kept = set(map(id, tree.flatten(outputs))), []
    for call in reversed(calls):
        if needed.intersection(map(id, call.outputs)):
            needed.update(map(id, call.inputs))
            kept.append(call)
    return kept[::-1]


def declared_inputs(model: keras.Layer) -> Any:
    """New symbolic inputs for a built model or layer, with a free batch size."""
    if not isinstance(model, keras.Layer):
        raise TypeError(f"Expected a Keras model or layer, but received {type(model).__name__}.")
    if (functional := internals.functional_of(model)) is not None:
        declared = functional.input
    elif shape := (model.get_build_config() or {}).get("input_shape"):
        dtype = model.compute_dtype if is_float_dtype(model.compute_dtype) else None
        declared = tree.map_shape_structure(lambda s: KerasTensor(s, dtype), shape)
    else:
        raise ValueError(
            f"{model.name!r} has no input shape yet. Start it with `keras.Input(shape)`, or call "
            "it on some data first."
        )
    return tree.map_structure(
        lambda x: KerasTensor((None, *x.shape[1:]), x.dtype, name=x.name), declared
    )


def at_inference(model: keras.Layer, *inputs: Any) -> Any:
    """Calls a model or layer as `predict` would."""
    return model(tree.pack_sequence_as(declared_inputs(model), inputs), training=False)


class _Walk:
    """Follows Keras's own order, in which a `training` argument also reaches all later calls."""

    def __init__(self, training: bool | None) -> None:
        self.calls: list[Call] = []
        self._training = training

    def visit(self, prefix: str, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(prefix + operation.name, operation, args, kwargs, None)
        if isinstance(operation, keras.Layer):
            call = self._with_training(call)
        plain = kwargs.keys() <= {"training"} and args and not classes.patched(operation)
        if classes.runs_its_graph(operation) and kwargs.get("mask") is None:
            return self.enter(f"{call.name}/", operation, args[0] if args else kwargs["inputs"])
        if plain and call.stock_name == "layers.Pipeline":
            told = {"training": True} if call.kwargs.get("training") else {}
            visits = (
                functools.partial(self.visit, f"{call.name}/", step, **told)
                for step in operation.layers
            )
            return functools.reduce(lambda x, visit: visit(x), visits, args[0])
        call = self._autocast(call)
        if call.stock_name == "layers.Bidirectional" and _has_two_directions(call):
            return self._both_ways(call)
        # A wrapper of integers casts its input to them, so it stays whole and is refused.
        plain = plain and is_float_dtype(getattr(operation, "compute_dtype", "float32"))
        if (
            plain
            and type(operation) is keras.layers.Activation
            and isinstance(call.kind, keras.Layer)
        ):
            return self._activate(prefix, operation, *call.inputs)
        if (
            plain
            and call.stock_name == "layers.SpectralNormalization"
            and not call.kwargs.get("training")
        ):
            inner = self.visit(f"{call.name}/", operation.layer, *call.inputs)
            return self._cast(call.name, inner, operation.compute_dtype)
        return self._record(prefix, call)

    def enter(self, prefix: str, model: keras.Model, inputs: Any) -> Any:
        functional = internals.functional_of(model)
        if isinstance(inputs, dict) and not isinstance(functional.input, dict):
            inputs = [inputs[declared.name] for declared in functional.inputs]
        pairs = zip(tree.flatten(inputs), functional.inputs, strict=True)
        outputs = internals.run_graph(
            functional,
            [self._conform(prefix, x, declared) for x, declared in pairs],
            lambda operation: functools.partial(self.visit, prefix, operation),
        )
        if isinstance(outputs, list | tuple) and len(outputs) == 1:
            (outputs,) = outputs
        if not isinstance(model, ScaledContainer) or model.k_coef_lip == 1:
            return outputs
        scale = functools.partial(ContainerScale, model.k_coef_lip, name="k_coef_lip")
        return tree.map_structure(lambda y: self.visit(prefix, scale(dtype=y.dtype), y), outputs)

    def _both_ways(self, call: Call) -> Any:
        """Visits the two layers of a `Bidirectional`, and the ops that join their outputs."""
        wrapper, (x,), prefix = call.operation, call.args, f"{call.name}."
        states = call.kwargs.get("initial_state")
        halves = (
            [None] * 2
            if states is None
            else [states[: len(states) // 2], states[len(states) // 2 :]]
        )
        (y, *first), (back, *second) = (
            tree.flatten(self.visit(prefix, layer, x, **{**call.kwargs, "initial_state": state}))
            for layer, state in zip(
                (wrapper.forward_layer, wrapper.backward_layer), halves, strict=True
            )
        )

        def op(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
            return self.visit(prefix, internals.producer(function(*args, **options)), *args)

        y, back = (self._cast(call.name, part, wrapper.compute_dtype) for part in (y, back))
        back = op(keras.ops.flip, back, axis=1) if wrapper.return_sequences else back
        merged = [y, back]
        if wrapper.merge_mode == "concat":
            merged = [op(keras.ops.concatenate, merged, axis=-1)]
        elif wrapper.merge_mode is not None:
            merged = [op(keras.ops.add, y, back)]
            merged = (
                [op(keras.ops.multiply, *merged, 0.5)] if wrapper.merge_mode == "ave" else merged
            )
        if wrapper.supports_masking and wrapper.return_sequences:
            carrier = KeepsMask(name="mask", dtype=wrapper.compute_dtype)
            carrier.like = x
            merged = [
                self._record(prefix, Call(f"{prefix}mask", carrier, (y,), {}, None)) for y in merged
            ]
        outputs = (*merged, *first, *second)
        return outputs if len(outputs) > 1 else outputs[0]

    def _with_training(self, call: Call) -> Call:
        parameter = inspect.signature(call.operation.call).parameters.get("training")
        training = self._training = call.kwargs.get("training", self._training)
        kwargs = {
            key: value for key, value in call.kwargs.items() if parameter or key != "training"
        }
        if parameter and training is None and "training" not in kwargs:
            training = parameter.default is True
        if parameter and training:
            kwargs["training"] = True
        return dataclasses.replace(call, kwargs=kwargs)

    def _record(self, prefix: str, call: Call) -> Any:
        operation = call.operation
        ours = classes.declares_its_gain(operation)
        bare = ours or (call.stock_name or "").removeprefix("layers.") in _WITH_ACTIVATION.split()
        activation = operation.activation if bare else None
        result = operation.compute_output_spec(*call.args, **call.kwargs)
        if ours and isinstance(activation, keras.Layer):
            result = KerasTensor(operation.forward_shape(call.inputs[0].shape), result.dtype)
        # An operation may return its input's spec, and a run tells tensors apart by identity.
        result = tree.map_structure(lambda x: KerasTensor(x.shape, x.dtype), result)
        self.calls.append(dataclasses.replace(call, result=result, bare=bare))
        if activation is None or activation is keras.activations.linear:
            return result
        return self._activate(prefix, operation, result)

    def _activate(self, prefix: str, host: keras.Layer, x: KerasTensor) -> KerasTensor:
        """Visits the activation of a layer as a call of its own."""
        activation = host.activation
        if not isinstance(activation, keras.Layer):
            label = f"{host.name}_{getattr(activation, '__name__', 'activation')}"
            activation = keras.layers.Activation(activation, name=label, dtype=x.dtype)
        elif not activation.built:  # a stock layer leaves that to its first real call
            activation(x)
        activated = self.visit(prefix, activation, x)
        if activated.shape != x.shape and not isinstance(host, LipschitzLayer):
            raise ValueError(
                f"The activation of layer {prefix + host.name!r} changes the shape, which "
                "Keras does not expect of one. Add it as a layer of its own."
            )
        return activated

    def _autocast(self, call: Call) -> Call:
        """A layer casts its float inputs to its compute dtype."""
        layer = call.operation
        if (
            not isinstance(layer, keras.Layer)
            or isinstance(layer, keras.Model)
            or not layer.autocast
        ):
            return call
        return call.with_inputs(
            [self._cast(call.name, x, layer.compute_dtype) for x in call.inputs]
        )

    def _cast(self, name: str, x: KerasTensor, dtype: str) -> KerasTensor:
        if x.dtype == dtype or not (is_float_dtype(x.dtype) and is_float_dtype(dtype)):
            return x
        cast, result = Autocast(name="cast", dtype=dtype), KerasTensor(x.shape, dtype)
        self.calls.append(Call(f"{name}/cast", cast, (x,), {}, result))
        return result

    def _conform(self, prefix: str, x: KerasTensor, declared: KerasTensor) -> KerasTensor:
        """What a nested model silently does to its input: a cast, and a last axis of 1."""
        x = self._cast(prefix + declared.name, x, declared.dtype)
        if x.dtype != declared.dtype:
            x = self.visit(prefix, internals.producer(keras.ops.cast(x, declared.dtype)), x)
        if abs(x.ndim - declared.ndim) == 1:
            change = keras.ops.squeeze if x.ndim > declared.ndim else keras.ops.expand_dims
            x = self.visit(prefix, internals.producer(change(x, -1)), x)
        return x


def _has_two_directions(call: Call) -> bool:
    """Whether a `Bidirectional` runs two layers that may have a constant, and adds or joins."""
    wrapper = call.operation
    inner = (wrapper.forward_layer, wrapper.backward_layer)
    known = all(isinstance(layer, LipschitzLayer | keras.layers.SimpleRNN) for layer in inner)
    return (
        known
        and wrapper.merge_mode != "mul"
        and len(call.args) == 1
        and not classes.patched(wrapper)
    )


def _symbolic(leaf: Any) -> bool:
    return isinstance(leaf, KerasTensor)
