"""The worst expected loss, and the worst error rate, of a model under a shift of its data."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import certification
from deel_style_lip.certificates.proof import Proof
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.certificates.result import Certificate
from deel_style_lip.data import batches, labels
from deel_style_lip.data.inputs import Inputs
from deel_style_lip.data.task import Settings
from deel_style_lip.dro import objectives
from deel_style_lip.dro.frontier import Frontier, WorstCase, checked_radii, label_moves
from deel_style_lip.dro.label_costs import SOFT_LABELS, LabelCosts
from deel_style_lip.program import walk
from deel_style_lip.program.inference import Runner
from deel_style_lip.program.steps import Program
from deel_style_lip.user_io import arguments

_HIGHEST_ORDER = 8  # up to here, the power of any float32 radius fits in float64
_NO_LABELS = "A worst case needs labels: pass `y`, or a dataset of (x, y) batches."


def robust_risk(
    model: keras.Layer,
    x: Any,
    y: Any,
    rho: Any,
    kappa: float = math.inf,
    *,
    loss: Any = "crossentropy",
    label_metric: Any = None,
    batch_size: int | None = None,
) -> WorstCase:
    """Bounds the expected loss under any distribution within Wasserstein-1 distance `rho` of this.

    Moving a sample costs ‖x − x′‖ + `kappa`·d(y, y′). The bound is exact for a linear model. It is
    also a bound on the mean loss under any attack of radius `rho`.

    Args:
        model: any that `lipschitz_bound` accepts.
        x, y: as for `certify`, with `y=None` for a dataset. Several inputs come as several arrays.
            The soft labels and the weights of a dataset count as they do for Keras.
        rho: one radius, or an array of them, in the units of the model's input.
        kappa: the cost of changing a label. By default labels stay as they are.
        loss: `"crossentropy"`, `"hinge"` or `"absolute_error"`, or such a loss of Keras or of ours.
            The first two are of the logits, before any final softmax or sigmoid.
        label_metric: d, as a matrix from class to class. By default all classes are 1 apart.
        batch_size: how many inputs to run at once.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(2.0)])
    >>> robust_risk(model, [[0.25]], [1], [0, 0.1], loss="hinge").value.round(5)
    array([0.5, 0.7])
    """
    checked_radii(rho)
    objective = objectives.objective_of(loss)
    proof = Proof(model)
    proof.check_predict()
    program, outputs = objectives.scored_program(objective, proof.program)
    regression = isinstance(objective, objectives.AbsoluteError)
    costs = LabelCosts(kappa, label_metric, None if regression else max(outputs, 2))
    slope = objectives.proven_slope(objective, program, proof.constants, outputs)
    found = _outputs(model, proof, program, x, y, batch_size)
    if isinstance(objective, objectives.Margin):
        return risk_frontier(objective, slope, costs, found).at(rho)
    totals, count, heaviest = [], 0, 0.0
    for batch, z in found:
        weights = _weights(batch)
        totals.append(weights @ np.abs(z - _targets(batch.labels, z.shape)).mean(axis=1))
        count, heaviest = count + len(z), max(heaviest, weights.max())
    return Frontier(math.fsum(totals), [], count, heaviest * max(slope, 1 / costs.kappa)).at(rho)


def robust_error(
    model: keras.Layer,
    x: Any,
    y: Any,
    rho: Any,
    kappa: float = math.inf,
    *,
    p: float = 1.0,
    label_metric: Any = None,
    batch_size: int | None = None,
    task: str | None = None,
) -> WorstCase:
    """Bounds the error rate under any distribution within Wasserstein-`p` distance `rho` of this.

    A right prediction becomes wrong only if its input leaves its certified radius, or its label
    changes. `task` is that of `certify`, and the other arguments are those of `robust_risk`.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    >>> round(robust_error(model, [[1.0], [-3.0]], [1, 0], 0.25).value, 4)
    0.25
    """
    checked_radii(rho)
    if not 1 <= arguments.positive_number("p", p) <= _HIGHEST_ORDER:
        raise ValueError(f"`p` must be from 1 to {_HIGHEST_ORDER}, but received {p!r}.")
    # A distance is in the units of the input, whatever tolerances the model records.
    recorded = Settings.of_model(model).tolerance
    plain = None if recorded is None else np.ones(np.shape(recorded))
    function = RadiusFunction(model, Settings(task, tolerance=plain, norm="l2"))
    function.decision.check_task("`robust_error`", "classes")
    costs = LabelCosts(kappa, label_metric, function.decision.classes)
    return error_frontier(certification.certified(function, x, y, batch_size), costs, p).at(rho)


def risk_frontier(
    objective: objectives.Margin,
    slope: float,
    costs: LabelCosts,
    found: Iterable[tuple[batches.Batch, np.ndarray]],
) -> Frontier:
    """From batches of data and their logits. A weight moves with its sample."""
    totals, moves, count, heaviest = [], [], 0, 0.0
    for batch, logits in found:
        truth = _label_weights(objective, costs, batch.labels, logits.shape[1])
        exact = backend.in_float64(objective.table, ops.convert_to_tensor(logits))
        weights = _weights(batch)
        table = ops.convert_to_numpy(exact).astype(np.float64) * weights[:, None]
        totals.append((table * truth).sum())
        count, heaviest = count + len(truth), max(heaviest, (weights * truth.sum(axis=1)).max())
        if not costs.fixed:
            moves += label_moves(table, costs.of(truth.argmax(axis=1)), heaviest * slope)
    slope *= heaviest
    paying = [
        (gains[gains > slope * steps], steps[gains > slope * steps]) for gains, steps in moves
    ]
    return Frontier(math.fsum(totals), paying, count, slope)


def _label_weights(
    objective: objectives.Margin, costs: LabelCosts, given: Any, outputs: int
) -> np.ndarray:
    """The share that each sample's label gives to each class."""
    truth = np.asarray(labels.decode(given, outputs, exclusive=True, soft=True)[0], np.float64)
    if not objective.signs and (given < 0).any():
        raise ValueError(f"Keras's {objective.name} does not read labels of -1 as a class. Use 0.")
    if (truth * (1 - truth)).any() and not (objective.is_linear_in_labels and costs.fixed):
        raise ValueError(SOFT_LABELS)
    return truth if outputs > 1 else np.hstack([1 - truth, truth])


def _weights(batch: batches.Batch) -> np.ndarray:
    count = len(batch.inputs)
    weights = np.ones(count) if batch.weights is None else batch.weights.astype(np.float64).ravel()
    if len(weights) != count or not ((weights >= 0) & (weights < math.inf)).all():
        raise ValueError("Each sample needs one finite weight of at least 0.")
    return weights


def error_frontier(certificate: Certificate, costs: LabelCosts, p: float = 1.0) -> Frontier:
    if certificate.labels is None:
        raise ValueError(_NO_LABELS)
    known = certificate.counted()
    right, changes = certificate.right[known], costs.cheapest(certificate.labels[known])
    radii = np.minimum(certificate.radii[known].astype(np.float64), changes)
    prices, wrong = radii[right & np.isfinite(radii)] ** p, float((~right).sum())
    return Frontier(wrong, [(np.ones_like(prices), prices)], len(radii), 0.0, p)


def _outputs(
    model: keras.Layer, proof: Proof, program: Program, x: Any, y: Any, batch_size: int | None
) -> Iterator[tuple[batches.Batch, np.ndarray]]:
    """Yields each batch, and all the program's outputs for it as one row a sample."""
    shape, unpack = None, keras.tree.flatten
    if len(program.inputs) > 1:
        x, unpack = _packed(walk.declared_inputs(model), x)
        shape = (None, x.shape[1])
    if len(program.outputs) > 1 and y is not None:
        parts = _parts(walk.trace(model).outputs, y, "y")
        y = np.concatenate([_rows(part) for part in parts], axis=1)

    def function(inputs: Tensor) -> Tensor:
        results = program.run(*unpack(inputs))
        return ops.concatenate([ops.reshape(z, (-1, math.prod(z.shape[1:]))) for z in results], 1)

    for batch, values in Runner(function, program, shape).over_batches(x, y, batch_size):
        proof.compare_once([np.asarray(part) for part in unpack(batch.inputs)])
        if batch.labels is None:
            raise ValueError(_NO_LABELS)
        if not np.isfinite(values).all():
            raise ValueError("The model's outputs overflow on this data.")
        yield batch, values


def _packed(sources: Any, x: Any) -> tuple[np.ndarray, Callable[[Tensor], list[Tensor]]]:
    """The arrays of several inputs as one, and the way back."""
    parts = _parts(sources, x, "x")
    pairs = zip(parts, keras.tree.flatten(sources), strict=True)
    shapes = [batches.sample_shape(part.shape, source.shape) for part, source in pairs]
    inputs = Inputs([keras.KerasTensor((None, *shape)) for shape in shapes], "float64")
    return inputs.joined(parts, np), inputs.split


def _parts(ends: Any, given: Any, name: str) -> list[np.ndarray]:
    """One array for each of a model's inputs or outputs."""
    count = len(keras.tree.flatten(ends))
    if isinstance(given, dict):
        keys = sorted(ends) if isinstance(ends, dict) else [end.name for end in ends]
        given = [given[key] for key in keys if key in given]
    if not isinstance(given, list | tuple) or len(given) != count:
        raise ValueError(
            f"For this model, `{name}` must be a list or dictionary of {count} arrays."
        )
    if len({len(part) for part in given}) > 1:
        raise ValueError(f"The arrays of `{name}` differ in their number of samples.")
    return [np.asarray(part) for part in given]


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _targets(given: Any, shape: tuple[int, ...]) -> np.ndarray:
    targets = _rows(given)
    if targets.shape != shape or targets.dtype.kind not in "biuf" or not np.isfinite(targets).all():
        raise ValueError(
            f"Each target must be {shape[1]} finite number(s), but a batch of them has shape "
            f"{given.shape} and dtype {given.dtype}."
        )
    return targets.astype(np.float64)
