"""Proven bounds on the norm of a convolution, from the spectrum of its kernel, in float64.

Kernels have the shape `(*taps, groups, inputs, outputs)`. Under zero, valid or circular padding a
convolution is a piece of the one on an endless grid, so each bound holds at any input size.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import threadpoolctl

from deel_style_lip.linalg import norms

# Samples per tap and axis, and the multiplications that each density may cost: the first two take
# well under a second. With 12, the bound is at most 0.9% per axis above the peak.
_DENSITIES = ((32, 2**28), (16, 2**28), (12, 2**37), (4, 2**37))
_MOST_ENTRIES = 2**25  # of a kernel's transform, which is held whole
_CHUNK = 2**19  # entries of the samples that are tested at once
_FLAT = 2e-3  # a spectrum that varies by less than this share is not worth sampling


# Many small factorisations gain nothing from BLAS's threads, and on a busy machine the threads
# make them five times slower.
@threadpoolctl.threadpool_limits.wrap(limits=1, user_api="blas")
def convolution_norm(kernel: np.ndarray, strides: Sequence[int]) -> float:
    """Bounds the peak, over all frequencies, of the norm of the kernel's Fourier transform.

    Along an axis with t taps the transform is a trigonometric polynomial of degree (t − 1)/2, and
    m(t − 1) samples of one miss its peak by a factor of cos(π/2m) at most. This takes the largest
    m that is cheap, and returns infinity where none is.

    >>> round(convolution_norm(np.array([1.0, 0.0, -1.0]).reshape(3, 1, 1, 1), (1,)), 2)
    2.0
    """
    kernel = unit_stride(kernel.astype(np.float64), strides)
    if kernel.shape[-2] < kernel.shape[-1]:
        kernel = kernel.swapaxes(-1, -2)
    *taps, groups, _, size = kernel.shape
    largest = float(np.abs(kernel).max())
    if largest == 0 or not math.isfinite(largest):
        return largest
    if _too_large(kernel):
        return math.inf
    shifts = _autocorrelation(kernel / largest)
    mean = norms.proven_norm(shifts[(0,) * len(taps)])  # the peak is not below the mean
    peak = mean + _ripple(shifts, _FLAT * mean)
    for density, budget in _DENSITIES if math.isinf(peak) else ():
        grid = [max(1, density * (count - 1)) for count in taps]
        if math.prod(grid) / 2 * groups * size**2 * (size / 3 + 2 * max(taps) + 16) <= budget:
            between_samples = math.cos(math.pi / (2 * density)) ** sum(count > 1 for count in taps)
            peak = _highest(_samples(shifts, grid, half=True), mean) / between_samples**2
            break
    return largest * math.sqrt(peak) * _slack(kernel)


def absolute_norm(kernel: np.ndarray) -> float:
    """A bound at stride 1 that ignores signs: by the Gram matrices of all shifts, in magnitude.

    It is the one that an SLL block's rescaling holds to 1.
    """
    kernel = kernel.astype(np.float64)
    if _too_large(kernel) or not np.isfinite(kernel).all():
        return math.inf
    total = np.abs(_autocorrelation(kernel)).sum(axis=tuple(range(kernel.ndim - 3)))
    return math.sqrt(norms.proven_norm(total)) * _slack(kernel)


def unit_stride(kernel: np.ndarray, strides: Sequence[int]) -> np.ndarray:
    """The same map at stride 1, with each phase of the stride as further input channels."""
    for axis, stride in enumerate(strides):
        stride = min(stride, kernel.shape[axis])
        padding = [(0, 0)] * kernel.ndim
        padding[axis] = (0, -kernel.shape[axis] % stride)
        kernel = np.pad(kernel, padding)
        phases = [kernel.take(range(i, kernel.shape[axis], stride), axis) for i in range(stride)]
        kernel = np.concatenate(phases, axis=-2)
    return kernel


def _shift_counts(kernel: np.ndarray) -> list[int]:
    return [2 * count - 1 for count in kernel.shape[:-3]]


def _too_large(kernel: np.ndarray) -> bool:
    groups, inputs, outputs = kernel.shape[-3:]
    entries = math.prod(_shift_counts(kernel)) * groups * max(inputs, outputs) * outputs
    return entries > _MOST_ENTRIES


def _slack(kernel: np.ndarray) -> float:
    """For float64's rounding in the transforms, the products and the factorisations."""
    inputs, outputs = kernel.shape[-2:]
    roundings = math.prod(_shift_counts(kernel)) * ((inputs + outputs) * outputs + 64)
    return 1 + 4 * roundings * float(np.finfo(np.float64).eps)


def _autocorrelation(kernel: np.ndarray) -> np.ndarray:
    """Σᵢ K[i]ᵀK[i + j] for each shift j, in the order of a DFT: the Gram matrix's coefficients."""
    counts = _shift_counts(kernel)
    transform = np.fft.rfftn(kernel, counts, axes=range(len(counts)))
    gram = transform.conj().swapaxes(-1, -2) @ transform
    return np.fft.irfftn(gram, counts, axes=range(len(counts)))


def _ripple(shifts: np.ndarray, limit: float) -> float:
    """The most that the shifts other than 0 add at any frequency; infinity if past `limit`."""
    total = 0.0
    centred = np.fft.fftshift(shifts, axes=range(shifts.ndim - 3)).reshape(-1, *shifts.shape[-3:])
    for matrices in centred[len(centred) // 2 + 1 :]:  # the other half are their transposes
        total += 2 * norms.proven_norm(matrices)
        if total > limit:
            return math.inf
    return total


def _samples(shifts: np.ndarray, grid: Sequence[int], half: bool = False) -> Iterator[np.ndarray]:
    """The Gram matrices at the grid's frequencies, a few at a time and in a shuffled order.

    With `half` it skips the negative frequencies of the first axis, which mirror the others.
    """
    steps = np.random.default_rng(0).permutation(grid[0] // 2 + 1 if half else grid[0])
    lags = np.rint(np.fft.fftfreq(len(shifts)) * len(shifts))
    for part in np.array_split(steps, min(len(steps), 1 + len(steps) * shifts[0].size // _CHUNK)):
        waves = np.exp(2j * np.pi / grid[0] * (np.outer(part, lags) % grid[0]))
        sampled = np.tensordot(waves, shifts, 1)
        if len(grid) == 1:
            yield sampled
        else:
            for remaining in sampled:
                yield from _samples(remaining, grid[1:])


def _highest(samples: Iterator[np.ndarray], highest: float) -> float:
    """The largest eigenvalue. Most samples only need the cheaper proof that they are below it."""
    for matrices in samples:
        try:
            np.linalg.cholesky(highest * np.eye(matrices.shape[-1]) - matrices)
        except np.linalg.LinAlgError:
            highest = max(highest, float(np.linalg.eigvalsh(matrices).max()))
    return highest
