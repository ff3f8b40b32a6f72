"""The loop hₜ = activation(hₜ₋₁ @ U + dₜ), with time as the first axis. A masked step keeps h."""

from collections.abc import Callable

from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, loops, tracing

Activation = Callable[[Tensor], Tensor]


def states(
    first: Tensor,
    drive: Tensor,
    marks: list[Tensor],
    recurrent: Tensor,
    activation: Activation,
    every: bool,
) -> tuple[Tensor, Tensor | None]:
    """The last state and, with `every`, the state before each step.

    Args:
        first, drive, recurrent: h₀, all the dₜ, and U.
        marks: empty, or a mask of shape (steps, batch, 1).
        activation: a function of a batch of sums.
        every: whether the other states are needed.
    """
    if tracing.custom_ops_allowed():
        return _with_own_gradient(first, drive, marks, recurrent, activation, every)

    def step(before: Tensor, term: Tensor, *present: Tensor) -> tuple[Tensor, list[Tensor]]:
        after = activation(ops.matmul(before, recurrent) + term)
        return _unless_masked(present, after, before), [before] * every

    last, kept = loops.scan(step, first, [drive, *marks], [first.shape[1]] * every)
    return last, next(iter(kept), None)


def measured_states(
    first: Tensor,
    drive: Tensor,
    marks: list[Tensor],
    recurrent: Tensor,
    activation: Activation,
    every: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """`states` in a form that can be exported, and a column with the mean of ‖hₜ₋₁‖."""
    units = first.shape[1]

    def step(carried: Tensor, term: Tensor, *present: Tensor) -> tuple[Tensor, list[Tensor]]:
        before, total = ops.split(carried, [units], axis=1)
        after = _unless_masked(present, activation(ops.matmul(before, recurrent) + term), before)
        total += ops.sqrt(ops.sum(ops.square(ops.stop_gradient(before)), axis=1, keepdims=True))
        return ops.concatenate([after, total], axis=1), [before] * every

    start, portable = ops.pad(first, [(0, 0), (0, 1)]), not tracing.custom_ops_allowed()
    carried, kept = loops.scan(step, start, [drive, *marks], [units] * every, portable)
    last, total = ops.split(carried, [units], axis=1)
    return last, next(iter(kept), None), total / ops.cast(ops.shape(drive)[0], total.dtype)


def _with_own_gradient(
    first: Tensor,
    drive: Tensor,
    marks: list[Tensor],
    recurrent: Tensor,
    activation: Activation,
    every: bool,
) -> tuple[Tensor, Tensor | None]:
    """TensorFlow's own gradient of a loop copies a list of all the steps in each of them."""
    units, sources = first.shape[1], [first, drive, recurrent]
    constant = ops.stop_gradient(recurrent)

    def forward(before: Tensor, term: Tensor, *present: Tensor) -> tuple[Tensor, list[Tensor]]:
        sums = ops.matmul(before, constant) + term
        return _unless_masked(present, activation(sums), before), [before, sums]

    last, (earlier, sums) = loops.scan(
        forward, ops.stop_gradient(first), [ops.stop_gradient(drive), *marks], [units] * 2
    )

    def pull_back(of_last: Tensor, *of_earlier: Tensor) -> list[Tensor]:
        transposed = ops.transpose(recurrent)

        def backward(
            after: Tensor, own_sums: Tensor, *others: Tensor
        ) -> tuple[Tensor, list[Tensor]]:
            present = others[: len(marks)]
            (of_sums,) = backend.pulled_back(
                activation, [own_sums], _unless_masked(present, after, 0)
            )
            before = _unless_masked(present, ops.matmul(of_sums, transposed), after)
            return before + others[-1] if of_earlier else before, [of_sums]

        of_first, (of_drive,) = loops.scan(
            backward, of_last, [sums, *marks, *of_earlier], [units], reverse=True
        )
        rows = (ops.reshape(part, (-1, units)) for part in (earlier, of_drive))
        return [of_first, of_drive, ops.matmul(ops.transpose(next(rows)), next(rows))]

    # Each result has a gradient of its own, since most models use only one of them.
    kept = (
        backend.with_gradient(earlier, sources, lambda g: pull_back(ops.zeros_like(last), g))
        if every
        else None
    )
    return backend.with_gradient(last, sources, pull_back), kept


def _unless_masked(present: tuple[Tensor, ...], value: Tensor, otherwise: Tensor) -> Tensor:
    return ops.where(present[0] > 0, value, otherwise) if present else value
