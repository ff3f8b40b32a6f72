"""What rules share. A rule gives the primitives of a call, and lists what it understands."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from deel_style_lip.program import classes, copies
from deel_style_lip.program.primitives.base import NoBound, Primitive
from deel_style_lip.program.walk import Call

Translator = Callable[[Call], list[Primitive]]

# Options that cannot change what a built layer computes at inference. Dtypes are checked apart.
_HARMLESS = ("name", "trainable", "dtype", "autocast", "seed")
_HARMLESS_ENDINGS = ("_initializer", "_regularizer", "_constraint")


@dataclasses.dataclass(frozen=True)
class Rule:
    """A call is refused unless all that these fields do not name is at its default.

    Attributes:
        options: the constructor's arguments that `translate` understands.
        defaults_only: those that were considered, and are understood only at their default.
        arguments: those of `call`, beyond the first, that it understands.
        dtypes: what the call may compute in. One in 16 bits counts as float32.
    """

    translate: Translator
    options: frozenset[str]
    defaults_only: frozenset[str]
    arguments: frozenset[str]
    dtypes: frozenset[str]

    def understands(self, option: str) -> bool:
        return option in self.options or option in _HARMLESS or option.endswith(_HARMLESS_ENDINGS)


RULES: dict[str, Rule] = {}  # by `classes.stock_name`


def rule(
    names: str,
    options: str = "",
    *,
    defaults_only: str = "",
    arguments: str = "",
    dtypes: str = "float32 float64",
) -> Callable[[Translator], Translator]:
    """Adds a rule for these stock names, in which `{}` stands for each rank. Lists are of words."""

    def add(translate: Translator) -> Translator:
        lists = (frozenset(words.split()) for words in (options, defaults_only, arguments, dtypes))
        ranked = [name.format(rank) for name in names.split() for rank in (1, 2, 3)]
        RULES.update(dict.fromkeys(ranked, Rule(translate, *lists)))
        return translate

    return add


def check(call: Call, rule: Rule) -> None:
    """Raises `NoBound` unless the rule understands the call's options, arguments and dtypes."""
    operation = call.operation
    if patched := classes.patched(operation):
        raise NoBound(f"its `{patched[0]}` was replaced on the object itself")
    check_dtypes(call, rule.dtypes)
    defaults = inspect.signature(type(operation)).parameters
    for option, value in copies.settings(operation).items():
        default: Any = defaults[option].default if option in defaults else None
        if not (rule.understands(option) or np.array_equal(value, default)):
            raise NoBound(f"its rule does not understand the option `{option}={value!r}`")
    signature = inspect.signature(operation.call)
    _, *given = signature.bind(*call.args, **call.kwargs).arguments.items()
    for name, value in given:
        if name not in rule.arguments and value is not None and value is not False:
            shown = "=True" if value is True else ""
            raise NoBound(f"it is called with `{name}{shown}`")


def check_dtypes(call: Call, dtypes: Any = ("float32", "float64")) -> None:
    layer, mask = call.operation, call.kwargs.get("mask")
    given = {x.dtype for x in call.inputs if x is not mask}
    if isinstance(layer, keras.Layer):
        if layer.quantization_mode:
            raise NoBound(f"it is quantised to {layer.quantization_mode}, which makes it jump")
        if not keras.backend.is_float_dtype(layer.compute_dtype):
            raise NoBound(f"it computes in {layer.compute_dtype}, which makes it jump")
        if given != {layer.compute_dtype if layer.compute_dtype == "float64" else "float32"}:
            raise NoBound(f"it takes {' and '.join(sorted(given))} without `autocast`")
    if unknown := given - set(dtypes):
        raise NoBound(f"its rule does not understand {unknown.pop()}")


def check_makes_no_mask(layer: keras.Operation) -> None:
    if "compute_mask" in classes.overridden(layer):
        raise NoBound("it makes a mask, which changes what later layers compute")


def within_sample(call: Call, axes: Any, ndim: int | None = None) -> tuple[int, ...]:
    """The axes, of the first input by default, once it is clear that none is the batch axis."""
    ndim = ndim or call.inputs[0].ndim
    if axes is None or any(axis % ndim == 0 for axis in np.ravel(axes)):
        raise NoBound("it mixes the samples of a batch")
    return tuple(int(axis % ndim) for axis in np.ravel(axes))


def known_size(call: Call, axes: Any) -> int:
    """How many entries of the first input lie along these axes."""
    sizes = [call.inputs[0].shape[axis] for axis in within_sample(call, axes)]
    if None in sizes:
        raise NoBound("its constant grows with a size that is unknown")
    return math.prod(sizes)


def constant(call: Call, value: Any) -> np.ndarray:
    """A float64 copy of a setting, rounded as the call rounds it."""
    return np.array(value, np.float64).astype(call.inputs[0].dtype).astype(np.float64)
