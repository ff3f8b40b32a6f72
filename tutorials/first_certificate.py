# %% [markdown]
# # A first certificate
#
# Train a Lipschitz classifier on scikit-learn's bundled 8×8 digits (by E. Alpaydin and
# C. Kaynak), prove a radius for each prediction, attack it, and serve it. It needs no network.

# %% tags=["parameters"]
EPOCHS = 40

# %%
import tempfile

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import deel_style_lip as lip

keras.utils.set_random_seed(0)
digits = load_digits()
images = (digits.images[..., None] / 16).astype("float32")  # radii will be in these units
x, x_test, y, y_test = train_test_split(images, digits.target, test_size=0.2, random_state=0)
x, x_val, y, y_val = train_test_split(x, y, test_size=0.15, random_state=0)

# %% [markdown]
# ## Build
#
# The first layer subtracts the mean image, which makes training much easier and changes no
# distance. No layer of the body can stretch one. `GroupSort2` stands in for ReLU: it only reorders
# values, so no signal is lost. `FrobeniusDense` gives each class a weight vector of norm 1.

# %%
model = lip.Sequential([keras.Input((8, 8, 1))])
model.add(keras.layers.Rescaling(1.0, offset=-x.mean(axis=0)))
model.add(lip.layers.SpectralConv2D(16, 2, strides=2))
model.add(lip.layers.GroupSort2())
model.add(keras.layers.Flatten())
for _ in range(2):
    model.add(lip.layers.SpectralDense(128))
    model.add(lip.layers.GroupSort2())
model.add(lip.layers.FrobeniusDense(10))

# %% [markdown]
# ## Train
#
# The hinge asks for a gap of `min_margin` between classes, so set it to about three times the
# radius that you care about. `alpha` trades accuracy (high) against large radii (low). The
# callback certifies the validation data after each epoch, and `EarlyStopping` keeps the best one.

# %%
model.compile(keras.optimizers.Adam(3e-3), lip.losses.MulticlassHKR(alpha=100, min_margin=0.75))
callbacks = [
    lip.callbacks.CertificationCallback((x_val, y_val), epsilons=[0.25]),
    keras.callbacks.EarlyStopping(
        "certified_accuracy", mode="max", patience=8, restore_best_weights=True
    ),
]
history = model.fit(x, y, batch_size=64, epochs=EPOCHS, callbacks=callbacks, verbose=2)

# %% [markdown]
# ## Certify
#
# The bound is proven from the weights, layer by layer. You never type a constant.

# %%
print(lip.lipschitz_bound(model))
certificate = lip.certify(model, x_test, y_test)
print(f"Accuracy: {certificate.accuracy:.1%}")
print(f"Certified at 0.25: {certificate.certified_accuracy(0.25):.1%}")
certificate.plot().savefig("first_certificate.png")

# %% [markdown]
# ## Attack
#
# Step straight down the gradient of each prediction's margin. A step as long as the radius changes
# nothing, and one twice as long changes most predictions: the certificate is true, and tight.

# %%
inputs = tf.constant(x_test)
with tf.GradientTape() as tape:
    tape.watch(inputs)
    top_two = tf.math.top_k(model(inputs), 2).values
    margin = top_two[:, 0] - top_two[:, 1]
direction = -tf.math.l2_normalize(tape.gradient(margin, inputs), axis=(1, 2, 3))
for where, factor in [("inside their radius", 1), ("at twice their radius", 2)]:
    attacked = model(inputs + factor * certificate.radii[:, None, None, None] * direction)
    changed = np.sum(np.argmax(attacked, axis=1) != certificate.predictions)
    print(f"Predictions changed {where}: {changed}")

# %% [markdown]
# ## Serve
#
# The SavedModel is stock TensorFlow, and returns the radius with each prediction.

# %%
with tempfile.TemporaryDirectory() as folder:
    lip.export_saved_model(model, f"{folder}/1")
    served = tf.saved_model.load(f"{folder}/1")
answer = served.signatures["serving_default"](inputs=inputs[:3])
print("Served:", answer["prediction"].numpy(), "with radii", answer["radius"].numpy())
