"""Searches for multipliers by Adam, in float32, with one column for each input and rival.

The matrix inequalities are met by construction, from the last layer back: each Q is scaled by a
squared norm, which batched power iteration estimates. Nothing here has to be right for a proof.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.verification import checker, eigenvalues
from deel_style_lip.verification.checker import Multipliers
from deel_style_lip.verification.network import Layer, Network, Segment
from deel_style_lip.verification.problem import Problem
from deel_style_lip.verification.products import Product
from deel_style_lip.verification.units import Side

ROUND = 20  # steps, after which a column may leave
_VECTORS = 2  # of power iteration
_SAFETY = 1.003  # on a squared norm by Lanczos, which is a little below the true one
_BETAS = 0.8, 0.95
_UNITS_TO_COMPILE = 512  # XLA takes seconds, which a smaller network does not repay
_RATE = 0.15  # Adam's, at first. Each parameter is scaled so that it should move by about 1:
_SCALES = {
    "m": 1.0,
    "g": 0.3,
    "slope": 0.5,
    "p": 1.0,
    "all p": 1.0,
    "secant": 0.4,
    "q": 0.4,
    "mu": 1.0,
}
_FIRST_P, _FIRST_MU = 0.03, 0.5  # beyond what convexity needs, in drops over squared moves
_NOISE = 0.3
_NOISE_SHIFTS = 1024


class State(NamedTuple):
    """The parameters, Adam's two averages, the vectors of power iteration, and the steps done."""

    parameters: Any
    mean: Any
    square: Any
    vectors: list[Any]
    done: Any


class Search:
    """The compiled steps for one network.

    Args:
        network: what to bound.
        norm: that of the regions.
        steps: how many a column takes, unless it leaves early.
    """

    def __init__(self, network: Network, norm: str, steps: int) -> None:
        self._network, self._norm, self.steps = network, norm, steps
        self._layers = [_in_float32(layer) for layer in network.layers]
        self._products = [Product(layer.affine.matrix) for layer in network.layers]
        # The number of each kind of parameter, for each layer or node.
        self._sizes = {("mu", 0): 1, ("m", 0): network.input_size}
        is_round = norm == "l2"  # against one ball, the input's weights are best all equal
        for k, layer in enumerate(network.layers):
            rows, columns = layer.affine.matrix.shape
            names = ("g", "p") if layer.is_opaque else ("g", "p", "slope", "secant")
            self._sizes |= {(name, k): rows for name in names}
            self._sizes |= {("m", k + 1): layer.size, ("mu", k + 1): 1, ("all p", k): 1}
            if layer.affine.inequality.is_exact and not (is_round and layer.affine.sources == (0,)):
                self._sizes["q", k] = columns
        self.units = sum(network.sizes)
        xla = self.units > _UNITS_TO_COMPILE
        self._step, self._evaluate = (
            backend.jitted(f, xla) for f in (self._stepped, self._evaluated)
        )
        widest = max((layer.affine.matrix.shape[1] for layer in network.layers), default=0)
        self._noise = (
            np.random.default_rng(0)
            .normal(size=(widest + _NOISE_SHIFTS, _VECTORS, 1))
            .astype("float32")
        )

    def first_state(self) -> State:
        zeros = np.zeros((sum(self._sizes.values()), 1), "float32")
        vectors = [self._noise[: layer.affine.matrix.shape[1]] for layer in self._layers]
        return State(zeros, zeros, zeros, vectors, 0.0)

    def round(
        self, problems: list[Problem], states: list[State], width: int
    ) -> tuple[list[State], np.ndarray, Callable[[int], Multipliers]]:
        """Takes `ROUND` steps. Returns the states, the estimated bounds and their multipliers."""
        problem, state = _batched(problems, width), _batched(states, width)
        for _ in range(ROUND):
            state = self._step(problem, state)
        bounds, multipliers = keras.tree.map_structure(np.asarray, self._evaluate(problem, state))
        arrays = keras.tree.map_structure(np.asarray, state)
        columns = [_column(arrays, index) for index in range(len(states))]
        return columns, bounds[: len(states)], lambda index: _column(multipliers, index)

    def _stepped(self, problem: Problem, state: State) -> State:
        share, vectors = state.done / self.steps, list(state.vectors)
        shift = ops.cast(state.done[0, 0] * 37, "int32") % _NOISE_SHIFTS
        rows = shift + ops.arange(len(self._noise) - _NOISE_SHIFTS)  # XLA compiles each slice anew
        noise = backend.rows_at(ops.convert_to_tensor(self._noise), rows) * (_NOISE * (1.2 - share))

        def squared_norm(k: int, p: Tensor, q: Tensor) -> Tensor:
            """With noise, or Adam would exploit the directions that the vectors miss."""
            p, q, size = p[:, None], q[:, None], vectors[k].shape[0]
            start = eigenvalues.unit(vectors[k]) + noise[:size] / math.sqrt(size)
            gram = self._gram(k, ops.stop_gradient(p), ops.stop_gradient(q))
            top, vectors[k] = eigenvalues.power_iteration(gram, start)
            x = ops.rsqrt(ops.stop_gradient(q)) * top
            quotients = ops.sum(p * self._products[k](x) ** 2, axis=0) / ops.sum(q * x * x, axis=0)
            return ops.mean(quotients, axis=0, keepdims=True)

        def bound(parameters: Tensor) -> tuple[Tensor, list[Tensor]]:
            value, _ = self._bound(problem, parameters, squared_norm)
            return value / problem.drop[0], vectors

        gradient, vectors = backend.gradient_with(bound, state.parameters)
        gradient, done = ops.where(ops.isfinite(gradient), gradient, 0.0), state.done + 1
        # Adam by hand, since each column is at a step of its own.
        mean = _BETAS[0] * state.mean + (1 - _BETAS[0]) * gradient
        square = _BETAS[1] * state.square + (1 - _BETAS[1]) * gradient**2
        rate = (
            _RATE * ops.relu(1 - share) * ops.sqrt(1 - _BETAS[1] ** done) / (1 - _BETAS[0] ** done)
        )
        parameters = state.parameters + rate * mean * ops.rsqrt(square + 1e-20)
        return State(parameters, mean, square, vectors, done)

    def _evaluated(self, problem: Problem, state: State) -> tuple[Tensor, Multipliers]:
        def squared_norm(k: int, p: Tensor, q: Tensor) -> Tensor:
            noise = eigenvalues.unit(self._noise[: q.shape[0], 1])
            start = eigenvalues.unit(state.vectors[k][:, 0]) + _NOISE * noise
            return _SAFETY * eigenvalues.lanczos(self._gram(k, p, q), start)

        return self._bound(problem, state.parameters, squared_norm)

    def _gram(self, k: int, p: Tensor, q: Tensor) -> Callable[[Tensor], Tensor]:
        """The product with Q^(−½)·WᵀPW·Q^(−½), for layer k."""
        product, scale = self._products[k], ops.rsqrt(q)
        return lambda v: scale * product.transposed(p * product(scale * v))

    def _bound(
        self, problem: Problem, parameters: Tensor, squared_norm: Callable[..., Tensor]
    ) -> tuple[Tensor, Multipliers]:
        """The multipliers that these parameters stand for, and their bound."""
        network, layers, moves = self._network, self._layers, problem.moves
        parts = ops.split(parameters, np.cumsum(list(self._sizes.values()))[:-1].tolist())
        part = {key: _SCALES[key[0]] * v for key, v in zip(self._sizes, parts, strict=True)}
        anchors = [anchor or None for anchor in problem.anchors]

        def offset(name: str, k: int, length: Tensor) -> Tensor:
            return part[name, k] * (length / math.sqrt(self._sizes[name, k]))

        def factor(name: str, k: int) -> Tensor:
            return ops.exp(ops.clip(part[name, k], -12, 12))

        m, centres = [problem.start + offset("m", 0, moves[0])], []
        for k, layer in enumerate(layers):
            centres.append(self._products[k](layer.affine.gathered(m, ops)) + layer.affine.bias)
            guess = layer.value(centres[k], anchors[k], ops)
            m.append(guess + offset("m", k + 1, layer.constant * moves[k + 1]))

        linear, curvature = ([ops.zeros_like(centre) for centre in m] for _ in range(2))
        network.add_by_source(linear, network.logits, problem.lead[0])
        mu = [ops.zeros_like(problem.drop)] * len(m)
        g, p, q = (list[Any]([None] * len(layers)) for _ in range(3))
        for k, layer in reversed(list(enumerate(layers))):
            typical = problem.drop / moves[k + 1] ** 2
            g[k] = offset("g", k, problem.drop / moves[k + 1])
            p[k] = _FIRST_P * typical * factor("all p", k) * factor("p", k)
            if layer.is_opaque:
                extra = typical / max(layer.constant, 1e-6) ** 2 * factor("mu", k + 1)
                mu[k + 1] = ops.max(curvature[k + 1], axis=0, keepdims=True) + extra
                p[k] += mu[k + 1] * layer.constant**2
            else:
                slope, weight = (_for_each_input(layer, v[k + 1]) for v in (linear, curvature))
                g[k] += slope * (problem.slopes[k] + part["slope", k])
                p[k] += weight * problem.steepest[k] * factor("secant", k)
            q[k] = (
                factor("q", k) if ("q", k) in part else ops.ones_like(layer.affine.gathered(m, ops))
            )
            if layer.affine.inequality.is_exact:
                q[k] *= squared_norm(k, p[k], q[k]) + 1e-30
            else:
                p[k] = ops.ones_like(p[k]) * ops.max(p[k], axis=0, keepdims=True)
                q[k] *= p[k][:1] * (layer.affine.norm**2 * _SAFETY)
            network.add_by_source(linear, layer.affine, self._products[k].transposed(g[k]))
            network.add_by_source(curvature, layer.affine, q[k])
        if self._norm == "l2":
            extra = _FIRST_MU * problem.drop / moves[0] ** 2 * factor("mu", 0)
            mu[0] = ops.mean(curvature[0], axis=0, keepdims=True) + extra

        inner = [Side(-g[k], p[k], centre) for k, centre in enumerate(centres)]
        nodes = [Side(linear[j], -curvature[j], centre) for j, centre in enumerate(m)]
        (weights, constant), ball = problem.lead, (problem.ball[0], problem.ball[1][0])
        value = constant[0] + ops.sum(weights * network.logits.gathered(m, ops), axis=0)
        value += checker.least_terms(layers, ball, anchors, problem.ranges, inner, nodes, mu, ops)
        return value, Multipliers(m, mu, g, p, q)


def _for_each_input(layer: Layer, columns: Tensor) -> Tensor:
    spread = ops.broadcast_to(columns[:, None], (layer.size, layer.group, ops.shape(columns)[1]))
    return ops.reshape(spread, (layer.size * layer.group, -1))


def _in_float32(layer: Layer) -> Layer:
    def narrow(value: Any) -> Any:
        return ops.convert_to_tensor(value.astype("float32")) if np.ndim(value) else value

    affine = dataclasses.replace(layer.affine, bias=narrow(layer.affine.bias))
    vars(affine)["inequality"] = layer.affine.inequality
    pieces = tuple(Segment(*map(narrow, piece)) for piece in layer.pieces)
    return dataclasses.replace(layer, affine=affine, pieces=pieces)


def _batched(columns: list[Any], width: int) -> Any:
    """Joins structures of columns. The last is repeated up to `width`, to compile only once."""

    def joined(*parts: Any) -> Tensor:
        arrays = [np.atleast_2d(np.asarray(part, "float32")) for part in parts]
        return ops.convert_to_tensor(np.concatenate(arrays, axis=-1))

    return keras.tree.map_structure(joined, *columns, *[columns[-1]] * (width - len(columns)))


def _column(batch: Any, index: int) -> Any:
    return keras.tree.map_structure(lambda array: array[..., index : index + 1], batch)
