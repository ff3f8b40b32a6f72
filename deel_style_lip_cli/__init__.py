"""The `deel-style-lip` command.

It is a package of its own because importing `deel_style_lip` must register the layers with Keras,
which loads TensorFlow, and `--help` must not wait for that.
"""
