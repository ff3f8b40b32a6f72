"""Optimal transport between two samples, exact or estimated, and counterfactuals that follow it."""

from deel_style_lip.transport.exact import (
    MOST_PAIRS,
    MOST_POINTS,
    Transport,
    hinge_transport,
    wasserstein,
)
from deel_style_lip.transport.explanations import Counterfactuals, counterfactuals
from deel_style_lip.transport.neural import (
    TransportEstimate,
    estimate_hinge_transport,
    estimate_wasserstein,
)

__all__ = [
    "MOST_PAIRS",
    "MOST_POINTS",
    "Counterfactuals",
    "Transport",
    "TransportEstimate",
    "counterfactuals",
    "estimate_hinge_transport",
    "estimate_wasserstein",
    "hinge_transport",
    "wasserstein",
]
