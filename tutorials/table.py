# %% [markdown]
# # A table, with a tolerance for each column
#
# A laboratory measures 30 properties of a tumour, each with some error. Could those errors change
# the diagnosis? The data is scikit-learn's copy of the Wisconsin set, by Wolberg, Street and
# Mangasarian.

# %% tags=["parameters"]
EPOCHS = None  # the recipe's own

# %%
import matplotlib.pyplot as plt
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import deel_style_lip as lip

frame = load_breast_cancer(as_frame=True).frame
frame["diagnosis"] = frame.pop("target").map({0: "malignant", 1: "benign"})
known, new = train_test_split(frame, random_state=0)

# %% [markdown]
# ## Train
#
# Name the tolerances that you know, in each column's own units. The others get a tenth of their
# standard deviation. In the norm `"linf"`, radius 1 lets all the columns be off at once.

# %%
tolerance = {"mean radius": 0.2, "mean area": 20, "mean texture": 0.5}
model = lip.recipes.train(known, "diagnosis", tolerance=tolerance, norm="linf", epochs=EPOCHS).model

# %% [markdown]
# ## Certify
#
# The model records its columns, classes and tolerances, so the new table is all that it needs.
# The missed cancers matter most, so count that class on its own.

# %%
certificate = lip.certify(model, new)
print(f"Right: {certificate.accuracy:.1%}")
print(f"Right whatever the errors: {certificate.certified_accuracy(1):.1%}")
print(f"The same, of the malignant: {certificate.certified_accuracy(1, of='malignant'):.1%}")

doubtful = new.assign(radius=certificate.radii, probability=certificate.confidences)
print(doubtful.query("radius < 1")[["diagnosis", "radius", "probability"]])  # measure these again

# %% [markdown]
# ## Prove more, and write it down
#
# `verify` looks at each row on its own, and finds errors that really change a diagnosis. The report
# is one page to keep with the model.

# %%
verified = lip.verify(model, new, epsilon=[1, 2])
print(verified.at(1))
report = lip.audit(model, new, require="malignant=0.8@1", verification=verified, attacked=20)
report.save("table.html", overwrite=True)

figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
verified.plot(ax=axes)
figure.savefig("table.png")
