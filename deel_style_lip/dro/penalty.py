"""An estimate of Λ that has a gradient, from the spectral norms of a model's kernels."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from deel_style_lip import layers, linalg, program
from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import bounds, classifier
from deel_style_lip.core.layer import Gain
from deel_style_lip.dro import objectives
from deel_style_lip.layers.kernel import KernelLayer
from deel_style_lip.linalg import norms
from deel_style_lip.program import Call, Graph
from deel_style_lip.program.rules import NoBound, kernels

FORMS = ("pairwise", "product", "sum")
_FIRST_ITERATIONS = 30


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

    def __init__(self, traced: Graph, form: str) -> None:
        self._traced, self._form = traced, form
        by_layer = {id(call.operation): _factors(call) for call in traced.calls}
        self._factors = {call: by_layer[id(call.operation)] for call in traced.calls}
        self._distinct = [factor for factors in by_layer.values() for factor in factors]
        if form == "sum" and any(len(call.inputs) > 1 for call in traced.calls):
            raise ValueError(
                "`penalty='sum'` is for a chain of layers, but the model has branches. "
                "Use 'pairwise' or 'product'."
            )
        self.refresh()

    def refresh(self) -> None:
        """Reads the constants that training does not change."""
        free = [call for call, factors in self._factors.items() if factors]
        self._gains = bounds.gains_of(self._traced, skip=free)

    def first_vectors(self) -> list[Tensor]:
        """A start for power iteration on each matrix."""
        matrices = [matrix for factor in self._distinct for matrix in factor.matrices()]
        return linalg.power_iteration(matrices, _FIRST_ITERATIONS)[1] if matrices else []

    def __call__(
        self, objective: objectives.Objective, outputs: int, vectors: list[Any], iterations: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Λ, and the vectors to start from next time."""
        sizes, vectors = self._norms(vectors, iterations)
        body, scale = self._traced, 1.0
        slope: Any = objective.slope(outputs)
        if self._form == "pairwise" and isinstance(objective, objectives.Margin):
            body, scale = classifier.without_tail(body)
            if body.calls and (head := _dense_kernel(body.calls[-1])) is not None:
                body, slope = body.without_last(), _widest_pair(head)
        if self._form == "sum":
            used = [sizes[factor] for call in body.calls for factor in self._factors[call]]
            slope *= ops.mean(ops.stack(used) ** len(used)) if used else 1.0
            sizes = dict.fromkeys(sizes, 1.0)

        def visit(call: Call, inputs: list[Any]) -> list[Any]:
            own = [sizes[factor] for factor in self._factors[call]]
            gain = Gain(math.prod(own)) if own else self._present_gain(call)
            return [gain.of(inputs)] * len(call.outputs)

        ends = body.run([1.0] * len(keras.tree.flatten(body.inputs)), visit)
        whole = ends[0] if len(ends) == 1 else Gain(1.0, stacks=True).of(ends)
        return ops.cast(whole * slope * scale, keras.config.floatx()), vectors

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

    def _present_gain(self, call: Call) -> Gain:
        layer = call.operation
        if call.kind is keras.layers.BatchNormalization:
            gamma = ops.abs(layer.gamma) if layer.scale else 1.0
            return Gain(ops.max(gamma * ops.rsqrt(ops.add(layer.moving_variance, layer.epsilon))))
        if call.kind is keras.layers.PReLU:
            return Gain(ops.maximum(ops.max(ops.abs(layer.alpha)), 1.0))
        if program.declares_its_gain(layer) and layer.weights:
            count = len(call.inputs)
            return _Largest(layer.target([1.0] * count)[0])
        return self._gains[call]


class _Largest(Gain):
    """A constant that multiplies the largest of the inputs' constants."""

    def of(self, sizes: list[Any]) -> Any:
        return self.constant * (sizes[0] if len(sizes) == 1 else ops.maximum(*sizes))


def _factors(call: Call) -> list[_Factor]:
    layer = call.operation
    if isinstance(layer, KernelLayer) and math.isinf(layer.target([1.0])[0]):
        return [_Factor(layer.operator, layer.effective_kernel)]
    if not isinstance(layer, keras.Layer) or call.kind not in kernels.RULES:
        return []
    try:
        return [_Factor(*factor) for factor in kernels.factors(layer)]
    except NoBound:
        return []  # `refresh` refuses it by name


def _dense_kernel(call: Call) -> Tensor | None:
    layer = call.operation
    if call.kind is keras.layers.Dense:
        return ops.convert_to_tensor(layer.kernel)
    if call.kind in (layers.SpectralDense, layers.FrobeniusDense):
        return layer.effective_kernel()
    return None


def _widest_pair(kernel: Tensor) -> Tensor:
    """The largest distance between two class vectors. One output is paired with 0."""
    if kernel.shape[1] == 1:
        return norms.safe_sqrt(ops.sum(ops.square(kernel)))
    gram = ops.matmul(ops.transpose(kernel), kernel)
    lengths = ops.sum(ops.square(kernel), axis=0)
    return norms.safe_sqrt(ops.relu(ops.max(lengths[:, None] + lengths - 2 * gram)))
