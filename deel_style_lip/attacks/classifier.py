"""The user's own model as a classifier to attack. Nothing here needs a bound."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, internals, tracing
from deel_style_lip.certificates import classifier, tasks
from deel_style_lip.core import holding
from deel_style_lip.data.batches import Batch
from deel_style_lip.linalg import scores
from deel_style_lip.program import lowering, walk
from deel_style_lip.program.inference import Runner
from deel_style_lip.program.primitives.base import NoBound, Primitive
from deel_style_lip.program.primitives.groups import Declared
from deel_style_lip.program.steps import Program

_ROUNDING = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class Classifier:
    """Calls the model itself. Its program only says what the outputs mean.

    Args:
        model, task: as for `attack`.
        program: the model's, if it has been lowered already.

    Attributes:
        run: from a batch to its logits and its final scores, each with a column for each class.
            The largest final score is the prediction, and the logits have the useful gradient.
        outputs: the number of the model's outputs.
        rounding: the relative spacing of the coarsest numbers in which `predict` may compute.
    """

    def __init__(
        self, model: keras.Layer, task: str | None, program: Program | None = None
    ) -> None:
        graph = lowering.trace(model)
        program = program or lowering.translated(graph, _known_or_opaque, into_wrappers=False)
        source, self.outputs = classifier.ends(program)
        if not keras.backend.is_float_dtype(source.dtype):
            raise ValueError(f"An attack needs inputs of floats, but these are {source.dtype}.")
        self._logits, self._squashing = classifier.logits_of(program)
        tasks.check_classes(model, self._logits, self._squashing, task)
        last = program.producers.get(program.outputs[0])
        self._unclear = task is None and last is not None and isinstance(last.primitive, _Opaque)

        dtypes = {x.dtype for call in graph.calls for x in (*call.inputs, *call.outputs)}
        dtypes |= {layer.compute_dtype for layer in internals.all_layers(model) if layer.weights}
        dtypes |= {source.dtype, "float16" if backend.tf32_possible() else source.dtype}
        self.rounding = max(_ROUNDING.get(dtype, 0.0) for dtype in dtypes)
        self._model, self._kernels = model, holding.kernels_of(model)
        self._reader = Runner(lambda inputs: (), program)
        try:
            with internals.name_scopes_closed():
                self.run = backend.compiled(self._run, source.shape, source.dtype)
        except Exception:  # some models only run eagerly; any other fault shows there again
            self.run = self._run

    def batches(self, x: Any, y: Any, batch_size: int | None) -> Iterator[Batch]:
        """A user's data, checked, in batches that suit the model."""
        return (batch for batch, _ in self._reader.over_batches(x, y, batch_size))

    def predictions(self, inputs: np.ndarray) -> np.ndarray:
        """The class numbers. It refuses outputs that show no decision."""
        logits, final = map(np.asarray, self.run(ops.convert_to_tensor(inputs)))
        name = self._model.name
        if not np.isfinite(logits).all() or np.isnan(final).any():
            raise ValueError(f"Model {name!r} returns NaN or infinity on these inputs.")
        raw = self.outputs == 1 and np.array_equal(logits, final)
        if self._unclear and raw and 0 <= logits.min() <= logits.max() <= 1:
            raise ValueError(
                f"The one output of model {name!r} may be a probability, so its threshold is not "
                'known. End the model with a stock sigmoid, or pass `task="classes"` if its '
                "prediction is the sign."
            )
        self._unclear = False
        return final.argmax(axis=1).astype(np.int32)

    def _run(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        with holding.holding(self._kernels), tracing.custom_ops(True):
            (outputs,) = keras.tree.flatten(walk.at_inference(self._model, inputs))
            logits = internals.logits_behind(outputs)
            if logits is None and self._squashing:
                (logits,) = self._logits.run(inputs)
        final = backend.widened(outputs)
        if logits is None:
            logits = final
        elif self.outputs == 1:
            final -= math.log(0.5) if self._squashing == "log_sigmoid" else 0.5
        return scores.per_class(backend.widened(logits)), scores.per_class(final)


@dataclasses.dataclass(frozen=True, eq=False)
class _Opaque(Declared):
    """A call that no rule understands. It is not copied, so it may be any layer."""

    results: tuple[keras.KerasTensor, ...] = ()

    def apply(self, *inputs: Tensor) -> Any:
        pairs = zip(keras.tree.flatten(self.function(*inputs)), self.results, strict=True)
        return [ops.cast(y, result.dtype) for y, result in pairs]

    def outputs(self, inputs: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        return list(self.results)


def _known_or_opaque(call: walk.Call) -> list[Primitive]:
    try:
        return lowering.understood(call)
    except NoBound:
        results = (keras.KerasTensor(y.shape, backend.export_dtype(y.dtype)) for y in call.outputs)
        return [_Opaque(call.bound_to(call.operation), results=tuple(results))]
