"""`verify`, and `check_proofs` for what it has saved."""

import functools
import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from deel_style_lip import backend
from deel_style_lip.backend import tracing
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data.inputs import feature_columns
from deel_style_lip.data.rows import Spool
from deel_style_lip.data.task import Settings
from deel_style_lip.user_io import arguments
from deel_style_lip.verification import intervals, saved_proofs, search
from deel_style_lip.verification.attack import Attack
from deel_style_lip.verification.batches import Batches, Rows
from deel_style_lip.verification.decisions import Decisions, Tools
from deel_style_lip.verification.prover import Prover
from deel_style_lip.verification.result import Verification

_SEARCH_STEPS, _ATTACK_STEPS, _BISECTIONS = 300, 30, 4
_SECONDS_BETWEEN_LINES = 10


def verify(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    epsilon: float | Sequence[float] | None = None,
    *,
    norm: str | None = None,
    input_range: tuple[float, float] | None = None,
    effort: float = 1.0,
    seconds: float | None = None,
    proof_dir: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    task: str | None = None,
    threshold: Any = None,
    tolerance: Any = None,
    ignore_class: int | None = None,
    float32: bool = False,
) -> Any:
    """Proves or refutes that each prediction survives any change of at most `epsilon`.

    It tries `certify`'s product of norms, then an attack, and then a bound for that one input. The
    last works on ordinary networks too, and takes from 0.01 to a few seconds an input. For a
    regression it narrows the interval of each output at one `epsilon`.

    Args:
        model, x, y, task, threshold, tolerance, ignore_class, float32: as for `certify`. With
            labels, wrong predictions are attacked, but no bound is spent on them.
        epsilon: the radius, or several. Without one, it looks for the largest radius that it can
            prove and for the nearest example, which takes several times as long.
        norm: `"l2"` or `"linf"`.
        input_range: the least and the greatest value that an input can take, such as `(0, 1)`.
        effort: a factor on the steps of the attack and of the bound.
        seconds: after this long, the inputs that are left get only what `certify` proves.
        proof_dir: a new folder in which to save the multipliers, for `check_proofs`.
        verbose: whether a long run prints its progress.

    Returns:
        A `Verification` or, for a regression, a `RegressionVerification`.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.ReLU()])
    >>> found = verify(model, [[3.0, -9.0], [3.0, 2.0]], epsilon=2.5)
    >>> found.proven, found.refuted
    (array([ True, False]), array([False,  True]))
    """
    start = time.monotonic()
    given = [] if epsilon is None else np.ravel(epsilon).tolist() or [None]
    epsilons = sorted({arguments.positive_number("epsilon", value, zero=True) for value in given})
    effort = arguments.positive_number("effort", effort)
    budget = (
        math.inf if seconds is None else arguments.positive_number("seconds", seconds, zero=True)
    )
    settings = Settings(task, threshold, tolerance, norm, ignore_class)
    function = RadiusFunction(model, settings, float32, feature_columns(x, y))
    batches, task = Batches(function, input_range), function.decision.task
    if task == "regression" and (len(epsilons) != 1 or proof_dir is not None):
        raise ValueError("A regression is verified at one `epsilon`, and takes no `proof_dir`.")
    if proof_dir is not None:
        saved_proofs.check_empty(proof_dir)
    steps = search.ROUND * math.ceil(effort * _SEARCH_STEPS / search.ROUND)
    attack = Attack(function, function.norm, batches.limits, max(5, round(effort * _ATTACK_STEPS)))
    prover_of = functools.cache(lambda judge: Prover(judge, steps))
    radii: list[np.ndarray] = []
    distances: list[np.ndarray] = []
    proofs, last_line = 0, start

    def report() -> None:
        nonlocal last_line
        if verbose and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(
                f"verify: {last_line - start:.0f} s, {batches.done} inputs done, "
                f"{proofs} rival classes ruled out by the bound",
                flush=True,
            )

    def goes_on() -> bool:
        report()
        return time.monotonic() - start < budget

    def provers(sample: np.ndarray) -> Iterator[tuple[bool, Prover]]:
        return ((split, prover_of(judge)) for split, judge in batches.judges(sample))

    def on_proof(*proof: Any) -> None:
        nonlocal proofs
        proofs += 1
        if proof_dir is not None:
            saved_proofs.write(proof_dir, sum(map(len, radii)), *proof)

    tools = Tools(attack, provers, goes_on, on_proof)
    if task == "regression":
        return intervals.verified(batches, tools, x, y, epsilons[0])

    def decided(part: Rows) -> Decisions:
        found = Decisions(tools, *part)
        with backend.full_precision(), tracing.custom_ops(False):
            if epsilon is None or np.ndim(epsilon):
                found.attack_nearest()
            if epsilon is None:
                found.maximise_radii(max(1, _BISECTIONS + round(math.log2(effort))))
            for radius in reversed(epsilons):
                found.decide(np.full(len(part.x), radius))
        radii.append(found.radii.min(axis=1))
        distances.append(found.distances)
        return found

    def examples() -> Iterator[np.ndarray]:
        for parts in batches.rows(x, y, report):
            if task == "pixels":  # these are the rows of one input
                nearest = min(map(decided, parts), key=lambda found: found.distances.min())
                yield nearest.examples[[nearest.distances.argmin()]]
            else:
                yield from (decided(part).examples for part in parts)

    points = Spool(examples(), None).whole()
    certificate = batches.certificate()
    shape = certificate.radii.shape
    result = Verification(
        np.concatenate(radii).reshape(shape),
        np.concatenate(distances).reshape(shape),
        function.inputs.as_given(
            points.reshape(*shape, *points.shape[1:]) if task == "labels" else points
        ),
        certificate,
        epsilons[0] if len(epsilons) == 1 else None,
        batches.input_range,
    )
    if (wrong := result.distances < result.radii).any():
        raise RuntimeError(
            f"An attack on input {np.argwhere(wrong)[0, 0]} landed inside its proven radius. That "
            "is a bug in deel_style_lip: please report it, with the model."
        )
    return result


def check_proofs(
    model: keras.Layer,
    x: Any,
    proof_dir: str | os.PathLike[str],
    *,
    norm: str | None = None,
    input_range: tuple[float, float] | None = None,
    task: str | None = None,
    threshold: Any = None,
    tolerance: Any = None,
    float32: bool = False,
) -> np.ndarray:
    """The radius of each input that `certify` and these saved proofs establish, with no search.

    Args:
        model, x, proof_dir, norm, input_range, task, threshold, tolerance, float32: as they
            were given to `verify`.

    Raises:
        ValueError: if a file does not prove what it claims, for this model and these inputs.
    """
    settings = Settings(task, threshold, tolerance, norm)
    function = RadiusFunction(model, settings, float32, feature_columns(x, None))
    function.decision.check_task("`check_proofs`", "classes", "labels", "pixels")
    batches, files = Batches(function, input_range), saved_proofs.listed(proof_dir)
    radii: list[float] = []
    for part in itertools.chain.from_iterable(batches.rows(x, None)):
        for sample, own, place, row, _ in zip(*part, strict=True):
            first = place * len(row)
            for rival, path in files.pop(len(radii), {}).items():
                claim, multipliers = saved_proofs.read(
                    path, len(radii), sample, (first + own, rival)
                )
                with backend.full_precision(), tracing.custom_ops(False):
                    judge = batches.judge(sample, claim.split)
                    holds = 0 <= rival - first < len(row) and judge.accepts(claim, multipliers)
                if not holds:
                    raise ValueError(f"{path} does not prove its radius for this model and input.")
                row[rival - first] = max(row[rival - first], claim.radius)
            radii.append(row.min())
    if files:
        raise ValueError(
            f"{proof_dir} has proofs for prediction {max(files)}, but `x` has {len(radii)}."
        )
    return np.reshape(radii, batches.certificate().radii.shape)
