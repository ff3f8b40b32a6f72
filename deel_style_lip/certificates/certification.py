"""`certify`: what is proven about a model's predictions on data."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd

from deel_style_lip.certificates.intervals import RegressionCertificate
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.certificates.result import Certificate
from deel_style_lip.certificates.snapshot import Snapshot
from deel_style_lip.data import batches, inputs
from deel_style_lip.data.schema import Schema
from deel_style_lip.data.task import Settings


def certify(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    norm: str | None = None,
    batch_size: int | None = None,
    task: str | None = None,
    threshold: Any = None,
    tolerance: Any = None,
    ignore_class: int | None = None,
    float32: bool = False,
) -> Any:
    """Proves, for each input, a radius inside which the model's prediction cannot change.

    For a regression it proves an interval that each output cannot leave. The constants come from
    the model's own weights. The data is read one batch at a time, so memory grows only by the
    results. Where a keyword is left out, a model from a recipe supplies the one that it records.

    Args:
        model: any model of one output that `lipschitz_bound` accepts.
        x: an array in the units that the model takes; a list or dictionary of arrays, for several
            inputs; or a pandas frame. Or a batched `tf.data.Dataset`, `keras.utils.PyDataset` or
            generator, of such inputs or of `(inputs, labels)`.
        y: the labels or targets, in any spelling that the losses take. For a frame, it may be the
            name of a column, or a list of names.
        norm: `"l2"` (the default), `"l1"`, or `"linf"`, in which all entries can move at once.
        batch_size: how many inputs to run at once; by default chosen from the model's size.
        task: `"classes"` if the largest output wins; `"pixels"` if it does so at each place of a
            map; `"labels"` if each output is a yes or a no; or `"regression"`. By default it
            follows from the model's loss and its last layer.
        threshold: for one output or for labels, the value of `predict` above which the answer is
            yes. By default it is 0.5 after a sigmoid, and 0 otherwise.
        tolerance: how far each entry of an input can be off, in its own units: a number, an array,
            or a dictionary by column or by input. An entry with 0 never moves. Radii then count in
            tolerances.
        ignore_class: a label that is left out of the accuracies, such as 255 for unmarked pixels.
        float32: whether to certify the float32 export of a model that computes in 16 bits.

    Returns:
        A `Certificate` or, for a regression, a `RegressionCertificate`.

    Raises:
        UnboundedError: if the model holds something that is not understood, or if it does not
            compute what its layers' rules say on the first inputs and near them.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    >>> certify(model, [[3.0, 1.0]]).radii.round(3)
    array([1.414], dtype=float32)
    """
    settings = Settings(task, threshold, tolerance, norm, ignore_class)
    function = RadiusFunction(model, settings, float32, inputs.feature_columns(x, y))
    return certified(function, x, y, batch_size)


class Certifier:
    """`certify` for many calls: it bounds the model once, and again only if the model changes.

    It takes the model and the keywords of `certify`.

    >>> certifier = Certifier(keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(2.0)]))
    >>> [round(float(certifier([[x]]).radii[0]), 3) for x in (1.0, -3.0)]
    [1.0, 3.0]
    """

    def __init__(
        self,
        model: keras.Layer,
        *,
        norm: str | None = None,
        batch_size: int | None = None,
        task: str | None = None,
        threshold: Any = None,
        tolerance: Any = None,
        ignore_class: int | None = None,
        float32: bool = False,
    ) -> None:
        self._model, self._float32, self._batch_size = model, float32, batch_size
        self._settings = Settings(task, threshold, tolerance, norm, ignore_class)
        # Tolerances by name must wait for a frame, unless the model has names of its own.
        by_name = isinstance(tolerance, Mapping | pd.Series) and len(model.inputs) == 1
        self._needs_columns = by_name and Schema.of_model(model) is None
        self._columns: list[str] | None = None
        self._functions: dict[str | None, RadiusFunction] = {}
        if not self._needs_columns:
            self._lower()

    def __call__(
        self, x: Any, y: Any = None, *, norm: str | None = None, batch_size: int | None = None
    ) -> Any:
        """The certificate of these inputs. The keywords replace those of the constructor."""
        columns = inputs.feature_columns(x, y) if self._needs_columns else None
        if not self._functions or columns != self._columns or self._snapshot.is_stale():
            self._functions, self._columns = {}, columns
            self._lower()
        if norm is not None and norm not in self._functions:
            self._functions[norm] = self._functions[None].in_norm(norm)
        size = self._batch_size if batch_size is None else batch_size
        return certified(self._functions[norm], x, y, size)

    def _lower(self) -> None:
        function = RadiusFunction(self._model, self._settings, self._float32, self._columns)
        self._snapshot = Snapshot(self._model, function.proof.program)
        self._functions = {None: function}


class Batch(NamedTuple):
    """What is kept of a batch: the results but for the logits, and what they should have been."""

    results: dict[str, np.ndarray]
    truth: np.ndarray | None


def certified(function: RadiusFunction, x: Any, y: Any, batch_size: int | None = None) -> Any:
    """The certificate of a user's data."""
    found = [batch for *_, batch in certified_batches(function, x, y, batch_size)]
    return certificate_of(function, found)


def certified_batches(
    function: RadiusFunction, x: Any, y: Any, batch_size: int | None
) -> Iterator[tuple[batches.Batch, np.ndarray, Batch]]:
    """Yields the data of each batch, its logits, and what is kept of it."""
    for given, results in function.runner.over_batches(x, y, batch_size):
        logits = results.pop("logits", results["prediction"])
        if (temperature := function.settings.temperature) and "slope" not in results:
            results["confidence"] = _confidences(
                function, logits, results["prediction"], temperature
            )
        yield given, logits, checked_batch(function, given, results)


def checked_batch(function: RadiusFunction, given: batches.Batch, results: dict[str, Any]) -> Batch:
    """It compares the program with the live model, before the first claim."""
    function.compare_once(given.inputs)
    return Batch(results, function.decision.truth(given.labels, results["prediction"].shape))


def certificate_of(function: RadiusFunction, found: list[Batch]) -> Any:
    if len(shapes := {batch.results["prediction"].shape[1:] for batch in found}) > 1:
        raise ValueError(f"The outputs have the shapes {shapes}. Certify one size at a time.")
    joined = {key: np.concatenate([b.results[key] for b in found]) for key in found[0].results}
    truths = [batch.truth for batch in found if batch.truth is not None]
    truth, decision = np.concatenate(truths) if truths else None, function.decision
    if truths and len(truths) < len(found):
        raise ValueError("Some batches have labels, and others have none.")
    common: dict[str, Any] = {
        "bound": function.bound,
        "subject": function.subject,
        "norm": function.norm,
        "tolerance": function.tolerance,
        "names": decision.names,
    }
    if decision.task == "regression":
        arrays = joined["prediction"], joined["slope"], joined["error"], joined["radius"]
        return RegressionCertificate(*arrays, truth, **common)
    return Certificate(
        joined["radius"],
        joined["prediction"],
        truth,
        task=decision.task,
        confidences=joined.get("confidence"),
        **common,
    )


def _confidences(
    function: RadiusFunction, logits: np.ndarray, predictions: np.ndarray, temperature: float
) -> np.ndarray:
    """The calibrated probability of each prediction."""
    shares = np.asarray(function.decision.probabilities(logits, temperature))
    if function.decision.task == "labels":
        return np.where(predictions, shares, 1 - shares)
    return np.take_along_axis(shares, predictions[..., None], axis=-1)[..., 0]
