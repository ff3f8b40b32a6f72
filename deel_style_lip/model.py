"""The containers, under deel-lip's module name, with its name for `vanilla_export`."""

from deel_style_lip.program.stock_model import vanilla_export as vanillaModel
from deel_style_lip.training.containers import Model, Sequential

__all__ = ["Model", "Sequential", "vanillaModel"]
