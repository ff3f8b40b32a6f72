"""Keras 3 networks with a proven Lipschitz constant, and a certified radius for each prediction.

Importing this package registers its classes, so that `keras.models.load_model` finds them.
"""

import importlib.metadata

from deel_style_lip import callbacks, layers, linalg, losses, metrics
from deel_style_lip.bounds import LipschitzBound, UnboundedError, lipschitz_bound, register_rule
from deel_style_lip.certification import Certificate, certify
from deel_style_lip.containers import Model, Sequential
from deel_style_lip.export import vanilla_export
from deel_style_lip.native import NativeStatus, native_status
from deel_style_lip.serving import export_saved_model

__version__ = importlib.metadata.version("deel_style_lip")

__all__ = [
    "Certificate",
    "LipschitzBound",
    "Model",
    "NativeStatus",
    "Sequential",
    "UnboundedError",
    "callbacks",
    "certify",
    "export_saved_model",
    "layers",
    "linalg",
    "lipschitz_bound",
    "losses",
    "metrics",
    "native_status",
    "register_rule",
    "vanilla_export",
]
