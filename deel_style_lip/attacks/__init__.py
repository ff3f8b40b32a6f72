"""Attacks beside the certificates: Foolbox's four of the hKR paper, and gradient descent."""

from deel_style_lip.attacks.budget import PixelAttack, RegressionAttack
from deel_style_lip.attacks.comparison import RefutedCertificateError, attack
from deel_style_lip.attacks.result import AttackResult
from deel_style_lip.attacks.searches import ATTACKS

__all__ = [
    "ATTACKS",
    "AttackResult",
    "PixelAttack",
    "RefutedCertificateError",
    "RegressionAttack",
    "attack",
]
