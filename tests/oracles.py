"""Float64 truths. Nothing here imports the library."""

import numpy as np
import tensorflow as tf


def singular_values(matrix):
    return np.linalg.svd(np.asarray(matrix, np.float64), compute_uv=False)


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
