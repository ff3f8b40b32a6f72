"""Keras 3 networks with a proven Lipschitz constant, and a certified radius for each prediction.

Importing this package registers its classes, so that `keras.models.load_model` finds them.
"""

import importlib.metadata

from deel_style_lip import (
    activations,
    attacks,
    callbacks,
    constraints,
    dro,
    initializers,
    layers,
    linalg,
    losses,
    metrics,
    model,
    models,
    recipes,
    regularizers,
    testing,
    transport,
)
from deel_style_lip.bounds import LipschitzBound, UnboundedError, lipschitz_bound, register_rule
from deel_style_lip.certification import Certificate, certify
from deel_style_lip.containers import Model, Sequential
from deel_style_lip.contract import Gain, LipschitzLayer
from deel_style_lip.converting import export_litert, export_onnx
from deel_style_lip.estimates import (
    LipschitzEstimate,
    estimate_convolution_factor,
    estimate_lipschitz,
)
from deel_style_lip.export import vanilla_export
from deel_style_lip.loading import load_model
from deel_style_lip.native import NativeStatus, native_status
from deel_style_lip.report import Report, audit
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
    "Report",
    "Sequential",
    "SingularValues",
    "UnboundedError",
    "activations",
    "attacks",
    "audit",
    "callbacks",
    "certify",
    "constraints",
    "dro",
    "estimate_convolution_factor",
    "estimate_lipschitz",
    "export_litert",
    "export_onnx",
    "export_saved_model",
    "initializers",
    "layers",
    "linalg",
    "lipschitz_bound",
    "load_model",
    "losses",
    "metrics",
    "model",
    "models",
    "native_status",
    "recipes",
    "register_rule",
    "regularizers",
    "resumable_fit",
    "singular_values",
    "testing",
    "transport",
    "vanilla_export",
]
