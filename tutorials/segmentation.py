# %% [markdown]
# # Segmentation
#
# A U-Net gives a class to each pixel, and a certificate gives each pixel a radius. Better still,
# the pixels of one image share the attacker's budget, so that few of them can turn at once.

# %% tags=["parameters"]
EPOCHS = 8

# %%
import matplotlib.pyplot as plt
import numpy as np

import deel_style_lip as lip

rng = np.random.default_rng(0)


def scenes(count):
    """A bright disc and a dark one on noise. They are the classes 1 and 2."""
    rows, columns = np.mgrid[:24, :24]
    y = np.zeros((count, 24, 24), int)
    for label in (1, 2):
        row, column, radius = (
            rng.uniform(*ends, (count, 1, 1)) for ends in [(4, 20), (4, 20), (3, 6)]
        )
        y[(rows - row) ** 2 + (columns - column) ** 2 < radius**2] = label
    return np.choose(y, [0, 1, -1]) + rng.normal(0, 0.4, y.shape), y


(x, y), (x_test, y_test) = scenes(1200), scenes(100)

# %% [markdown]
# ## Train and certify
#
# `epsilon` is the L2 size of the change to the whole image.

# %%
model = lip.recipes.train(x, y, epsilon=1.0, task="pixels", epochs=EPOCHS).model
certificate = lip.certify(model, x_test, y_test)
attacked = lip.attacks.attack(model, x_test[:20], y_test[:20], epsilon=1.0)

print(f"Right: {certificate.accuracy:.1%} of the pixels")
print(f"Safe from every change of size 1: {certificate.certified_accuracy(1, shared=False):.1%}")
print(f"Right under any one such change: {certificate.certified_accuracy(1):.1%}")
print(f"Right under our attack: {attacked.attacked_accuracy:.1%}")

# %% [markdown]
# The radii are small along the edges, and that is where an attack spends its budget.

# %%
figure, axes = plt.subplots(1, 4, figsize=(10, 2.8), layout="constrained")
for ax, title, picture in zip(
    axes,
    ["Input", "Prediction", "Radius of each pixel", "Turned by the attack"],
    [
        x_test[0],
        certificate.predictions[0],
        certificate.radii[0],
        attacked.classes[0] != attacked.predictions[0],
    ],
    strict=True,
):
    ax.imshow(picture)
    ax.set(title=title, xticks=[], yticks=[])
figure.savefig("segmentation.png")
