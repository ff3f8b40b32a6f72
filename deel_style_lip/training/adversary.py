"""The attack inside adversarial training: a few steps of projected gradient ascent."""

from collections.abc import Callable

from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.linalg import norms


def attacked(
    loss: Callable[[Tensor], Tensor],
    x: Tensor,
    epsilon: float,
    steps: int,
    norm: str = "l2",
    input_range: tuple[float, float] | None = None,
) -> Tensor:
    """Inputs within `epsilon` of `x` with a higher loss. All the steps add up to 2.5 radii."""
    axes = tuple(range(1, len(x.shape)))

    def lengths(v: Tensor) -> Tensor:
        return ops.sqrt(ops.sum(ops.square(v), axis=axes, keepdims=True))

    point, change = x, ops.zeros_like(x)  # the change counts in units of `epsilon`
    for _ in range(steps):
        slope = ops.grad(loss)(point)
        if norm == "linf":
            change = ops.clip(change + 2.5 / steps * ops.sign(slope), -1, 1)
        else:
            slope = slope / norms.peak(slope, axes)
            change += 2.5 / steps * slope / norms.nonzero(lengths(slope))
            change /= ops.maximum(lengths(change), 1)
        point = x + epsilon * ops.stop_gradient(change)
        point = point if input_range is None else ops.clip(point, *input_range)
    return point
