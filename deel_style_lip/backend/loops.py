"""A loop over the steps of a sequence. `keras.ops.scan` cannot run on an unknown length."""

from collections.abc import Callable

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, internals

if backend.TENSORFLOW:
    import tensorflow as tf
else:
    import jax

# From a state and one step of each sequence, to the next state and what to keep of this step.
Step = Callable[..., tuple[Tensor, list[Tensor]]]


def scan(
    step: Step,
    state: Tensor,
    sequences: list[Tensor],
    widths: list[int],
    portable: bool = False,
    reverse: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """Returns the last state, and what was kept of each step. Time is the first axis.

    Args:
        step, state, sequences: what to run, from where, and on what.
        widths: that of each batch of rows that a step keeps.
        portable: whether LiteRT and ONNX must be able to run it. They have no lists of tensors, so
            each step then copies all that is kept.
        reverse: whether to start at the last step. What is kept stays in the order of time.
    """
    if not backend.TENSORFLOW:
        return jax.lax.scan(lambda h, parts: step(h, *parts), state, sequences, reverse=reverse)
    length, batch = tf.shape(sequences[0])[0], tf.shape(state)[0]
    portable = portable and not tf.executing_eagerly()
    if portable:
        times = tf.reshape(tf.range(length), (-1, 1, 1))
        found = [tf.zeros((length, batch, width), state.dtype) for width in widths]
    else:
        shapes = ((state.shape[0], width) for width in widths)
        found = [tf.TensorArray(state.dtype, length, element_shape=shape) for shape in shapes]

    def body(count: Tensor, state: Tensor, found: list[Tensor]) -> tuple[Tensor, ...]:
        time = length - 1 - count if reverse else count
        after, parts = step(state, *(tf.gather(x, time) for x in sequences))
        after.set_shape(state.shape)
        pairs = zip(found, parts, strict=True)
        if portable:
            now = tf.equal(times, time)
            return (
                count + 1,
                after,
                [tf.where(now, tf.expand_dims(new, 0), old) for old, new in pairs],
            )
        return count + 1, after, [old.write(time, new) for old, new in pairs]

    _, state, found = tf.while_loop(
        lambda count, *_: count < length,
        body,
        (tf.constant(0), state, found),
        maximum_iterations=length if internals.is_in_xla() else None,  # its gradient needs that
    )
    stacked = found if portable else [steps.stack() for steps in found]
    for sequence, width in zip(stacked, widths, strict=True):
        sequence.set_shape((sequences[0].shape[0], state.shape[0], width))
    return state, stacked
