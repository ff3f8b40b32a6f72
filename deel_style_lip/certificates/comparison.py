"""Runs a program beside the live model, so that nothing is claimed of a function that is not run.

This is a net under the rules, and no proof of them: it tries a few inputs.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, internals, tracing
from deel_style_lip.certificates.rounding import Allowance
from deel_style_lip.program import lowering, walk
from deel_style_lip.program.lowering import UnboundedError
from deel_style_lip.program.primitives.groups import Softmax
from deel_style_lip.program.steps import Program, Step, Value

_MOST_SAMPLES = 4
_MOST_ENTRIES = 2**18  # of the samples that are compared, unless one alone has more
_FREE_SIZES = (24, 96, 256, 420)  # tried in turn, until the model takes one
_LARGEST_TRIAL = 2**24  # entries


def trial_inputs(program: Program, model: keras.Layer | None = None) -> list[np.ndarray]:
    """Two random samples for each input, of a size that the program and the model take."""
    free = any(None in x.shape[1:] for x in program.inputs)
    cause: Exception | None = None
    for size in _FREE_SIZES:
        rng, shapes = (
            np.random.default_rng(0),
            [[n or size for n in x.shape[1:]] for x in program.inputs],
        )
        if cause and max(map(math.prod, shapes)) > _LARGEST_TRIAL:
            break
        inputs = [
            rng.normal(size=(2, *s)).astype(x.dtype)
            for s, x in zip(shapes, program.inputs, strict=True)
        ]
        try:
            if free:
                tensors = list(map(ops.convert_to_tensor, inputs))
                program.run(*tensors)
                model is None or walk.at_inference(model, *tensors)
            return inputs
        except Exception as error:  # the backends share no class for a size that does not fit
            cause = error
    raise ValueError(
        f"Model {program.name!r} has inputs of unknown size, and runs at none of the sizes "
        f"{_FREE_SIZES}. Pass a few real inputs as `samples`."
    ) from cause


def compare(
    model: keras.Layer, program: Program, allowance: Allowance, inputs: list[np.ndarray]
) -> None:
    """Raises `UnboundedError` if they differ by more than rounding, on or near the inputs."""
    count = min(max(_MOST_ENTRIES // sum(x[0].size for x in inputs), 1), _MOST_SAMPLES)
    arrays = [_with_neighbours(x[:count]) for x in inputs]
    for source, array in zip(program.inputs, arrays, strict=True):
        for presence in program.masks.get(source, []):  # so that a mask shows, where one is lost
            array[-1, ::2] = presence.value
    samples = list(map(ops.convert_to_tensor, arrays))
    with backend.full_precision(), tracing.custom_ops(False):
        tensors = program.interpret(samples, _checking_shapes)
        live, logits = _as_predict_runs(model, program, samples)
        pairs = list(zip(program.outputs, live, strict=True))
        # A softmax can hide a difference of any size, so its input is compared too.
        last = program.producers.get(program.outputs[0])
        if logits is not None and last and isinstance(last.primitive, Softmax):
            pairs.append((last.inputs[0], logits))
        if all(_agree(allowance, tensors, value, found) for value, found in pairs):
            return
        for call in _differing_calls(program, allowance, tensors):
            raise lowering.refusal(
                call, "it does not compute what its rule, config or `frozen` says"
            )
    raise UnboundedError(
        f"Model {program.name!r} does not compute what its layers do one by one. Something passes "
        "between them that is not understood, such as a mask or a `training` argument; or "
        "TensorFlow's graph optimizer changes their result."
    )


def _with_neighbours(x: np.ndarray) -> np.ndarray:
    """Each sample, and two that lie a little and far from it."""
    noise = np.random.default_rng(0).normal(size=x.shape) * (np.std(x, dtype=np.float64) or 1.0)
    with np.errstate(over="ignore"):
        return np.concatenate([x, x + noise / 30, x - 3 * noise]).astype(x.dtype)


def _checking_shapes(step: Step, inputs: list[Tensor]) -> list[Tensor]:
    results = step.apply(inputs)
    for value, result in zip(step.outputs, results, strict=True):
        wanted = (len(inputs[0]), *value.shape[1:])
        sizes = zip(wanted, result.shape, strict=False)
        if len(wanted) != len(result.shape) or any(
            size not in (None, found) for size, found in sizes
        ):
            reason = f"it declares the shape {value.shape}, but produces {tuple(result.shape)}"
            raise lowering.refusal(step.call, reason)
    return results


def _as_predict_runs(model: keras.Layer, program: Program, inputs: list[Tensor]) -> Any:
    """TensorFlow rewrites the patterns in which branches meet, so those run as a graph."""

    def run(*tensors: Tensor) -> Any:
        outputs = keras.tree.flatten(walk.at_inference(model, *tensors))
        return outputs, internals.logits_behind(outputs[0])

    with_xla = isinstance(model, keras.Model) and bool(model.jit_compile)
    as_graph = backend.TENSORFLOW and (with_xla or any(len(s.inputs) > 1 for s in program.steps))
    return (backend.graph_function(run, xla=with_xla) if as_graph else run)(*inputs)


def _agree(
    allowance: Allowance,
    tensors: Mapping[Value, Tensor],
    value: Value,
    found: Any,
    ours: Any = None,
) -> bool:
    """Each of the two may be off by the error. Where something may overflow, nothing is claimed."""
    dtype = "float64" if backend.TENSORFLOW else "float32"
    offsets, _ = allowance.evaluate([allowance.errors[value], allowance.overflow], tensors, dtype)
    error, overflow = np.asarray(offsets, np.float64).T
    first, second = (
        np.asarray(y, np.float64) for y in (found, tensors[value] if ours is None else ours)
    )
    if first.shape != second.shape:
        return False
    with np.errstate(all="ignore"):
        distances = np.linalg.norm((first - second).reshape(len(first), -1), axis=1)
    return bool(((distances <= 2 * error) | ~(overflow < 1) | ~np.isfinite(error)).all())


def _differing_calls(
    program: Program, allowance: Allowance, tensors: Mapping[Value, Tensor]
) -> Iterator[walk.Call]:
    """Runs each live layer on the program's own inputs to it."""
    for call, steps in program.by_call():
        first, last = steps[0], steps[-1]
        if [len(x.shape) for x in first.inputs] != [x.ndim for x in call.inputs]:
            continue  # it is inside a `TimeDistributed`
        if call.kwargs.get("mask") is not None:
            continue  # the program holds a mask as floats
        quiet = {"training": False} if isinstance(call.operation, keras.Layer) else {}
        given = call.with_inputs(tensors[x] for x in first.inputs)
        live = call.operation(*given.args, **{**given.kwargs, **quiet})
        for value, found in zip(last.results, keras.tree.flatten(live), strict=True):
            activation = call.operation.activation if call.bare else None
            if not _agree(
                allowance, tensors, value, found, activation and activation(tensors[value])
            ):
                yield call
