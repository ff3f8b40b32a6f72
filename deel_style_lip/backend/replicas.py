"""Training on several devices or workers, with `tf.distribute` or on JAX."""

import contextlib
from collections.abc import Callable

import keras

from deel_style_lip.backend import TENSORFLOW, Tensor

if TENSORFLOW:
    import tensorflow as tf
else:
    import jax


def count() -> int:
    """How many `tf.distribute` replicas each hold a part of this batch. JAX sees it whole."""
    context = tf.distribute.get_replica_context() if TENSORFLOW else None
    return context.num_replicas_in_sync if context else 1


def total(tensor: Tensor) -> Tensor:
    """The sum of the tensor over all replicas, with its gradient."""
    if count() == 1:
        return tensor
    return tf.distribute.get_replica_context().all_reduce("SUM", tensor)


def never_empty(function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """Applies `function`, with a dummy sample if this replica got none of a short last batch.

    TensorFlow's convolutions and mirrored paddings fail on an empty batch.
    """
    if count() == 1 or batch.shape[0]:
        return function(batch)
    size = tf.shape(batch)[0]
    margins = [[0, tf.maximum(1 - size, 0)]] + [[0, 0]] * (len(batch.shape) - 1)
    return function(tf.pad(batch, margins))[:size]


def on_one_of_several_workers() -> bool:
    """Whether this is a replica's step, under a strategy that spans several processes."""
    strategy = tf.distribute.get_strategy() if count() > 1 else None
    return (
        strategy is not None
        and isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        and len(strategy.extended.worker_devices) < strategy.num_replicas_in_sync
    )


def is_chief(model: keras.Model) -> bool:
    """Whether this process is the one, of all that train the model, that writes its files."""
    if TENSORFLOW:
        return model.distribute_strategy.extended.should_checkpoint
    return jax.process_index() == 0


def workers_agree(model: keras.Model, number: int) -> bool:
    """Whether all the workers that train the model pass the same number. Each must call this."""
    if not TENSORFLOW or model.distribute_strategy.num_replicas_in_sync == 1:
        return True
    strategy = model.distribute_strategy
    numbers = strategy.gather(strategy.run(tf.function(tf.identity), (tf.constant([number]),)), 0)
    return bool(tf.reduce_all(numbers == number))


def scope_of(model: keras.Model) -> contextlib.AbstractContextManager:
    """Where the variables that go with the model's are to be made."""
    return model.distribute_strategy.scope() if TENSORFLOW else contextlib.nullcontext()
