"""Calls the ops of the library in `argv` with awkward and wrong inputs, also from many threads."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

library, rng = tf.load_op_library(sys.argv[1]), np.random.default_rng(0)
THREADS = 3


def op(name, *arguments, **attributes):
    return getattr(library, f"deel_style_lip_{name}")(*arguments, threads=THREADS, **attributes)


def power(matrices, starts=None):
    starts = starts or [np.zeros(m.shape[1], m.dtype) for m in matrices]
    return op("power_iteration", matrices, starts, iterations=40)[0].numpy()


def sorted_and_back(x):
    y, swapped = op("sort_pairs", x)
    np.testing.assert_array_equal(op("swap_pairs", y, swapped), x)
    return y.numpy()


def pooled(x, geometry):
    y = op("l2_pool", x, geometry)
    assert op("l2_pool_gradient", x, geometry, y, y).shape == x.shape
    return y.numpy()


for dtype in ("float32", "float64"):
    shapes = [(0, 0), (0, 3), (3, 0), (1, 1), (1, 37), (37, 1), (1, 70001), (600, 515), (17, 33)]
    ragged = [rng.random(shape).astype(dtype) for shape in shapes]
    exact = [np.linalg.norm(m.astype("float64"), 2) if m.size else 0 for m in ragged]
    np.testing.assert_allclose(power(ragged), exact, rtol=1e-4)

    for shape in [(0,), (0, 4), (3, 0), (1, 2), (1, 200_002), (5, 3, 6)]:
        x = rng.normal(size=shape).astype(dtype)
        np.testing.assert_array_equal(sorted_and_back(x).reshape(-1, 2), np.sort(x.reshape(-1, 2)))
    for shape in [(0, 4, 2), (2, 4, 0), (1, 4, 1), (3, 4, 9001)]:
        x = rng.normal(size=shape).astype(dtype)
        np.testing.assert_allclose(pooled(x, [4, 2**62])[:, 0], np.linalg.norm(x, axis=1), 1e-5)

    for value, shape in itertools.product([np.nan, np.inf, -np.inf], [(1, 2), (600, 514)]):
        x = np.ones(shape, dtype)
        x[0, 0] = value
        assert not np.isfinite(power([x, np.eye(2, dtype=dtype)])[0])
        assert power([x, np.eye(2, dtype=dtype)])[1] == pytest.approx(1)  # the others are spared
        assert not np.isfinite(power([np.ones_like(x)], [x[0]])[0])
        sorted_and_back(x)
        assert np.isfinite(pooled(x[..., None], [2, 2])).sum() == x.size // 2 - 1

maps, matrix = tf.ones((1, 4, 2)), tf.ones((2, 3))
for name, *arguments in [
    ("power_iteration", [matrix], [tf.ones(2)]),
    ("power_iteration", [matrix], [tf.ones(0)]),
    ("power_iteration", [matrix], [tf.ones((3, 1))]),
    ("power_iteration", [matrix], [tf.ones(())]),
    ("power_iteration", [matrix, tf.ones(3)], [tf.ones(3)] * 2),
    ("power_iteration", [maps], [tf.ones(2)]),
    ("sort_pairs", matrix),
    ("sort_pairs", tf.ones(())),
    ("swap_pairs", tf.ones(4), [True]),
    ("swap_pairs", tf.ones(4), [[True, False]]),
    ("l2_pool", maps, [5, 1]),
    ("l2_pool", maps, [2, 0]),
    ("l2_pool", maps, [-(2**63), 1]),
    ("l2_pool", maps, [2, 2, 2, 2]),
    ("l2_pool", tf.ones(3), [2, 2]),
    ("l2_pool", tf.ones(()), np.zeros(0, "int64")),
    ("l2_pool_gradient", maps, [2, 2], maps[:, :2], maps),
]:
    with pytest.raises(tf.errors.InvalidArgumentError):
        op(name, *arguments, **({"iterations": 1} if name == "power_iteration" else {}))
with pytest.raises(tf.errors.InvalidArgumentError):
    op("power_iteration", [matrix], [tf.ones(3)], iterations=0)

large = rng.normal(size=(600, 514)).astype("float32")


def everything(_):
    results = power([large, large[:9]]), sorted_and_back(large), pooled(large[..., None], [3, 2])
    return b"".join(result.tobytes() for result in results)


with ThreadPoolExecutor(4) as pool:
    assert len(set(pool.map(everything, range(12)))) == 1
print("done")
