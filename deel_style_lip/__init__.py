"""Keras 3 networks with a proven Lipschitz constant, and a certified radius for each prediction.

Importing this package registers its classes, so that `keras.models.load_model` finds them.
"""

import importlib.metadata

from deel_style_lip import (
    activations,
    callbacks,
    constraints,
    initializers,
    layers,
    linalg,
    losses,
    metrics,
    model,
    regularizers,
    testing,
)
from deel_style_lip.bounds import LipschitzBound, UnboundedError, lipschitz_bound, register_rule
from deel_style_lip.certification import Certificate, certify
from deel_style_lip.containers import Model, Sequential
from deel_style_lip.contract import Gain, LipschitzLayer
from deel_style_lip.estimates import (
    LipschitzEstimate,
    estimate_convolution_factor,
    estimate_lipschitz,
)
from deel_style_lip.export import vanilla_export
from deel_style_lip.native import NativeStatus, native_status
from deel_style_lip.resuming import resumable_fit
from deel_style_lip.serving import export_saved_model
from deel_style_lip.spectra import SingularValues, singular_values

__version__ = importlib.metadata.version("deel_style_lip")

__all__ = [
    "Certificate",
    "Gain",
    "LipschitzBound",
    "LipschitzEstimate",
    "LipschitzLayer",
    "Model",
    "NativeStatus",
    "Sequential",
    "SingularValues",
    "UnboundedError",
    "activations",
    "callbacks",
    "certify",
    "constraints",
    "estimate_convolution_factor",
    "estimate_lipschitz",
    "export_saved_model",
    "initializers",
    "layers",
    "linalg",
    "lipschitz_bound",
    "losses",
    "metrics",
    "model",
    "native_status",
    "register_rule",
    "regularizers",
    "resumable_fit",
    "singular_values",
    "testing",
    "vanilla_export",
]
