"""What a served file takes and returns for each task, and the JSON that says so."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from keras import ops

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.certificates import comparison, rounding
from deel_style_lip.certificates.radii import RadiusFunction, Results
from deel_style_lip.data import batches, units
from deel_style_lip.data.encoding import Encoding
from deel_style_lip.user_io import arguments

_METADATA_FORMAT = 1
_MOST_SAMPLES = 64


class Signature:
    """Turns a file's inputs into those of a `RadiusFunction`, and its results into the file's.

    Attributes:
        inputs: the name and the shape of each.
    """

    def __init__(self, function: RadiusFunction) -> None:
        self._function, self._table, settings = function, function.inputs.table, function.settings
        self.inputs: list[tuple[str, Shape]] = [("inputs", function.inputs.shape)]
        if self._table:
            self.inputs = [("inputs", (None, len(self._table.columns)))]
        elif function.inputs.are_several:
            names = [
                re.sub(r"[^A-Za-z0-9_]|^(?=[\d_])", "x", name) for name in function.inputs.names
            ]
            if len({name.lower() for name in names}) < len(names):
                raise ValueError(
                    f"The inputs need names that differ in their letters, but have {names}."
                )
            self.inputs = [
                (n, (None, *s)) for n, s in zip(names, function.inputs.shapes, strict=True)
            ]
        self._epsilon, self._temperature = None, None
        if function.decision.task != "regression":
            if settings.temperature is not None:
                self._temperature = arguments.positive_number("temperature", settings.temperature)
        elif settings.epsilon is None:
            raise ValueError(
                f"Model {function.program.name!r} is a regression, whose file returns "
                "intervals. Pass their radius as `epsilon` (--epsilon in the command). If its "
                "largest output is its "
                'prediction, pass `task="classes"`.'
            )
        else:
            self._epsilon = arguments.positive_number("epsilon", settings.epsilon, zero=True)

    def samples(self, given: Any) -> list[np.ndarray]:
        """A few inputs as the file takes them: the user's, or random ones."""
        function = self._function
        if self._table and isinstance(given, pd.DataFrame):
            return [self._table.matrix(given.head(_MOST_SAMPLES))]
        if self._table and given is not None:
            raise ValueError(
                "The model was trained on a table, so `samples` must be a pandas frame."
            )
        if self._table:  # a typical row, and one in which all is missing
            typical = [column.fill for column in self._table.columns]
            return [np.array([typical, np.full(len(typical), np.nan)], np.float32)]
        if given is None:
            return comparison.trial_inputs(function.proof.program, function.proof.model)
        stream = batches.stream(
            *function.inputs.read(given, None), function.inputs.shape, lambda _: _MOST_SAMPLES
        )
        return function.inputs.split(batches.finite(next(stream).inputs, function.dtype, 0), np)

    def joined(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """The function's one input and, for a table, a 1 for each row of known categories."""
        if self._table is None:
            return self._function.inputs.joined(list(map(ops.convert_to_tensor, inputs))), None
        (matrix,), columns = inputs, self._table.columns
        counts = np.array([len(column.categories or ()) for column in columns], np.float32)
        codes = ops.where(ops.isnan(matrix), 0.0, matrix)
        known = ops.cast(
            ops.equal(codes, ops.minimum(ops.floor(ops.abs(codes)), counts - 1)), "float32"
        )
        is_valid = ops.min(ops.maximum(known, (counts == 0).astype(np.float32)), axis=1)
        return self._table.features(matrix, ops), is_valid

    def where_valid(self, radius: Tensor, is_valid: Tensor | None) -> Tensor:
        return radius if is_valid is None else radius * _by_sample(is_valid, radius)

    def outputs(self, results: Results) -> Results:
        if self._epsilon is not None:
            return self._intervals(results, self._epsilon)
        if self._temperature is None:
            return results
        shares = self._function.decision.probabilities(results["logits"], self._temperature)
        return {**results, "probabilities": shares}

    def metadata(self, encoding: Encoding | None) -> str:
        """JSON text; docs/deployment.md lists its keys."""
        function, table = self._function, self._table
        columns = table and [
            {"name": column.name, "categories": column.categories} for column in table.columns
        ]
        tolerance, threshold = (
            None if values is None else values.tolist()
            for values in (function.tolerance, function.decision.threshold)
        )
        if table and function.tolerance is not None:
            tolerance = table.by_column(function.tolerance)
        sentence = units.described(encoding, table, function.tolerance, function.norm)
        sentence += " They do not cover a change to the padding." * bool(function.program.masks)
        return json.dumps(
            {
                "format": _METADATA_FORMAT,
                "task": function.decision.task,
                "inputs": [name for name, _ in self.inputs],
                "outputs": self._output_names,
                "classes": function.decision.names,
                "columns": columns,
                "padding": function.inputs.padding and dataclasses.asdict(function.inputs.padding),
                "divide_by": encoding and encoding.divisor,
                "units": sentence,
                "norm": function.norm,
                "tolerance": tolerance,
                "threshold": threshold,
                "epsilon": self._epsilon,
                "temperature": self._temperature,
            }
        )

    @property
    def _output_names(self) -> list[str]:
        if self._epsilon is not None:
            return ["prediction", "lower", "upper"]
        return ["logits", "prediction", "radius", *["probabilities"] * bool(self._temperature)]

    def _intervals(self, results: Results, epsilon: float) -> Results:
        """Where nothing is proven, an interval holds every finite number."""
        prediction, dtype = results["prediction"], self._function.dtype
        largest, u = np.finfo(dtype).max, rounding.unit(dtype)
        epsilon = max(epsilon * (1 + 2 * u), float(np.finfo(dtype).tiny))
        half = (results["error"] + epsilon * results["slope"]) * (1 + 8 * u) + 4 * u * ops.abs(
            prediction
        )
        holds = _by_sample(ops.cast(results["radius"] > epsilon, dtype), half)
        ends = {}
        for key, side in (("lower", -1), ("upper", 1)):
            end = side * prediction + half
            end = ops.clip(ops.where(ops.isnan(end), largest, end), -largest, largest)
            ends[key] = side * ops.maximum(end, (1 - 2 * holds) * largest)
        return {"prediction": prediction, **ends}


def _by_sample(values: Tensor, like: Tensor) -> Tensor:
    return ops.reshape(values, (-1, *[1] * (len(like.shape) - 1)))
