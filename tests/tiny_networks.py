"""Random networks on two inputs, each as a Keras model and as an oracle in float64 NumPy.

The oracle writes every piecewise linear unit as maxima of two. Fixing each winner gives one
activation pattern, on which the network is affine. Its minimum over a region is at a corner of some
pattern or where that touches the circle, and the oracle tries all those points of all patterns.
"""

import itertools

import keras
import numpy as np
from keras import layers, ops
from scipy import special

import deel_style_lip as lip

MOST_MAXIMA = 11


class Values:
    """Rows of points."""

    one = 1.0
    greater = staticmethod(np.maximum)


class Patterns:
    """Rows of coefficients of (x₀, x₁, 1), for all the patterns of this many maxima at once."""

    one = np.array([0.0, 0.0, 1.0])[:, None]

    def __init__(self, count):
        self.winners = np.array(list(itertools.product([False, True], repeat=count)))
        self.borders = []

    def greater(self, a, b):
        a, b = np.broadcast_arrays(a, b)
        done = len(self.borders)
        self.borders += list(np.moveaxis(a - b, -1, 0))
        return np.where(self.winners[:, None, done : len(self.borders)], a, b)


class Network:
    """Each block returns its Keras tensor, its oracle, and how many maxima it takes."""

    def __init__(self, seed):
        self.rng, self.maxima, self.blocks, self.is_piecewise = (
            np.random.default_rng(seed),
            0,
            [],
            True,
        )
        x = inputs = keras.Input((2,))
        for _ in range(self.rng.integers(1, 4)):
            lifted, lift = self.dense(x, 4)
            y, oracle, maxima = getattr(self, self.rng.choice(KINDS))(lifted)
            if self.maxima + maxima <= MOST_MAXIMA:
                x, self.maxima, self.blocks = y, self.maxima + maxima, [*self.blocks, lift, oracle]
        logits, head = self.dense(x, int(self.rng.choice([1, 2, 3])))
        self.model, self.blocks = keras.Model(inputs, logits), [*self.blocks, head]

    def logits(self, rows, arithmetic=Values):
        for block in self.blocks:
            rows = block(rows, arithmetic)
        return rows if rows.shape[-1] > 1 else np.concatenate([0 * rows, rows], -1)

    def least_lead(self, centre, radius, norm, limits, classes):
        """Exact for a piecewise linear network. For another it is the least on a fine grid."""
        low, high = np.maximum(centre - radius, limits[0]), np.minimum(centre + radius, limits[1])
        grid = np.stack(np.meshgrid(*np.linspace(low, high, 150).T), -1).reshape(-1, 2)
        turn = np.exp(2j * np.pi * np.arange(2000) / 2000)
        points = [grid, centre + radius * np.c_[turn.real, turn.imag]]
        if self.is_piecewise:
            points.append(self._corners(centre, radius, low, high, classes))
        moves = np.nan_to_num(np.concatenate(points) - centre, posinf=0, neginf=0).clip(
            low - centre, high - centre
        )
        if norm == "l2":
            moves /= np.maximum(np.linalg.norm(moves, axis=1, keepdims=True) / radius, 1)
        z = self.logits(centre + moves)
        return (z[:, classes[0]] - z[:, classes[1]]).min()

    def _corners(self, centre, radius, low, high, classes):
        patterns = Patterns(self.maxima)
        z = self.logits(np.broadcast_to(np.eye(3, 2), (len(patterns.winners), 3, 2)), patterns)
        sides = [np.r_[np.eye(2)[i], -end[i]] for i in (0, 1) for end in (low, high)]
        lines = np.stack(np.broadcast_arrays(z[..., 0], *patterns.borders, *sides)[1:], axis=1)
        slopes = (z[..., classes[0]] - z[..., classes[1]])[:, :2]
        with np.errstate(all="ignore"):
            crossings = np.cross(lines[:, :, None], lines[:, None]).reshape(-1, 3)
            lines = lines.reshape(-1, 3) / np.linalg.norm(lines[..., :2], axis=-1).reshape(-1, 1)
            away = lines[:, :2] @ centre + lines[:, 2]
            foot = centre - away[:, None] * lines[:, :2]
            along = np.sqrt(radius**2 - away**2)[:, None] * lines[:, 1::-1] * [1, -1]
            touching = centre - radius * slopes / np.linalg.norm(slopes, axis=1, keepdims=True)
            return np.vstack(
                [crossings[:, :2] / crossings[:, 2:], foot + along, foot - along, touching]
            )

    def filled(self, layer, x):
        y = layer(x)
        layer.set_weights([self.rng.normal(size=w.shape) * 0.7 for w in layer.weights])
        return y, [np.float64(w) for w in layer.get_weights()]

    def dense(self, x, units):
        y, (kernel, bias) = self.filled(layers.Dense(units), x)
        return y, lambda v, a: v @ kernel + bias * a.one

    def relu(self, x):
        return layers.ReLU()(x), lambda v, a: a.greater(v, 0 * v), 4

    def leaky(self, x):
        y, (slope,) = self.filled(layers.PReLU(), x)
        return y, lambda v, a: slope * v + (1 - slope) * a.greater(v, 0 * v), 4

    def absolute(self, x):
        return ops.abs(x[:, :3]), lambda v, a: a.greater(v[..., :3], -v[..., :3]), 3

    def clip(self, x):
        def oracle(v, a):
            return -a.greater(-a.greater(v[..., :2], -0.5 * a.one), -0.25 * a.one)

        return ops.clip(x[:, :2], -0.5, 0.25), oracle, 4

    def normalized(self, x):
        y, (gamma, beta, mean, variance) = self.filled(layer := layers.BatchNormalization(), x)
        layer.moving_variance.assign(np.abs(variance))
        factor = gamma / np.sqrt(np.abs(variance) + 1e-3)
        return y, lambda v, a: (v - mean * a.one) * factor + beta * a.one, 0

    def sort(self, x):
        def oracle(v, a):
            top = a.greater(v[..., ::2], v[..., 1::2])
            return np.stack([v[..., ::2] + v[..., 1::2] - top, top], -1).reshape(v.shape)

        return lip.layers.GroupSort2()(x), oracle, 2

    def halves(self, x):
        def oracle(v, a):
            positive = a.greater(v[..., :2], 0 * v[..., :2])
            return np.concatenate([positive, positive - v[..., :2]], -1)

        return lip.layers.CReLU()(x[:, :2]), oracle, 2

    def residual(self, x):
        (inner, first), relu = self.dense(x, 3), layers.ReLU()
        y, second = self.dense(relu(inner), 4)
        return x + y, lambda v, a: v + second(a.greater(first(v, a), 0 * a.one), a), 3

    def concatenation(self, x):
        y = layers.Concatenate()([x, ops.relu(x[:, 1:])])
        return y, lambda v, a: np.concatenate([v, a.greater(v[..., 1:], 0 * a.one)], -1), 3

    def minimum(self, x):
        y = layers.Minimum()([x[:, :2], x[:, 1:3]])
        return y, lambda v, a: -a.greater(-v[..., :2], -v[..., 1:3]), 2

    def global_maximum(self, x):
        def oracle(v, a):
            return a.greater(*np.split(a.greater(v[..., :2], v[..., 2:]), 2, -1))

        return ops.max(x, axis=1, keepdims=True), oracle, 3

    def max_pooling(self, x):
        """After a ReLU, over windows of three that overlap and are padded at the end."""

        def oracle(v, a):
            pairs = a.greater(v[..., ::2], v[..., 1::2])
            pooled = np.concatenate([a.greater(pairs[..., :1], v[..., 2:3]), pairs[..., 1:]], -1)
            return a.greater(pooled, 0 * a.one)

        signal = ops.relu(layers.Reshape((4, 1))(x))
        return layers.Flatten()(layers.MaxPooling1D(3, 2, "same")(signal)), oracle, 5

    def convolution(self, x):
        y, (kernel, bias) = self.filled(
            layers.Conv1D(1, 2, activation="relu"), layers.Reshape((4, 1))(x)
        )

        def oracle(v, a):
            h = a.greater(
                kernel[0, 0] * v[..., :3] + kernel[1, 0] * v[..., 1:] + bias * a.one, 0 * a.one
            )
            return np.concatenate([(h[..., :2] + h[..., 1:]) / 2, h[..., 2:]], -1)

        return layers.Flatten()(layers.AveragePooling1D(2, 1, "same")(y)), oracle, 3

    def smooth(self, x):
        self.is_piecewise, name = False, self.rng.choice(list(SMOOTH))
        return layers.Activation(str(name))(x), lambda v, a: SMOOTH[name](v), 0

    def opaque(self, x):
        self.is_piecewise = False
        if self.rng.random() < 0.5:
            return lip.layers.FullSort()(x), lambda v, a: np.sort(v), 0
        y = layers.Flatten()(lip.layers.ScaledL2NormPooling1D(2)(layers.Reshape((4, 1))(x)))
        return y, lambda v, a: np.hypot(v[..., ::2], v[..., 1::2]), 0


SMOOTH = {
    "tanh": np.tanh,
    "gelu": lambda v: v * special.ndtr(v),
    "silu": lambda v: v * special.expit(v),
    "elu": lambda v: np.where(v > 0, v, np.expm1(v)),
}
_KINDS = """relu relu leaky absolute clip normalized sort halves residual concatenation minimum
    global_maximum max_pooling convolution smooth opaque"""
KINDS = _KINDS.split()
