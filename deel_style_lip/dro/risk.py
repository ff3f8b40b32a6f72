"""The worst expected loss, and the worst error rate, of a model under a shift of its data."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend, program
from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import bounds
from deel_style_lip.certificates.certification import Certificate, certify
from deel_style_lip.certificates.classifier import output_count
from deel_style_lip.data import batches, labels
from deel_style_lip.dro import objectives
from deel_style_lip.dro.frontier import Frontier, WorstCase, checked_radii, label_moves
from deel_style_lip.dro.label_costs import LabelCosts
from deel_style_lip.program import inference, stock_model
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
        model: any that `lipschitz_bound` accepts. For a classifier, a final softmax or sigmoid is
            set aside, and the loss is that of the logits.
        x, y: as for `certify`, with `y=None` for a dataset. Several inputs come as several arrays.
        rho: one radius, or an array of them, in the units of the model's input.
        kappa: the cost of changing a label. By default labels stay as they are.
        loss: `"crossentropy"`, `"hinge"` or `"absolute_error"`, or such a loss of Keras or of ours.
        label_metric: d, as a matrix from class to class. By default all classes are 1 apart.
        batch_size: how many inputs to run at once.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(2.0)])
    >>> robust_risk(model, [[0.25]], [1], [0, 0.1], loss="hinge").value.round(5)
    array([0.5, 0.7])
    """
    checked_radii(rho)
    objective = objectives.objective_of(loss)
    traced, outputs = objectives.scored_graph(objective, program.trace(model), model.name)
    regression = isinstance(objective, objectives.AbsoluteError)
    costs = LabelCosts(kappa, label_metric, None if regression else max(outputs, 2))
    slope = objectives.proven_slope(objective, traced, bounds.gains_of(traced), outputs)
    found = _outputs(traced, x, y, batch_size)
    if isinstance(objective, objectives.Margin):
        return risk_frontier(objective, slope, costs, found).at(rho)
    errors = [np.abs(z - _targets(targets, z.shape)).mean(axis=1) for z, targets in found]
    total, count = math.fsum(part.sum() for part in errors), sum(map(len, errors))
    return Frontier(total, [], count, max(slope, 1 / costs.kappa)).at(rho)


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
) -> WorstCase:
    """Bounds the error rate under any distribution within Wasserstein-`p` distance `rho` of this.

    A right prediction becomes wrong only if its input leaves its certified radius, or its label
    changes. The other arguments are those of `robust_risk`.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    >>> round(robust_error(model, [[1.0], [-3.0]], [1, 0], 0.25).value, 4)
    0.25
    """
    checked_radii(rho)
    if not 1 <= arguments.positive_number("p", p) <= _HIGHEST_ORDER:
        raise ValueError(f"`p` must be from 1 to {_HIGHEST_ORDER}, but received {p!r}.")
    costs = LabelCosts(kappa, label_metric, max(output_count(program.trace(model), model.name), 2))
    return error_frontier(certify(model, x, y, batch_size=batch_size), costs, p).at(rho)


def risk_frontier(
    objective: objectives.Margin,
    slope: float,
    costs: LabelCosts,
    found: Iterable[tuple[np.ndarray, np.ndarray]],
) -> Frontier:
    """From batches of logits and labels."""
    totals, moves, count = [], [], 0
    for logits, given in found:
        truth = labels.class_numbers(given, logits.shape[1])
        exact = backend.in_float64(objective.table, ops.convert_to_tensor(logits))
        table = ops.convert_to_numpy(exact).astype(np.float64)
        totals.append(table[np.arange(len(truth)), truth].sum())
        count += len(truth)
        if not costs.fixed:
            moves += label_moves(table, costs.of(truth), slope)
    return Frontier(math.fsum(totals), moves, count, slope)


def error_frontier(certificate: Certificate, costs: LabelCosts, p: float = 1.0) -> Frontier:
    if certificate.labels is None:
        raise ValueError(_NO_LABELS)
    radii = np.minimum(certificate.radii.astype(np.float64), costs.cheapest(certificate.labels))
    prices = radii[certificate.right & np.isfinite(radii)] ** p
    wrong = float((~certificate.right).sum())
    return Frontier(wrong, [(np.ones_like(prices), prices)], len(radii), 0.0, p)


def _outputs(
    traced: program.Graph, x: Any, y: Any, batch_size: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields batches of all the graph's outputs as one row a sample, and their labels."""
    functions = stock_model.freeze(traced)
    shape, unpack = None, keras.tree.flatten
    if len(keras.tree.flatten(traced.inputs)) > 1:
        x, unpack = _packed(traced, x)
        shape = (None, x.shape[1])
    if len(keras.tree.flatten(traced.outputs)) > 1 and y is not None:
        y = np.concatenate([_rows(part) for part in _parts(traced.outputs, y, "y")], axis=1)

    def function(inputs: Tensor) -> Tensor:
        results = map(backend.widened, stock_model.run(traced, functions, unpack(inputs)))
        return ops.concatenate([ops.reshape(z, (-1, math.prod(z.shape[1:]))) for z in results], 1)

    for _, given, values in inference.over_batches(function, traced, x, y, batch_size, shape):
        if given is None:
            raise ValueError(_NO_LABELS)
        if not np.isfinite(values).all():
            raise ValueError("The model's outputs overflow on this data.")
        yield values, given


def _packed(traced: program.Graph, x: Any) -> tuple[np.ndarray, Callable[[Tensor], list[Tensor]]]:
    """The arrays of several inputs as one, and the way back."""
    parts = _parts(traced.inputs, x, "x")
    pairs = zip(parts, keras.tree.flatten(traced.inputs), strict=True)
    shapes = [batches.sample_shape(part.shape, source.shape) for part, source in pairs]
    cuts = np.cumsum([math.prod(shape) for shape in shapes])[:-1].tolist()

    def unpack(rows: Tensor) -> list[Tensor]:
        pieces = zip(ops.split(rows, cuts, axis=1), shapes, strict=True)
        return [ops.reshape(piece, (-1, *shape)) for piece, shape in pieces]

    return np.concatenate([_rows(part) for part in parts], axis=1), unpack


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


def _targets(given: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    targets = _rows(given)
    if targets.shape != shape or targets.dtype.kind not in "biuf" or not np.isfinite(targets).all():
        raise ValueError(
            f"Each target must be {shape[1]} finite number(s), but a batch of them has shape "
            f"{given.shape} and dtype {given.dtype}."
        )
    return targets.astype(np.float64)
