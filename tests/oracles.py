"""Float64 truths. Nothing here imports the library."""

import functools
import itertools

import numpy as np
import tensorflow as tf
from scipy import special
from scipy.sparse import linalg


def singular_values(matrix):
    return np.linalg.svd(np.asarray(matrix) * np.ones(1, np.float64), compute_uv=False)


def polar(matrix):
    u, _, vt = np.linalg.svd(np.asarray(matrix, np.float64), full_matrices=False)
    return u @ vt


def jacobian(function, sample):
    """Of a function that treats each sample alone; for a linear one, exactly its matrix."""
    size = int(np.prod(function(tf.constant(sample[None])).shape))
    copies = tf.constant(np.repeat(sample[None], size, axis=0))
    with tf.GradientTape() as tape:
        tape.watch(copies)
        picked = tf.linalg.diag_part(tf.reshape(function(copies), (size, size)))
    return np.asarray(tape.gradient(picked, copies), np.float64).reshape(size, -1)


def norm_at(function, sample):
    return singular_values(jacobian(function, sample))[0]


def linear_norm(function, shape):
    """By Lanczos iteration, for a linear function that is too large to write out."""

    def gram(vector):
        x = tf.constant(vector.reshape(1, *shape), tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = tf.nn.l2_loss(function(x))
        return np.ravel(tape.gradient(energy, x)).astype(np.float64)

    size = int(np.prod(shape))
    start = np.random.default_rng(0).normal(size=size)
    operator = linalg.LinearOperator((size, size), gram, dtype=np.float64)
    return np.sqrt(linalg.eigsh(operator, 1, v0=start, tol=1e-4)[0][0])


def convolution_matrix(kernel, sizes, strides, dilations, padding, groups=1, transposed=False):
    """The matrix that takes a flat channels-last sample to the flat output, from the definition."""
    kernel = np.asarray(kernel, np.float64)
    axes = zip(sizes, kernel.shape, strides, dilations, strict=False)
    selections = [_selections(*axis, padding, transposed) for axis in axes]
    rows, columns = kernel.shape[-2], kernel.shape[-1] // groups
    total = 0
    for tap in itertools.product(*map(range, kernel.shape[:-2])):
        channels = np.zeros((groups * rows, groups * columns))
        for g in range(groups):
            own = slice(g * columns, (g + 1) * columns)
            channels[g * rows : (g + 1) * rows, own] = kernel[tap][:, own]
        pixels = [selection[j] for selection, j in zip(selections, tap, strict=True)]
        total = total + functools.reduce(np.kron, [*pixels, channels if transposed else channels.T])
    return total


def _selections(size, taps, stride, dilation, padding, transposed):
    """For each tap on one axis, which input pixel it carries to which output pixel."""
    extent = dilation * (taps - 1) + 1
    if transposed:
        count = (size - 1) * stride + max(extent, stride) if padding == "valid" else size * stride
    else:
        count = (size - extent) // stride + 1 if padding == "valid" else -(-size // stride)
    before = {"valid": 0, "causal": extent - 1}.get(padding, max(extent - stride, 0) // 2)
    if padding == "same" and not transposed:
        before = max((count - 1) * stride + extent - size, 0) // 2

    def source(place):
        if padding == "circular":
            return place % (size if transposed else count * stride)
        if padding in ("reflect", "symmetric") and not 0 <= place < size:
            edge = padding == "symmetric"
            return -place - edge if place < 0 else 2 * size - 2 + edge - place
        return place

    selections = np.zeros((taps, count, size))
    for tap, out in itertools.product(range(taps), range(count)):
        place, misfit = out * stride + tap * dilation - before, 0
        if transposed:
            place, misfit = divmod(out + before - tap * dilation, stride)
        if not misfit and 0 <= source(place) < size:
            selections[tap, out, source(place)] = 1
    return selections


def central_differences(function, point, step=1e-6):
    gradient = np.zeros_like(point)
    for index in np.ndindex(point.shape):
        nudge = np.zeros_like(point)
        nudge[index] = step
        gradient[index] = (function(point + nudge) - function(point - nudge)) / (2 * step)
    return gradient


def distance_to_boundary(kernel, bias, x):
    """The exact robust radius of a linear classifier, and the step that reaches it."""
    kernel, bias, x = (np.asarray(a, np.float64) for a in (kernel, bias, x))
    if kernel.shape[1] == 1:
        kernel, bias = np.pad(kernel, [(0, 0), (1, 0)]), np.pad(bias, (1, 0))
    radii, steps = [], []
    for logits in x @ kernel + bias:
        top = logits.argmax()
        normals = {j: kernel[:, j] - kernel[:, top] for j in range(len(logits)) if j != top}
        found = {j: (logits[top] - logits[j]) / np.linalg.norm(w) for j, w in normals.items()}
        rival = min(found, key=found.get)
        radii.append(found[rival])
        steps.append(normals[rival] / np.linalg.norm(normals[rival]))
    return np.array(radii), np.array(steps)


def hinge_and_kr(positive, logits, margin, multiclass):
    """The two terms of hKR, one class at a time."""
    hinges, krs = [], []
    for is_true, f in zip(positive.T.astype(bool), np.asarray(logits, np.float64).T, strict=True):
        weight = logits.shape[1] - 1 if multiclass else 1
        total = weight * np.maximum(0, margin / 2 - f[is_true]).sum()
        hinges.append((total + np.maximum(0, margin / 2 + f[~is_true]).sum()) / len(f))
        means = [f[side].mean() if side.any() else 0 for side in (is_true, ~is_true)]
        krs.append(means[0] - means[1])
    return np.mean(hinges), np.mean(krs)


def by_sample(function):
    """The mean of a function of the true class's logit and its rivals'."""
    return lambda hot, logits: np.mean(
        [function(z[row > 0][0], z[row == 0]) for row, z in zip(hot, logits, strict=True)]
    )


def soft_hkr(hot, logits, alpha, margin, sharpness):
    def term(signed):
        return np.maximum(0, margin / 2 - signed) - signed / alpha

    loss = by_sample(
        lambda own, rivals: term(own) + special.softmax(sharpness * rivals) @ term(-rivals)
    )
    return loss(hot, logits)


def lse_hkr(hot, logits, alpha, margin, sharpness):
    def loss(own, rivals):
        rival = special.logsumexp(sharpness * rivals) / sharpness
        return alpha * (max(0, margin / 2 - own) + max(0, margin / 2 + rival)) - own + rival

    return by_sample(loss)(hot, logits)


def crossentropy(targets, logits):
    return -(targets * special.log_softmax(np.asarray(logits, np.float64), axis=1)).sum(1).mean()


def radius_loss(hot, logits, vectors, epsilon, temperature, gamma):
    classes, values = hot.argmax(axis=1), []
    for own, z in zip(classes, logits, strict=True):
        gaps = np.linalg.norm(vectors - vectors[:, [own]], axis=0)
        radii = np.delete(z[own] - z, own) / np.delete(gaps, own)
        cost = np.log1p(np.exp((epsilon - radii) / temperature).sum())
        rate = gamma * np.mean(logits[classes == own].argmax(axis=1) == own)
        values.append(temperature * (-np.expm1(-rate * cost) / rate if rate else cost))
    return np.mean(values)
