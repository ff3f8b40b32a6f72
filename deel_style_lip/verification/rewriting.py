"""The pass that rewrites a program as a `Network`, at one size of its input."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.program.primitives import piecewise
from deel_style_lip.program.primitives.groups import Distributed
from deel_style_lip.program.primitives.smooth import Smooth
from deel_style_lip.program.steps import Step, Value
from deel_style_lip.verification import matrices
from deel_style_lip.verification.matrices import Shape
from deel_style_lip.verification.network import Affine, Layer, Network, Segment

_MOST_ENTRIES = 2**26  # of all the matrices together
_ROUNDED_UP = 1 + 2.0**-48


def rewritten(function: RadiusFunction, shapes: Mapping[Value, Shape]) -> Network:
    """`shapes` are those of a batch of one. Inputs and logits count in the function's scales."""
    program, rewriter = function.program, _Rewriter(function, shapes)
    start = _scaled(rewriter.node(0), function.input_scale)
    logits = _scaled(
        program.interpret([start], rewriter.visit)[program.outputs[0]], 1 / function.logit_scale
    )
    if len(logits.bias) == 1:  # one output f counts as the two logits (0, f)
        logits = _taken(logits, np.array([-1, 0]), 1.0)
    return Network(rewriter.sizes[0], tuple(rewriter.layers), logits)


class _Rewriter:
    """Each value of the program becomes an affine map of the nodes so far."""

    def __init__(self, function: RadiusFunction, shapes: Mapping[Value, Shape]) -> None:
        self._program, self._shapes = function.program, shapes
        self._gains = function.proof.constants.own
        self.sizes = [math.prod(shapes[self._program.inputs[0]])]
        self.layers: list[Layer] = []

    def node(self, index: int) -> Affine:
        size = self.sizes[index]
        return Affine((index,), sparse.eye_array(size, format="csr"), np.zeros((size, 1)), 1.0)

    def visit(self, step: Step, inputs: list[Affine]) -> list[Affine]:
        whole = self._result(step, inputs)
        places = matrices.numbered([self._shapes[value] for value in step.outputs])
        return [whole] if len(places) == 1 else [_taken(whole, part, 1.0) for part in places]

    def _result(self, step: Step, inputs: list[Affine]) -> Affine:
        primitive = step.primitive
        ins, outs = ([self._shapes[v] for v in part] for part in (step.inputs, step.outputs))
        while isinstance(primitive, Distributed):
            primitive = primitive.inner
            ins, outs = ([(s[0] * s[1], *s[2:]) for s in part] for part in (ins, outs))
        z, gain = self._stacked(inputs), self._gains[step]
        # The step's constant as a function of all its inputs in one vector.
        constant = gain.of([1.0] * len(inputs)) * _ROUNDED_UP
        used = sum(layer.affine.matrix.nnz for layer in self.layers)
        if used < _MOST_ENTRIES and (found := matrices.matrix_of(primitive, ins, outs)):
            if _fills_in(found[0], z.matrix):
                z = self._add(z, pieces=(Segment(1.0),))
                return _composed(*found, z, constant)
            return _composed(*found, z, gain.of([x.norm for x in inputs]) * _ROUNDED_UP, z.norm)

        places = matrices.numbered(ins)
        if isinstance(primitive, piecewise.Extreme):
            return self._extreme(z, primitive, places, step)
        if isinstance(primitive, piecewise.Sort) and primitive.size == 2:
            pairs = self._mean_and_gap(z, places[0].reshape(-1, 2), 1)
            return _of_pairs([[1, -1], [1, 1]], pairs)
        if isinstance(primitive, piecewise.Halves):
            return self._halves(z, places[0])
        if isinstance(primitive, Smooth):
            least = -primitive.slope if primitive.least is None else primitive.least
            return self._add(z, constant, slopes=(least, primitive.slope), step=step)
        if len(inputs) == 1 and (pieces := _pieces(primitive, outs[0])):
            if self._is_before_a_maximum(step):
                return z
            spread = _taken(z, np.broadcast_to(places[0], outs[0]), step.copies)
            return self._add(spread, constant, pieces=pieces)
        return self._add(z, constant, sum(map(math.prod, outs)), step=step)

    def _add(self, z: Affine, constant: float = 1.0, size: int = 0, **unit: Any) -> Affine:
        self.layers.append(Layer(z, size or len(z.bias), constant, **unit))
        self.sizes.append(self.layers[-1].size)
        return self.node(len(self.layers))

    def _stacked(self, parts: Sequence[Affine]) -> Affine:
        """The maps one below the other, on all their sources."""
        if len(parts) == 1:
            return parts[0]
        sources = sorted({source for part in parts for source in part.sources})
        places = dict(
            zip(sources, matrices.numbered([(self.sizes[s],) for s in sources]), strict=True)
        )
        size = sum(self.sizes[source] for source in sources)
        rows = [
            part.matrix
            @ matrices.selection(np.concatenate([places[s] for s in part.sources]), size)
            for part in parts
        ]
        norm = math.hypot(*(part.norm for part in parts)) * _ROUNDED_UP
        bias = np.vstack([part.bias for part in parts])
        return Affine(tuple(sources), sparse.vstack(rows, format="csr"), bias, norm)

    def _mean_and_gap(self, z: Affine, pairs: np.ndarray, copies: int) -> Affine:
        """(a + b)/2 and |a − b|/2 for each row (a, b) of places: an identity and an `abs`."""
        turned = _of_pairs([[0.5, 0.5], [0.5, -0.5]], _taken(z, pairs, copies))
        signs = matrices.column([1, -1], pairs.shape)
        return self._add(turned, pieces=(Segment(signs, high=0.0), Segment(1.0, low=0.0)))

    def _extreme(
        self, z: Affine, primitive: piecewise.Extreme, places: list[np.ndarray], step: Step
    ) -> Affine:
        """A tournament of pairs, in which the greater of two is their mean plus half their gap."""
        groups, sign = _candidates(primitive, places), 1 if primitive.greatest else -1
        groups = groups.reshape(-1, groups.shape[-1])
        while groups.shape[1] > 1:
            groups = np.pad(groups, [(0, 0), (0, groups.shape[1] % 2)], "edge")
            pairs = self._mean_and_gap(z, groups.reshape(-1, 2), np.bincount(groups.ravel()).max())
            z, groups = (
                _of_pairs([[1, sign]], pairs),
                np.arange(groups.size // 2).reshape(len(groups), -1),
            )
        z = _taken(z, groups, np.bincount(groups.ravel()).max())
        before = self._program.producers.get(step.inputs[0])
        if before and self._is_before_a_maximum(before):
            return self._add(z, pieces=_pieces(before.primitive, (len(groups),)))
        return z

    def _is_before_a_maximum(self, step: Step) -> bool:
        """A ReLU can go after the pooling that follows it, where it has fewer units."""
        clip, readers = step.primitive, self._program.readers[step.outputs[0]]
        return (
            isinstance(clip, piecewise.Clip)
            and np.ndim(clip.low) == np.ndim(clip.high) == 0
            and len(readers) == len(readers[0].inputs) == 1
            and isinstance(readers[0].primitive, piecewise.Extreme)
            if readers
            else False
        )

    def _halves(self, z: Affine, places: np.ndarray) -> Affine:
        """The two parts of x are (|x| ± x)/2, which come from the pair (x, 0)."""
        pairs = np.stack([places.ravel(), np.full(places.size, -1)], axis=1)
        parts = _of_pairs([[1, 1], [-1, 1]], self._mean_and_gap(z, pairs, 1))
        return _taken(parts, np.concatenate([2 * places, 2 * places + 1], axis=-1), 1)


def _candidates(primitive: piecewise.Extreme, places: list[np.ndarray]) -> np.ndarray:
    """The places that each output chooses among, along a last axis."""
    if primitive.windows:
        return matrices.windows(places[0], *primitive.windows)
    if not primitive.axes:
        return np.stack(np.broadcast_arrays(*places), axis=-1)
    moved = np.moveaxis(places[0], primitive.axes, range(-len(primitive.axes), 0))
    return moved.reshape(*moved.shape[: -len(primitive.axes)], -1)


def _pieces(primitive: Any, shape: Shape) -> tuple[Segment, ...]:
    """Those of a piecewise linear function of each entry, from left to right."""

    def each(constant: Any) -> Any:
        return matrices.column(constant, shape) if np.ndim(constant) else float(constant)

    if primitive is piecewise.ABS or isinstance(primitive, piecewise.Leaky):
        slope = -1.0 if primitive is piecewise.ABS else each(primitive.slope)
        return Segment(slope, high=0.0), Segment(1.0, low=0.0)
    if not isinstance(primitive, piecewise.Clip):
        return ()
    low, high = each(primitive.low), each(primitive.high)
    pieces = Segment(0.0, low, high=low), Segment(1.0, 0.0, low, high), Segment(0.0, high, high)
    if any(np.isinf(end).any() != np.isinf(end).all() for end in (low, high)):
        return ()
    return tuple(piece for piece in pieces if np.isfinite(piece.intercept).all())


def _fills_in(second: sparse.csr_array, first: sparse.csr_array) -> bool:
    """Whether the product would be much larger than its factors, as that of two convolutions is."""
    products = np.bincount(second.indices, minlength=second.shape[1]) @ np.diff(first.indptr)
    entries = min(products, second.shape[0] * first.shape[1])
    return entries > max(4 * (first.nnz + second.nnz), 2**18) or products > 2**30


def _composed(matrix: Any, bias: Any, z: Affine, norm: float, known: float | None = None) -> Affine:
    """`norm` is that of `matrix` or, if that of `z` is `known` to it, that of the product."""
    product = sparse.csr_array(matrix @ z.matrix)
    return Affine(
        z.sources, product, matrix @ z.bias + bias, norm * (z.norm if known is None else 1)
    )


def _taken(z: Affine, places: np.ndarray, copies: float) -> Affine:
    return _composed(matrices.selection(places, len(z.bias)), 0, z, piecewise.copying(copies))


def _of_pairs(weights: list[list[Any]], z: Affine) -> Affine:
    """Applies a small matrix of orthogonal rows of one length to each two neighbouring entries."""
    matrix = sparse.kron(sparse.eye_array(len(z.bias) // 2), np.array(weights, float), "csr")
    return _composed(matrix, 0, z, math.hypot(*weights[0]) * _ROUNDED_UP)


def _scaled(z: Affine, factor: float) -> Affine:
    return dataclasses.replace(
        z, matrix=z.matrix * factor, bias=z.bias * factor, norm=z.norm * factor
    )
