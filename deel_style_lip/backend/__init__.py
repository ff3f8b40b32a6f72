"""What differs between TensorFlow and JAX, the native ops, and all use of private API.

This module holds the few things that `keras.ops` leaves to the backend.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

Tensor = Any
Shape = tuple[int | None, ...]

TENSORFLOW = keras.backend.backend() == "tensorflow"
if TENSORFLOW:
    import tensorflow as tf
elif keras.backend.backend() == "jax":
    import jax
else:
    raise ImportError(
        "deel_style_lip runs on Keras's tensorflow and jax backends, not on "
        f"{keras.backend.backend()!r}. Set KERAS_BACKEND=tensorflow."
    )


def without_autograph[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Keeps `tf.function` from rewriting code that needs no rewriting. Keras's own is exempt."""
    return tf.autograph.experimental.do_not_convert(function) if TENSORFLOW else function


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Computes real values inside, even while a function is being traced."""
    return tf.init_scope() if TENSORFLOW else jax.ensure_compile_time_eval()


def compiled[T](function: Callable[[Tensor], T], shape: Shape, dtype: str) -> Callable[[Tensor], T]:
    """A function of one tensor, as a TensorFlow graph or under `jax.jit`."""
    if not TENSORFLOW:
        return jax.jit(function)
    graph = tf.function(lambda x: function(x), autograph=False)
    return graph.get_concrete_function(tf.TensorSpec(shape, dtype))


def graph_function[T](function: Callable[..., T], xla: bool = False) -> Callable[..., T]:
    """A TensorFlow function of any tensors, traced as it is needed."""
    return tf.function(function, autograph=False, reduce_retracing=True, jit_compile=xla)


def jitted[T](function: Callable[..., T], xla: bool, any_size: bool = False) -> Callable[..., T]:
    """A compiled function of any structures of tensors. JAX always uses XLA.

    With `any_size`, TensorFlow may trace it with unknown sizes, in place of once for each.
    """
    if not TENSORFLOW:
        return jax.jit(function)
    return tf.function(function, autograph=False, reduce_retracing=any_size, jit_compile=xla)


def gradient_with[T](function: Callable[[Tensor], tuple[Tensor, T]], x: Tensor) -> tuple[Tensor, T]:
    """The gradient of the sum of a function's first result, and its second result."""

    def total(inputs: Tensor) -> tuple[Tensor, T]:
        value, other = function(inputs)
        return ops.sum(value), other

    if not TENSORFLOW:
        return jax.grad(total, has_aux=True)(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        value, other = total(x)
    return tf.convert_to_tensor(tape.gradient(value, x, unconnected_gradients="zero")), other


def rows_at(matrix: Tensor, indices: Tensor) -> Tensor:
    """`ops.take` along the first axis, without its pass for negative indices."""
    return tf.gather(matrix, indices) if TENSORFLOW else matrix[indices]


def float64_allowed() -> contextlib.AbstractContextManager[Any]:
    """JAX narrows float64 unless it is told not to."""
    return contextlib.nullcontext() if TENSORFLOW else jax.enable_x64(True)


def is_traced(tensor: Tensor) -> bool:
    """Whether the tensor stands for a value that only a compiled function will know."""
    return tf.is_symbolic_tensor(tensor) if TENSORFLOW else isinstance(tensor, jax.core.Tracer)


def branch[T](condition: Tensor, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`ops.cond`, except that outside compiled code JAX does not compile both sides anew."""
    if is_traced(condition):
        return ops.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def loop(condition: Callable[..., Tensor], body: Callable[..., tuple], state: tuple) -> tuple:
    """`ops.while_loop`, with the same exception as `branch`."""
    if any(map(is_traced, state)):
        return tuple(ops.while_loop(condition, body, state))
    while condition(*state):
        state = body(*state)
    return state


def dtype_of(tensor: Tensor) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def at_least_float32(dtype: str) -> str:
    """The type in which constraints and certificates are computed."""
    return "float64" if dtype == "float64" else "float32"


def export_dtype(dtype: str) -> str:
    """`at_least_float32` for floats. Other types stay as they are."""
    return at_least_float32(dtype) if keras.backend.is_float_dtype(dtype) else dtype


def widened(tensor: Tensor) -> Tensor:
    """A backend tensor of float32, or of float64 if it was that already."""
    tensor = ops.convert_to_tensor(tensor)
    return ops.cast(tensor, at_least_float32(dtype_of(tensor)))


def tf32_possible() -> bool:
    """Whether the factors of a float32 product may be rounded to 10 bits, or fewer."""
    if not TENSORFLOW:
        asked = jax.config.values["jax_default_matmul_precision"] in ("highest", "float32")
        return jax.default_backend() != "cpu" and not asked
    return _TF32_SWITCH.is_wanted() and bool(tf.config.get_visible_devices("GPU"))


def precisely[T](function: Callable[..., T], *tensors: Tensor) -> T:
    """Computes `function` without TF32, whenever and in whichever thread its graph runs.

    An op of TensorFlow cannot ask for a precision, so where TF32 is possible it gets float64.
    """
    if not (TENSORFLOW and tf32_possible()):
        with highest_precision():
            return function(*tensors)
    results = function(*(ops.cast(x, "float64") for x in tensors))
    return keras.tree.map_structure(lambda y: ops.cast(y, tensors[0].dtype), results)


def precise_matmul(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product that is never rounded to TF32, whose 3e-4 would break a constraint."""
    return precisely(ops.matmul, left, right)


def in_float64(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Computes `function` in float64, and rounds its result to the type of the first tensor.

    The gradient is computed in the tensors' own type, which is several times faster.
    """
    with float64_allowed():
        wide = [ops.cast(ops.stop_gradient(x), "float64") for x in tensors]
        exact = ops.cast(function(*wide), tensors[0].dtype)
    if TENSORFLOW:
        return with_gradient(exact, tensors, lambda g: pulled_back(function, tensors, g))
    rough = function(*tensors)
    return exact + (rough - ops.stop_gradient(rough))


def highest_precision() -> contextlib.AbstractContextManager[None]:
    """Asks for full float32 in the products that are traced inside. TensorFlow's cannot ask."""
    return contextlib.nullcontext() if TENSORFLOW else jax.default_matmul_precision("highest")


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Turns TF32 off for whatever runs inside. For a graph that runs later, use `precisely`."""
    return _TF32_SWITCH.held_off() if TENSORFLOW else highest_precision()


class _Tf32Switch:
    """TensorFlow's one switch for the process. It stays off until the last holder has left."""

    def __init__(self) -> None:
        self._lock, self._holders, self._restore = threading.Lock(), 0, False

    def is_wanted(self) -> bool:
        """The user's own setting, under which a graph that is traced now may run later."""
        with self._lock:
            return self._restore or tf.config.experimental.tensor_float_32_execution_enabled()

    @contextlib.contextmanager
    def held_off(self) -> Iterator[None]:
        with self._lock:
            self._holders += 1
            self._restore |= tf.config.experimental.tensor_float_32_execution_enabled()
            tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if self._restore and not self._holders:
                    tf.config.experimental.enable_tensor_float_32_execution(True)
                    self._restore = False


_TF32_SWITCH = _Tf32Switch()


def with_gradient(
    value: Tensor, sources: Sequence[Tensor], pull_back: Callable[[Tensor], Sequence[Tensor]]
) -> Tensor:
    """Returns `value`, whose gradient `g` reaches the `sources` as `pull_back(g)`."""

    @ops.custom_gradient
    def attach(*_: Tensor) -> tuple[Tensor, Callable[..., tuple]]:
        return value, lambda upstream: tuple(pull_back(ops.convert_to_tensor(upstream)))

    return attach(*sources)


def pulled_back(
    function: Callable[..., Tensor], sources: Sequence[Tensor], upstream: Tensor
) -> list[Tensor]:
    """The gradient that `upstream`, that of the result, gives each source. For TensorFlow."""
    with tf.GradientTape() as tape:
        # The copies are independent, even if one source depends on another.
        copies = [tf.identity(source) for source in sources]
        tape.watch(copies)
        result = function(*copies)
    return tape.gradient(result, copies, upstream, unconnected_gradients="zero")


def asserted(condition: Tensor, message: str, evidence: Tensor) -> Tensor:
    """Returns the traced `condition`; a TensorFlow graph also stops if it is false.

    XLA drops assertions and JAX has none, so the caller must still act on the result.
    """
    if not TENSORFLOW:
        return condition
    check = tf.raw_ops.Assert(condition=condition, data=[message, evidence], summarize=20)
    with tf.control_dependencies([check]):
        return tf.identity(condition)


def can_make_variables() -> bool:
    """A `tf.function` refuses variables that are made anew in each call."""
    return not TENSORFLOW or tf.executing_eagerly()
