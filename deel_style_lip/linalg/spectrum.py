"""A proven bound on the norm of a convolution, from the spectrum of its kernel."""

import math

import numpy as np

from deel_style_lip.linalg import norms

_MOST_PRODUCTS = 2**28  # multiplications, over all frequencies: under a second
_MOST_ENTRIES = 2**23  # complex numbers held at once


def convolution_norm(kernel: np.ndarray, strides: tuple[int, ...]) -> float:
    """Bounds a convolution at any input size, under zero, valid or circular padding.

    Such a map is a piece of the convolution on an endless grid, whose norm is the largest singular
    value of the kernel's Fourier transform over all frequencies. Along an axis with t taps that
    is a trigonometric polynomial of degree (t − 1)/2, and m(t − 1) samples of one miss its maximum
    by a factor of cos(π/2m) at most. This takes the largest m that is cheap, and returns
    infinity where none is.

    >>> round(convolution_norm(np.array([1.0, 0.0, -1.0]).reshape(3, 1, 1), (1,)), 2)
    2.0
    """
    kernel = _unit_stride(kernel.astype(np.float64), strides)
    *taps, inputs, outputs = kernel.shape
    for density in (32, 16, 8, 4):
        grid = [max(1, density * (count - 1)) for count in taps]
        entries = math.prod(grid) * inputs * outputs // 2  # a real kernel's spectrum is symmetric
        if entries <= _MOST_ENTRIES and entries * min(inputs, outputs) <= _MOST_PRODUCTS:
            sampled = norms.proven_norm(np.fft.rfftn(kernel, grid, axes=range(len(taps))))
            between_samples = math.cos(math.pi / (2 * density)) ** sum(count > 1 for count in taps)
            return sampled / between_samples * (1 + 1e-12)  # the transform's own rounding
    return math.inf


def _unit_stride(kernel: np.ndarray, strides: tuple[int, ...]) -> np.ndarray:
    """The same map at stride 1, with each phase of the stride as further input channels."""
    for axis, stride in enumerate(strides):
        stride = min(stride, kernel.shape[axis])
        padding = [(0, 0)] * kernel.ndim
        padding[axis] = (0, -kernel.shape[axis] % stride)
        kernel = np.pad(kernel, padding)
        phases = [kernel.take(range(i, kernel.shape[axis], stride), axis) for i in range(stride)]
        kernel = np.concatenate(phases, axis=-2)
    return kernel
