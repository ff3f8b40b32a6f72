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

    Attributes:
        l2, certificate: the radii in L2, and in the norm that was asked for.
        risk: the worst expected loss, for any radius.
        drawn: a uniform sample of `attacked` inputs.
        weakest: the right predictions with the smallest radii.
        stubborn: the wrong predictions with the largest.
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
        norm: str,
        objective: objectives.Margin,
        costs: LabelCosts,
        attacked: int | None,
        seed: int,
        batch_size: int | None,
    ) -> None:
        self.drawn = Shortlist(attacked or 0)
        self.weakest, self.stubborn = Shortlist(_PICTURES), Shortlist(_PICTURES // 2)
        self.extent, self.inputs_digest = (math.inf, -math.inf), Digest()
        found: list[certification.Batch] = []
        hashes, generator = (hashlib.sha256(), hashlib.sha256()), np.random.default_rng(seed)

        def scored() -> Iterator[tuple[Batch, np.ndarray]]:
            done = 0
            batches = certification.certified_batches(function, x, y, batch_size)
            for given, logits, batch in batches:
                inputs = self.inputs_digest.add(given.inputs)
                if batch.labels is None:
                    raise ValueError("An audit needs labels: pass `y`, or (x, y) batches.")
                if attacked is None and not found:
                    entries = inference.entries_per_sample(function.program, inputs.shape[1:])
                    affordable = max(_ATTACKED_ENTRIES // entries, _FEWEST_ATTACKED)
                    self.drawn.count = min(affordable, _MOST_ATTACKED)
                right, radii = batch.predictions == batch.labels, batch.in_norm(norm).radii
                self.drawn.offer(generator.random(len(inputs)), done, inputs)
                self.weakest.offer(np.where(right, radii, math.inf), done, inputs)
                self.stubborn.offer(np.where(right, math.inf, -radii), done, inputs)
                self.extent = min(self.extent[0], inputs.min()), max(self.extent[1], inputs.max())
                for digest, values in zip(hashes, (inputs, batch.labels), strict=True):
                    digest.update(np.ascontiguousarray(values).data)
                found.append(batch)
                done += len(inputs)
                yield given, logits

        slope = objectives.proven_slope(
            objective, function.program, function.proof.constants, function.outputs
        )
        self.risk = risk.risk_frontier(objective, slope, costs, scored())
        self.l2 = certification.certificate_of(function, found)
        in_norm = [batch.in_norm(norm) for batch in found]
        self.certificate = certification.certificate_of(function, in_norm, norm)
        self.digest = hashlib.sha256(b"".join(digest.digest() for digest in hashes)).hexdigest()
