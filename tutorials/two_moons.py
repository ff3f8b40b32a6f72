# %% [markdown]
# # Two moons, with certified discs
#
# In two dimensions a certificate can be seen: it is a disc around a point, which the decision
# boundary never enters.

# %% tags=["parameters"]
EPOCHS = 60

# %%
import keras
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons

import deel_style_lip as lip

keras.utils.set_random_seed(0)
x, y = make_moons(2000, noise=0.08, random_state=0)
x_test, y_test = make_moons(500, noise=0.08, random_state=1)

# %% [markdown]
# ## Train
#
# No layer here can stretch a distance, so the one output f changes by at most the distance moved.
# The hKR loss pushes f up on one class and down on the other, as far as that allows, and its hinge
# asks for a gap of `min_margin` between them. So f comes to be the signed distance to the boundary.

# %%
model = lip.Sequential([keras.Input((2,))])
for _ in range(4):
    model.add(lip.layers.SpectralDense(64))
    model.add(lip.layers.GroupSort2())
model.add(lip.layers.FrobeniusDense(1))

rate = keras.optimizers.schedules.CosineDecay(0.01, EPOCHS * len(x) // 100)
model.compile(keras.optimizers.Adam(rate), lip.losses.HKR(alpha=50, min_margin=0.3))
history = model.fit(x, y, batch_size=100, epochs=EPOCHS, verbose=0)

# %% [markdown]
# ## Certify
#
# Each radius comes from a proven bound on the trained weights.

# %%
certificate = lip.certify(model, x_test, y_test)
print(f"Accuracy: {certificate.accuracy:.1%}")
print(f"Certified at 0.1: {certificate.certified_accuracy(0.1):.1%}")

# %% [markdown]
# ## Draw
#
# The discs touch the boundary, or nearly: few radii could be larger.

# %%
grid = np.stack(np.meshgrid(np.linspace(-1.7, 2.7, 220), np.linspace(-1.3, 1.8, 155)), axis=-1)
scores = model.predict(grid.reshape(-1, 2), batch_size=4096, verbose=0).reshape(grid.shape[:2])

figure, axes = plt.subplots(figsize=(7, 5), layout="constrained")
colours = np.array(["tab:blue", "tab:orange"])
axes.scatter(*x_test.T, c=colours[y_test], s=6)
axes.contour(*grid.transpose(2, 0, 1), scores, levels=[0], colors="black")
for i in range(16):
    colour = colours[certificate.predictions[i]]
    axes.add_patch(plt.Circle(x_test[i], certificate.radii[i], color=colour, alpha=0.2))
    axes.plot(*x_test[i], "k+")
axes.set(aspect="equal", title="No change inside a disc can cross the boundary")
figure.savefig("two_moons.png")
