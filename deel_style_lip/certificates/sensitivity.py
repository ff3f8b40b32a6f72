"""How fast a class's lead, or one output, can change, and how far rounding can move it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import folding, rounding
from deel_style_lip.certificates.decision import Decision
from deel_style_lip.certificates.entrywise import Scalings
from deel_style_lip.certificates.head import Head
from deel_style_lip.certificates.movement import Movement
from deel_style_lip.certificates.proof import Proof
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.steps import Value


class Rates(NamedTuple):
    """Each broadcasts to the scores. Leads count in `logit_scale`, and r in `Movement.scale`.

    Attributes:
        error, growth: at a distance r, rounding moves a lead by error + r·growth at most.
        whole: the exact lead and its rounding together change by r times this at most.
        limit: the distance within which all that holds, since nothing can overflow there, and no
            step can be taken for padding.
    """

    error: Tensor
    growth: Tensor
    whole: Tensor
    limit: Tensor


class Sensitivity:
    """The constants behind `Rates`, for one decision, one set of tolerances and one norm.

    Attributes:
        dtype: that of its arithmetic: float64 if the model's input or output is.
        logit_scale: see `rounding.expected_scales`.
    """

    def __init__(self, proof: Proof, decision: Decision, movement: Movement, norm: str) -> None:
        self._allowance, self._decision, self._movement = proof.allowance, decision, movement
        program, scales = decision.program, proof.allowance.scales
        self.dtype = max(program.inputs[0].dtype, program.outputs[0].dtype)
        self.logit_scale = scales[program.outputs[0]]

        # Pixels share their budget only if each reads features of its own, so no reshape may
        # follow.
        self._reshaped = decision.by_entry and decision.task != "pixels"
        # An error in the body moves both logits of a pair together. One in the head may not.
        head = self._head_after_scaled_inputs(proof)
        with np.errstate(all="ignore"):
            self._error_distances = self._distances(head, scales[head.features], "l2")
            head_error, self._head_factors, self._head_constants = self._head_error(proof, head)
            self._forms = [
                proof.allowance.errors[head.features] / scales[head.features],
                head_error / self.logit_scale,
                proof.allowance.overflow,
            ]
            self._least_distance = None
            if decision.task == "pixels" and not decision.by_entry:
                least = head.least_distance(decision.classes) * scales[head.features]
                self._least_distance = np.array(least / self.logit_scale, self.dtype)

            moved = Head.of(movement.program, movement.constants.chains, self._reshaped)
            is_linear = moved.matrix is not None and moved.features in movement.program.inputs
            # Pixels share their budget in L2, whatever the norm.
            self._is_exact = norm != "l2" and is_linear and decision.task != "pixels"
            self._is_exact &= decision.by_entry or moved.has_dual_distances(decision.classes)
            scale = scales.get(moved.features, movement.scale)
            self._speed = np.array(movement.speeds[moved.features] / scale).astype(self.dtype)
            self._moved_distances = (
                self._error_distances
                if moved.features is head.features and not self._is_exact
                else self._distances(moved, scale, norm if self._is_exact else "l2")
            )

    def rates(
        self, tensors: Mapping[Value, Tensor], prediction: Tensor, stretch: Any = 1.0
    ) -> Rates:
        """Those of one run. `stretch` is the largest L2 size of a change of size 1 in the norm."""
        offsets, slopes = self._allowance.evaluate(
            self._forms, tensors, self.dtype, self._movement.speeds
        )
        body, head, overflow = (
            ops.reshape(column, (-1, *[1] * self._decision.score_axes))
            for column in ops.split(offsets, 3, axis=1)
        )
        distances = moved = self._error_distances(prediction)
        if self._moved_distances is not self._error_distances:
            moved = self._moved_distances(prediction)
        error = body * distances + (head * self._head_factors + self._head_constants)
        growth = slopes[0] * distances + slopes[1] * self._head_factors
        if self._least_distance is not None:
            # One factor on the distance of every pair, so that the pixels can share their budget.
            growth = (slopes[0] + slopes[1] / self._least_distance) * distances
        exact = self._speed * moved if self._is_exact else self._speed * moved * stretch
        growth *= stretch
        limit = (1 - overflow) / slopes[2]
        for source, tests in self._decision.program.masks.items():
            for presence in tests:  # no step may come to look like padding
                room = ops.cast(presence.distance(tensors[source]), self.dtype)
                room = ops.reshape(room, ops.shape(limit)) / max(
                    self._movement.speeds[source], 1e-30
                )
                limit = ops.where(ops.isnan(limit), limit, ops.minimum(limit, room))
        return Rates(error, growth, exact + growth, limit / stretch)

    def _head_after_scaled_inputs(self, proof: Proof) -> Head:
        """A scaled input's error is known best after its scalings, so the head starts there."""
        program, chains = self._decision.program, proof.constants.chains
        runs = (run for run in proof.allowance.scaled_inputs.values() if run.differ_widely)
        if scalings := {step for run in runs for step in run.steps}:
            others = tuple(step for step in program.steps if step not in scalings)
            chains = folding.chains(dataclasses.replace(program, steps=others))
        return Head.of(program, chains, self._reshaped)

    def _distances(self, head: Head, feature_scale: float, norm: str) -> Callable[[Tensor], Tensor]:
        factor = feature_scale / self.logit_scale
        if not self._decision.by_entry:
            return head.distances(self._decision.classes, factor, self.dtype, norm)
        lengths = self._decision.beside_scores(head.lengths(factor, self.dtype, norm))
        return lambda _: ops.convert_to_tensor(lengths)

    def _head_error(self, proof: Proof, head: Head) -> tuple[np.ndarray, Any, Any]:
        """A linear form, and for each output a factor on it and a constant beside it."""
        kernel = max(
            (i for i, s in enumerate(head.steps) if isinstance(s.primitive, Linear)), default=-1
        )
        last = Scalings.of(head.steps[kernel + 1 :]) if kernel >= 0 else None
        last = last if last and last.differ_widely and self._decision.by_entry else None
        form = np.zeros_like(proof.allowance.overflow)
        for step in head.steps[: kernel + 1] if last else head.steps:
            form *= proof.constants.own[step].constant
            form += proof.allowance.local.get(step, 0) * (
                1 if self._decision.by_entry else math.sqrt(2)
            )
        if any(math.isinf(proof.constants.magnified[step]) for step in head.steps):
            form += math.inf
        if last is None:
            return form, 1.0, 0.0
        # The kernel's own error is at least three roundings of its result, which is then scaled.
        largest = np.max(last.factor)
        factors = last.factor / largest * (2 + last.count / 2)
        constants = (
            (last.constant + last.count * last.shift)
            * 2
            * rounding.unit(head.steps[-1].outputs[0].dtype)
        )
        by_output = (
            self._decision.beside_scores(np.maximum(head.laid_out(part), 1e-30).astype(self.dtype))
            for part in (factors, constants / self.logit_scale)
        )
        return form * largest, *by_output
