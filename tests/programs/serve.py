"""Runs the exports in a folder, in a process that cannot import the package."""

import sys
from pathlib import Path

sys.modules["deel_style_lip"] = None

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

folder = Path(sys.argv[1])
x = np.load(folder / "x.npy")
served = tf.saved_model.load(folder / "served" / "1")
signature = served.signatures["serving_default"]
direct = {name: tf.saved_model.load(folder / name) for name in sys.argv[2:]}
np.savez(
    folder / "results.npz",
    **signature(inputs=tf.constant(x)),
    one_radius=signature(inputs=tf.constant(x[:1]))["radius"],
    plain=keras.models.load_model(folder / "plain.keras")(x),
    **{name: loaded.serve(x) for name, loaded in direct.items()},
)
