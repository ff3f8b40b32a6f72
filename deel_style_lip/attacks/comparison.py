"""`attack`: runs the attacks that suit the task, and checks each result against its certificate."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from deel_style_lip import backend
from deel_style_lip.attacks import budget, searches
from deel_style_lip.attacks.budget import PixelAttack, RegressionAttack
from deel_style_lip.attacks.result import AttackResult
from deel_style_lip.attacks.searches import ATTACKS, Bounds
from deel_style_lip.attacks.victim import Victim
from deel_style_lip.certificates import certification
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data import tolerances
from deel_style_lip.data.batches import Batch
from deel_style_lip.data.inputs import feature_columns
from deel_style_lip.data.task import Settings
from deel_style_lip.program.lowering import UnboundedError
from deel_style_lip.user_io import arguments


class RefutedCertificateError(RuntimeError):
    """An attack broke what a certificate promised. `result` holds the evidence."""

    def __init__(self, result: Any, places: Sequence[int] = ()) -> None:
        inside = np.flatnonzero(result.refuted())
        first = int(inside[0])
        if isinstance(result, AttackResult):
            worst = np.argmin(np.ravel(result.distances[first] - result.radii[first]))
            radius, distance = (np.ravel(v[first])[worst] for v in (result.radii, result.distances))
            evidence = (
                f"has the radius {radius:.7g}, but a change of {distance:.7g} alters its prediction"
            )
        else:
            evidence = f"changes by more than is certified within {result.epsilon:g}"
        super().__init__(
            f"An attack refuted {len(inside)} certificate(s) of {result.certificate.subject}: "
            f"input {places[first] if places else first} {evidence}. Do not rely on "
            "this model's radii. Check any constant of your own (`register_rule`, `gain`); if "
            "there is none, this is a bug in deel_style_lip."
        )
        self.result = result


def attack(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    epsilon: float | None = None,
    attacks: str | Sequence[str] = ATTACKS,
    bounds: Bounds = None,
    effort: float = 1.0,
    batch_size: int | None = None,
    norm: str | None = None,
    task: str | None = None,
    threshold: Any = None,
    tolerance: Any = None,
    ignore_class: int | None = None,
) -> Any:
    """Searches for the smallest change that alters each prediction, and certifies it if it can.

    The attacks run on the model itself, which needs gradients but no bound. They give the same
    result each time. At the default effort the four take about 500 gradients, for each label.
    A regression or a map of pixels is attacked instead within one `epsilon`, by gradient descent.

    Args:
        model: any model with one output.
        x, y, batch_size, task, threshold, tolerance, ignore_class: as for `certify`.
        epsilon: for a regression or for pixels, the size of the change. By default it is the
            radius that the model records.
        attacks: some of `"deepfool"`, `"fgm"`, `"pgd"` and `"cw"` (Carlini-Wagner).
        bounds: the range that inputs must stay in, such as `(0, 1)`. By default there is none, as
            there is none for a certificate.
        effort: a factor on the attacks' numbers of steps.
        norm: that in which changes are measured. The four attacks search in L2 in any case.

    Returns:
        An `AttackResult`, a `RegressionAttack` or a `PixelAttack`.

    Raises:
        RefutedCertificateError: if an attack lands inside a radius, or outside an interval.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    >>> attack(model, [[3.0, 1.0]], attacks="deepfool").distances.round(3)
    array([1.414])
    """
    settings = Settings(task, threshold, tolerance, norm, ignore_class)
    columns = feature_columns(x, y)
    try:
        function = RadiusFunction(model, settings, columns=columns)
    except ValueError:  # `Victim` refuses again whatever rules out an attack too
        function = None
    victim = Victim(model, settings, columns, function.proof.program if function else None)
    names = [attacks] if isinstance(attacks, str) else list(attacks)
    names = [arguments.one_of("attacks", name, ATTACKS) for name in names or [""]]
    plan = _Plan(names, epsilon, bounds, arguments.positive_number("effort", effort))
    return _attacked(victim, function, victim.batches(x, y, batch_size), plan)


def attack_function(
    function: RadiusFunction,
    x: np.ndarray,
    truth: np.ndarray | None,
    bounds: Bounds,
    places: Sequence[int],
    epsilon: float | None = None,
) -> Any:
    """`attack`, on what `function` certifies. An error names an input by its `places`.

    `x` and `truth` are the function's own arrays, and so are the examples.
    """
    settings = dataclasses.replace(
        function.settings,
        task=function.decision.task,
        tolerance=function.tolerance,
        norm=function.norm,
    )
    victim = Victim(function.proof.model, settings, None, function.proof.program)
    plan = _Plan(ATTACKS, epsilon, bounds, 1.0, truth, places)
    return _attacked(victim, function, victim.batches(x, None, None), plan)


@dataclasses.dataclass(frozen=True, eq=False)
class _Plan:
    names: Sequence[str]
    epsilon: float | None
    bounds: Any
    effort: float
    truth: np.ndarray | None = None
    places: Sequence[int] = ()


def _attacked(
    victim: Victim, function: RadiusFunction | None, batches: Iterable[Batch], plan: _Plan
) -> Any:
    task, epsilon = victim.decision.task, _checked_epsilon(victim, plan.epsilon)
    proven: list[certification.Batch] = []
    found: list[dict[str, Any]] = []
    done = 0
    for inputs, given, _ in batches:
        if function is not None:
            try:
                certified = certification.certified_batches(function, inputs, given, len(inputs))
                proven += [batch for *_, batch in certified]
            except UnboundedError:  # the model does not compute what its rules say
                function = None
        with backend.full_precision():
            limits, predictions = checked_bounds(plan.bounds, inputs), victim.predictions(inputs)
            truth = victim.decision.truth(given, predictions.shape)
            if plan.truth is not None:
                truth = plan.truth[done : (done := done + len(inputs))]
            search = budget.Search(victim, inputs, epsilon, limits, plan.effort)
            if task == "regression":
                part = dict(
                    zip(("lowest", "highest", "examples"), search.outputs(truth), strict=True)
                )
            elif task == "pixels":
                part = dict(
                    zip(("examples", "classes"), search.pixels(predictions, truth), strict=True)
                )
            else:
                part = _nearest(victim, inputs, predictions, limits, plan)
        found.append(
            {**part, "predictions": predictions} | ({} if truth is None else {"truth": truth})
        )

    joined = {key: np.concatenate([part[key] for part in found]) for key in found[0]}
    certificate = certification.certificate_of(function, proven) if function else None
    examples = joined["examples"] if plan.places else victim.inputs.as_given(joined["examples"])
    result: Any
    if task == "regression":
        reached = joined["lowest"], joined["highest"]
        result = RegressionAttack(certificate, epsilon, reached, examples, joined.get("truth"))
    else:
        common = examples, joined["classes"], joined["predictions"], joined.get("truth")
        if task == "pixels":
            result = PixelAttack(certificate, epsilon, *common)
        else:
            result = AttackResult(certificate, {name: joined[name] for name in plan.names}, *common)
    if result.refuted().any():
        raise RefutedCertificateError(result, plan.places)
    return result


def _nearest(
    victim: Victim, inputs: np.ndarray, predictions: np.ndarray, bounds: Bounds, plan: _Plan
) -> dict[str, np.ndarray]:
    """The distance that each attack needs, and the nearest examples with their classes."""
    if predictions.ndim > 1:  # each label is a classifier of its own
        columns = enumerate(predictions.reshape(len(inputs), -1).T)
        parts = [_nearest(victim.of_label(j), inputs, own, bounds, plan) for j, own in columns]
        stacked = {key: np.stack([part[key] for part in parts], axis=1) for key in parts[0]}
        return {key: v.reshape(*predictions.shape, *v.shape[2:]) for key, v in stacked.items()}
    target, found = searches.Target(victim, inputs, predictions, bounds), {}
    best, least = inputs, np.full(len(inputs), math.inf)
    for name in plan.names:
        points = searches.nearest(name, target, plan.effort)
        moved = tolerances.distances(
            points.astype(np.float64) - inputs, victim.tolerance, victim.norm
        )
        moved[~target.fooled(points)] = math.inf
        best, least = searches.where(moved < least, points, best), np.minimum(least, moved)
        found[name] = np.where(target.tied, 0.0, moved)
    return {**found, "examples": best, "classes": target.classes(best)}


def _checked_epsilon(victim: Victim, epsilon: float | None) -> float:
    task = victim.decision.task
    if task in ("classes", "labels"):
        if epsilon is not None:
            raise ValueError(
                f"For {task}, an attack looks for the smallest change, and takes no `epsilon`. "
                "Read `attacked_accuracy(epsilon)` from its result."
            )
        return 0.0
    if epsilon is None and (epsilon := victim.settings.epsilon) is None:
        raise ValueError(
            f"The task is {task}, so the attack needs `epsilon`, the size of the change. If the "
            'largest output is the prediction, pass `task="classes"`.'
        )
    return arguments.positive_number("epsilon", epsilon, zero=True)


def checked_bounds(bounds: Any, inputs: np.ndarray) -> Bounds:
    if bounds is None:
        return None
    pair = np.ravel(bounds).tolist()
    if len(pair) != 2 or not all(isinstance(v, numbers.Real) for v in pair) or pair[0] >= pair[1]:
        raise ValueError(f"`bounds` must be (lowest, highest), but received {bounds!r}.")
    low, high = np.array(pair, inputs.dtype)
    if not low <= inputs.min() <= inputs.max() <= high:
        raise ValueError(
            f"`bounds` is {bounds!r}, but the inputs reach from {inputs.min():g} to "
            f"{inputs.max():g}."
        )
    return float(low), float(high)
