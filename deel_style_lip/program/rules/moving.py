"""Operations that move, drop or repeat the values of each sample."""

import math

import numpy as np

from deel_style_lip.core import operators
from deel_style_lip.program import copies
from deel_style_lip.program.primitives.base import NoBound, Primitive
from deel_style_lip.program.primitives.piecewise import IDENTITY, Move
from deel_style_lip.program.rules.base import known_size, rule, within_sample
from deel_style_lip.program.walk import Call

# Identities at inference. Unlike dropout, they augment unless they are told `training=False`.
_AUGMENTATIONS = """AugMix CutMix MixUp Mosaic RandAugment RandomBrightness RandomColorDegeneration
    RandomColorJitter RandomContrast RandomCrop RandomElasticTransform RandomErasing RandomFlip
    RandomGaussianBlur RandomGrayscale RandomHue RandomInvert RandomPerspective RandomPosterization
    RandomRotation RandomSaturation RandomSharpness RandomShear RandomTranslation RandomZoom
    Solarization"""
AUGMENTATIONS = [f"layers.{name}" for name in _AUGMENTATIONS.split()]
_MIXES_SAMPLES = "it mixes the samples of a batch"


def _moved(call: Call, most_copies: float = 1) -> list[Primitive]:
    return [Move(copies.copied(call), most_copies)]


def _permuted(call: Call) -> list[Primitive]:
    return [Move(copies.copied(call), permutes=True)]


@rule("layers.Identity ops.StopGradient ops.Copy")
@rule("layers.ActivityRegularization", "l1 l2")
@rule("layers.Dropout layers.AlphaDropout layers.GaussianDropout", "rate noise_shape")
@rule("layers.SpatialDropout{}D", "rate data_format")
@rule("layers.GaussianNoise", "stddev")
@rule(
    " ".join(AUGMENTATIONS),
    """addition_factor all_ops alpha bounding_box_format brightness_factor chain_depth
    contrast_factor data_format factor fill_mode fill_value height height_factor hue_factor
    interpolation kernel_size mode num_chains num_ops offset saturation_factor scale sigma
    threshold_factor value_range width width_factor x_factor y_factor""",
)
def _identity(call: Call) -> list[Primitive]:
    if [y.shape for y in call.outputs] != [call.inputs[0].shape] or len(call.inputs) > 1:
        raise NoBound("at inference it returns its input, which has not the shape that it declares")
    return [IDENTITY]


@rule("layers.TimeDistributed", "layer", arguments="training")
def _time_distributed(call: Call) -> list[Primitive]:
    """The lowering checks the wrapper against this rule, and then goes into it."""
    raise NoBound("it cannot stand here")


@rule("layers.Flatten", "data_format")
@rule("layers.Reshape", "target_shape")
def _reshape_layer(call: Call) -> list[Primitive]:
    return [IDENTITY] if call.inputs[0].ndim == call.outputs[0].ndim == 2 else _permuted(call)


rule("layers.Permute", "dims")(_permuted)
rule("layers.ZeroPadding{}D layers.Cropping{}D", "padding cropping data_format")(_moved)
rule("layers.RepeatVector", "n")(lambda call: _moved(call, call.operation.n))


@rule("layers.Concatenate ops.Concatenate ops.Stack", "axis")
@rule("ops.Split ops.Unstack", "axis indices_or_sections num")
@rule("ops.Squeeze ops.ExpandDims ops.Flip ops.Roll", "axis shift")
@rule("ops.Swapaxes ops.Moveaxis", "axis1 axis2 source destination")
def _along_axes(call: Call) -> list[Primitive]:
    """These stay within each sample unless an option names axis 0."""
    ndim, options = max(call.inputs[0].ndim, call.outputs[0].ndim), copies.settings(call.operation)
    for option in options.keys() & {"axis", "axis1", "axis2", "source", "destination"}:
        within_sample(call, options[option], ndim)
    return _permuted(call) if len(call.inputs) == len(call.outputs) == 1 else _moved(call)


@rule("ops.Reshape", "newshape")
def _reshape(call: Call) -> list[Primitive]:
    before, after = call.inputs[0].shape, call.outputs[0].shape
    sizes = (*before[1:], *after[1:])
    if after[:1] != (None,) or None in sizes or math.prod(before[1:]) != math.prod(after[1:]):
        raise NoBound("it may mix the samples of a batch, which `keras.layers.Reshape` cannot")
    return _permuted(call)


@rule("ops.Transpose", "axes")
def _transpose(call: Call) -> list[Primitive]:
    within_sample(call, call.operation.axes and call.operation.axes[1:])
    return _permuted(call)


@rule("ops.GetItem", arguments="key")
def _get_item(call: Call) -> list[Primitive]:
    # A saved tuple comes back as a list. One of integers alone is refused, for the batch axis.
    key = tuple(call.args[1]) if isinstance(call.args[1], tuple | list) else (call.args[1],)
    if not all(part is None or part is ... or isinstance(part, int | slice) for part in key):
        raise NoBound("only integers and slices are known not to repeat values")
    indexed = sum(isinstance(part, int | slice) for part in key)
    if key[:1] != (slice(None),) and (key[:1] != (...,) or indexed == call.inputs[0].ndim):
        raise NoBound(_MIXES_SAMPLES)
    return _moved(call)


@rule("ops.Take", "axis", arguments="indices")
def _take(call: Call) -> list[Primitive]:
    if len(call.inputs) > 1 or call.args[0] is not call.inputs[0]:
        raise NoBound("its indices vary")
    size, indices = known_size(call, call.operation.axis), np.ravel(call.args[1])
    if not ((-size <= indices) & (indices < size)).all():
        raise NoBound("an index is out of range")
    return _moved(call, int(np.bincount(indices % size).max()))


@rule("ops.Pad", "pad_width mode", arguments="constant_values")
def _pad(call: Call) -> list[Primitive]:
    shape, mode = call.inputs[0].shape, call.operation.mode
    margins = np.broadcast_to(call.operation.pad_width, (len(shape), 2)).tolist()
    if any(margins[0]):
        raise NoBound(_MIXES_SAMPLES)
    if len(call.inputs) > 1 or mode not in ("constant", "reflect", "symmetric", "wrap", "edge"):
        raise NoBound("it pads with values that vary")
    if mode == "constant":
        return _moved(call)
    # An unknown size may be 1.
    pixels = (np.pad(np.arange(n or 1), pair, mode) for n, pair in zip(shape, margins, strict=True))
    return _moved(call, math.prod(int(np.bincount(axis).max()) for axis in pixels))


@rule("ops.Repeat", "repeats axis")
def _repeat(call: Call) -> list[Primitive]:
    within_sample(call, call.operation.axis)
    return _moved(call, np.max(call.operation.repeats))


@rule("ops.Tile", "repeats")
def _tile(call: Call) -> list[Primitive]:
    repeats, ndim = np.ravel(call.operation.repeats), call.inputs[0].ndim
    if len(repeats) > ndim or (len(repeats) == ndim and repeats[0] != 1):
        raise NoBound(_MIXES_SAMPLES)
    return _moved(call, repeats.prod())


@rule(
    "layers.CenterCrop", "height width data_format factor bounding_box_format", arguments="training"
)
def _center_crop(call: Call) -> list[Primitive]:
    shape, layer = call.inputs[0].shape, call.operation
    if len(shape) != 4:
        raise NoBound("it takes a batch of this rank for one image")
    sizes = [shape[axis] or 0 for axis in operators.spatial_axes(layer.data_format, 4)]
    if sizes[0] < layer.height or sizes[1] < layer.width:
        raise NoBound("it resizes an input that is smaller than the crop, as this one may be")
    return _moved(call)
