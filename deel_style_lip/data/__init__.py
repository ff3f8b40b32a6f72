"""Users' data: arrays, tables, `.npz` files, folders of images and TensorFlow Datasets."""

from deel_style_lip.data.encoding import Encoding
from deel_style_lip.data.split import Source, Split

__all__ = ["Encoding", "Source", "Split"]
