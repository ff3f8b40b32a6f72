"""`verify`, and `check_proofs` for what it has saved."""

import dataclasses
import functools
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from deel_style_lip import backend
from deel_style_lip.backend import tracing
from deel_style_lip.certificates import certification
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data import labels
from deel_style_lip.data.rows import Spool
from deel_style_lip.program.inference import Runner, entries_per_sample
from deel_style_lip.program.steps import Step
from deel_style_lip.user_io import arguments
from deel_style_lip.verification import saved_proofs, search
from deel_style_lip.verification.attack import Attack
from deel_style_lip.verification.decisions import Decisions, Tools
from deel_style_lip.verification.judge import Judge
from deel_style_lip.verification.prover import Prover
from deel_style_lip.verification.result import Verification

NORMS = ("l2", "linf")
_SEARCH_STEPS, _ATTACK_STEPS, _BISECTIONS = 300, 30, 4
_INPUTS_PER_BATCH, _VALUES_PER_BATCH = 1000, 2**22
_MOST_ENTRIES = 2**21  # in all the layers of a model, past which the bound is not tried
_SECONDS_BETWEEN_LINES = 10


def verify(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    epsilon: float | Sequence[float] | None = None,
    *,
    norm: str = "l2",
    input_range: tuple[float, float] | None = None,
    effort: float = 1.0,
    seconds: float | None = None,
    proof_dir: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    task: str | None = None,
    float32: bool = False,
) -> Verification:
    """Proves or refutes that each prediction survives any change of at most `epsilon`.

    It tries `certify`'s product of norms, then an attack, and then a bound for that one input. The
    last works on ordinary networks too, and takes from 0.01 to a few seconds an input.

    Args:
        model, x, y, task, float32: as for `certify`. With labels, wrong predictions are attacked,
            but no bound is spent on them.
        epsilon: the radius, or several. Without one, it looks for the largest radius that it can
            prove and for the nearest example, which takes several times as long.
        norm: `"l2"` or `"linf"`.
        input_range: the least and the greatest value that an input can take, such as `(0, 1)`.
        effort: a factor on the steps of the attack and of the bound.
        seconds: after this long, the inputs that are left get only what `certify` proves.
        proof_dir: a new folder in which to save the multipliers, for `check_proofs`.
        verbose: whether a long run prints its progress.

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
    batches = _Batches(RadiusFunction(model, task, float32), norm, input_range)
    if proof_dir is not None:
        saved_proofs.check_empty(proof_dir)
    steps = search.ROUND * math.ceil(effort * _SEARCH_STEPS / search.ROUND)
    attack = Attack(
        batches.function, batches.norm, batches.limits, max(5, round(effort * _ATTACK_STEPS))
    )
    prover_of = functools.cache(lambda judge: Prover(judge, steps))
    radii: list[np.ndarray] = []
    distances: list[np.ndarray] = []
    proofs, last_line = 0, start

    def goes_on() -> bool:
        nonlocal last_line
        if verbose and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(
                f"verify: {last_line - start:.0f} s, {sum(map(len, radii))} inputs done, "
                f"{proofs} rival classes ruled out by the bound",
                flush=True,
            )
        return time.monotonic() - start < budget

    def provers(sample: np.ndarray) -> Iterator[tuple[bool, Prover]]:
        if entries_per_sample(batches.function.program, sample.shape) > _MOST_ENTRIES:
            return
        plain = batches.judge(sample, False)
        yield False, prover_of(plain)
        split = batches.judge(sample, True)
        if _sources(split) != _sources(plain):
            yield True, prover_of(split)

    def on_proof(*proof: Any) -> None:
        nonlocal proofs
        proofs += 1
        if proof_dir is not None:
            saved_proofs.write(proof_dir, sum(map(len, radii)), *proof)

    tools = Tools(attack, provers, goes_on, on_proof)

    def examples() -> Iterator[np.ndarray]:
        for inputs, batch, by_rival in batches.over(x, y):
            right = batch.predictions == (
                batch.predictions if batch.labels is None else batch.labels
            )
            found = Decisions(tools, inputs, batch.predictions, by_rival, right)
            with backend.full_precision(), tracing.custom_ops(False):
                if epsilon is None or np.ndim(epsilon):
                    found.attack_nearest()
                if epsilon is None:
                    found.maximise_radii(max(1, _BISECTIONS + round(math.log2(effort))))
                for radius in reversed(epsilons):
                    found.decide(np.full(len(inputs), radius))
            radii.append(found.radii.min(axis=1))
            distances.append(found.distances)
            goes_on()
            yield found.examples

    spool = Spool(examples(), None)
    result = Verification(
        np.concatenate(radii),
        np.concatenate(distances),
        spool.whole(),
        batches.certificate(),
        epsilons[0] if len(epsilons) == 1 else None,
        arguments.value_range("input_range", input_range),
    )
    if (wrong := result.distances < result.radii).any():
        raise RuntimeError(
            f"An attack on input {wrong.argmax()} landed inside its proven radius. That is a bug "
            "in deel_style_lip: please report it, with the model."
        )
    return result


def check_proofs(
    model: keras.Layer,
    x: Any,
    proof_dir: str | os.PathLike[str],
    *,
    norm: str = "l2",
    input_range: tuple[float, float] | None = None,
    task: str | None = None,
    float32: bool = False,
) -> np.ndarray:
    """The radius of each input that `certify` and these saved proofs establish, with no search.

    Args:
        model, x, proof_dir, norm, input_range, task, float32: as they were given to `verify`.

    Raises:
        ValueError: if a file does not prove what it claims, for this model and these inputs.
    """
    batches, files = (
        _Batches(RadiusFunction(model, task, float32), norm, input_range),
        saved_proofs.listed(proof_dir),
    )
    radii: list[float] = []
    for inputs, batch, by_rival in batches.over(x, None):
        for sample, own, row in zip(inputs, batch.predictions, by_rival, strict=True):
            for rival, path in files.pop(len(radii), {}).items():
                claim, multipliers = saved_proofs.read(path, len(radii), sample, (own, rival))
                with backend.full_precision(), tracing.custom_ops(False):
                    holds = rival < len(row) and batches.judge(sample, claim.split).accepts(
                        claim, multipliers
                    )
                if not holds:
                    raise ValueError(f"{path} does not prove its radius for this model and input.")
                row[rival] = max(row[rival], claim.radius)
            radii.append(row.min())
    if files:
        raise ValueError(
            f"{proof_dir} has proofs for input {max(files)}, but `x` has {len(radii)}."
        )
    return np.array(radii)


def _sources(judge: Judge) -> list[tuple[int, ...]]:
    return [layer.affine.sources for layer in judge.network.layers]


class _Batches:
    """Reads the data, and gives each batch what the product of norms proves."""

    def __init__(self, function: RadiusFunction, norm: str, input_range: Any) -> None:
        self.function, self.norm = function, arguments.one_of("norm", norm, NORMS)
        self.limits = arguments.value_range("input_range", input_range) or (-math.inf, math.inf)
        # As wide as either the user's numbers or their roundings, which the inputs may equal.
        with np.errstate(over="ignore"):
            low, high = np.array(self.limits).astype(function.dtype).tolist()
        self._wide_limits = min(self.limits[0], low), max(self.limits[1], high)
        self._found: list[certification.Batch] = []
        self._judges: dict[tuple[Any, bool], Judge] = {}

    def over(self, x: Any, y: Any) -> Iterator[tuple[np.ndarray, certification.Batch, np.ndarray]]:
        """Yields the inputs, their certificates, and their radii against each class."""
        function = self.function
        runner = Runner(
            lambda v: function.by_rival(function.program.interpret([v], Step.apply))[:2],
            function.program,
        )
        for given, (predictions, l2) in runner.over_batches(x, y, None):
            inputs = given.inputs
            function.proof.compare_once([inputs])
            if not self._wide_limits[0] <= inputs.min() <= inputs.max() <= self._wide_limits[1]:
                raise ValueError(
                    f"The inputs run from {inputs.min():g} to {inputs.max():g}, which is outside "
                    f"the `input_range` of {self.limits}."
                )
            truth = (
                None
                if given.labels is None
                else labels.class_numbers(given.labels, function.outputs)
            )
            size = max(1, min(_INPUTS_PER_BATCH, _VALUES_PER_BATCH // inputs[0].size))
            for part in (slice(i, i + size) for i in range(0, len(inputs), size)):
                batch = certification.Batch(
                    l2[part].astype(function.dtype),
                    predictions[part],
                    None if truth is None else truth[part],
                    inputs[0].size,
                ).in_norm(self.norm)
                self._found.append(dataclasses.replace(batch, radii=batch.radii.min(axis=1)))
                yield inputs[part], batch, batch.radii.astype(np.float64)

    def judge(self, sample: np.ndarray, split: bool) -> Judge:
        if (key := (sample.shape, split)) not in self._judges:
            self._judges[key] = Judge(self.function, sample, self.norm, self._wide_limits, split)
        return self._judges[key]

    def certificate(self) -> certification.Certificate:
        return certification.certificate_of(self.function, self._found, self.norm)
