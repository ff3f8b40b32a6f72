"""The containers, under deel-lip's module name, with its name for `vanilla_export`."""

from deel_style_lip.containers import Model, Sequential
from deel_style_lip.export import vanilla_export as vanillaModel

__all__ = ["Model", "Sequential", "vanillaModel"]
