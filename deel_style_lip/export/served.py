"""The function in a served file: `RadiusFunction`, guarded against converters and runtimes."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, tracing
from deel_style_lip.certificates import rounding
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data import record
from deel_style_lip.data.encoding import Encoding
from deel_style_lip.data.task import Settings
from deel_style_lip.export.signature import Signature
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.primitives.groups import NormPool
from deel_style_lip.program.primitives.piecewise import Leaky, Move, Select, Sort
from deel_style_lip.program.steps import Step, Value

METADATA_KEY = "deel_style_lip"
_PROBE_SIZE = 16  # times the constants that its entries must outweigh
_TOLERANCE = 16  # in typical float32 errors. Those of TF32 and float16 are thousands


class ServedFunction:
    """Returns what `certify` does, or radius 0 if its own arithmetic is coarser than it should be.

    A probe with known answers goes through the model beside the batch, and so through the same
    products. Where the input's size is free, the probe runs on its own, at one size.

    Args:
        model, samples: as for `export_saved_model`.
        settings: its other keywords.

    Attributes:
        signature: what the file takes and returns.
        inputs, dtype: the name and the shape of each input, and the type of them all.
        samples: the inputs on which the program was compared with the model, as the file takes
            them.
        metadata: JSON text that says what the file takes, and what its classes are.
    """

    def __init__(self, model: keras.Layer, samples: Any, settings: Settings) -> None:
        self.radii = radii = RadiusFunction(model, settings, float32=True)
        self.signature = Signature(radii)
        self.inputs, self.dtype = self.signature.inputs, radii.dtype
        self.metadata = self.signature.metadata(Encoding.from_metadata(record.metadata_of(model)))
        self.samples = self.signature.samples(samples)
        self._samples = np.asarray(self.signature.joined(self.samples)[0])
        radii.compare_once(self._samples)
        self._roundings = {
            s: r for s in radii.program.steps if (r := radii.proof.allowance.roundings[s])
        }

        with backend.full_precision(), tracing.custom_ops(False), np.errstate(all="ignore"):
            self._probe = self._drawn_probe()
            tensors = self._run(ops.convert_to_tensor(self._probe))
            self._tolerances = self._typical_errors(tensors)
            self._known = [np.asarray(part) for part in self._excerpts(tensors)]

    def __call__(self, *given: Tensor) -> dict[str, Tensor]:
        inputs, is_valid = self.signature.joined(given)
        with backend.highest_precision(), tracing.custom_ops(False):
            if None in self.radii.inputs.shape[1:]:
                # A converter cannot know that this is 0, and so cannot compute the answers ahead.
                zero = ops.cast(ops.minimum(ops.shape(inputs)[0], 0), self.radii.dtype)
                probed, results = (
                    self._run(zero + self._probe),
                    self.radii.decide(self._run(inputs)),
                )
            else:
                probed = self._run(ops.concatenate([self._probe, inputs]))
                results = {key: value[1:] for key, value in self.radii.decide(probed).items()}
        radius = self.signature.where_valid(results["radius"], is_valid)
        just_above_one = np.array(1 + 4 * rounding.unit(self.radii.dtype), self.radii.dtype)
        radius *= ops.cast(ops.minimum(radius, 0) + just_above_one > 1, radius.dtype)
        if self._known:
            errors = ops.abs(ops.concatenate(self._excerpts(probed)) - np.concatenate(self._known))
            limits = np.repeat(list(self._tolerances.values()), [len(part) for part in self._known])
            radius *= ops.min(ops.cast(errors <= limits.astype(self.radii.dtype), radius.dtype))
        return self.signature.outputs({**results, "radius": radius})

    def unguarded(self, *given: Tensor) -> dict[str, Tensor]:
        """What a file should return, computed as by `certify`."""
        return self.signature.outputs(self.radii(self.signature.joined(given)[0]))

    def _drawn_probe(self) -> np.ndarray:
        """Random numbers that outweigh every constant on their way to the first kernel."""
        program, zeros = self.radii.program, np.zeros_like(self._samples[:1])
        kernels = (step.inputs[0] for step in program.steps if isinstance(step.primitive, Linear))
        first = next(kernels, program.inputs[0])
        offset = np.abs(self.radii.run(ops.convert_to_tensor(zeros))[first]).max()
        size = (
            _PROBE_SIZE * np.fmax(offset, 1) / np.float64(self.radii.proof.constants.bounds[first])
        )
        noise = np.random.default_rng(0).normal(size=zeros.shape)
        unit = self.radii.proof.allowance.scales[program.inputs[0]]
        return (noise * np.clip(size / unit, 1e-9, 1e12) * unit).astype(zeros.dtype)

    def _run(self, inputs: Tensor) -> dict[Value, Tensor]:
        def visit(step: Step, values: list[Tensor]) -> list[Tensor]:
            results = step.apply(values)
            if not self._could_be_merged(step):
                return results
            # This changes no finite number, but no converter moves a constant across it.
            return [ops.minimum(y, np.finfo(backend.dtype_of(y)).max) for y in results]

        return self.radii.program.interpret(self.radii.inputs.split(inputs), visit)

    def _could_be_merged(self, step: Step) -> bool:
        """LiteRT turns W(x + c) into Wx + Wc, for example, which can round far worse."""
        readers = [r.primitive for y in step.outputs for r in self.radii.program.readers[y]]
        if (
            step not in self._roundings
            or isinstance(step.primitive, Sort | NormPool)
            or not readers
        ):
            return False
        units = (isinstance(r, Select | Sort | Leaky) and not isinstance(r, Move) for r in readers)
        return not (isinstance(step.primitive, Linear) and all(units))

    def _typical_errors(self, exact: Mapping[Value, Tensor]) -> dict[Value, float]:
        """How far the probe's values may be off, from a run with noise of the size of rounding."""
        rng, found = np.random.default_rng(0), {}

        def size(x: Tensor) -> float:
            return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))

        def visit(step: Step, values: list[Tensor]) -> list[Tensor]:
            results, error = step.apply(values), self._roundings.get(step)
            if error is None:
                return results
            y, output = np.asarray(results[0]), step.outputs[0]
            terms = error.count + (np.size(values[0]) / y.size if error.axes else 0)
            if step.primitive.hidden_outputs:  # each step of a sequence rounds
                terms = error.per_entry * np.shape(values[0])[1]
            noise = (
                error.of_input * sum(map(size, values)) + error.of_output * size(y) + error.absolute
            )
            noise *= rounding.unit("float32") * max(math.sqrt(terms) / 2, 2)
            if error.axes and error.of_input:  # the errors of nearly equal terms do not cancel
                noise *= math.sqrt(np.size(values[0]) / y.size)
            tolerance = _TOLERANCE * (np.abs(y - np.asarray(exact[output])).max() + noise) + 1e-30
            if tolerance < 1e30:
                found[output] = float(tolerance)
            noisy = (y + noise * rng.choice([-1, 1], y.shape)).astype(y.dtype)
            return [ops.convert_to_tensor(noisy), *results[1:]]

        self.radii.program.interpret(
            self.radii.inputs.split(ops.convert_to_tensor(self._probe)), visit
        )
        return found

    def _excerpts(self, tensors: Mapping[Value, Tensor]) -> list[Tensor]:
        """A few entries of the first sample, from each value that is checked."""
        excerpts = []
        for value in self._tolerances:
            rank = len(value.shape) - 1
            corner = tensors[value][0, *[slice(math.ceil(32 ** (1 / max(rank, 1))))] * rank]
            excerpts.append(ops.cast(ops.reshape(corner, (-1,)), self.radii.dtype))
        return excerpts
