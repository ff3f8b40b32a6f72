"""Whose code an operation runs: Keras's, this package's, or a user's that may do anything."""

import inspect
from typing import Any

import keras

from deel_style_lip.backend import internals
from deel_style_lip.core.layer import PACKAGE, LipschitzLayer

# Methods that may be replaced without changing what a built layer computes.
_HARMLESS = {"__init__", "build", "get_config", "from_config", "compute_output_shape", "target"}


def stock_name(kind: Any) -> str | None:
    """Such as `"layers.Dense"`, `"ops.Add"` or `"activations.relu"`. A subclass has none.

    Keras does not export the classes of its ops, so rules go by name.
    """
    name = getattr(kind, "__name__", "")
    for module in ("layers", "activations"):
        if getattr(getattr(keras, module), name, None) is kind:
            return f"{module}.{name}"
    is_op = isinstance(kind, type) and not issubclass(kind, keras.Layer)
    return f"ops.{name}" if is_op and _package(kind) == "keras" else None


def patched(operation: Any) -> list[str]:
    """The methods that were replaced on this very object."""
    replaced = {name for name in vars(operation) if _is_method(type(operation), name)}
    return sorted(replaced - _HARMLESS)


def overridden(operation: Any) -> set[str]:
    """The methods of Keras or of this package that a user's subclass replaces."""
    ancestors = type(operation).__mro__
    known = {
        base for cls in ancestors if _package(cls) in ("keras", PACKAGE) for base in cls.__mro__
    }
    own = {name for cls in ancestors if cls not in known for name in vars(cls)}
    return {name for name in own - _HARMLESS if any(_is_method(cls, name) for cls in known)}


def runs_its_graph(operation: Any) -> bool:
    """Whether this is a built Sequential or functional model that has not replaced `call`."""
    return (
        isinstance(operation, keras.Model)
        and internals.functional_of(operation) is not None
        and not {"call", "__call__"} & {*overridden(operation), *patched(operation)}
    )


def declares_its_gain(operation: Any) -> bool:
    """Whether this is a `LipschitzLayer` whose `gain` and `frozen` are as new as its code."""
    if not isinstance(operation, LipschitzLayer) or patched(operation):
        return False
    changed = overridden(operation) - {"gain", "frozen"}
    if changed & {"call", "__call__"}:
        return False

    def depth(name: str) -> int:
        return next(i for i, cls in enumerate(type(operation).__mro__) if name in vars(cls))

    # Of a layer written from scratch, only `forward` is known to decide the function.
    deciding = {name for name in changed if name == "forward" or not hasattr(LipschitzLayer, name)}
    newest = min(map(depth, deciding), default=len(type(operation).__mro__))
    runs_forward = type(operation).frozen is LipschitzLayer.frozen and not operation.weights
    if "primitives" in changed:
        return depth("primitives") <= newest
    return depth("gain") <= newest and (runs_forward or depth("frozen") <= newest)


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_method(cls: type, name: str) -> bool:
    return inspect.isfunction(getattr(cls, name, None))
