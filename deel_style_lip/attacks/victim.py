"""The user's own model as something to attack. Nothing here needs a bound."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, internals, tracing
from deel_style_lip.certificates.curves import NORMS
from deel_style_lip.certificates.decision import Decision
from deel_style_lip.core import holding
from deel_style_lip.core.operators import layout
from deel_style_lip.data import tolerances
from deel_style_lip.data.batches import Batch
from deel_style_lip.data.task import Settings
from deel_style_lip.program import inference, lowering, walk
from deel_style_lip.program.inference import Runner, inputs_of
from deel_style_lip.program.primitives.base import NoBound, Primitive
from deel_style_lip.program.primitives.groups import Declared
from deel_style_lip.program.steps import Program
from deel_style_lip.user_io import arguments

_ROUNDING = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class Victim:
    """Calls the model itself. Its program only says what the outputs mean.

    Args:
        model, settings, columns: as for `RadiusFunction`.
        program: the model's, if it has been lowered already.

    Attributes:
        run: from a batch to its logits and its final outputs, both as the scores of `Decision`. The
            largest final score is the prediction, and the logits have the useful gradient. For a
            regression, both are the outputs.
        decision, inputs, tolerance, norm: as in a `RadiusFunction`.
        rounding: the relative spacing of the coarsest numbers in which `predict` may compute.
    """

    def __init__(
        self,
        model: keras.Layer,
        settings: Settings,
        columns: Sequence[Any] | None = None,
        program: Program | None = None,
    ) -> None:
        graph, recorded = lowering.trace(model), Settings.of_model(model)
        program = program or lowering.translated(graph, _known_or_opaque, into_wrappers=False)
        self.inputs = source = inputs_of(model, program)
        if not keras.backend.is_float_dtype(source.dtype):
            raise ValueError(f"An attack needs inputs of floats, but these are {source.dtype}.")
        self.tolerance = tolerances.resolved(
            settings.tolerance, recorded.tolerance, source, columns
        )
        self.settings = settings = settings.over(recorded)
        self.decision = Decision.of(model, program, settings)
        self.norm = arguments.one_of("norm", settings.norm or "l2", tuple(NORMS))
        last = program.producers.get(program.outputs[0])
        is_open = settings.task is None and settings.threshold is None
        self._unclear = is_open and last is not None and isinstance(last.primitive, _Opaque)

        dtypes = {x.dtype for call in graph.calls for x in (*call.inputs, *call.outputs)}
        dtypes |= {layer.compute_dtype for layer in internals.all_layers(model) if layer.weights}
        dtypes |= {source.dtype, "float16" if backend.tf32_possible() else source.dtype}
        self.rounding = max(_ROUNDING.get(dtype, 0.0) for dtype in dtypes)
        self.run: Callable[[Tensor], Any]
        self._model, self._kernels = model, holding.kernels_of(model)
        self._reader = Runner(lambda inputs: (), program, inputs=source)
        try:
            with internals.name_scopes_closed():
                self.run = backend.compiled(self._run, source.shape, source.dtype)
        except Exception:  # some models only run eagerly; any other fault shows there again
            self.run = self._run

    def batches(self, x: Any, y: Any, batch_size: int | None) -> Iterator[Batch]:
        """A user's data, checked, in batches that suit the model."""
        return (batch for batch, _ in self._reader.over_batches(x, y, batch_size))

    def movable(self, inputs: np.ndarray) -> np.ndarray:
        """0 for each entry of a batch that is padding under a mask, and 1 for the others."""
        batch = ops.convert_to_tensor(inputs)
        return np.asarray(inference.movable(self.decision.program, self.inputs, batch))

    def reach(self, inputs: np.ndarray) -> np.ndarray:
        """How far each entry of a batch can move at radius 1."""
        tolerance = 1 if self.tolerance is None else self.tolerance
        return np.asarray(self.movable(inputs) * tolerance, inputs.dtype)

    def of_label(self, label: int) -> "Victim":
        """The classifier that one of the labels is."""

        def run(inputs: Tensor) -> tuple[Tensor, ...]:
            flat = (ops.reshape(y, (ops.shape(y)[0], -1, 2)) for y in self.run(inputs))
            return tuple(y[:, label] for y in flat)

        one = copy.copy(self)
        one.run = run
        return one

    def predictions(self, inputs: np.ndarray) -> np.ndarray:
        """The class numbers, or a regression's outputs. It refuses those that show no decision."""
        logits, final = map(np.asarray, self.run(ops.convert_to_tensor(inputs)))
        name = self._model.name
        if not np.isfinite(logits).all() or np.isnan(final).any():
            raise ValueError(f"Model {name!r} returns NaN or infinity on these inputs.")
        if self.decision.task == "regression":
            return final
        raw = self.decision.by_entry and np.array_equal(logits, final)
        if self._unclear and raw and 0 <= logits.min() <= logits.max() <= 1:
            raise ValueError(
                f"The output of model {name!r} may be a probability, so its threshold is not "
                "known. End the model with a stock sigmoid, or pass `threshold=`. If its "
                'prediction is the sign, pass `task="classes"`.'
            )
        self._unclear = False
        return final.argmax(axis=-1).astype(np.int32)

    def _run(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        decision, parts = self.decision, self.inputs.split(inputs)
        with holding.holding(self._kernels), tracing.custom_ops(True):
            (outputs,) = keras.tree.flatten(walk.at_inference(self._model, *parts))
            final = backend.widened(outputs)
            if decision.task == "regression":
                return final, final
            is_raw = decision.threshold is not None and not decision.squashing
            logits = None if is_raw else internals.logits_behind(outputs)
            if decision.channels_first:
                final = layout.channels_last(final)
                logits = logits if logits is None else layout.channels_last(logits)
            if logits is None and decision.squashing:
                (logits,) = decision.program.run(*parts)
        threshold: Any = decision.threshold
        if threshold is None:
            half = math.log(0.5) if decision.squashing == "log_sigmoid" else 0.5
            threshold = half * (logits is not None and decision.by_entry)
        logits = final if logits is None else backend.widened(logits)
        return decision.scores(logits), decision.scores(final, threshold)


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
