"""Two replicas with unequal sizes and class counts give the loss and gradients of one device."""

import keras
import numpy as np
import tensorflow as tf
from support import blobs

import deel_style_lip as lip


def network():
    layers = lip.layers
    body = [keras.layers.Reshape((3, 2)), layers.OrthoConv1D(4, 3), layers.BatchCentering()]
    body += [layers.Householder(), keras.layers.Flatten(), layers.SpectralDense(8)]
    return lip.Sequential([keras.Input((6,)), *body, layers.GroupSort2(), layers.FrobeniusDense(3)])


(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
x, y = blobs(np.random.default_rng(0), 11)
y = np.sort(y)
loss, single = lip.losses.MulticlassHKR(), network()
with strategy.scope():
    mirrored = network()
    mirrored.set_weights(single.get_weights())
    mirrored.compile(keras.optimizers.SGD(0.01), loss)
single.compile(keras.optimizers.SGD(0.01), loss)

parts = strategy.experimental_distribute_values_from_function(
    lambda context: [
        tf.constant(np.split(a, [3])[context.replica_id_in_sync_group]) for a in (x, y)
    ]
)
total = strategy.reduce("SUM", strategy.run(lambda x, y: loss(y, mirrored(x)), parts), None)
np.testing.assert_allclose(total, loss(y, single(x)), rtol=1e-5)

for model in (single, mirrored):
    model.fit(x, y, batch_size=8, epochs=3, shuffle=False, verbose=0)
np.testing.assert_allclose(mirrored(x), single(x), atol=1e-5)
np.testing.assert_allclose(lip.certify(mirrored, x).radii, lip.certify(single, x).radii, atol=1e-5)


def robust():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, "softmax")])
    wrapped = lip.dro.RobustModel(model, 0.1)
    wrapped.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    return wrapped


with strategy.scope():
    mirrored = robust()
single = robust()
single.set_weights(mirrored.get_weights())
logs = [m.fit(x[:8], y[:8], epochs=2, shuffle=False, verbose=0) for m in (single, mirrored)]
np.testing.assert_allclose(mirrored(x), single(x), atol=1e-5)
np.testing.assert_allclose(*(log.history["loss"] for log in logs), rtol=1e-5)
print("done")
