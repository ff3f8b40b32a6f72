"""The one pass over the data. It keeps the results, and only a few of the inputs."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from deel_style_lip.certificates import certification
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data.batches import Batch
from deel_style_lip.data.record import Digest
from deel_style_lip.data.targets import UNLABELLED
from deel_style_lip.dro import objectives, risk
from deel_style_lip.dro.label_costs import LabelCosts
from deel_style_lip.program import inference

_ATTACKED_ENTRIES = 2**22  # by default, the inputs that are attacked hold about this many numbers
_FEWEST_ATTACKED, _MOST_ATTACKED = 16, 1000
_PICTURES = 12


class Shortlist:
    """The inputs with the smallest finite keys so far, and their places in the data."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._entries: list[tuple[float, int, np.ndarray]] = []

    def offer(self, keys: np.ndarray, first: int, inputs: np.ndarray) -> None:
        worst = self._entries[-1][0] if 0 < self.count == len(self._entries) else math.inf
        best = np.argsort(keys, kind="stable")[: self.count].tolist()
        self._entries += [(keys[i], first + i, inputs[i].copy()) for i in best if keys[i] < worst]
        self._entries = sorted(self._entries, key=lambda entry: entry[:2])[: self.count]

    @property
    def inputs(self) -> dict[int, np.ndarray]:
        return {index: sample for _, index, sample in self._entries}


class Survey:
    """Certifies all the data.

    Args:
        function, x, y, batch_size: as for `certification.certified_batches`.
        attacked, seed: as for `audit`.
        shift: for classes, the loss and the label costs of the bounds under a shift.

    Attributes:
        certificate, l2: the results in the function's norm, and in L2.
        risk: with `shift`, the worst expected loss for any radius.
        drawn: a uniform sample of `attacked` inputs.
        weakest: the right predictions with the smallest radii; the images with the least certified
            of them; or the largest errors of a regression.
        stubborn: the wrong predictions with the largest radii.
        extent: the lowest and the highest value in the inputs.
        digest: the SHA-256 of the inputs' digest followed by the labels'.
        inputs_digest: that by which a model knows its training data.
    """

    def __init__(
        self,
        function: RadiusFunction,
        x: Any,
        y: Any,
        *,
        shift: tuple[objectives.Margin, LabelCosts] | None,
        attacked: int | None,
        seed: int,
        batch_size: int | None,
    ) -> None:
        self.function, self.drawn, in_l2 = (
            function,
            Shortlist(attacked or 0),
            function.in_norm("l2"),
        )
        self.weakest = Shortlist(_PICTURES // (2 if function.decision.task == "pixels" else 1))
        self.stubborn = Shortlist(_PICTURES // 2)
        self.extent, self.inputs_digest = (math.inf, -math.inf), Digest()
        found: list[certification.Batch] = []
        found_in_l2: list[certification.Batch] = []
        hashes, generator = (hashlib.sha256(), hashlib.sha256()), np.random.default_rng(seed)

        def scored() -> Iterator[tuple[Batch, np.ndarray]]:
            done = 0
            for given, logits, batch in certification.certified_batches(function, x, y, batch_size):
                inputs, truth = self.inputs_digest.add(given.inputs), batch.truth
                if truth is None:
                    raise ValueError("An audit needs labels: pass `y`, or (x, y) batches.")
                if attacked is None and not found:
                    entries = inference.entries_per_sample(function.program, inputs.shape[1:])
                    entries *= truth[0].size if function.decision.task == "labels" else 1
                    affordable = max(_ATTACKED_ENTRIES // entries, _FEWEST_ATTACKED)
                    self.drawn.count = min(affordable, _MOST_ATTACKED)
                weakness, stubbornness = _keys(function.decision.task, batch.results, truth)
                self.drawn.offer(generator.random(len(inputs)), done, inputs)
                self.weakest.offer(weakness, done, inputs)
                self.stubborn.offer(stubbornness, done, inputs)
                self.extent = min(self.extent[0], inputs.min()), max(self.extent[1], inputs.max())
                for digest, values in zip(hashes, (inputs, truth), strict=True):
                    digest.update(np.ascontiguousarray(values).data)
                found.append(batch)
                if in_l2 is not function:
                    ((*_, again),) = certification.certified_batches(
                        in_l2, inputs, None, len(inputs)
                    )
                    found_in_l2.append(again._replace(truth=truth))
                done += len(inputs)
                if shift is not None:
                    yield _labelled(given, logits, truth)

        if shift is None:
            list(scored())
        else:
            moved, outputs = in_l2.movement, function.decision.outputs
            slope = objectives.proven_slope(shift[0], moved.program, moved.constants, outputs)
            self.risk = risk.risk_frontier(
                shift[0], slope, shift[1], (p for p in scored() if len(p[1]))
            )
        self.certificate = self.l2 = certification.certificate_of(function, found)
        if found_in_l2:
            self.l2 = certification.certificate_of(in_l2, found_in_l2)
        self.digest = hashlib.sha256(b"".join(digest.digest() for digest in hashes)).hexdigest()


def _keys(task: str, results: dict[str, np.ndarray], truth: np.ndarray) -> tuple[Any, Any]:
    """For each input, its key among the `weakest` and among the `stubborn`."""
    never, axes = np.full(len(truth), math.inf), tuple(range(1, truth.ndim))
    if task == "regression":
        return np.nan_to_num(
            -np.abs(results["prediction"] - truth), nan=math.inf, posinf=math.inf
        ).min(axes), never
    known, right, radii = truth != UNLABELLED, results["prediction"] == truth, results["radius"]
    if task == "pixels":
        total = np.where(right, radii, 0).sum(axes, dtype=np.float64)
        return np.where(known.any(axes), total / known.sum(axes).clip(1), math.inf), never
    return np.where(right, radii, math.inf).min(axes), np.where(
        known & ~right, -radii, math.inf
    ).min(axes)


def _labelled(given: Batch, logits: np.ndarray, truth: np.ndarray) -> tuple[Batch, np.ndarray]:
    """The samples that have a class. Rows of probabilities stay as they are."""
    known = truth != UNLABELLED
    is_soft = (
        given.labels is not None and given.labels.dtype.kind == "f" and (given.labels % 1 > 0).any()
    )
    labels = given.labels if is_soft else truth
    parts = (
        None if part is None else part[known] for part in (given.inputs, labels, given.weights)
    )
    return Batch(*parts), logits[known]  # type: ignore[arg-type]
