"""Reads the data for `verify`, and gives each batch what the product of norms proves."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import certification
from deel_style_lip.certificates.radii import RadiusFunction, Results
from deel_style_lip.program.inference import Runner, entries_per_sample
from deel_style_lip.user_io import arguments
from deel_style_lip.verification.judge import Judge

_NORMS = ("l2", "linf")
_ROWS_PER_PART, _VALUES_PER_PART = 1000, 2**22
_MOST_ENTRIES = 2**21  # in all the layers of a model, past which the bound is not tried


class Rows(NamedTuple):
    """Some predictions, each with its input. They are the arguments of `Decisions`."""

    x: np.ndarray
    predictions: np.ndarray
    places: np.ndarray
    radii: np.ndarray
    worth_proving: np.ndarray


class Batches:
    """One pass over the data.

    Attributes:
        input_range, limits: the range of the inputs: as the user gave it, and as two numbers.
        done: the number of inputs that are finished.
    """

    def __init__(self, function: RadiusFunction, input_range: Any) -> None:
        self.function, self.done = function, 0
        arguments.one_of("norm", function.norm, _NORMS)
        self.input_range = arguments.value_range("input_range", input_range)
        self.limits = self.input_range or (-math.inf, math.inf)
        # As wide as either the user's numbers or their roundings, which the inputs may equal.
        with np.errstate(over="ignore"):
            low, high = np.array(self.limits).astype(function.dtype).tolist()
        self._wide_limits = min(self.limits[0], low), max(self.limits[1], high)
        self._found: list[certification.Batch] = []
        self._judges: dict[tuple[Any, bool], Judge] = {}

    def over(self, x: Any, y: Any) -> Iterator[tuple[np.ndarray, certification.Batch, Any]]:
        """Yields the inputs, their results, and any radii against each class."""
        function = self.function
        runner = Runner(self._with_rivals, function.program, inputs=function.inputs)
        for given, results in runner.over_batches(x, y, None):
            inputs, by_rival = given.inputs, results.pop("by_rival", None)
            self._found.append(certification.checked_batch(function, given, results))
            if not self._wide_limits[0] <= inputs.min() <= inputs.max() <= self._wide_limits[1]:
                raise ValueError(
                    f"The inputs run from {inputs.min():g} to {inputs.max():g}, which is outside "
                    f"the `input_range` of {self.limits}."
                )
            yield inputs, self._found[-1], by_rival

    def rows(
        self, x: Any, y: Any, after_group: Callable[[], None] = lambda: None
    ) -> Iterator[Iterator[Rows]]:
        """Yields groups of whole inputs, each in parts. For pixels, a group is one input."""
        for inputs, (results, truth), by_rival in self.over(x, y):
            predictions = results["prediction"]
            right = predictions == (predictions if truth is None else truth)
            each, radii = predictions[0].size, by_rival.reshape(predictions.size, -1)
            size = max(1, min(_ROWS_PER_PART, _VALUES_PER_PART // inputs[0].size))
            group = 1 if self.function.decision.task == "pixels" else max(1, size // each)
            for first in range(0, len(inputs), group):
                numbers = np.arange(first * each, min(first + group, len(inputs)) * each)
                yield (
                    Rows(
                        inputs[n // each],
                        predictions.flat[n],
                        n % each,
                        radii[n].astype(float),
                        right.flat[n],
                    )
                    for n in np.split(numbers, range(size, len(numbers), size))
                )
                self.done += len(numbers) // each
                after_group()

    def judges(self, sample: np.ndarray) -> Iterator[tuple[bool, Judge]]:
        """Those for an input of this size, the cheapest first, each with its `split`."""
        if entries_per_sample(self.function.program, sample.shape) > _MOST_ENTRIES:
            return
        yield False, (plain := self.judge(sample, False))
        if _sources(split := self.judge(sample, True)) != _sources(plain):
            yield True, split

    def judge(self, sample: np.ndarray, split: bool) -> Judge:
        if (key := (sample.shape, split)) not in self._judges:
            in_l2 = self.function.in_norm("l2")
            self._judges[key] = Judge(in_l2, sample, self.function.norm, self._wide_limits, split)
        return self._judges[key]

    def certificate(self) -> Any:
        return certification.certificate_of(self.function, self._found)

    def _with_rivals(self, inputs: Tensor) -> Results:
        function, tensors = self.function, self.function.run(inputs)
        if function.decision.task == "regression":
            return function.decide(tensors)
        prediction, radii, *_ = function.by_rival(tensors)
        radii = ops.cast(radii, function.dtype)
        return {"prediction": prediction, "radius": ops.min(radii, axis=-1), "by_rival": radii}


def _sources(judge: Judge) -> list[tuple[int, ...]]:
    return [layer.affine.sources for layer in judge.network.layers]
