"""What every parametrization offers."""

import abc
from typing import Any

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.operators import Operator


class Parametrization(abc.ABC):
    """Maps any finite free weights to a constrained kernel. It has no state to go stale.

    The free weights are a `kernel` and, for some parametrizations, `extras`.
    """

    @abc.abstractmethod
    def kernel(self, operator: Operator, channels: int, kernel: Tensor, *extras: Tensor) -> Tensor:
        """The constrained kernel for this many input channels, differentiably."""

    def linear(
        self, operator: Operator, inputs: Tensor, kernel: Tensor, free: Tensor, factor: float
    ) -> Tensor:
        """Applies `kernel`, which is `factor` times the constrained kernel of the `free` one."""
        return operator.apply(inputs, kernel)

    def stretch(self, operator: Operator) -> float:
        """What to divide `kernel` by, for the operator to have a norm of at most 1."""
        return 1.0

    def free_shape(self, operator: Operator, channels: int) -> tuple[int, ...]:
        """The shape of the free kernel."""
        return operator.kernel_shape(channels)

    def extras(self, operator: Operator, channels: int) -> list[dict[str, Any]]:
        """The `add_weight` keywords of each further weight."""
        return []

    def retract(self, matrices: Tensor) -> Tensor:
        """Where to move the free kernel after an optimizer step, to keep `kernel` cheap."""
        return matrices

    def condensed(self, operator: Operator, kernel: Tensor, *extras: Tensor) -> list[Tensor]:
        """Free weights that give the same kernel, and meet the constraint where they can."""
        return [kernel, *extras]

    def check_input(self, operator: Operator, input_shape: Shape) -> None:
        """Raises `ValueError` if the constraint cannot hold at this input size."""
        return
