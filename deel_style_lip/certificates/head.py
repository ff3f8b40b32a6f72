"""The last linear map of a program, whose columns give each class or output its own constant."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np
from keras import ops
from scipy.spatial import distance

from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import folding, rounding
from deel_style_lip.core import operators
from deel_style_lip.linalg import scores
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.primitives.base import array
from deel_style_lip.program.primitives.piecewise import Move
from deel_style_lip.program.steps import Program, Step, Value

_SMALLEST_DISTANCE = 1e-30
_MOST_DUAL_WORK = 2**30  # pairs of classes times features
_DUAL_METRICS = {"l1": "chebyshev", "linf": "cityblock"}


@dataclasses.dataclass(frozen=True)
class Head:
    """The end of a program of one output that is x ↦ x @ `matrix` + bias. It may be empty.

    On a map, the same matrix is applied to each pixel.

    Attributes:
        features: its input, at which the body ends.
        reshapes: the steps after it, which only reorder its outputs.
    """

    features: Value
    steps: tuple[Step, ...] = ()
    matrix: np.ndarray | None = None
    reshapes: tuple[Step, ...] = ()

    @classmethod
    def of(
        cls, program: Program, chains: Mapping[Step, folding.Chain], reshaped: bool = False
    ) -> "Head":
        """With `reshaped`, it looks behind any steps that reorder the outputs."""
        last, reshapes = program.producers.get(program.outputs[0]), list[Step]()
        while last:
            if last in chains and (matrix := _matrix(chains[last])) is not None:
                steps = chains[last].steps
                return cls(steps[0].inputs[0], steps, matrix, tuple(reshapes[::-1]))
            reorders = isinstance(last.primitive, Move) and last.primitive.permutes
            if not (reshaped and reorders and folding.can_number(last.inputs[0])):
                break
            reshapes.append(last)
            last = program.producers.get(last.inputs[0])
        return cls(program.outputs[0])

    def class_vectors(self) -> np.ndarray:
        """One column for each class. One output f counts as the two logits (0, f)."""
        assert self.matrix is not None
        return np.pad(self.matrix, [(0, 0), (int(self.matrix.shape[1] == 1), 0)])

    def widest_distance(self, outputs: int) -> float:
        """A bound on ‖w_t − w_j‖ over all pairs of classes."""
        if self.matrix is None:
            return math.sqrt(min(outputs, 2))
        size = scores.MOST_IN_A_TABLE
        starts = range(0, outputs, size)
        return max(float(self._distances(slice(first, first + size)).max()) for first in starts)

    def least_distance(self, outputs: int) -> float:
        """The least of the bounds that `distances` gives for two different classes."""
        if self.matrix is None:
            return self.widest_distance(outputs)
        table = self._distances(slice(None))
        return float(table[~np.eye(len(table), dtype=bool)].min())

    def lengths(self, factor: float, dtype: str, norm: str = "l2") -> np.ndarray:
        """Bounds on `factor`·‖wⱼ‖, laid out as the outputs are. The norm is the dual of `norm`."""
        if self.matrix is None:
            return _floored(np.array([factor]), dtype)
        order = {"l1": math.inf, "l2": 2, "linf": 1}[norm]
        found = np.linalg.norm(self.matrix, order, axis=0) * (1 + self._slack)
        return _floored(self.laid_out(found) * factor, dtype)

    def laid_out(self, by_column: np.ndarray) -> np.ndarray:
        """Values for the columns of the matrix, in the order that the `reshapes` give them."""
        for step in self.reshapes:
            by_column = folding.reordered(by_column, step.primitive, step.inputs[0])
        return by_column

    def distances(
        self, outputs: int, factor: float, dtype: str, norm: str = "l2"
    ) -> Callable[[Tensor], Tensor]:
        """A function from classes t to bounds on `factor`·‖w_t − w_j‖, for each class j.

        The norm is the dual of `norm`, which can be other than L2 where `has_dual_distances`.
        """
        if self.matrix is None:
            exact = np.array(self.widest_distance(outputs))
        elif norm != "l2":
            vectors = self.class_vectors().T
            sizes = np.abs(vectors).sum(axis=1)
            exact = distance.cdist(vectors, vectors, _DUAL_METRICS[norm])
            exact += self._slack * (sizes[:, None] + sizes)
        elif outputs > scores.MOST_IN_A_TABLE:
            return self._distances_by_product(factor, dtype)
        else:
            exact = self._distances(slice(None))
        table = _floored(exact * factor, dtype)
        return lambda classes: ops.take(table, classes, axis=0) if table.ndim else table

    def has_dual_distances(self, outputs: int) -> bool:
        """Whether the table of distances in another norm is cheap enough."""
        is_small = self.matrix is not None and self.matrix.size * outputs <= _MOST_DUAL_WORK
        return is_small and outputs <= scores.MOST_IN_A_TABLE

    @property
    def _slack(self) -> float:
        """For the rounding of the float64 matrix, and of a sum over one of its columns."""
        return (len(self.class_vectors()) + 4 * len(self.steps) + 4) * 2.0**-51

    def _distances(self, chosen: slice) -> np.ndarray:
        vectors = self.class_vectors()
        return np.sqrt(scores.squared_distances(vectors.T[chosen], vectors, np, self._slack))

    def _distances_by_product(self, factor: float, dtype: str) -> Callable[[Tensor], Tensor]:
        """Computes the rows that a batch needs, in `dtype`, at the cost of the head itself."""
        vectors = self.class_vectors()
        centred = vectors - vectors.mean(axis=1, keepdims=True)  # so that less cancels
        peak, u = np.abs(centred).max() or 1.0, rounding.unit(dtype)
        columns = (centred / peak).astype(dtype)
        # For the rounding of the columns, of their squares and of their products.
        slack = math.expm1(3 * (len(vectors) + 8) * u)
        # For squares that underflow, and for the rounding of the float64 matrix.
        least = 2.0**-40 * math.sqrt(len(vectors)) * np.abs(vectors).max() * factor
        scale, least = np.maximum([peak * factor * (1 + 8 * u), least], _SMALLEST_DISTANCE).astype(
            dtype
        )

        def distances(classes: Tensor) -> Tensor:
            held = ops.convert_to_tensor(columns)
            chosen = ops.transpose(ops.take(held, classes, axis=1))
            return ops.sqrt(scores.squared_distances(chosen, held, ops, slack)) * scale + least

        return distances


def _matrix(chain: folding.Chain) -> np.ndarray | None:
    """That of a dense layer, or of a convolution of size 1."""
    if not isinstance(chain.map, Linear):
        return None
    operator, kernel = chain.map.operator, array(chain.map.kernel)
    if type(operator) is operators.Convolution:
        is_dense = operator.groups == 1 and set(operator.kernel_size) == {1}
        return kernel.reshape(kernel.shape[-2:]) if is_dense else None
    return kernel if isinstance(operator, operators.Dense) else None


def _floored(distances: np.ndarray, dtype: str) -> np.ndarray:
    return np.asarray(np.maximum(distances, _SMALLEST_DISTANCE), dtype)
