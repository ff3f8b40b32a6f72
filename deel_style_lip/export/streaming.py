"""One step of a recurrent model as a file, for a device that sees one sample at a time."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor, tracing
from deel_style_lip.certificates.proof import Proof
from deel_style_lip.core.operators import Dense
from deel_style_lip.export import converters, saved_model
from deel_style_lip.program.primitives import affine, piecewise
from deel_style_lip.program.primitives.groups import Distributed, Softmax
from deel_style_lip.program.primitives.recurrent import Masked, Presence, Scan
from deel_style_lip.program.primitives.smooth import Smooth
from deel_style_lip.program.steps import Step, Value
from deel_style_lip.user_io import files

_TRIAL_STEPS = 6
_TOLERANCE = 1e-4  # of the largest output


def export_step(
    model: keras.Layer, path: str | os.PathLike[str], *, overwrite: bool = False
) -> dict[str, Any]:
    """Writes one step of a recurrent model, with its state as an input and an output.

    The file takes `inputs` of shape (batch, features) and `state`, which starts as zeros. It
    returns `next_state`, and `outputs`: what the model predicts for the sequence so far or, if the
    model returns sequences, for its last step. It has no radius, which depends on the whole
    sequence.

    Args:
        model: one of one input and one output, whose recurrent layers all run forwards. The layers
            between them must treat each step alike. Leave padding out of the stream.
        path: a `.tflite` or `.onnx` file, or a folder for a SavedModel.
        overwrite: whether to replace an earlier export.

    Returns:
        The description that the file carries, with the `state_size`.
    """
    kind = converters.BY_SUFFIX.get(Path(path).suffix.lower())
    if kind is None:
        saved_model.check_destination(path, overwrite=overwrite)
    else:
        files.check_free(path, overwrite)
    function = StepFunction(model)
    function.check(lambda inputs: function(*map(ops.convert_to_tensor, inputs)), "Its steps")
    if kind is None:
        saved_model.write_whole(function, path, overwrite)
    else:
        with converters.converted(kind, function, model.name, function.program) as (content, run):
            function.check(run, f"Its {kind} file")
        with files.staged(path) as draft:
            draft.write_bytes(content)
    return json.loads(function.metadata)


class StepFunction:
    """The model's program on a sequence of one step, with all its states side by side.

    Attributes:
        inputs, dtype, metadata: as in a `ServedFunction`.
    """

    def __init__(self, model: keras.Layer) -> None:
        proof = Proof(model, float32=True)
        proof.compare_on(None)
        self.program = program = proof.program
        scans = [step for step in program.steps if isinstance(step.primitive, Scan)]
        if (
            not scans
            or len(program.inputs) > 1
            or len(program.outputs) > 1
            or len(program.inputs[0].shape) != 3
        ):
            raise ValueError(
                f"One step can be exported of a recurrent model with one input of shape (batch, "
                f"steps, features) and one output, and {program.name!r} is none."
            )
        self._sequences = {program.inputs[0]}
        for step in program.steps:
            self._follow_time(step)
        ends = np.cumsum([0, *(step.primitive.recurrence.units for step in scans)]).tolist()  # type: ignore[attr-defined]
        self._parts = dict(zip(scans, map(slice, ends, ends[1:]), strict=True))
        self.dtype = program.inputs[0].dtype
        self.inputs: list[tuple[str, Shape]] = [
            ("inputs", (None, program.inputs[0].shape[2])),
            ("state", (None, ends[-1])),
        ]
        self.metadata = json.dumps(
            {
                "format": 1,
                "inputs": ["inputs", "state"],
                "outputs": ["outputs", "next_state"],
                "state_size": ends[-1],
            }
        )

    def __call__(self, *given: Tensor) -> dict[str, Tensor]:
        (inputs, state), states = given, []

        def visit(step: Step, values: list[Tensor]) -> list[Tensor]:
            scan = step.primitive
            if not isinstance(scan, Scan):
                return step.apply(values)
            output, after = scan.one_step(
                values[0][:, 0], ops.cast(state[:, self._parts[step]], values[0].dtype)
            )
            states.append(ops.cast(after, self.dtype))
            output = output[:, None] if scan.recurrence.return_sequences else after
            return [output, *[after] * (len(step.outputs) - 1)]

        with backend.highest_precision(), tracing.custom_ops(False):
            outputs = self.program.interpret([inputs[:, None]], visit)[self.program.outputs[0]]
        is_sequence = self.program.outputs[0] in self._sequences
        return {
            "outputs": outputs[:, 0] if is_sequence else outputs,
            "next_state": ops.concatenate(states, axis=1),
        }

    def check(self, run: converters.Runner, subject: str) -> None:
        """Raises unless these steps give what the program does on a whole sequence."""
        source, (_, (_, size)) = self.program.inputs[0], self.inputs[1]
        x = np.random.default_rng(0).normal(
            size=(2, source.shape[1] or _TRIAL_STEPS, source.shape[2] or 1)
        )
        x, results = x.astype(self.dtype), {"next_state": np.zeros((2, size or 1), self.dtype)}
        with backend.full_precision():
            expected = np.asarray(self.program.run(ops.convert_to_tensor(x))[0])
            for step in x.swapaxes(0, 1):
                results = run([np.ascontiguousarray(step), np.asarray(results["next_state"])])
        expected = expected[:, -1] if self.program.outputs[0] in self._sequences else expected
        if not np.allclose(results["outputs"], expected, 0, _TOLERANCE * np.abs(expected).max()):
            raise ValueError(
                f"Model {self.program.name!r} was not exported. {subject} gave other outputs."
            )

    def _follow_time(self, step: Step) -> None:
        """Notes the values that have a time axis, and refuses a step that looks along it."""
        timed = [value in self._sequences for value in step.inputs]
        if not any(timed):
            return
        primitive = step.primitive
        if isinstance(primitive, Scan):
            is_alike = not (primitive.recurrence.go_backwards or primitive.takes_state)
            outputs: Any = step.outputs[: primitive.recurrence.return_sequences]
        else:
            is_alike, outputs = all(timed) and _is_alike_at_each_step(step), step.outputs
        if not is_alike:
            raise ValueError(
                f"Layer {step.call.name!r} cannot run one step at a time: it reads other steps, "
                "treats them differently, runs backwards or has a first state of its own."
            )
        self._sequences.update(outputs)


def _is_alike_at_each_step(step: Step) -> bool:
    primitive, source = step.primitive, step.inputs[0]
    if isinstance(primitive, affine.Linear):
        return isinstance(primitive.operator, Dense)
    if isinstance(primitive, Softmax):
        return 1 not in primitive.axes
    if isinstance(primitive, affine.Scale | piecewise.Clip | piecewise.Leaky | affine.Sum):
        constants = keras.tree.flatten(
            [getattr(primitive, field.name) for field in dataclasses.fields(primitive)]
        )
        return all(_is_constant_in_time(c, source) for c in constants)
    if isinstance(primitive, piecewise.Sort):  # its reshapes follow the tensor that it gets
        return True
    alike = (Smooth, Distributed, Presence, Masked, affine.Cast, piecewise.Halves)
    return isinstance(primitive, alike) or primitive in (piecewise.IDENTITY, piecewise.ABS)


def _is_constant_in_time(constant: Any, source: Value) -> bool:
    shape = np.shape(constant) if isinstance(constant, np.ndarray) else ()
    axis = 1 - len(source.shape)
    return len(shape) < -axis or shape[axis] == 1
