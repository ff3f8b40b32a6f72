"""Where a classifier's logits are in its program, and what turns them into probabilities."""

from deel_style_lip.program.primitives import smooth
from deel_style_lip.program.primitives.affine import Cast, Contraction, Linear
from deel_style_lip.program.primitives.groups import Softmax
from deel_style_lip.program.primitives.piecewise import IDENTITY
from deel_style_lip.program.steps import Program, Step, Value

MOST_CLASSES = 10_000  # the time to find the widest pair of classes grows with the square of this
_SIGMOIDS: dict[object, str] = {
    smooth.FUNCTIONS[name]: name
    for name in ("sigmoid", "log_sigmoid", "hard_sigmoid", "sparse_sigmoid")
}


def ends(program: Program) -> tuple[Value, int]:
    """The one input of a classifier, and the number of its outputs."""
    if len(program.inputs) != 1:
        raise ValueError(
            f"This needs a model of one input and one output, but {program.name!r} has "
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
    outputs, (last, name) = output_count(program), last_step(program)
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


def last_step(program: Program) -> tuple[Step | None, str | None]:
    """The last one that changes the output; and its name, if it is a softmax or a sigmoid."""
    last = program.producers.get(program.outputs[0])
    while last and (last.primitive is IDENTITY or _widens(last)):
        last = program.producers.get(last.inputs[0])
    return last, _probabilities(last) if last else None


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
