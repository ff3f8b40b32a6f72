"""An audit of a model on data: one self-contained page, with JSON beside it."""

from deel_style_lip.report.auditing import audit
from deel_style_lip.report.document import Report

__all__ = ["Report", "audit"]
