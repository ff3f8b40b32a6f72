# %% [markdown]
# # Wasserstein distances and counterfactuals
#
# The Wasserstein-1 distance between two samples is the least mean distance over which one can be
# moved onto the other. It is also the largest gap in mean that a 1-Lipschitz function can open
# between them, so a Lipschitz network can estimate it. The samples here are the threes and eights
# of scikit-learn's digits (by E. Alpaydin and C. Kaynak).

# %% tags=["parameters"]
STEPS = 2000

# %%
import matplotlib.pyplot as plt
from sklearn.datasets import load_digits

from deel_style_lip import transport

digits = load_digits()
threes, eights = (digits.images[digits.target == digit] / 16 for digit in (3, 8))

# %% [markdown]
# ## Exact, and estimated
#
# The exact solver takes a few thousand points a side. The estimate takes any number, and is proven
# never to be above the exact value.

# %%
exact = transport.wasserstein(threes, eights)
estimate = transport.estimate_wasserstein(threes, eights, steps=STEPS)
print(f"Exact: {exact.value:.3f}. From below: {estimate.value:.3f}")

# %% [markdown]
# ## Counterfactuals
#
# With a hinge, the critic is also a classifier: positive on the threes. Its gradient points along
# the transport plan, so following it turns a three into an eight, and not into adversarial noise.
# At `t=1` an input is at the boundary, and at `t=2` as far beyond it.

# %%
critic = transport.estimate_hinge_transport(threes, eights, lam=1, steps=STEPS).critic
moved = transport.counterfactuals(critic, threes, t=2, clip=(0, 1))
print(f"{moved.reached.mean():.0%} of the threes are now classified as eights")

pictures = {
    "Three": threes,
    "t = 1": transport.counterfactuals(critic, threes, t=1, clip=(0, 1)).points,
    "t = 2": moved.points,
    "Its partner\nin the plan": eights[exact.plan.argmax(axis=1)],
}
figure, rows = plt.subplots(4, 8, figsize=(8, 4), layout="constrained")
for row, (name, images) in zip(rows, pictures.items(), strict=True):
    row[0].set_ylabel(name)
    for axes, image in zip(row, images[::20], strict=False):
        axes.imshow(image, cmap="gray_r", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[])
figure.savefig("wasserstein.png")
