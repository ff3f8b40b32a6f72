"""Files that serve a model with its radii: SavedModel, LiteRT and ONNX."""
