"""A network in the form that the bound needs: explicit affine maps, and units between them.

Node 0 is the input, and node k is the output of layer k − 1. Values are columns of float64.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from deel_style_lip.program.steps import Step
from deel_style_lip.verification.inequality import Inequality

# The input and the output of a layer's step in one run of the program, if the layer needs them.
Anchor = tuple[Any, Any] | None


class Segment(NamedTuple):
    """The points (z, `slope`·z + `intercept`) for z from `low` to `high`, entry by entry."""

    slope: Any
    intercept: Any = 0.0
    low: Any = -math.inf
    high: Any = math.inf


@dataclasses.dataclass(frozen=True, eq=False)
class Affine:
    """`matrix` times the nodes `sources`, one below the other, plus `bias`.

    Attributes:
        norm: a proven bound on that of the matrix.
    """

    sources: tuple[int, ...]
    matrix: sparse.csr_array
    bias: np.ndarray
    norm: float

    def __call__(self, nodes: list[np.ndarray]) -> np.ndarray:
        return self.matrix @ self.gathered(nodes) + self.bias

    def gathered(self, nodes: list[Any], library: Any = np) -> Any:
        return library.concatenate([nodes[source] for source in self.sources], axis=0)

    @functools.cached_property
    def magnitudes(self) -> sparse.csr_array:
        return abs(self.matrix)

    @functools.cached_property
    def row_norms(self) -> np.ndarray:
        return np.sqrt(self.matrix.power(2).sum(axis=1))[:, None]

    @functools.cached_property
    def inequality(self) -> Inequality:
        return Inequality(self.matrix, self.norm)


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """An affine map, and then one of three kinds of unit.

    Attributes:
        size: the number of its outputs.
        constant: the unit's Lipschitz constant. If nothing below is given, only this is known.
        pieces: the graph of a piecewise linear function of each entry.
        group: with `pieces`, the unit first takes the greatest of each this many entries.
        slopes: the least and the greatest slope of any other function of each entry.
        step: the step that the unit stands for, unless it has `pieces`.
    """

    affine: Affine
    size: int
    constant: float
    pieces: tuple[Segment, ...] = ()
    group: int = 1
    slopes: tuple[float, ...] = ()
    step: Step | None = None

    @property
    def is_opaque(self) -> bool:
        return not (self.pieces or self.slopes)

    def segments(self, anchor: Anchor) -> tuple[Segment, ...]:
        """The pieces, or the two lines through the anchor between which the function lies."""
        if anchor is None:
            return self.pieces
        return tuple(Segment(slope, anchor[1] - slope * anchor[0]) for slope in self.slopes)

    def value(self, z: Any, anchor: Anchor, library: Any = np) -> Any:
        """The unit's output at z: exact for pieces, and otherwise a guess from the anchor."""
        if anchor is not None:
            return anchor[1] + np.mean(self.slopes) * (z - anchor[0]) if self.slopes else anchor[1]
        return self.along_pieces(self.greatest(z, library), library)

    def greatest(self, z: Any, library: Any = np) -> Any:
        return z if self.group == 1 else library.max(self.grouped(z, library), axis=1)

    def grouped(self, z: Any, library: Any = np) -> Any:
        return library.reshape(z, (self.size, self.group, -1))

    def along_pieces(self, z: Any, library: Any = np) -> Any:
        first, *others = self.pieces
        y = first.slope * z + first.intercept
        for piece in others:
            y = library.where(z > piece.low, piece.slope * z + piece.intercept, y)
        return y


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """The layers in order, and the map to the logits, of which there are at least two."""

    input_size: int
    layers: tuple[Layer, ...]
    logits: Affine

    @property
    def sizes(self) -> list[int]:
        return [self.input_size, *(layer.size for layer in self.layers)]

    def run(self, x: np.ndarray, anchors: list[Anchor]) -> tuple[list[Any], list[Any]]:
        """The input of each layer's unit, and each node."""
        inner, nodes = [], [x]
        for layer, anchor in zip(self.layers, anchors, strict=True):
            inner.append(layer.affine(nodes))
            nodes.append(layer.value(inner[-1], anchor))
        return inner, nodes

    def lead(self, own: int, rival: int) -> tuple[np.ndarray, float]:
        """One class's lead over another, as weights on the logits' sources and a constant."""
        first, second = self.logits.matrix[[own, rival]].toarray()
        return (first - second)[:, None], float(
            self.logits.bias[own, 0] - self.logits.bias[rival, 0]
        )

    def add_by_source(self, totals: list[Any], affine: Affine, stacked: Any) -> None:
        """The adjoint of `gathered`: adds each source's rows of `stacked` to that node's total."""
        start = 0
        for source in affine.sources:
            totals[source] = totals[source] + stacked[start : (start := start + self.sizes[source])]
