"""Runs a function of a model's inputs over a user's data, in batches that suit the model."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor, tracing
from deel_style_lip.data import batches
from deel_style_lip.program import Graph, stock_model
from deel_style_lip.user_io import arguments

_ENTRIES_PER_BATCH = 2**24  # numbers held at once, over all layers
_LARGEST_BATCH = 2048
_LARGEST_BATCH_ENTRIES = 2**21  # a tiny model takes more samples, as far as they stay in the cache
_ENTRIES_BEFORE_COMPILING = 2**24  # running these eagerly takes about as long as compiling


def entries_per_sample(traced: Graph, shape: tuple[int, ...]) -> int:
    """About how many numbers the graph holds for each input of this shape."""
    shapes = [x.shape[1:] for call in traced.calls for x in call.outputs]
    free = max(shape)  # no free size is known to be larger than the input's largest
    return math.prod(shape) + sum(math.prod(size or free for size in s) for s in shapes)


def over_batches(
    function: Callable[[Tensor], Any],
    traced: Graph,
    x: Any,
    y: Any,
    batch_size: int | None,
    shape: Shape | None = None,
) -> Iterator[tuple[np.ndarray, np.ndarray | None, Any]]:
    """Yields the checked inputs of each batch, its labels, and the result in arrays. TF32 is off.

    Args:
        function: of one batch. It is compiled once the data is large enough to repay that.
        traced: the graph that it runs.
        x, y: as for `batches.stream`.
        batch_size: the user's, or `None` to choose one from the graph's size.
        shape: that of a batch, if not that of the graph's first input.
    """
    if batch_size is not None:
        batch_size = arguments.positive_integer("batch_size", batch_size)
    source = keras.tree.flatten(traced.inputs)[0]
    shape, dtype = shape or source.shape, stock_model.export_dtype(source.dtype)

    def size_for(sample: tuple[int, ...]) -> int:
        entries = entries_per_sample(traced, sample)
        largest = max(_LARGEST_BATCH, _LARGEST_BATCH_ENTRIES // entries)
        return batch_size or min(max(_ENTRIES_PER_BATCH // entries, 1), largest)

    run, done = function, 0
    known = len(x) if isinstance(x, np.ndarray) and x.ndim else 0
    for inputs, labels in batches.stream(x, y, shape, size_for):
        inputs = batches.finite(inputs, dtype, done)
        done += len(inputs)
        work = max(done, known) * entries_per_sample(traced, inputs.shape[1:])
        with backend.full_precision(), tracing.private_graph():
            if run is function and work > _ENTRIES_BEFORE_COMPILING:
                run = backend.compiled(function, shape, dtype)
            result = run(ops.convert_to_tensor(inputs))
        yield inputs, labels, keras.tree.map_structure(ops.convert_to_numpy, result)
