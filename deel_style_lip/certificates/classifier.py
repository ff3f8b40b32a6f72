"""The parts of a classifier's program: its logits, and the body and the linear head before them."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import rounding
from deel_style_lip.certificates.bounds import Constants
from deel_style_lip.core.operators import Dense
from deel_style_lip.linalg import scores
from deel_style_lip.program.primitives import smooth
from deel_style_lip.program.primitives.affine import Cast, Contraction, Linear
from deel_style_lip.program.primitives.base import array
from deel_style_lip.program.primitives.groups import Softmax
from deel_style_lip.program.primitives.piecewise import IDENTITY
from deel_style_lip.program.steps import Program, Step, Value

MOST_CLASSES = 10_000  # the time to find the widest pair of classes grows with the square of this
_SMALLEST_DISTANCE = 1e-30
_SIGMOIDS: dict[object, str] = {
    smooth.FUNCTIONS[name]: name
    for name in ("sigmoid", "log_sigmoid", "hard_sigmoid", "sparse_sigmoid")
}


@dataclasses.dataclass(frozen=True)
class Head:
    """The end of a program of one output that is x ↦ x @ `matrix` + bias. It may be empty.

    Attributes:
        features: its input, at which the body ends.
    """

    features: Value
    steps: tuple[Step, ...] = ()
    matrix: np.ndarray | None = None

    @classmethod
    def of(cls, program: Program, constants: Constants) -> "Head":
        (output,) = program.outputs
        chain = constants.chains.get(program.producers[output]) if program.steps else None
        if chain and isinstance(chain.map, Linear) and isinstance(chain.map.operator, Dense):
            return cls(chain.steps[0].inputs[0], chain.steps, array(chain.map.kernel))
        return cls(output)

    def class_vectors(self) -> np.ndarray:
        """One column for each class. One output f counts as the two logits (0, f)."""
        assert self.matrix is not None
        return np.pad(self.matrix, [(0, 0), (int(self.matrix.shape[1] == 1), 0)])

    def widest_distance(self, outputs: int) -> float:
        """A bound on ‖w_t − w_j‖ over all pairs of classes."""
        if self.matrix is None:
            return math.sqrt(min(outputs, 2))
        size = scores.MOST_IN_A_TABLE
        starts = range(0, outputs, size)
        return max(float(self._distances(slice(first, first + size)).max()) for first in starts)

    def distances(self, outputs: int, factor: float, dtype: str) -> Callable[[Tensor], Tensor]:
        """A function from classes t to bounds on `factor`·‖w_t − w_j‖, for each class j."""
        if self.matrix is not None and outputs > scores.MOST_IN_A_TABLE:
            return self._distances_by_product(factor, dtype)
        exact = (
            self.widest_distance(outputs) if self.matrix is None else self._distances(slice(None))
        )
        table = np.maximum(exact * factor, _SMALLEST_DISTANCE).astype(dtype)
        return lambda classes: ops.take(table, classes, axis=0) if table.ndim else table

    def _distances(self, chosen: slice) -> np.ndarray:
        vectors = self.class_vectors()
        slack = (len(vectors) + 4 * len(self.steps) + 4) * 2.0**-51
        return np.sqrt(scores.squared_distances(vectors.T[chosen], vectors, np, slack))

    def _distances_by_product(self, factor: float, dtype: str) -> Callable[[Tensor], Tensor]:
        """Computes the rows that a batch needs, in `dtype`, at the cost of the head itself."""
        vectors = self.class_vectors()
        centred = vectors - vectors.mean(axis=1, keepdims=True)  # so that less cancels
        peak, u = np.abs(centred).max() or 1.0, rounding.unit(dtype)
        columns = (centred / peak).astype(dtype)
        # For the rounding of the columns, of their squares and of their products.
        slack = math.expm1(3 * (len(vectors) + 8) * u)
        # For squares that underflow, and for the rounding of the float64 matrix.
        least = 2.0**-40 * math.sqrt(len(vectors)) * np.abs(vectors).max() * factor
        scale, least = np.maximum([peak * factor * (1 + 8 * u), least], _SMALLEST_DISTANCE).astype(
            dtype
        )

        def distances(classes: Tensor) -> Tensor:
            held = ops.convert_to_tensor(columns)
            chosen = ops.transpose(ops.take(held, classes, axis=1))
            return ops.sqrt(scores.squared_distances(chosen, held, ops, slack)) * scale + least

        return distances


def ends(program: Program) -> tuple[Value, int]:
    """The one input of a classifier, and the number of its outputs."""
    if len(program.inputs) != 1:
        raise ValueError(
            f"A certificate needs one input and one output, but model {program.name!r} has "
            f"{len(program.inputs)} inputs."
        )
    return program.inputs[0], output_count(program)


def output_count(program: Program) -> int:
    shapes = [output.shape for output in program.outputs]
    if len(shapes) != 1 or len(shapes[0]) != 2 or not shapes[0][1]:
        raise ValueError(
            f"A classifier has one output of shape (batch, classes), but model {program.name!r} "
            f"has outputs of shape {shapes}."
        )
    if shapes[0][1] > MOST_CLASSES:
        raise ValueError(
            f"At most {MOST_CLASSES} classes can be certified, but model {program.name!r} has "
            f"{shapes[0][1]}."
        )
    return shapes[0][1]


def logits_of(program: Program) -> tuple[Program, str | None]:
    """The program without a final softmax, or a sigmoid of one output; and the name of that.

    Sigmoids of several outputs stay, since in float32 they can tie logits that are far apart.
    """
    outputs, last = output_count(program), program.producers.get(program.outputs[0])
    while last and (last.primitive is IDENTITY or _widens(last)):
        last = program.producers.get(last.inputs[0])
    name = last and _probabilities(last)
    if last and name in ("softmax", "log_softmax") and outputs == 1:
        raise ValueError(f"Layer {last.call.name!r} is a softmax of one output, which is constant.")
    if last and name and ("sigmoid" if outputs == 1 else "softmax") in name:
        return program.until(*last.inputs), name
    if outputs == 1 and (source := probabilities_in(program)):
        raise ValueError(
            f"The one output comes from the probabilities of {source.call.name!r}, so its "
            "threshold is not known. End the model with logits, a sigmoid, or a whole softmax."
        )
    return program, None


def probabilities_in(program: Program, only: str = "") -> Step | None:
    """A step whose probabilities reach the outputs with no kernel after it, named like `only`."""
    reaching = set(program.outputs)
    for step in reversed(program.steps):
        # A kernel makes new scores of its input, but a constant matrix may only average it.
        has_kernel = (
            isinstance(step.primitive, Linear | Contraction) and step.call.kind_name != "Matmul"
        )
        if reaching.isdisjoint(step.outputs) or has_kernel:
            continue
        if (name := _probabilities(step)) and only in name:
            return step
        reaching.update(step.inputs)
    return None


def _probabilities(step: Step) -> str | None:
    primitive = getattr(step.primitive, "inner", step.primitive)
    return primitive.kind if isinstance(primitive, Softmax) else _SIGMOIDS.get(primitive)


def _widens(step: Step) -> bool:
    return isinstance(step.primitive, Cast) and step.primitive.dtype == "float64"
