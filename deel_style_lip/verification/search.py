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
from deel_style_lip.verification import checker
from deel_style_lip.verification.checker import Multipliers, Ranges, Region, Side
from deel_style_lip.verification.network import Anchor, Layer, Network, Segment
from deel_style_lip.verification.products import Product

ROUND = 20  # steps, after which a column may leave
_VECTORS = 2  # of power iteration
_LANCZOS_STEPS = 24
_SAFETY = 1.003  # on a squared norm by Lanczos, which is a little below the true one
_BETAS = 0.8, 0.95
_UNITS_TO_COMPILE = 512  # XLA takes seconds, which a smaller network does not repay
T = dict(
    rate=0.15, curve=0.1, centre=1.0, slope=0.3, noise=0.3, iters=2, log=1.0, decay=1.0, lam=0.5
)


class Problem(NamedTuple):
    """What stays fixed for one input and rival. Each array is a column, or one number.

    Attributes:
        lead: its weights on the sources of the logits, and its constant.
        ball: the input, and the squared L2 radius.
        start: the attack's best point, where the centres start.
        slopes, steepest: of each unit: a typical one, and the square of the largest in the region.
        drop: about how far the lead falls in the region.
        moves: for each node, about how far the input of its unit moves.
    """

    lead: tuple[Any, Any]
    ball: tuple[Any, Any]
    start: Any
    anchors: list[Any]
    ranges: Ranges
    slopes: list[Any]
    steepest: list[Any]
    drop: Any
    moves: list[Any]


class State(NamedTuple):
    """The parameters, Adam's two averages, the vectors of power iteration, and the steps done."""

    parameters: Any
    mean: Any
    square: Any
    vectors: list[Any]
    done: Any


def problem_of(
    network: Network,
    region: Region,
    classes: tuple[int, int],
    clean_anchors: list[Anchor],
    start: np.ndarray,
    anchors: list[Anchor],
) -> Problem:
    """Scales the search by what happens between the clean input and the attack's point, `start`."""
    ranges, lead = checker.ranges_in(network, region, anchors), network.lead(*classes)
    (before, clean), (after, attacked) = (
        network.run(region.centre, clean_anchors),
        network.run(start, anchors),
    )
    leads = [
        float(np.sum(lead[0] * network.logits.gathered(y))) + lead[1] for y in (clean, attacked)
    ]
    slopes, steepest, moves = [], [], [region.l2_radius]
    for layer, z0, z1, (low, high) in zip(network.layers, before, after, ranges.inner, strict=True):
        lines = layer.pieces or [Segment(slope) for slope in layer.slopes or (0.0,)]
        on = [[(s.low <= z) & (z <= s.high) for s in lines] for z in (z0, z1)]
        slopes.append(
            sum(sum(a * s.slope for a, s in zip(at, lines, strict=True)) / sum(at) for at in on) / 2
        )
        steepest.append(np.max([((s.low < high) & (low < s.high)) * s.slope**2 for s in lines], 0))
        width = np.linalg.norm(high - low) / math.sqrt(len(low))
        moves.append(
            float(np.linalg.norm(z1 - z0))
            + 0.02 * min(width, moves[-1] * layer.affine.norm)
            + 1e-12
        )
    drop = max(leads[0] - leads[1], 0.05 * abs(leads[0]), 1e-12)
    ball = region.centre, region.l2_radius**2
    return Problem(
        lead, ball, start, [a or () for a in anchors], ranges, slopes, steepest, drop, moves
    )


class Search:
    """The compiled steps for one network.

    Args:
        network: what to bound.
        norm, has_limits: those of the regions.
        steps: how many a column takes, unless it leaves early.
    """

    def __init__(self, network: Network, norm: str, has_limits: bool, steps: int) -> None:
        self._network, self._norm, self.steps = network, norm, steps
        self._layers = [_in_float32(layer) for layer in network.layers]
        self._products = [Product(layer.affine.matrix) for layer in network.layers]
        self._is_round = norm == "l2" and not has_limits  # then the input's weights are all equal
        self._parts: dict[tuple[str, int], slice] = {}
        sizes = {("mu", 0): 1, ("centre", 0): network.input_size}
        for k, layer in enumerate(network.layers):
            rows, columns = layer.affine.matrix.shape
            sizes |= {
                ("centre", k + 1): layer.size,
                ("g", k): rows,
                ("p", k): rows,
                ("level", k): 1,
            }
            sizes |= {("mu", k + 1): 1} if layer.is_opaque else {("slope", k): rows}
            if layer.affine.inequality.is_exact and not (
                self._is_round and layer.affine.sources == (0,)
            ):
                sizes["q", k] = columns
        self._sizes = sizes
        self.units = sum(network.sizes)
        xla = self.units > _UNITS_TO_COMPILE
        self._step, self._evaluate = (
            backend.jitted(f, xla) for f in (self._stepped, self._evaluated)
        )
        widest = max((layer.affine.matrix.shape[1] for layer in network.layers), default=0)
        self._noise = (
            np.random.default_rng(0).normal(size=(widest + 1024, _VECTORS, 1)).astype("float32")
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
        share = state.done / self.steps
        vectors = list(state.vectors)
        offset = ops.cast(state.done[0, 0] * 37, "int32") % 1024
        rows = offset + ops.arange(len(self._noise) - 1024)  # XLA would compile each slice anew
        noise = backend.rows_at(ops.convert_to_tensor(self._noise), rows)

        def by_power_iteration(k: int, p: Tensor, q: Tensor) -> Tensor:
            """With noise, or Adam would exploit the directions that the vectors miss."""
            left, right = ops.stop_gradient(p)[:, None], ops.rsqrt(ops.stop_gradient(q))[:, None]
            size = vectors[k].shape[0]
            v = _unit(vectors[k]) + noise[:size] * (T["noise"] * (1.2 - share) / math.sqrt(size))
            for _ in range(T["iters"]):
                x = right * _unit(v)
                y = self._products[k](x)
                v = right * self._products[k].transposed(left * y)
            vectors[k] = v
            quotients = ops.sum(p[:, None] * y * y, axis=0) / ops.sum(q[:, None] * x * x, axis=0)
            return ops.mean(quotients, axis=0, keepdims=True)

        def bound(parameters: Tensor) -> Tensor:
            return self._bound(problem, parameters, by_power_iteration)[0] / problem.drop[
                0
            ], vectors

        gradient, vectors = backend.gradient_with(bound, state.parameters)
        gradient = ops.where(ops.isfinite(gradient), gradient, 0.0)
        mean = _BETAS[0] * state.mean + (1 - _BETAS[0]) * gradient
        square = _BETAS[1] * state.square + (1 - _BETAS[1]) * gradient**2
        done = state.done + 1
        rate = (
            T["rate"]
            * ops.relu(1 - share) ** T["decay"]
            * ops.sqrt(1 - _BETAS[1] ** done)
            / (1 - _BETAS[0] ** done)
        )
        parameters = state.parameters + rate * mean * ops.rsqrt(square + 1e-20)
        return State(parameters, mean, square, vectors, done)

    def _evaluated(self, problem: Problem, state: State) -> tuple[Tensor, Multipliers]:
        def by_lanczos(k: int, p: Tensor, q: Tensor) -> Tensor:
            product, right = self._products[k], ops.rsqrt(q)
            start = _unit(state.vectors[k][:, 0]) + 0.3 * _unit(self._noise[: q.shape[0], 1])
            return _SAFETY * _largest_eigenvalue(
                lambda v: right * product.transposed(p * product(right * v)), start
            )

        return self._bound(problem, state.parameters, by_lanczos)

    def _bound(
        self, problem: Problem, parameters: Tensor, squared_norm: Callable[..., Tensor]
    ) -> tuple[Tensor, Multipliers]:
        """The multipliers that these parameters stand for, and their bound."""
        network, layers = self._network, self._layers
        cuts = np.cumsum(list(self._sizes.values()))[:-1].tolist()
        part = dict(zip(self._sizes, ops.split(parameters, cuts), strict=True))
        anchors = [anchor or None for anchor in problem.anchors]

        def offset(name: str, k: int, length: Tensor) -> Tensor:
            return part[name, k] * (length / math.sqrt(self._sizes[name, k]))

        def positive(name: str, k: int, move: Tensor) -> Tensor:
            return ops.exp(ops.clip(T["log"] * part[name, k], -20, 20)) * (problem.drop / move**2)

        m, centres = [problem.start + offset("centre", 0, T["centre"] * problem.moves[0])], []
        for k, layer in enumerate(layers):
            centres.append(self._products[k](layer.affine.gathered(m, ops)) + layer.affine.bias)
            length = T["centre"] * layer.constant * problem.moves[k + 1]
            m.append(layer.value(centres[k], anchors[k], ops) + offset("centre", k + 1, length))

        linear, curvature = ([ops.zeros_like(centre) for centre in m] for _ in range(2))
        network.add_by_source(linear, network.logits, problem.lead[0])
        mu = [ops.zeros_like(problem.drop)] * len(m)
        g, p, q = ([None] * len(layers) for _ in range(3))
        for k, layer in reversed(list(enumerate(layers))):
            move = problem.moves[k + 1]
            g[k] = offset("g", k, T["slope"] * problem.drop / move)
            p[k] = T["curve"] * positive("p", k, move) * ops.exp(part["level", k])
            if layer.is_opaque:
                extra = positive("mu", k + 1, move * max(layer.constant, 1e-6))
                mu[k + 1] = ops.max(curvature[k + 1], axis=0, keepdims=True) + extra
                p[k] += mu[k + 1] * layer.constant**2
            else:
                g[k] += linear[k + 1] * (problem.slopes[k] + part["slope", k])
                p[k] += curvature[k + 1] * problem.steepest[k]
            shape = ops.ones_like(layer.affine.gathered(m, ops))
            shape = (
                ops.exp(ops.clip(T["log"] * part["q", k], -12, 12)) if ("q", k) in part else shape
            )
            if layer.affine.inequality.is_exact:
                q[k] = shape * (squared_norm(k, p[k], shape) + 1e-30)
            else:
                p[k] = ops.broadcast_to(ops.max(p[k], axis=0, keepdims=True), p[k].shape)
                q[k] = shape * p[k][:1] * (layer.affine.norm**2 * _SAFETY)
            network.add_by_source(linear, layer.affine, self._products[k].transposed(g[k]))
            network.add_by_source(curvature, layer.affine, q[k])
        if self._norm == "l2":
            typical = ops.mean(curvature[0], axis=0, keepdims=True)
            mu[0] = typical + T["lam"] * positive("mu", 0, problem.moves[0])

        inner = [Side(-g[k], p[k], centre) for k, centre in enumerate(centres)]
        nodes = [
            Side(c, -weight, centre) for c, weight, centre in zip(linear, curvature, m, strict=True)
        ]
        value = (
            ops.sum(problem.lead[0] * network.logits.gathered(m, ops), axis=0) + problem.lead[1][0]
        )
        ball = problem.ball[0], problem.ball[1][0]
        value += checker.least_terms(layers, ball, anchors, problem.ranges, inner, nodes, mu, ops)
        return value, Multipliers(m, mu, g, p, q)


def _largest_eigenvalue(apply: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """For each column, by the Lanczos iteration."""
    rows = ops.arange(_LANCZOS_STEPS)[:, None]

    def step(count: Tensor, last: Tensor, v: Tensor, diagonal: Tensor, beside: Tensor) -> tuple:
        w = apply(v)
        own = ops.sum(w * v, axis=0)
        w -= own * v + last
        length = ops.sqrt(ops.sum(w * w, axis=0))
        length = ops.where(length > 1e-4 * own, length, 0.0)  # the space is exhausted
        diagonal, beside = (
            ops.where(rows == count, own, diagonal),
            ops.where(rows == count, length, beside),
        )
        return count + 1, length * v, ops.divide_no_nan(w, length), diagonal, beside

    zeros = ops.zeros((_LANCZOS_STEPS, start.shape[1]))
    first = (ops.zeros((), "int32"), ops.zeros_like(start), _unit(start), zeros, zeros)
    *_, diagonal, beside = ops.while_loop(lambda count, *_: count < _LANCZOS_STEPS, step, first)
    above = ops.transpose(beside)[:, :, None] * np.eye(_LANCZOS_STEPS, k=1, dtype="float32")
    matrix = ops.transpose(diagonal)[:, :, None] * np.eye(_LANCZOS_STEPS, dtype="float32")
    matrix += above + ops.transpose(above, (0, 2, 1))
    return ops.max(ops.eigh(ops.where(ops.isfinite(matrix), matrix, 0.0))[0], axis=1)[None]


def _unit(v: Tensor) -> Tensor:
    return v * ops.rsqrt(ops.sum(v * v, axis=0, keepdims=True) + 1e-36)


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
