# %% [markdown]
# # Forecasting, with certified bands
#
# A recurrent network predicts the next 12 readings of a sensor from its last 48. The readings have
# errors, and the bands say how far those errors can move the forecast. They say nothing about how
# wrong the forecast is for other reasons.

# %% tags=["parameters"]
EPOCHS = 25

# %%
import matplotlib.pyplot as plt
import numpy as np

import deel_style_lip as lip

rng = np.random.default_rng(0)
hours = np.arange(4000)
drift = np.convolve(rng.normal(size=len(hours)), np.ones(100) / 6, "same")
temperature = 15 + 5 * np.sin(2 * np.pi * hours / 24) + drift + rng.normal(0, 0.2, len(hours))

windows = np.lib.stride_tricks.sliding_window_view(temperature, 60)
x, y = windows[:, :48, None], windows[:, 48:]
past, future = slice(0, 3000), slice(3060, None)  # so that no window is in both

# %% [markdown]
# ## Train
#
# Each reading may be off by 0.1 degrees, all at once. Left to itself, the recipe would compare
# dense, convolutional and recurrent networks, and choose the constant. This plan settles both.

# %%
plan = lip.recipes.Plan("rnn", EPOCHS, 0.01, batch_size=128, width=32, depth=1, constant=0.6)
options = {"task": "regression", "tolerance": 0.1, "norm": "linf"}
model = lip.recipes.train(x[past], y[past], recipe=plan, **options).model

certificate = lip.certify(model, x[future], y[future])
lower, upper = certificate.interval(1)
print(
    f"Mean error: {certificate.mean_error:.2f}, and {certificate.certified_error(1):.2f} at worst"
)

# %%
figure, axes = plt.subplots(figsize=(8, 3.5), layout="constrained")
ahead = np.arange(48, 60)
axes.plot(windows[future][0], "k.", label="Readings")
axes.plot(ahead, certificate.predictions[0], label="Forecast")
axes.fill_between(ahead, lower[0], upper[0], alpha=0.25, label="For any errors within 0.1")
axes.set(xlabel="Hour", ylabel="Temperature")
axes.legend()
figure.savefig("forecasting.png")

# %% [markdown]
# ## On a device
#
# One step of the network is a file of its own. It takes a reading and the state, and returns the
# forecast and the next state.

# %%
print(lip.export_step(model, "forecast_step", overwrite=True))
