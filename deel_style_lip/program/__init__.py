"""The walk over a model, and the hooks into its training. All use of Keras's internals is here."""

from deel_style_lip.program.holding import HoldsKernels, held_kernel
from deel_style_lip.program.hooks import (
    AnyWorkers,
    ScaledContainer,
    carry_variables,
    class_vectors,
    keeps_updates,
    with_class_vectors,
)
from deel_style_lip.program.walk import (
    AUGMENTATIONS,
    Call,
    ContainerScale,
    Graph,
    assemble,
    at_inference,
    condense,
    declared_inputs,
    declares_its_gain,
    operation_type,
    trace,
)

__all__ = [
    "AUGMENTATIONS",
    "AnyWorkers",
    "Call",
    "ContainerScale",
    "Graph",
    "HoldsKernels",
    "ScaledContainer",
    "declares_its_gain",
    "assemble",
    "at_inference",
    "carry_variables",
    "class_vectors",
    "condense",
    "declared_inputs",
    "held_kernel",
    "keeps_updates",
    "operation_type",
    "trace",
    "with_class_vectors",
]
