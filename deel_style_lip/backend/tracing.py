"""Which graphs stay private, and so may hold what an export must not; and keeping graphs small."""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, native, scopes

if backend.TENSORFLOW:
    import tensorflow as tf
    from tensorflow.python.saved_model.save_context import in_save_context

_NOT_INLINED = {"_noinline": True}
_private = contextvars.ContextVar("private_graph", default=False)


def private_graph(wanted: bool = True) -> contextlib.AbstractContextManager[None]:
    """Says that what is traced inside is only ever run here: a step of training, say."""
    return scopes.setting(_private, wanted or _private.get())


def is_private() -> bool:
    """Whether this is inside a `private_graph` of TensorFlow."""
    return backend.TENSORFLOW and _private.get() and not in_save_context()


def rarely_run(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    """For a method of a frozen object that maps a tensor to one of its shape, with no gradient.

    All the layers in a TensorFlow graph then call one copy of it, traced for unknown sizes. A copy
    for each would be most of the graph, and of the time and memory that the first step takes.
    """

    @functools.lru_cache(64)
    def traced(owner: Any, spec: Any, with_native: bool, tf32: bool) -> Callable[[Tensor], Tensor]:
        del tf32  # it only keys the cache: the method asks for itself

        def body(x: Tensor) -> Tensor:
            with native.stock_graph(not with_native):
                return method(owner, x)

        return tf.function(body, [spec], autograph=False, experimental_attributes=_NOT_INLINED)

    @functools.wraps(method)
    def call(owner: Any, x: Tensor) -> Tensor:
        if not (backend.TENSORFLOW and backend.is_traced(x)):
            return method(owner, x)
        spec = tf.TensorSpec([None] * len(x.shape), x.dtype)
        with_native = is_private() and native.native_status().active
        result = traced(owner, spec, with_native, backend.tf32_possible())(x)
        result.set_shape(x.shape)
        return result

    return call
