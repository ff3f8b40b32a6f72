"""The program: a list of steps, each of which applies one primitive."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.program.primitives.base import Primitive
from deel_style_lip.program.primitives.recurrent import Presence
from deel_style_lip.program.walk import Call


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A tensor inside a program, with the shape and dtype that its primitive produces."""

    shape: Shape
    dtype: str

    def symbolic(self) -> keras.KerasTensor:
        return keras.KerasTensor(self.shape, self.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One use of a primitive.

    Attributes:
        call: the layer or op that it stands for, perhaps with the steps beside it.
        copies: how often broadcasting repeats one entry of an input, at most.
    """

    primitive: Primitive
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    call: Call
    copies: int = 1

    @property
    def results(self) -> tuple[Value, ...]:
        """The outputs that later steps can read."""
        return self.outputs[: len(self.outputs) - self.primitive.hidden_outputs]

    def apply(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return keras.tree.flatten(self.primitive.apply(*inputs))


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A snapshot of a model at inference: later changes to the model do not reach it.

    Attributes:
        name: the model's.
        low_precision: the first layer that computes in 16 bits, if any. The program does not.
    """

    name: str
    inputs: tuple[Value, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]
    low_precision: str | None = None

    def interpret[T](
        self, inputs: Sequence[T], visit: Callable[[Step, list[T]], Sequence[T]]
    ) -> dict[Value, T]:
        """Pushes anything through the steps, such as tensors or bounds. Every pass uses it."""
        known = dict(zip(self.inputs, inputs, strict=True))
        for step in self.steps:
            results = visit(step, [known[value] for value in step.inputs])
            known.update(zip(step.outputs, results, strict=True))
        return known

    def run(self, *inputs: Tensor) -> list[Tensor]:
        tensors = self.interpret(inputs, Step.apply)
        return [tensors[value] for value in self.outputs]

    def until(self, *outputs: Value) -> "Program":
        """The part that computes these values."""
        needed, kept = set(outputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                kept.append(step)
        return dataclasses.replace(self, steps=tuple(kept[::-1]), outputs=outputs)

    @functools.cached_property
    def producers(self) -> dict[Value, Step]:
        return {value: step for step in self.steps for value in step.outputs}

    @functools.cached_property
    def readers(self) -> dict[Value, list[Step]]:
        found = collections.defaultdict(list)
        for step in self.steps:
            for value in step.inputs:
                found[value].append(step)
        return found

    @functools.cached_property
    def masks(self) -> dict[Value, list[Presence]]:
        """For each input that may be padded, the tests that tell its padding."""
        found = collections.defaultdict(list)
        for step in self.steps:
            if isinstance(
                presence := getattr(step.primitive, "presence", step.primitive), Presence
            ):
                found[step.inputs[0]].append(presence)
        return dict(found)

    def by_call(self) -> list[tuple[Call, list[Step]]]:
        """The steps of each layer or op. They form a chain."""
        groups: Any = itertools.groupby(self.steps, lambda step: step.call)
        return [(call, list(steps)) for call, steps in groups]
