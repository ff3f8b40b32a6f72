"""Distributional robustness, after Cranko et al.: worst cases over a Wasserstein ball.

docs/dro.md gives the formulae, and where they correct the paper.
"""

from deel_style_lip.dro.frontier import WorstCase
from deel_style_lip.dro.risk import robust_error, robust_risk
from deel_style_lip.dro.training import RobustModel

__all__ = ["RobustModel", "WorstCase", "robust_error", "robust_risk"]
