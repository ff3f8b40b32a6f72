"""The main job on Keras's JAX backend."""

import sys

import jax
import keras
import numpy as np
import tensorflow as tf
from support import blobs, cnn, scramble

import deel_style_lip as lip

assert keras.backend.backend() == "jax" and not lip.native_status().active
rng = np.random.default_rng(0)
keras.utils.set_random_seed(0)
model, (x, y) = scramble(cnn(), rng), blobs(rng, 128, (8, 8, 2))
model.compile(keras.optimizers.Adam(0.05), lip.losses.MulticlassHKR())
callback = lip.callbacks.CertificationCallback((x, y), 0.05)
history = model.fit(x, y, epochs=25, callbacks=[callback], verbose=0).history
assert history["certified_accuracy"][-1] > 0.8, history

plain = lip.vanilla_export(model)
np.testing.assert_allclose(plain(x), model.predict(x, verbose=0), atol=1e-5)
jacobian = np.asarray(jax.jacrev(plain)(x[:1]), np.float64).reshape(3, -1)
assert np.linalg.norm(jacobian, 2) <= lip.lipschitz_bound(model).value <= np.sqrt(3)
gradient = jax.grad(lambda m: lip.linalg.power_iteration([m], 30)[0][0])(np.diag([3.0, 1.0]))
np.testing.assert_allclose(gradient, np.diag([1, 0]), atol=1e-6)

estimate = lip.estimate_lipschitz(model, x[:1], iterations=60).value
assert 0.99 <= estimate / np.linalg.norm(jacobian, 2) <= 1

long = keras.Sequential([keras.Input((40, 6)), lip.layers.OrthoConv1D(6, 33)])
signals = rng.normal(size=(8, 40, 6))
outputs = np.float64(scramble(long, rng).predict(signals, verbose=0))
distances = [np.linalg.norm(batch[0] - batch[1]) for batch in (outputs, signals)]
np.testing.assert_allclose(*distances, rtol=1e-6)

many = lip.certify(model, np.tile(x, (300, 1, 1, 1))).radii  # enough to be compiled
np.testing.assert_allclose(many[-128:], callback.certificate.radii, atol=1e-5)

lip.export_saved_model(model, sys.argv[1])
served = tf.saved_model.load(sys.argv[1])
np.testing.assert_allclose(served.serve(x)["radius"], callback.certificate.radii, atol=1e-5)
print("done")
