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
from deel_style_lip.backend.native import NativeStatus, native_status
from deel_style_lip.certificates.bounds import LipschitzBound
from deel_style_lip.certificates.calibration import Calibration, calibrate
from deel_style_lip.certificates.certification import Certifier, certify
from deel_style_lip.certificates.conformal import ConformalPredictor, conformal
from deel_style_lip.certificates.estimates import (
    LipschitzEstimate,
    estimate_convolution_factor,
    estimate_lipschitz,
)
from deel_style_lip.certificates.intervals import RegressionCertificate
from deel_style_lip.certificates.proof import lipschitz_bound
from deel_style_lip.certificates.result import Certificate
from deel_style_lip.certificates.singular_values import SingularValues, singular_values
from deel_style_lip.core.layer import Gain, LipschitzLayer
from deel_style_lip.data.schema import Schema
from deel_style_lip.dro.verifiable import VerifiableModel
from deel_style_lip.export.converters import export_litert, export_onnx
from deel_style_lip.export.saved_model import export_saved_model
from deel_style_lip.export.streaming import export_step
from deel_style_lip.model import vanillaModel as vanillaModel
from deel_style_lip.program.lowering import UnboundedError
from deel_style_lip.program.rules import register_rule
from deel_style_lip.program.stock_model import vanilla_export
from deel_style_lip.report import Report, audit
from deel_style_lip.training.containers import Model, Sequential
from deel_style_lip.training.resuming import resumable_fit
from deel_style_lip.user_io.loading import load_model
from deel_style_lip.verification.intervals import RegressionVerification
from deel_style_lip.verification.result import Verification
from deel_style_lip.verification.verifying import check_proofs, verify

__version__ = importlib.metadata.version("deel_style_lip")

__all__ = [
    "Calibration",
    "Certificate",
    "Certifier",
    "ConformalPredictor",
    "Gain",
    "LipschitzBound",
    "LipschitzEstimate",
    "LipschitzLayer",
    "Model",
    "NativeStatus",
    "RegressionCertificate",
    "RegressionVerification",
    "Report",
    "Schema",
    "Sequential",
    "SingularValues",
    "UnboundedError",
    "VerifiableModel",
    "Verification",
    "activations",
    "attacks",
    "audit",
    "calibrate",
    "callbacks",
    "certify",
    "check_proofs",
    "conformal",
    "constraints",
    "dro",
    "estimate_convolution_factor",
    "estimate_lipschitz",
    "export_litert",
    "export_onnx",
    "export_saved_model",
    "export_step",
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
    "verify",
]
