# %% [markdown]
# # Several devices
#
# The hKR loss takes means over each class. Ours takes them over all replicas, so training on
# several devices gives the weights that one would, however a batch is split. This needs no GPU:
# it splits the CPU in two. Run it in a new process, or restart the notebook's kernel first.

# %% tags=["parameters"]
EPOCHS = 20

# %%
import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import deel_style_lip as lip

devices = tf.config.list_physical_devices("GPU")
if len(devices) > 1:
    strategy = tf.distribute.MirroredStrategy()
else:
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

x, y = load_digits(return_X_y=True)  # by E. Alpaydin and C. Kaynak
x, x_test, y, y_test = x[:1500] / 16, x[1500:] / 16, y[:1500], y[1500:]

# %% [markdown]
# ## The only change is the scope
#
# Make and compile the model inside it. `batch_size` counts the samples of all devices together.
# `resumable_fit` is `fit` with a seeded order of samples. Given a `backup_dir`, it also survives a
# kill.


# %%
def trained(strategy):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = lip.Sequential([keras.Input((64,)), lip.layers.BatchCentering()])
        model.add(lip.layers.SpectralDense(64, activation=lip.layers.GroupSort2()))
        model.add(lip.layers.FrobeniusDense(10))
        model.compile(keras.optimizers.SGD(0.005), lip.losses.MulticlassHKR(100, min_margin=0.6))
    options = {"epochs": EPOCHS, "batch_size": 100, "backup_dir": None, "verbose": 0}
    return model, lip.resumable_fit(model, x, y, **options).history["loss"]


one, one_losses = trained(tf.distribute.get_strategy())
several, several_losses = trained(strategy)

# %% [markdown]
# ## The same model
#
# They differ only by rounding, which a long run amplifies. Certifying and exporting need no scope.

# %%
difference = np.abs(one(x_test) - several(x_test)).max()
print(f"The logits differ by at most {difference:.0e}")
print(lip.certify(several, x_test, y_test))

figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
epochs = np.arange(1, EPOCHS + 1)
axes.plot(epochs, one_losses, label="One device")
axes.plot(epochs, several_losses, "o", label=f"{strategy.num_replicas_in_sync} devices")
axes.set(xlabel="Epoch", ylabel="hKR loss", xticks=epochs[1::2])
axes.legend()
figure.savefig("several_devices.png")
