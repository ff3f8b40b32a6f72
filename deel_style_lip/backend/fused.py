"""Pair sorting and L2 pooling as native ops of one pass each, with their gradients.

They run on a CPU, in graphs that are never exported. Everywhere else their twins do.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, native, tracing


def _usable(x: Tensor) -> bool:
    return (
        tracing.custom_ops_allowed()
        and backend.dtype_of(x) in ("float32", "float64")
        and native.on_cpu()
    )


def sort_pairs(x: Tensor) -> Tensor:
    """Puts each pair of adjacent channels in rising order.

    Swapping the pairs that are out of order is a permutation even for equal values, whose
    gradients `minimum` and `maximum` would both send to one side.
    """
    if not _usable(x):
        return _sort_twin(x)[0]
    constant = ops.stop_gradient(x)

    def run(library: Any) -> tuple[Tensor, Tensor]:
        y, swapped = library.deel_style_lip_sort_pairs(constant, threads=native.thread_count())
        return _shaped(y, x.shape), swapped

    def twin() -> tuple[Tensor, Tensor]:
        y, swapped = _sort_twin(constant)
        return y, ops.reshape(swapped, (-1,))[::2]

    y, swapped = native.dispatch(run, twin)
    return backend.with_gradient(y, [x], lambda upstream: [_swap(upstream, swapped)])


def _swap(x: Tensor, swapped: Tensor) -> Tensor:
    """`swapped` has one mark for each pair, whether the op or its twin did the sorting."""
    constant = ops.stop_gradient(x)

    def run(library: Any) -> Tensor:
        return library.deel_style_lip_swap_pairs(constant, swapped, threads=native.thread_count())

    def twin() -> Tensor:
        pairs = ops.reshape(constant, (-1, 2))
        pairs = ops.where(ops.reshape(swapped, (-1, 1)), ops.flip(pairs, axis=1), pairs)
        return ops.reshape(pairs, ops.shape(constant))

    y = _shaped(native.dispatch(run, twin), x.shape)
    return backend.with_gradient(y, [x], lambda upstream: [_swap(upstream, swapped)])


def _sort_twin(x: Tensor) -> tuple[Tensor, Tensor]:
    """It marks both values of a swapped pair, where the op marks the pair."""
    partners, signs = _partners(x), np.resize([1, -1], x.shape[-1]).astype(backend.dtype_of(x))
    swapped = (x - partners) * signs > 0
    return ops.where(swapped, partners, x), swapped


def _partners(x: Tensor) -> Tensor:
    return ops.reshape(ops.flip(ops.reshape(x, (-1, 2)), axis=1), ops.shape(x))


def l2_pool(
    x: Tensor, window: Sequence[int], strides: Sequence[int], twin: Callable[[Tensor], Tensor]
) -> Tensor:
    """The L2 norm of each window of a channels-last tensor, which `twin` gives too."""
    if not _usable(x):
        return twin(x)
    geometry, constant = np.array([*window, *strides], np.int64), ops.stop_gradient(x)
    sizes = zip(x.shape[1:-1], window, strides, strict=True)
    shape = (x.shape[0], *(n and (n - k) // step + 1 for n, k, step in sizes), x.shape[-1])

    def run(library: Any) -> Tensor:
        y = library.deel_style_lip_l2_pool(constant, geometry, threads=native.thread_count())
        return _shaped(y, shape)

    y = native.dispatch(run, lambda: twin(constant))

    def by_twin(x: Tensor, upstream: Tensor) -> Tensor:
        return backend.pulled_back(twin, [x], upstream)[0]

    def pull_back(upstream: Tensor) -> list[Tensor]:
        dy = ops.stop_gradient(upstream)

        def run_back(library: Any) -> Tensor:
            gradient = library.deel_style_lip_l2_pool_gradient
            return _shaped(
                gradient(constant, geometry, y, dy, threads=native.thread_count()), x.shape
            )

        dx = native.dispatch(run_back, lambda: by_twin(constant, dy))
        sources = [x, upstream]  # for a second derivative, as in a gradient penalty
        return [
            backend.with_gradient(dx, sources, lambda g: backend.pulled_back(by_twin, sources, g))
        ]

    return backend.with_gradient(y, [x], pull_back)


def _shaped(tensor: Tensor, shape: Any) -> Tensor:
    """The ops declare no shapes."""
    tensor.set_shape(shape)
    return tensor
