"""The one walk over a model: every call of a layer or op, in order, through nested models."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import keras
from keras import KerasTensor, tree
from keras.src.models.functional import Functional

from deel_style_lip.core.layer import LipschitzLayer
from deel_style_lip.program.hooks import ScaledContainer

T = TypeVar("T")


def _stock(names: str) -> tuple[type, ...]:
    return tuple(getattr(keras.layers, name) for name in names.split())


# Identities at inference. Unlike dropout, they augment unless they are told `training=False`.
AUGMENTATIONS = _stock(
    """AugMix CutMix MixUp Mosaic RandAugment RandomBrightness RandomColorDegeneration
    RandomColorJitter RandomContrast RandomCrop RandomElasticTransform RandomErasing RandomFlip
    RandomGaussianBlur RandomGrayscale RandomHue RandomInvert RandomPerspective RandomPosterization
    RandomRotation RandomSaturation RandomSharpness RandomShear RandomTranslation RandomZoom
    Solarization"""
)
_FUSED = _stock(
    """Dense Conv1D Conv2D Conv3D Conv1DTranspose Conv2DTranspose Conv3DTranspose DepthwiseConv1D
    DepthwiseConv2D SeparableConv1D SeparableConv2D"""
)
_KNOWN_CALLS = (
    LipschitzLayer,
    ScaledContainer,
    Functional,
    *Functional.__mro__,
    *keras.Sequential.__mro__,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One use of a layer or op. Its symbolic tensors have the shapes of this use.

    Attributes:
        name: the operation's name, after those of the models around it.
        bare: whether the layer's fused activation is left out, as a call of its own.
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
    def inputs(self) -> list[KerasTensor]:
        return [leaf for leaf in tree.flatten((self.args, self.kwargs)) if _symbolic(leaf)]

    @property
    def outputs(self) -> list[KerasTensor]:
        return tree.flatten(self.result)

    def apply(self, function: Callable[..., Any], values: Iterable[Any]) -> list[Any]:
        """Calls `function` with this call's arguments, and `values` in place of its inputs."""
        remaining = iter(values)
        structure = (self.args, self.kwargs)
        leaves = [next(remaining) if _symbolic(leaf) else leaf for leaf in tree.flatten(structure)]
        args, kwargs = tree.pack_sequence_as(structure, leaves)
        return tree.flatten(function(*args, **kwargs))


@dataclasses.dataclass(frozen=True)
class Graph:
    """A model as a flat list of calls. `inputs` and `outputs` keep the model's structure."""

    inputs: Any
    calls: list[Call]
    outputs: Any

    def run(self, inputs: list[T], visit: Callable[[Call, list[T]], list[T]]) -> list[T]:
        """Pushes one value per input through the calls, and returns one per output."""
        values = dict(zip(map(id, tree.flatten(self.inputs)), inputs, strict=True))
        for call in self.calls:
            results = visit(call, [values[id(tensor)] for tensor in call.inputs])
            values.update(zip(map(id, call.outputs), results, strict=True))
        return [values[id(tensor)] for tensor in tree.flatten(self.outputs)]

    def without_last(self) -> "Graph":
        """The graph that ends at the one input of the last call."""
        (output,) = self.calls[-1].inputs
        return Graph(self.inputs, self.calls[:-1], output)


class ContainerScale(keras.layers.Rescaling):
    """Stands in a graph for the `k_coef_lip` of a model."""


def trace(model: keras.Layer) -> Graph:
    """Lists the calls of a built model or layer, for any batch size. It changes nothing."""
    inputs = declared_inputs(model)
    calls: list[Call] = []
    walk = _Walk(calls, "", training=False)
    outputs = (
        walk.enter(model, inputs) if _functional(model) is not None else walk.visit(model, inputs)
    )
    return Graph(inputs, _leading_to(outputs, calls), outputs)


def declared_inputs(model: keras.Layer) -> Any:
    """New symbolic inputs for a built model or layer, with a free batch size."""
    if not isinstance(model, keras.Layer):
        raise TypeError(f"Expected a Keras model or layer, but received {type(model).__name__}.")
    functional = _functional(model)
    if functional is not None:
        declared = functional._inputs_struct
    elif shape := (model.get_build_config() or {}).get("input_shape"):
        declared = tree.map_shape_structure(KerasTensor, shape)
    else:
        raise ValueError(
            f"{model.name!r} has no input shape yet. Start it with `keras.Input(shape)`, or call "
            "it on some data first."
        )
    return tree.map_structure(
        lambda x: KerasTensor((None, *x.shape[1:]), x.dtype, name=x.name), declared
    )


def at_inference(model: keras.Layer, inputs: Any) -> Any:
    """Calls a model or layer of one input as `predict` would."""
    packed = tree.pack_sequence_as(declared_inputs(model), [inputs])
    return model(packed, training=False) if model._call_has_training_arg else model(packed)


def declares_its_gain(operation: Any) -> bool:
    """Whether this is one of our layers, and no subclass has changed it without a new `gain`."""
    if not isinstance(operation, LipschitzLayer) or not _has_known_call(operation):
        return False
    latest = next(cls for cls in type(operation).__mro__ if {"forward", "gain"} & vars(cls).keys())
    return "gain" in vars(latest)


def operation_type(expression: Callable[[KerasTensor], KerasTensor]) -> type:
    """The class of the op that ends `expression`; Keras does not export these classes."""
    return type(expression(KerasTensor((None, 2)))._keras_history.operation)


def assemble(inputs: Any, outputs: Any, name: str) -> keras.Model:
    """A functional model of new operations, renamed where two of them share a name."""
    owners: dict[str, keras.Operation] = {}
    pending, seen = tree.flatten((outputs, inputs)), set()
    while pending:
        operation, index, _ = pending.pop()._keras_history
        if (id(operation), index) in seen:
            continue
        seen.add((id(operation), index))
        numbered = (f"{operation.name}_{number}" for number in itertools.count(1))
        candidates = itertools.chain([operation.name], numbered)
        operation.name = next(c for c in candidates if owners.setdefault(c, operation) is operation)
        pending += operation._inbound_nodes[index].input_tensors
    return keras.Model(inputs, outputs, name=name)


def condense(model: keras.Layer) -> None:
    """Condenses each of our layers inside the model, whether or not a walk can reach it."""
    for layer in model._flatten_layers():
        if isinstance(layer, LipschitzLayer) and layer.built:
            layer.condense()


@dataclasses.dataclass(frozen=True)
class _Walk:
    calls: list[Call]
    prefix: str
    training: bool  # whether an enclosing model was called with `training=True`

    def visit(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = self.prefix + operation.name
        training = self.training or bool(kwargs.get("training"))
        if _functional(operation) is not None and kwargs.get("mask") is None:
            inner = _Walk(self.calls, f"{name}/", training)
            return inner.enter(operation, args[0] if args else kwargs["inputs"])
        if type(operation) is keras.layers.Pipeline and args and kwargs.get("mask") is None:
            inner = _Walk(self.calls, f"{name}/", training)
            return functools.reduce(lambda x, step: inner.visit(step, x), operation.layers, args[0])
        if type(operation) is keras.layers.Activation and isinstance(
            operation.activation, keras.Layer
        ):
            (source,) = filter(_symbolic, (*args, *kwargs.values()))
            return self._activate(operation, source, training)
        if training and isinstance(operation, keras.Layer) and operation._call_has_training_arg:
            kwargs["training"] = True
        bare = type(operation) in _FUSED or declares_its_gain(operation)
        result = operation.compute_output_spec(*args, **kwargs)
        # An operation may return its input's spec, and a run tells tensors apart by identity.
        result = tree.map_structure(lambda x: KerasTensor(x.shape, x.dtype), result)
        activation = operation.activation if bare else None
        if isinstance(activation, keras.Layer) and isinstance(operation, LipschitzLayer):
            (source,) = filter(_symbolic, (*args, *kwargs.values()))
            result = KerasTensor(operation.forward_shape(source.shape), result.dtype)
        self.calls.append(Call(name, operation, args, kwargs, result, bare))
        if activation is None or activation is keras.activations.linear:
            return result
        return self._activate(operation, result, training)

    def _activate(self, host: keras.Layer, x: KerasTensor, training: bool) -> KerasTensor:
        """Visits the activation of a layer as a call of its own."""
        activation = host.activation
        if not isinstance(activation, keras.Layer):
            label = f"{host.name}_{getattr(activation, '__name__', 'activation')}"
            activation = keras.layers.Activation(activation, name=label, dtype=host.dtype)
        elif not activation.built:  # a stock layer leaves that to its first real call
            activation(x)
        activated = dataclasses.replace(self, training=training).visit(activation, x)
        if activated.shape != x.shape and not isinstance(host, LipschitzLayer):
            raise ValueError(
                f"The activation of layer {self.prefix + host.name!r} changes the shape, which "
                "Keras does not expect of one. Add it as a layer of its own."
            )
        return activated

    def enter(self, model: keras.Model, inputs: Any) -> Any:
        functional = _functional(model)
        assert functional is not None
        if isinstance(inputs, dict) and not isinstance(functional._inputs_struct, dict):
            inputs = [inputs[declared.name] for declared in functional.inputs]
        pairs = zip(tree.flatten(inputs), functional.inputs, strict=True)
        outputs = functional._run_through_graph(
            [self._conform(x, declared) for x, declared in pairs],
            operation_fn=lambda operation: functools.partial(self.visit, operation),
        )
        if isinstance(outputs, list | tuple) and len(outputs) == 1:
            (outputs,) = outputs
        if isinstance(model, ScaledContainer) and model.k_coef_lip != 1:
            scale = ContainerScale(model.k_coef_lip, name="k_coef_lip", dtype=functional.dtype)
            outputs = tree.map_structure(functools.partial(self.visit, scale), outputs)
        return outputs

    def _conform(self, x: KerasTensor, declared: KerasTensor) -> KerasTensor:
        """What a nested model silently does to its input: a cast, and a last axis of 1."""
        if x.dtype != declared.dtype and not keras.backend.is_float_dtype(declared.dtype):
            x = self.visit(keras.ops.cast(x, declared.dtype)._keras_history.operation, x)
        if x.ndim == declared.ndim + 1:
            x = self.visit(keras.ops.squeeze(x, -1)._keras_history.operation, x)
        elif x.ndim == declared.ndim - 1:
            x = self.visit(keras.ops.expand_dims(x, -1)._keras_history.operation, x)
        return x


def _leading_to(outputs: Any, calls: list[Call]) -> list[Call]:
    """Drops the calls that only feed an unused output of a nested model."""
    needed = set(map(id, tree.flatten(outputs)))
    kept = []
    for call in reversed(calls):
        if needed.intersection(map(id, call.outputs)):
            needed.update(map(id, call.inputs))
            kept.append(call)
    return kept[::-1]


def _functional(operation: Any) -> Functional | None:
    """The graph that a model runs, unless a subclass has replaced `call`."""
    if not isinstance(operation, keras.Model) or not _has_known_call(operation):
        return None
    if isinstance(operation, keras.Sequential):
        return operation._functional
    return operation if isinstance(operation, Functional) else None


def _has_known_call(operation: Any) -> bool:
    definers = (cls for cls in type(operation).__mro__ if {"call", "__call__"} & vars(cls).keys())
    return all(cls in _KNOWN_CALLS for cls in definers) and "call" not in vars(operation)


def _symbolic(leaf: Any) -> bool:
    return isinstance(leaf, KerasTensor)
