"""A small table of a plant, with everything that real ones have."""

import numpy as np
import pandas as pd


def plant(count=300, seed=0):
    rng = np.random.default_rng(seed)
    heat, pressure = rng.normal(70, 5, count).round(2), rng.normal(1e5, 2e3, count).round()
    line = rng.choice(["north", "south"], count)
    load = (heat - 70) / 5 + (pressure - 1e5) / 4e3 + (line == "north") - 0.5
    return pd.DataFrame(
        {
            "pump": [f"P{seed}-{i}" for i in range(count)],
            "heat": np.where(rng.random(count) < 0.02, np.nan, heat),
            "pressure": pressure,
            "line": line,
            "fault": np.where(load > 0, "leak", "none"),
            "wear": (300 + 40 * load).round(1),
            "hot": heat > 70,
            "tight": (pressure > 1e5).astype(int),
        }
    )


def for_target(target, **options):
    """The table without the other targets."""
    others = {"fault", "wear", "hot", "tight"} - set(np.ravel(target))
    return plant(**options).drop(columns=list(others))
