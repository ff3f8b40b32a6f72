# %% [markdown]
# # Regression with a limit on the slope
#
# Sometimes the physics says how fast an output can change. A Lipschitz model keeps that limit at
# every input, also far from the data, and turns the error of a sensor into a proven error bar.

# %% tags=["parameters"]
EPOCHS = 1500

# %%
import keras
import matplotlib.pyplot as plt
import numpy as np

import deel_style_lip as lip

keras.utils.set_random_seed(0)


def truth(x):
    return np.sin(2 * x)  # its slope is at most 2


rng = np.random.default_rng(0)
x = rng.uniform(-3, 3, (60, 1))
y = truth(x) + rng.normal(0, 0.1, x.shape)
y[::10] += rng.choice([-2, 2], (6, 1))  # faulty readings

# %% [markdown]
# ## Two models
#
# `k_coef_lip` sets the limit, in units of the output over units of the input. Any Keras loss will
# do. Beside it is a ReLU network of the same size.

# %%
limited = lip.Sequential([keras.Input((1,))], k_coef_lip=2)
free = keras.Sequential([keras.Input((1,))])
for _ in range(4):
    limited.add(lip.layers.SpectralDense(32, activation=lip.layers.GroupSort2()))
    free.add(keras.layers.Dense(32, activation="relu"))
limited.add(lip.layers.FrobeniusDense(1))
free.add(keras.layers.Dense(1))

for model in (limited, free):
    rate = keras.optimizers.schedules.CosineDecay(0.02, EPOCHS)
    model.compile(keras.optimizers.Adam(rate), "mean_squared_error")
    for _ in range(EPOCHS):  # each is one batch
        model.train_on_batch(x, y)

# %% [markdown]
# ## What is proven
#
# If an input is off by δ, the output is off by at most the bound times δ. `certify` gives that
# interval, with an allowance for float32's rounding.

# %%
grid = np.linspace(-3, 3, 1000)[:, None]
figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
axes.plot(x, y, "k.", label="Readings")
axes.plot(grid, truth(grid), "k:", label="Truth")
for name, model in [("ReLU network", free), ("Lipschitz network", limited)]:
    curve, bound = model.predict(grid, verbose=0), lip.lipschitz_bound(model).value
    error = np.sqrt(np.mean((curve - truth(grid)) ** 2))
    axes.plot(grid, curve, label=f"{name}: slope ≤ {bound:.3g}, error {error:.2f}")

low, high = np.squeeze(lip.certify(limited, grid).interval(0.1))
axes.fill_between(grid[:, 0], low, high, color="C1", alpha=0.2, label="If the input is off by 0.1")
axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=2, frameon=False)
figure.savefig("regression.png")
