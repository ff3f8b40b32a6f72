# %% [markdown]
# # MNIST, from `model.add` to a served radius
#
# TensorFlow Datasets downloads MNIST (LeCun, Cortes and Burges; 11 MB) the first time.

# %% tags=["parameters"]
EPOCHS = 5

# %%
import tempfile

import keras
import matplotlib.pyplot as plt
import tensorflow as tf
import tensorflow_datasets as tfds

import deel_style_lip as lip

keras.utils.set_random_seed(0)


def scaled(images, labels):
    return tf.cast(images, "float32") / 255, labels  # radii will be in these units


splits = tfds.load("mnist", split=["train[:95%]", "train[95%:]", "test"], as_supervised=True)
splits[0] = splits[0].shuffle(10_000, seed=0)
train, validation, test = (split.batch(256).map(scaled) for split in splits)

# %% [markdown]
# ## Build
#
# `BatchCentering` subtracts the mean pixel, which changes no distance. Orthogonal layers and
# `GroupSort2` then pass the signal on without stretching it, and without losing much.

# %%
model = lip.Sequential([keras.Input((28, 28, 1))])
model.add(lip.layers.BatchCentering())
model.add(lip.layers.OrthoConv2D(16, 4, strides=2, padding="same"))
model.add(lip.layers.GroupSort2())
model.add(lip.layers.OrthoConv2D(32, 2, strides=2))
model.add(lip.layers.GroupSort2())
model.add(keras.layers.Flatten())
model.add(lip.layers.SpectralDense(256))
model.add(lip.layers.GroupSort2())
model.add(lip.layers.FrobeniusDense(10))

# %% [markdown]
# ## Train
#
# The goal is a radius of 0.3, and a margin of about three times that suits it.

# %%
rate = keras.optimizers.schedules.CosineDecay(0.005, EPOCHS * len(train))
model.compile(keras.optimizers.Adam(rate), lip.losses.MulticlassHKR(alpha=200, min_margin=1.0))
monitor = lip.callbacks.CertificationCallback(validation, epsilons=[0.3])
history = model.fit(train, epochs=EPOCHS, callbacks=[monitor], shuffle=False, verbose=2)

# %% [markdown]
# ## Certify

# %%
certificate = lip.certify(model, test)
print(f"Accuracy: {certificate.accuracy:.1%}")
print(f"Certified at 0.3: {certificate.certified_accuracy(0.3):.1%}")
certificate.plot().savefig("mnist_curve.png")

# %% [markdown]
# ## Serve
#
# The SavedModel needs only TensorFlow. A server can compare each radius with what its use demands,
# and pass the other inputs on to a person.

# %%
with tempfile.TemporaryDirectory() as folder:
    lip.export_saved_model(model, f"{folder}/1")
    served = tf.saved_model.load(f"{folder}/1")
images, _ = next(iter(test))
answer = served.signatures["serving_default"](inputs=images)

order = answer["radius"].numpy().argsort()
figure, rows = plt.subplots(2, 8, figsize=(8, 2.8), layout="constrained")
for axes, i in zip(rows.flat, [*order[-8:], *order[:8]], strict=True):
    axes.imshow(images[i], cmap="gray_r")
    axes.set(title=f"{answer['prediction'][i]}: {answer['radius'][i]:.2f}", xticks=[], yticks=[])
figure.suptitle("Prediction: radius, for the largest and the smallest radii of a batch")
figure.savefig("mnist_radii.png")
