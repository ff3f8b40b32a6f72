"""The parts of a classifier's program: its logits, and the body and the linear head before them."""

import dataclasses
import math

import numpy as np

from deel_style_lip.certificates.bounds import Constants
from deel_style_lip.core.operators import Dense
from deel_style_lip.linalg import scores
from deel_style_lip.program.primitives import smooth
from deel_style_lip.program.primitives.affine import Cast, Contraction, Linear
from deel_style_lip.program.primitives.base import array
from deel_style_lip.program.primitives.groups import Softmax
from deel_style_lip.program.primitives.piecewise import IDENTITY
from deel_style_lip.program.steps import Program, Step, Value

MOST_CLASSES = 10_000  # the table of distances between classes grows with the square of this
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

    def class_distances(self, outputs: int) -> np.ndarray:
        """A bound on ‖w_t − w_j‖ for all pairs of classes, or one number for them all."""
        if self.matrix is None:
            return np.array(math.sqrt(min(outputs, 2)))
        vectors = self.class_vectors()
        slack = (len(vectors) + 4 * len(self.steps) + 4) * 2.0**-51
        return np.sqrt(scores.squared_distances(vectors.T, vectors, np, slack))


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
