"""The pass that rewrites a program as a `Network`, at one size of its input."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.program.primitives import piecewise
from deel_style_lip.program.primitives.affine import Scale
from deel_style_lip.program.primitives.groups import Distributed
from deel_style_lip.program.primitives.smooth import Smooth
from deel_style_lip.program.steps import Step, Value
from deel_style_lip.verification import matrices
from deel_style_lip.verification.matrices import Shape
from deel_style_lip.verification.network import Affine, Layer, Network, Segment

_MOST_ENTRIES = 2**26  # of all the matrices together
_SPLITTABLE = (piecewise.Clip, piecewise.Leaky)
_ROUNDED_UP = 1 + 2.0**-48


def rewritten(
    function: RadiusFunction, shapes: Mapping[Value, Shape], units: np.ndarray, split: bool
) -> Network:
    """The network to all the scores in one column, in the function's `logit_scale`.

    Args:
        function: the model and its decision.
        shapes: those of its values, for a batch of one.
        units: a column with the unit in which each entry of the input counts.
        split: whether to write each ReLU but the last as (z + |z|)/2, and multiply the linear
            halves out. The matrices then show how neighbouring layers cancel, but are larger.
    """
    program = function.program
    relus = [step for step in program.steps if isinstance(step.primitive, _SPLITTABLE)]
    rewriter = _Rewriter(function, shapes, set(relus[:-1] * split))
    whole = _composed(sparse.diags_array(units[:, 0]), 0, rewriter.node(0), float(units.max()))
    places = matrices.numbered([shapes[value] for value in program.inputs])
    starts = [whole] if len(places) == 1 else [_taken(whole, part, 1.0) for part in places]
    logits = program.interpret(starts, rewriter.visit)[program.outputs[0]]
    if function.decision.by_entry:  # each output f counts as the two scores (0, f − threshold)
        offsets = matrices.column(function.decision.offset, shapes[program.outputs[0]])
        pairs = np.stack([np.full(len(offsets), -1), np.arange(len(offsets))], axis=1)
        logits = _taken(dataclasses.replace(logits, bias=logits.bias - offsets), pairs, 1.0)
    logits = _scaled(logits, 1 / function.logit_scale)
    return Network(rewriter.sizes[0], tuple(rewriter.layers), logits)


class _Rewriter:
    """Each value of the program becomes an affine map of the nodes so far."""

    def __init__(
        self, function: RadiusFunction, shapes: Mapping[Value, Shape], split: set[Step]
    ) -> None:
        self._program, self._shapes, self._split = function.program, shapes, split
        self._gains = function.proof.constants.own
        self.sizes = [sum(math.prod(shapes[value]) for value in self._program.inputs)]
        self.layers: list[Layer] = []

    def node(self, index: int) -> Affine:
        size = self.sizes[index]
        return Affine((index,), sparse.eye_array(size, format="csr"), np.zeros((size, 1)), 1.0)

    def visit(self, step: Step, inputs: list[Affine]) -> list[Affine]:
        whole = self._result(step, inputs)
        places = matrices.numbered([self._shapes[value] for value in step.results])
        parts = [whole] if len(places) == 1 else [_taken(whole, part, 1.0) for part in places]
        return parts + [whole] * step.primitive.hidden_outputs  # which no step reads

    def _result(self, step: Step, inputs: list[Affine]) -> Affine:
        primitive = step.primitive
        ins, outs = ([self._shapes[v] for v in part] for part in (step.inputs, step.results))
        while isinstance(primitive, Distributed):
            primitive = primitive.inner
            ins, outs = ([(s[0] * s[1], *s[2:]) for s in part] for part in (ins, outs))
        z, gain = self._stacked(inputs), self._gains[step]
        # The step's constant as a function of all its inputs in one vector.
        constant = gain.of([1.0] * len(inputs)) * _ROUNDED_UP
        dtype = step.inputs[0].dtype
        used = sum(layer.affine.matrix.nnz for layer in self.layers)
        if used < _MOST_ENTRIES and (found := matrices.matrix_of(primitive, ins, outs, dtype)):
            if _fills_in(found[0], z.matrix, 2**22 if self._split else 2**18):
                return _composed(*found, self._add(z, pieces=(Segment(1.0),)), constant)
            result, norm = _composed(*found, z, constant), gain.of([x.norm for x in inputs])
            if isinstance(primitive, Scale):  # which may undo the units of the input
                sums = (result.magnitudes.sum(axis=axis).max() for axis in (0, 1))
                norm = min(norm, math.prod(map(math.sqrt, sums)) * (1 + 2.0**-26))
            return dataclasses.replace(result, norm=norm * _ROUNDED_UP)

        places = matrices.numbered(ins)
        if isinstance(primitive, piecewise.Extreme):
            return self._extreme(z, primitive, places, step)
        if isinstance(primitive, piecewise.Sort) and primitive.size == 2:
            pairs = self._mean_and_gap(z, places[0].reshape(-1, 2))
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
            if step in self._split:
                return self._linear_part_and_rest(spread, pieces, constant)
            return self._add(spread, constant, pieces=pieces)
        constant *= math.sqrt(len(outs))  # a gain is of each output alone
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

    def _linear_part_and_rest(
        self, z: Affine, pieces: Sequence[Segment], constant: float
    ) -> Affine:
        """The unit as its middle slope times z, plus a unit whose slopes lie around 0."""
        slopes = np.hstack([matrices.column(piece.slope, z.bias.shape) for piece in pieces])
        middle = (slopes.min(axis=1, keepdims=True) + slopes.max(axis=1, keepdims=True)) / 2
        rest = tuple(piece._replace(slope=piece.slope - middle) for piece in pieces)
        steepest = float(np.abs(slopes - middle).max()) * _ROUNDED_UP
        both, shape = self._stacked([z, self._add(z, steepest, pieces=rest)]), z.bias.shape
        return _composed(
            *matrices.weighted([shape] * 2, shape, [middle, 1], None), both, constant + 1
        )

    def _mean_and_gap(self, z: Affine, pairs: np.ndarray) -> Affine:
        """(a + b)/2 and |a − b|/2 for each row (a, b) of places: an identity and an `abs`."""
        turned = _of_pairs([[0.5, 0.5], [0.5, -0.5]], _taken(z, pairs, 1))
        signs = matrices.column([1, -1], pairs.shape)
        return self._add(turned, pieces=(Segment(signs, high=0.0), Segment(1.0, low=0.0)))

    def _extreme(
        self, z: Affine, primitive: piecewise.Extreme, places: list[np.ndarray], step: Step
    ) -> Affine:
        """A maximum of many is one of small groups, and a minimum is one of the negatives."""
        groups, sign = _candidates(primitive, places), 1 if primitive.greatest else -1
        groups, z = groups.reshape(-1, groups.shape[-1]), _scaled(z, sign)
        before = self._program.producers.get(step.inputs[0])
        clip = before.primitive if before and self._is_before_a_maximum(before) else None
        while True:
            size = next(
                (size for size in (4, 3) if groups.shape[1] % size == 0), min(groups.shape[1], 2)
            )
            groups = np.pad(groups, [(0, 0), (0, -groups.shape[1] % size)], "edge")
            is_last, count = groups.shape[1] == size, groups.size // size
            pieces = _pieces(clip, (count,)) if clip and is_last else (Segment(1.0),)
            z = _taken(z, groups, int(np.bincount(groups.ravel()).max()))
            z = self._add(z, size=count, pieces=pieces, group=size)
            if is_last:
                return _scaled(z, sign)
            groups = np.arange(count).reshape(len(groups), -1)

    def _is_before_a_maximum(self, step: Step) -> bool:
        """A ReLU goes after the maximum that follows it, where it is part of the same unit."""
        clip, readers = step.primitive, self._program.readers[step.outputs[0]]
        if not isinstance(clip, piecewise.Clip) or np.ndim(clip.low) or np.ndim(clip.high):
            return False
        after = readers[0].primitive if len(readers) == 1 and len(readers[0].inputs) == 1 else None
        return isinstance(after, piecewise.Extreme) and after.greatest

    def _halves(self, z: Affine, places: np.ndarray) -> Affine:
        """The two parts of x are (|x| ± x)/2, which come from the pair (x, 0)."""
        pairs = np.stack([places.ravel(), np.full(places.size, -1)], axis=1)
        parts = _of_pairs([[1, 1], [-1, 1]], self._mean_and_gap(z, pairs))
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
        slope = each(getattr(primitive, "slope", -1.0))
        return Segment(slope, high=0.0), Segment(1.0, low=0.0)
    if not isinstance(primitive, piecewise.Clip):
        return ()
    low, high = each(primitive.low), each(primitive.high)
    pieces = Segment(0.0, low, high=low), Segment(1.0, 0.0, low, high), Segment(0.0, high, high)
    if any(np.isinf(end).any() != np.isinf(end).all() for end in (low, high)):
        return ()
    return tuple(piece for piece in pieces if np.isfinite(piece.intercept).all())


def _fills_in(second: sparse.csr_array, first: sparse.csr_array, harmless: int) -> bool:
    """Whether the product would be much larger than its factors, as that of two convolutions is."""
    products = np.bincount(second.indices, minlength=second.shape[1]) @ np.diff(first.indptr)
    entries = min(products, second.shape[0] * first.shape[1])
    return entries > max(4 * (first.nnz + second.nnz), harmless) or products > 2**30


def _composed(matrix: Any, bias: Any, z: Affine, norm: float) -> Affine:
    """An affine map after `z`. `norm` bounds that of `matrix`."""
    product = sparse.csr_array(matrix @ z.matrix)
    return Affine(z.sources, product, matrix @ z.bias + bias, norm * z.norm * _ROUNDED_UP)


def _taken(z: Affine, places: np.ndarray, copies: float) -> Affine:
    return _composed(matrices.selection(places, len(z.bias)), 0, z, piecewise.copying(copies))


def _of_pairs(weights: list[list[Any]], z: Affine) -> Affine:
    """Applies a small matrix of orthogonal rows of one length to each two neighbouring entries."""
    matrix = sparse.kron(sparse.eye_array(len(z.bias) // 2), np.array(weights, float), "csr")
    return _composed(matrix, 0, z, math.hypot(*weights[0]) * _ROUNDED_UP)


def _scaled(z: Affine, factor: float) -> Affine:
    return dataclasses.replace(
        z, matrix=z.matrix * factor, bias=z.bias * factor, norm=z.norm * abs(factor)
    )
