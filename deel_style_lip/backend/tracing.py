"""Whether the graph being traced may hold custom ops, and a way to keep graphs small."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, internals

if backend.TENSORFLOW:
    import tensorflow as tf


_NOT_INLINED = {"_noinline": True}
_custom_ops = contextvars.ContextVar[bool]("custom_ops")


@contextlib.contextmanager
def setting[T](variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Gives a context variable a value inside a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def custom_ops(allowed: bool) -> contextlib.AbstractContextManager[None]:
    """Allows custom ops in a graph that only runs here, or forbids them in one to be exported."""
    return setting(_custom_ops, allowed)


def custom_ops_allowed(default: bool = False) -> bool:
    """What the nearest `custom_ops` says, or `default`. A SavedModel never holds one."""
    return backend.TENSORFLOW and _custom_ops.get(default) and not internals.is_being_saved()


def rarely_run(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    """For a method of a frozen object that maps a tensor to one of its shape, with no gradient.

    All the layers in a TensorFlow graph then call one copy of it, traced for unknown sizes. A copy
    for each would be most of the graph, and of the time and memory that the first step takes.
    """

    @functools.lru_cache(64)
    def traced(owner: Any, spec: Any, allowed: bool, *_: Any) -> Callable[[Tensor], Tensor]:
        def body(x: Tensor) -> Tensor:
            with custom_ops(allowed):
                return method(owner, x)

        return tf.function(body, [spec], autograph=False, experimental_attributes=_NOT_INLINED)

    @functools.wraps(method)
    def call(owner: Any, x: Tensor) -> Tensor:
        from deel_style_lip.backend import native  # which imports this module

        # TensorFlow cannot vectorise the shared copy once another graph has differentiated it.
        if not (backend.TENSORFLOW and backend.is_traced(x)) or internals.is_being_vectorized():
            return method(owner, x)
        spec = tf.TensorSpec([None] * len(x.shape), x.dtype)
        allowed = custom_ops_allowed() and native.native_status().active
        # TF32 only keys the cache: the method asks about it for itself.
        result = traced(owner, spec, allowed, backend.tf32_possible())(x)
        result.set_shape(x.shape)
        return result

    return call
