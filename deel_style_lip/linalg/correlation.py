"""A convolution's Gram operator, as tensors with a gradient."""

import itertools
from collections.abc import Sequence

from keras import ops

from deel_style_lip.backend import Tensor, precise_matmul
from deel_style_lip.linalg import norms


def shifted_grams(kernel: Tensor, strides: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
    """The products of each pair of filters, at each offset at which their windows meet.

    The kernel is (*taps, inputs, outputs), with no taps for a dense layer. Returns the matrix at
    offset 0, and those of half the other offsets: the opposite ones have their transposes.

    >>> centre, (shifted,) = shifted_grams(ops.array([[[1.0]], [[2.0]]]))
    >>> float(centre[0, 0]), float(shifted[0, 0])
    (5.0, 2.0)
    """
    *taps, _, outputs = kernel.shape
    pairs = zip(taps, strides or [1] * len(taps), strict=True)
    axes = [[i for i in range(1 - size, size) if i % step == 0] for size, step in pairs]
    offsets = list(itertools.product(*axes))

    def overlapping(offset: Sequence[int], sign: int) -> Tensor:
        part = tuple(slice(i, None) if i >= 0 else slice(i) for i in (sign * j for j in offset))
        return ops.reshape(kernel[part], (-1, outputs))

    shifted = [
        precise_matmul(ops.transpose(overlapping(offset, -1)), overlapping(offset, 1))
        for offset in offsets[len(offsets) // 2 + 1 :]
    ]
    return norms.gram(ops.reshape(kernel, (-1, outputs))), shifted
