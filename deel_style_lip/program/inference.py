"""Runs a function of a model's inputs over a user's data, in batches that suit the model."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor, tracing
from deel_style_lip.data import batches
from deel_style_lip.data.inputs import Inputs
from deel_style_lip.data.rows import Rows
from deel_style_lip.data.schema import Schema
from deel_style_lip.data.sequences import Padding
from deel_style_lip.program import walk
from deel_style_lip.program.steps import Program
from deel_style_lip.user_io import arguments

_ENTRIES_PER_BATCH = 2**24  # numbers held at once, over all layers
_LARGEST_BATCH = 2048
_LARGEST_BATCH_ENTRIES = 2**21  # a tiny model takes more samples, as far as they stay in the cache
_ENTRIES_BEFORE_COMPILING = 2**24  # running these eagerly takes about as long as compiling


def entries_per_sample(program: Program, shape: tuple[int, ...]) -> int:
    """About how many numbers the program holds for each input of this shape."""
    shapes = [y.shape[1:] for _, steps in program.by_call() for y in steps[-1].outputs]
    free = max(shape)  # no free size is known to be larger than the input's largest
    return math.prod(shape) + sum(math.prod(size or free for size in s) for s in shapes)


def inputs_of(model: keras.Layer, program: Program) -> Inputs:
    """How a user's data becomes the inputs of this program of the model."""
    if len(dtypes := {value.dtype for value in program.inputs}) > 1:
        raise ValueError(
            f"The inputs of {program.name!r} need one dtype, but have {sorted(dtypes)}."
        )
    return Inputs(
        walk.declared_inputs(model), dtypes.pop(), Schema.of_model(model), Padding.of_model(model)
    )


def movable(program: Program, inputs: Inputs, x: Tensor) -> Any:
    """For a batch of the one array: 0 at each entry that is padding under a mask, and else 1."""
    if not program.masks:
        return 1.0
    parts = []
    for source, part in zip(program.inputs, inputs.split(x), strict=True):
        marks = ops.ones_like(part)
        for presence in program.masks.get(source, []):
            marks *= ops.expand_dims(presence.apply(part), -1)
        parts.append(marks)
    return inputs.joined(parts)


class Runner:
    """Runs a function of one batch, with TF32 off. It compiles it once the work repays that.

    Args:
        function: from a tensor to any structure of them.
        program: what it runs.
        shape: that of a batch, if not that of the program's first input.
        inputs: the model's, to read tables and several inputs.
    """

    def __init__(
        self,
        function: Callable[[Tensor], Any],
        program: Program,
        shape: Shape | None = None,
        inputs: Inputs | None = None,
    ) -> None:
        self._function, self._program = function, program
        self._inputs, self._dtype = inputs, program.inputs[0].dtype
        self._shape = shape or (inputs or program.inputs[0]).shape
        self._compiled: Callable[[Tensor], Any] | None = None
        self._calls = 0

    def over_batches(
        self, x: Any, y: Any, batch_size: int | None
    ) -> Iterator[tuple[batches.Batch, Any]]:
        """Yields each checked batch, with the result in arrays. See `batches.stream`."""
        if batch_size is not None:
            batch_size = arguments.positive_integer("batch_size", batch_size)

        def size_for(sample: tuple[int, ...]) -> int:
            entries = entries_per_sample(self._program, sample)
            largest = max(_LARGEST_BATCH, _LARGEST_BATCH_ENTRIES // entries)
            return batch_size or min(max(_ENTRIES_PER_BATCH // entries, 1), largest)

        self._calls += 1
        done, known = (
            0,
            len(x) if isinstance(x, np.ndarray | Rows | pd.DataFrame) and x.shape else 0,
        )
        x, y = self._inputs.read(x, y) if self._inputs else (x, y)
        for batch in batches.stream(x, y, self._shape, size_for):
            inputs = batches.finite(batch.inputs, self._dtype, done)
            done += len(inputs)
            with backend.full_precision(), tracing.custom_ops(True):
                if self._compiled is None and self._repays(max(done, known), inputs.shape[1:]):
                    self._compiled = backend.compiled(self._function, self._shape, self._dtype)
                result = (self._compiled or self._function)(ops.convert_to_tensor(inputs))
            yield batch._replace(inputs=inputs), keras.tree.map_structure(np.asarray, result)

    def _repays(self, samples: int, shape: tuple[int, ...]) -> bool:
        work = samples * entries_per_sample(self._program, shape)
        return self._calls > 1 or work > _ENTRIES_BEFORE_COMPILING
