"""A convolution's Gram operator, as tensors with a gradient."""

from collections.abc import Sequence

from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.linalg import norms


def shifted_grams(kernel: Tensor, strides: Sequence[int] | None = None) -> Tensor:
    """The products of each pair of filters, at each offset at which their windows meet.

    The kernel is (*taps, inputs, outputs), with no taps for a dense layer. The result is
    (outputs, offsets, outputs), with the offset 0 in the middle.

    >>> ops.convert_to_numpy(shifted_grams(ops.array([[[1.0]], [[2.0]]]))).ravel()
    array([2., 5., 2.], dtype=float32)
    """
    *taps, _, outputs = kernel.shape
    if not taps:
        return norms.gram(kernel)[:, None, :]
    steps = tuple(strides or [1] * len(taps))
    reach = [((size - 1) // step * step,) * 2 for size, step in zip(taps, steps, strict=True)]
    filters = ops.pad(ops.moveaxis(kernel, -1, 0), [(0, 0), *reach, (0, 0)])
    products = backend.precise(
        lambda x, k: ops.conv(x, k, steps, data_format="channels_last"), filters, kernel
    )
    return ops.reshape(products, (outputs, -1, outputs))
