"""A sparse matrix as dense products in `keras.ops`, which a compiler runs at full speed."""

from typing import Any

import numpy as np
from keras import ops
from scipy import sparse

from deel_style_lip import backend
from deel_style_lip.backend import Tensor

_BLOCK_ROWS = (16, 32, 64, 128)
_COST_OF_A_READ = 24  # in products


class Product:
    """Multiplies columns by a matrix or by its transpose. Each is the other's gradient."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self._forward, self._back = _Blocks(matrix), _Blocks(sparse.csr_array(matrix.T))

    def __call__(self, columns: Tensor) -> Tensor:
        result = self._forward(ops.stop_gradient(columns))
        return backend.with_gradient(result, [columns], lambda g: [self._back(g)])

    def transposed(self, columns: Tensor) -> Tensor:
        result = self._back(ops.stop_gradient(columns))
        return backend.with_gradient(result, [columns], lambda g: [self._forward(g)])


class _Blocks:
    """Neighbouring rows of a convolution read nearly the same inputs, and so form a dense block."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self._rows, entries = matrix.shape[0], matrix.tocoo()
        layouts: Any = [_layout(entries, rows) for rows in (1, *_BLOCK_ROWS) if rows < self._rows]
        cost, rows, reads, places = min(
            layouts, key=lambda it: it[0], default=(np.inf, 0, None, None)
        )
        self._reads: Any = None
        if reads is None or cost > matrix.shape[0] * matrix.shape[1]:
            self._weights = ops.convert_to_tensor(matrix.toarray().astype("float32"))
            return
        weights = np.zeros((len(reads), rows, reads.shape[1]), "float32")
        weights[entries.row // rows, entries.row % rows, places] = entries.data
        self._reads, self._weights = ops.convert_to_tensor(reads), ops.convert_to_tensor(weights)

    def __call__(self, columns: Tensor) -> Tensor:
        """`columns` may have further axes after the first."""
        flat = ops.reshape(columns, (columns.shape[0], -1))
        if self._reads is None:
            result = ops.matmul(self._weights, flat)
        elif self._weights.shape[1] == 1:
            result = ops.sum(backend.rows_at(flat, self._reads) * self._weights[:, 0, :, None], 1)
        else:
            blocks = ops.matmul(self._weights, backend.rows_at(flat, self._reads))
            result = ops.reshape(blocks, (-1, flat.shape[1]))[: self._rows]
        return ops.reshape(result, (self._rows, *columns.shape[1:]))


def _layout(entries: sparse.coo_array, rows: int) -> tuple[Any, int, Any, Any]:
    """For blocks of this many rows: the cost, each block's columns, and each entry's place."""
    count, width = -(-entries.shape[0] // rows), entries.shape[1]
    keys = (entries.row // rows).astype(np.int64) * width + entries.col
    keys, inverse = np.unique(keys, return_inverse=True)
    blocks, columns = np.divmod(keys, width)
    places = np.arange(len(keys)) - np.searchsorted(blocks, blocks)
    widest = int(places.max(initial=0)) + 1
    cost = count * widest * (rows + _COST_OF_A_READ)
    if cost > entries.shape[0] * width:
        return cost, rows, None, None
    reads = np.zeros((count, widest), "int32")
    reads[blocks, places] = columns
    return cost, rows, reads, places[inverse]
