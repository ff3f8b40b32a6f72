"""The dual objective, which the exact potential and a trained critic are both scored by."""

import numpy as np


def dual_value(
    on_positives: np.ndarray, on_negatives: np.ndarray, lam: float, min_margin: float
) -> float:
    """Σ over both sides of mean[u·f − lam·(min_margin/2 − u·f)₊], with u = ±1 the side.

    >>> dual_value(np.array([0.5]), np.array([-3.0]), lam=2, min_margin=2)
    2.5
    """
    sides = (on_positives, -on_negatives)
    return float(sum(np.mean(f - lam * np.maximum(min_margin / 2 - f, 0)) for f in sides))
