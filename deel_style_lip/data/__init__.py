"""Labelled data from a TensorFlow Datasets name, an `.npz` file or a folder of images."""

from deel_style_lip.data.encoding import Encoding
from deel_style_lip.data.split import Source, Split

__all__ = ["Encoding", "Source", "Split"]
