"""Runs the same calls in deel-lip 1.5.0 and here, and fails if a value differs by over 1e-5.

python benchmarks/deel_lip_values.py
"""

import importlib
import json
import math
import sys
from typing import Any

import numpy as np
import peers

# The class, its arguments, and the labels that deel-lip needs for it.
CALLS: list[tuple[str, tuple, str]] = [
    *(
        (f"losses.{name}", arguments, labels)
        for labels in ("signs", "tags")
        for name, arguments in [
            ("KR", ()),
            ("HingeMargin", (0.7,)),
            ("HKR", (7.0, 0.7)),
            ("HKR", (math.inf, 2.0)),
            ("TauBinaryCrossentropy", (3.0,)),
        ]
    ),
    ("losses.MulticlassKR", (), "hot"),
    ("losses.MulticlassHinge", (0.7,), "hot"),
    ("losses.MulticlassHKR", (7.0, 0.7), "hot"),
    ("losses.MulticlassHKR", (math.inf, 2.0), "hot"),
    ("losses.MultiMargin", (0.7,), "hot"),
    ("losses.CategoricalHinge", (0.7,), "hot"),
    ("losses.TauCategoricalCrossentropy", (3.0,), "hot"),
    ("losses.TauCategoricalCrossentropy", (3.0,), "smooth"),
    ("losses.TauSparseCategoricalCrossentropy", (0.3,), "numbers"),
    ("metrics.BinaryProvableRobustAccuracy", (0.2, 2.0), "signs"),
    ("metrics.BinaryProvableAvgRobustness", (2.0, True), "signs"),
    ("metrics.CategoricalProvableRobustAccuracy", (0.1, 2.0, False), "hot"),
    ("metrics.CategoricalProvableAvgRobustness", (2.0, True, False), "hot"),
]


def values(package: str) -> list[list[float]]:
    """For each call, its value on batches of several sizes, without and with sample weights."""
    import tensorflow as tf

    rng, found = np.random.default_rng(0), []
    for path, arguments, kind in CALLS:
        module, name = path.split(".")
        make: Any = getattr(importlib.import_module(f"{package}.{module}"), name)
        row = []
        for count in (1, 5, 64):
            classes = rng.integers(0, 6, count)
            labels = {
                "signs": rng.choice([-1.0, 1.0], (count, 1)),
                "tags": rng.choice([0.0, 1.0], (count, 6)),
                "hot": np.eye(6)[classes],
                "smooth": 0.7 * np.eye(6)[classes] + 0.05,
                "numbers": classes,
            }[kind]
            logits = rng.normal(size=(count, 1 if kind == "signs" else 6))
            y, z, weights = (tf.constant(a, "float32") for a in (labels, logits, rng.random(count)))
            row.append(float(make(*arguments)(y, z)))
            if module == "losses":  # deel-lip's metrics are losses, and so do not divide by weights
                row.append(float(make(*arguments)(y, z, weights)))
        found.append(row)
    return found


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(values(sys.argv[1])))
        sys.exit()
    theirs = json.loads(peers.last_line(peers.python_of("deel-lip"), __file__, "deel.lip"))
    gaps = []
    for call, peer, ours in zip(CALLS, theirs, values("deel_style_lip"), strict=True):
        finite = np.isfinite(peer)  # deel-lip's KR can be NaN where a class fills the batch
        gaps.append(np.abs(np.subtract(peer, ours))[finite].max() + 0 * np.sum(ours))
        print(f"{gaps[-1]:.1e}", *call, "" if finite.all() else "(apart from deel-lip's NaN)")
    sys.exit(not all(gap <= 1e-5 for gap in gaps))
