"""Callbacks for `model.fit`."""

from deel_style_lip.callbacks.certifying import CertificationCallback
from deel_style_lip.callbacks.kernels import CondenseCallback, MonitorCallback
from deel_style_lip.callbacks.schedules import LossParamLog, LossParamScheduler

__all__ = [
    "CertificationCallback",
    "CondenseCallback",
    "LossParamLog",
    "LossParamScheduler",
    "MonitorCallback",
]
