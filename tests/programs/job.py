"""One training job, on whatever `argv` names: folder, engine, and a step at which to be killed."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from support import blobs

import deel_style_lip as lip
from deel_style_lip import layers, losses, metrics

folder, engine, fatal_step = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
strategy = tf.distribute.get_strategy()
if engine == "mirrored":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
elif engine == "workers":
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
elif engine == "data-parallel":
    assert len(keras.distribution.list_devices()) == 2
    keras.distribution.set_distribution(keras.distribution.DataParallel())


class Kill(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)


rng = np.random.default_rng(0)
# On TensorFlow the batches do not split evenly, and the last has one sample.
size = 8 if keras.backend.backend() == "jax" else 7
x, y = blobs(rng, 22 + 2 * (size == 8))
with strategy.scope():
    inputs = keras.Input((6,))
    features = layers.OrthoConv1D(4, 3)(keras.layers.Reshape((3, 2))(inputs))
    features = layers.Householder()(layers.BatchCentering()(features))
    features = layers.SpectralDense(8, layers.GroupSort2())(keras.layers.Flatten()(features))
    model = lip.Model(inputs, [layers.FrobeniusDense(3, name=name)(features) for name in "abc"])
    for weight in model.trainable_weights:
        weight.assign(rng.normal(size=weight.shape).astype("float32"))
    model.condense()
    model.compile(
        keras.optimizers.SGD(0.02, momentum=0.5),
        [
            losses.MulticlassHKR(),
            losses.MulticlassSoftHKR(min_margin=0.1, alpha_mean=0.7),
            losses.RadiusLoss(1, reduction="mean_with_sample_weight"),
        ],
        metrics={"a": [metrics.MulticlassKR(), metrics.CategoricalProvableAvgRobustness()]},
    )

history = lip.resumable_fit(
    model,
    x,
    (y, y, y),
    sample_weight=rng.random(len(x)),
    backup_dir=folder,
    epochs=4,
    batch_size=size,
    validation_data=(x, (y, y, y)),
    callbacks=[lip.callbacks.LossParamScheduler("alpha", [1, 9], [0, 12]), Kill()],
    verbose=0,
).history
# Keras weighs the batches of each output's own loss by a static size, which replicas lack.
last = [
    values[-1] for key, values in sorted(history.items()) if key[-6:-4] not in ("a_", "b_", "c_")
]
weights = np.concatenate([np.ravel(weight) for weight in model.get_weights()])
bound = lip.lipschitz_bound(model).value
np.savez(folder / sys.argv[4], weights=weights, logs=last, epochs=len(history["loss"]), bound=bound)
