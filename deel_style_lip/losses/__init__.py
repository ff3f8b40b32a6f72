"""Losses for Lipschitz networks. Those that deel-lip has keep its names and its values.

All take raw outputs, with no softmax or sigmoid, and any labels that `labels.decode` reads.
"""

from deel_style_lip.losses.base import LipschitzLoss
from deel_style_lip.losses.crossentropy import (
    OffsetCrossentropy,
    TauBinaryCrossentropy,
    TauCategoricalCrossentropy,
    TauSparseCategoricalCrossentropy,
)
from deel_style_lip.losses.hkr import (
    HKR,
    KR,
    HingeMargin,
    MulticlassHinge,
    MulticlassHKR,
    MulticlassKR,
)
from deel_style_lip.losses.radius import RadiusLoss
from deel_style_lip.losses.rivals import (
    CategoricalHinge,
    MulticlassLseHKR,
    MulticlassSoftHKR,
    MultiMargin,
)

__all__ = [
    "HKR",
    "KR",
    "CategoricalHinge",
    "HingeMargin",
    "LipschitzLoss",
    "MultiMargin",
    "MulticlassHKR",
    "MulticlassHinge",
    "MulticlassKR",
    "MulticlassLseHKR",
    "MulticlassSoftHKR",
    "OffsetCrossentropy",
    "RadiusLoss",
    "TauBinaryCrossentropy",
    "TauCategoricalCrossentropy",
    "TauSparseCategoricalCrossentropy",
]
