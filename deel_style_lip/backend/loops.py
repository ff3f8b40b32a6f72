"""A loop over the steps of a sequence. `keras.ops.scan` cannot run on an unknown length."""

from collections.abc import Callable

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, internals

if backend.TENSORFLOW:
    import tensorflow as tf
else:
    import jax

# From a state and one step of each sequence, to the next state and what to keep of this step.
Step = Callable[..., tuple[Tensor, Tensor | None]]


def scan(
    step: Step, state: Tensor, sequences: list[Tensor], kept: int, portable: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the last state, and what was kept of each step. Time is the first axis.

    Args:
        step, state, sequences: what to run, from where, and on what.
        kept: the width of what each step keeps, or 0 if it keeps nothing.
        portable: whether LiteRT and ONNX must be able to run it. They have no growing list, so
            each step then copies all that is kept.
    """
    if not backend.TENSORFLOW:
        return jax.lax.scan(lambda state, parts: step(state, *parts), state, sequences)
    length, known = tf.shape(sequences[0])[0], sequences[0].shape[0]
    portable = portable and not tf.executing_eagerly()
    if portable:
        readers = [lambda time, x=x: tf.gather(x, time) for x in sequences]
        found = tf.zeros((length, tf.shape(state)[0], kept or 1), state.dtype)
        times = tf.reshape(tf.range(length), (-1, 1, 1))
    else:
        lists = (tf.TensorArray(x.dtype, length, element_shape=x.shape[1:]) for x in sequences)
        readers = [steps.unstack(x).read for steps, x in zip(lists, sequences, strict=True)]  # type: ignore[misc]
        found = tf.TensorArray(state.dtype, length, element_shape=(state.shape[0], kept))

    def body(time: Tensor, state: Tensor, *found: Tensor) -> tuple[Tensor, ...]:
        state, part = step(state, *(read(time) for read in readers))
        if not kept:
            return time + 1, state
        if portable:
            return time + 1, state, tf.where(tf.equal(times, time), tf.expand_dims(part, 0), *found)
        return time + 1, state, found[0].write(time, part)

    _, state, *results = tf.while_loop(
        lambda time, *_: time < length,
        body,
        (tf.constant(0), state, *[found] * bool(kept)),
        maximum_iterations=length if internals.is_in_xla() else None,  # its gradient needs that
    )
    if not kept:
        return state, None
    stacked = results[0] if portable else results[0].stack()
    stacked.set_shape((known, state.shape[0], kept))
    return state, stacked
