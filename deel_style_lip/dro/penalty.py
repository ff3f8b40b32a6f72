"""An estimate of Λ that has a gradient, from the spectral norms of a model's kernels."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from deel_style_lip import linalg
from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import bounds, targets
from deel_style_lip.core.layer import Gain
from deel_style_lip.dro import objectives
from deel_style_lip.layers.unconstrained import PadConv2D
from deel_style_lip.linalg import norms, scores
from deel_style_lip.program import classes, heads
from deel_style_lip.program.rules import kernels
from deel_style_lip.program.steps import Program
from deel_style_lip.program.walk import Call

FORMS = ("pairwise", "product", "sum")
_FIRST_ITERATIONS = 30
_SCALINGS = ("layers.BatchNormalization", "layers.PReLU")


@dataclasses.dataclass(frozen=True, eq=False)
class _Factor:
    """A kernel that trains freely. Its map has a norm of at most overlap × that of its matrices."""

    operator: Any
    read: Callable[[], Tensor]

    def matrices(self) -> list[Tensor]:
        stack = self.operator.matrices(ops.convert_to_tensor(self.read()))
        if len(stack.shape) == 2:
            return [stack]
        if stack.shape[-1] == 1:  # a depthwise kernel's many columns need no iteration
            lengths = ops.sum(ops.square(stack), axis=(1, 2))
            return [ops.take(stack, ops.argmax(lengths), axis=0)]
        return ops.unstack(stack)


class Penalty:
    """Λ by Eq. 7 (`"pairwise"`), or by the left (`"product"`) or right (`"sum"`) side of Eq. 8."""

    def __init__(self, program: Program, form: str) -> None:
        self._program, self._form = program, form
        calls = [call for call, _ in program.by_call()]
        by_layer = {id(call.operation): _factors(call) for call in calls}
        self._factors = {call: by_layer[id(call.operation)] for call in calls}
        self._distinct = [factor for factors in by_layer.values() for factor in factors]
        self._head = heads.dense_head(calls, calls[-1].outputs[0]) if calls else None
        for call in calls:
            if (
                targets.trainable_weights(call)
                and not self._factors[call]
                and call.stock_name not in _SCALINGS
            ):
                raise ValueError(f"No penalty is known for the weights of layer {call.name!r}.")
        for step in program.steps:
            if not self._factors[step.call]:
                bounds.own_gain(step)  # now, since it may run ops that a traced step cannot read
        if form == "sum" and any(len(step.inputs) > 1 for step in program.steps):
            raise ValueError(
                "`penalty='sum'` is for a chain of layers, but the model has branches. "
                "Use 'pairwise' or 'product'."
            )

    def first_vectors(self) -> list[Tensor]:
        """A start for power iteration on each matrix."""
        matrices = [matrix for factor in self._distinct for matrix in factor.matrices()]
        return linalg.power_iteration(matrices, _FIRST_ITERATIONS)[1] if matrices else []

    def __call__(
        self, objective: objectives.Objective, outputs: int, vectors: list[Any], iterations: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Λ, and the vectors to start from next time."""
        sizes, vectors = self._norms(vectors, iterations)
        body, slope = self._program, objective.slope(outputs)
        if self._form == "pairwise" and isinstance(objective, objectives.Margin) and self._head:
            body, slope = self._body, _widest_pair(self._head.kernel(), objective.zero_rival)
        if self._form == "sum":
            used = [sizes[factor] for call, _ in body.by_call() for factor in self._factors[call]]
            slope *= ops.mean(ops.stack(used) ** len(used)) if used else 1.0
            sizes = dict.fromkeys(sizes, 1.0)
        return ops.cast(self._product(body, sizes) * slope, keras.config.floatx()), vectors

    def body(self, vectors: list[Any], iterations: int) -> tuple[Any, Tensor | None, list[Tensor]]:
        """The constant before any last dense layer, that layer's kernel, and the next vectors."""
        sizes, vectors = self._norms(vectors, iterations)
        return self._product(self._body, sizes), self._head and self._head.kernel(), vectors

    @property
    def _body(self) -> Program:
        whole = self._program
        return (
            whole.until(*dict(whole.by_call())[self._head.call][0].inputs) if self._head else whole
        )

    def _product(self, part: Program, sizes: dict[_Factor, Any]) -> Any:
        def gain_of(call: Call) -> Gain | None:
            own = [sizes[factor] for factor in self._factors[call]]
            return Gain(math.prod(own)) if own else _present_gain(call)

        return bounds.of_outputs(part, bounds.propagate(part, targets.gains_by_call(part, gain_of)))

    def _norms(self, vectors: list[Any], iterations: int) -> tuple[dict[_Factor, Any], list[Any]]:
        """Those of all the kernels, from one call of the batched op."""
        if not self._distinct:
            return {}, []
        groups = [factor.matrices() for factor in self._distinct]
        sigmas, vectors = linalg.power_iteration(sum(groups, []), iterations, vectors)
        sigmas, sizes = iter(ops.unstack(sigmas)), {}
        for factor, group in zip(self._distinct, groups, strict=True):
            own = [next(sigmas) for _ in group]
            largest = own[0] if len(own) == 1 else ops.max(ops.stack(own))
            sizes[factor] = factor.operator.overlap * largest
        return sizes, vectors


def _present_gain(call: Call) -> Gain | None:
    """That of a layer which has no free kernel, if training can change it."""
    layer = call.operation
    if call.stock_name == "layers.BatchNormalization":
        gamma = ops.abs(layer.gamma) if layer.scale else 1.0
        return Gain(ops.max(gamma * ops.rsqrt(ops.add(layer.moving_variance, layer.epsilon))))
    if call.stock_name == "layers.PReLU":
        return Gain(ops.maximum(ops.max(ops.abs(layer.alpha)), 1.0))
    if classes.declares_its_gain(layer) and layer.weights:
        return targets.Kept(layer.k_coef_lip, layer=layer)
    return None


def _factors(call: Call) -> list[_Factor]:
    layer = call.operation
    if isinstance(layer, PadConv2D):
        return [_Factor(layer.operator, layer.effective_kernel)]
    return (
        [_Factor(*factor) for factor in kernels.factors(call)] if kernels.has_kernel(call) else []
    )


def _widest_pair(kernel: Tensor, with_zero: bool) -> Tensor:
    """The largest distance between two class vectors. One output is paired with 0.

    For many classes it is an upper bound that needs no pairs: twice the farthest from their mean.
    """
    vectors = ops.pad(kernel, [(0, 0), (int(with_zero or kernel.shape[1] == 1), 0)])
    if kernel.shape[1] > scores.MOST_IN_A_TABLE:
        centred = vectors - ops.mean(vectors, axis=1, keepdims=True)
        return 2 * norms.safe_sqrt(ops.max(ops.sum(centred * centred, axis=0)))
    return norms.safe_sqrt(
        ops.relu(ops.max(scores.squared_distances(ops.transpose(vectors), vectors)))
    )
