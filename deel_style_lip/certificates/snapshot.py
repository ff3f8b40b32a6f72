"""Tells whether a model has changed since it was lowered."""

from typing import Any

import keras
import numpy as np

from deel_style_lip.backend import internals
from deel_style_lip.program import classes
from deel_style_lip.program.steps import Program

_OF_A_MODEL = ("k_coef_lip", "loss", "jit_compile")


class Snapshot:
    """A copy of all that decides what a model computes, and that a user can reach."""

    def __init__(self, model: keras.Layer, program: Program) -> None:
        arguments = [(call.args, call.kwargs) for call, _ in program.by_call()]
        # An op may hold a variable or an array of its own, as in `x - threshold`.
        self._model, self._operands = model, list(filter(_is_array, keras.tree.flatten(arguments)))
        self._state = [np.array(part) if _is_array(part) else part for part in self._parts()]

    def is_stale(self) -> bool:
        parts = self._parts()
        return len(parts) != len(self._state) or not all(map(_is_same, parts, self._state))

    def _parts(self) -> list[Any]:
        parts = [keras.config.floatx(), *self._model.weights, *self._operands]
        for layer in internals.all_layers(self._model):
            parts += [layer, layer.dtype_policy, *classes.patched(layer)]
            if isinstance(layer, keras.Model):
                parts += [getattr(layer, name, None) for name in _OF_A_MODEL]
                continue
            for name, value in vars(layer).items():
                if name[0] != "_" and not isinstance(value, keras.Variable):
                    parts += (
                        keras.tree.flatten(value) if isinstance(value, list | dict) else [value]
                    )
        return parts


def _is_array(part: Any) -> bool:
    """Whether it holds numbers that can change in place."""
    return isinstance(part, np.ndarray) or hasattr(part, "assign")


def _is_same(now: Any, then: Any) -> bool:
    if _is_array(now):
        return np.array_equal(now if isinstance(now, np.ndarray) else now.numpy(), then)
    return now is then or (isinstance(now, str) and now == then)
