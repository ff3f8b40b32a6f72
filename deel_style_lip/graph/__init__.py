"""The walk over a model, and the hooks into its training. All use of Keras's internals is here."""

from deel_style_lip.graph.holding import HoldsKernels, held_kernel
from deel_style_lip.graph.hooks import (
    AnyWorkers,
    ScaledContainer,
    carry_variables,
    class_vectors,
    keeps_updates,
    with_class_vectors,
)
from deel_style_lip.graph.walk import (
    AUGMENTATIONS,
    Call,
    ContainerScale,
    Graph,
    answers_for_itself,
    assemble,
    at_inference,
    condense,
    declared_inputs,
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
    "answers_for_itself",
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
