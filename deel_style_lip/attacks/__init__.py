"""The four L2 attacks of the hKR paper, run by Foolbox, beside the certified radii."""

from deel_style_lip.attacks.comparison import AttackResult, RefutedCertificateError, attack
from deel_style_lip.attacks.searches import ATTACKS

__all__ = ["ATTACKS", "AttackResult", "RefutedCertificateError", "attack"]
