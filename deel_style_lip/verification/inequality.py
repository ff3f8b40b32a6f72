"""Checks WᵀPW ⪯ Q for a sparse matrix W and diagonal P and Q, by banded Cholesky factorisation."""

import itertools

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph

_SMALLEST_BLOCK = 64
MOST_PRODUCTS = 2**35  # in one factorisation, which then takes a few seconds
_MOST_ENTRIES = 2**25  # of the dense blocks


class Inequality:
    """Cuts the smaller side of W into blocks, of which only neighbours share a column.

    Args:
        matrix: W.
        norm: a proven bound on its norm.

    Attributes:
        is_exact: whether a factorisation is affordable. If not, the check is ‖W‖²·max P ≤ min Q.
    """

    def __init__(self, matrix: sparse.csr_array, norm: float) -> None:
        self._norm, self._turned = norm, matrix.shape[0] > matrix.shape[1]
        wide = sparse.csr_array(matrix.T if self._turned else matrix)
        blocks = _blocks(wide, np.arange(wide.shape[0]))
        if len(blocks) < 4 and wide.nnz < wide.shape[0] * wide.shape[1] / 4:  # as on a circle
            graph = sparse.block_array([[None, wide], [wide.T, None]], format="csr")
            order = csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)
            blocks = min(blocks, _blocks(wide, order[order < wide.shape[0]]), key=_products)
        entries = sum(len(rows) * (len(rows) + len(columns)) for rows, columns in blocks)
        self.is_exact = _products(blocks) <= MOST_PRODUCTS and entries <= _MOST_ENTRIES
        self._blocks = [(r, c, wide[r][:, c].toarray()) for r, c in blocks if self.is_exact]
        # The scaled matrix has a trace below its size, which bounds the error of its products and
        # of its factorisation (Higham, Accuracy and Stability of Numerical Algorithms, 10.1).
        self._slack = 2.0**-49 * (wide.shape[0] + 4) * (sum(wide.shape) + 4)

    def holds(self, p: np.ndarray, q: np.ndarray) -> bool:
        """Whether it is proven for these diagonals."""
        if not (np.isfinite(p).all() and np.isfinite(q).all() and p.min() > 0 and q.min() > 0):
            return False
        if not self.is_exact:
            return bool(p.max() * self._norm**2 * (1 + 2.0**-40) <= q.min())
        scales = np.sqrt(p), 1 / np.sqrt(q)
        return self._is_contraction(*(scales[::-1] if self._turned else scales))

    def _is_contraction(self, left: np.ndarray, right: np.ndarray) -> bool:
        """Factorises I − AAᵀ, less the slack, where A is the wide matrix between these scales."""
        earlier = None
        for rows, columns, entries in self._blocks:
            block = entries * left[rows, None] * right[columns]
            rest = np.eye(len(rows)) * (1 - self._slack) - block @ block.T
            if earlier is not None:
                factor, its_block, its_columns = earlier
                _, theirs, ours = np.intersect1d(its_columns, columns, True, return_indices=True)
                shared = its_block[:, theirs] @ block[:, ours].T
                solved = linalg.solve_triangular(factor, shared, lower=True, check_finite=False)
                rest -= solved.T @ solved
            try:
                earlier = linalg.cholesky(rest, lower=True), block, columns
            except (linalg.LinAlgError, ValueError):  # the second is for what is not finite
                return False
        return True


def _blocks(matrix: sparse.csr_array, order: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows of each block, taken in this order, and the columns that they use."""
    entries = matrix[order].tocoo()
    last_reader = np.zeros(matrix.shape[1], int)
    np.maximum.at(last_reader, entries.col, entries.row)
    reach = np.zeros(len(order), int)  # the last row that shares a column with each row
    np.maximum.at(reach, entries.row, last_reader[entries.col])
    reach, ends = np.maximum.accumulate(reach), [0]
    size = max(_SMALLEST_BLOCK, reach[0] + 1)
    while ends[-1] < len(order):
        ends.append(min(max(ends[-1] + size, reach[max(ends[-1] - 1, 0)] + 1), len(order)))
        size = _SMALLEST_BLOCK
    parts = (order[start:stop] for start, stop in itertools.pairwise(ends))
    return [(rows, np.unique(matrix[rows].indices)) for rows in parts]


def _products(blocks: list[tuple[np.ndarray, np.ndarray]]) -> int:
    return sum(len(rows) ** 2 * (len(rows) + len(columns)) for rows, columns in blocks)
