"""Labelled data from a TensorFlow Datasets name, an `.npz` file or a folder of images."""

from deel_style_lip.datasets.encoding import Encoding
from deel_style_lip.datasets.sources import load
from deel_style_lip.datasets.split import Dataset, Split

__all__ = ["Dataset", "Encoding", "Split", "load"]
