# %% [markdown]
# # Auditing an ordinary Keras model, and its risk under shift
#
# Bounds and certificates need none of this library's layers. Here they are applied to a plain ReLU
# network on scikit-learn's digits (by E. Alpaydin and C. Kaynak), which is then trained again so
# that more can be proven of it.

# %% tags=["parameters"]
EPOCHS = 60
ATTACKED = 100

# %%
import keras
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import deel_style_lip as lip

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(x / 16, y, random_state=0)


def ordinary_model():
    hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])


def train(model):
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=64, epochs=EPOCHS, verbose=0)


plain = ordinary_model()
train(plain)

# %% [markdown]
# ## The bound, and what `verify` adds
#
# The bound shows which layers cost the most. It is their product, and so certifies few predictions
# of an ordinary network. `verify` proves a bound for each input, and attacks those that are left.

# %%
print(lip.lipschitz_bound(plain))
verified = lip.verify(plain, x_test, y_test, epsilon=[0.25], input_range=(0, 1))
print(
    f"At 0.25: {verified.certificate.certified_accuracy(0.25):.0%} certified, "
    f"{verified.verified_accuracy:.0%} verified, {verified.accuracy_ceiling:.0%} not refuted"
)

# %% [markdown]
# ## The audit
#
# The audit certifies the data, attacks a part of it, and writes one page with a JSON file beside
# it. Given that result, it judges the requirement by what is verified.

# %%
report = lip.audit(
    plain, x_test, y_test, require="80%@0.25", attacked=ATTACKED, verification=verified
)
report.save("audit.html", overwrite=True)
print(report)

# %% [markdown]
# ## Train for a shift
#
# Suppose that the data may drift, by a mean distance of ρ. `RobustModel` adds the worst such drift
# to the loss. It trains the model that it is given, which stays an ordinary one.

# %%
robust = ordinary_model()
train(lip.dro.RobustModel(robust, rho=0.05))

# %% [markdown]
# ## Compare
#
# On the right is a proven ceiling on the error rate under *any* shift of the test set by ρ.

# %%
rho = np.linspace(0, 0.2, 41)
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
errors = {}
for name, model in [("Plain", plain), ("RobustModel", robust)]:
    lip.certify(model, x_test, y_test).plot(ax=left)
    errors[name] = lip.dro.robust_error(model, x_test, y_test, rho).value
    right.plot(rho, 100 * errors[name], label=name)
    risk = lip.dro.robust_risk(model, x_test, y_test, rho=0.05)
    print(f"{name}: cross-entropy {risk.empirical:.2f}, and at most {risk.value:.2f} at ρ = 0.05")
right.set(xlabel="Mean shift ρ", ylabel="Worst error rate, %", xticks=rho[::10])
right.legend()
figure.savefig("auditing.png")
