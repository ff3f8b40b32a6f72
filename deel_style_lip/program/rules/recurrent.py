"""Keras's recurrent layers, and `Masking`."""

import dataclasses
import numbers

import keras
import numpy as np

from deel_style_lip.core import operators
from deel_style_lip.program import classes
from deel_style_lip.program.primitives.affine import Linear
from deel_style_lip.program.primitives.base import NoBound, Primitive
from deel_style_lip.program.primitives.piecewise import IDENTITY, Clip, Leaky
from deel_style_lip.program.primitives.recurrent import Masked, PlainScan, Presence, Recurrence
from deel_style_lip.program.primitives.smooth import Smooth
from deel_style_lip.program.rules.base import RULES, rule
from deel_style_lip.program.walk import Call

# Layers that have no rule, and what to tell their users.
UNPROVEN = dict.fromkeys(
    ("layers.LSTM", "layers.GRU", "layers.RNN", "layers.Bidirectional"),
    "gates multiply the state by the input, so an LSTM or a GRU has no useful constant, and nor is "
    "one known for any cell in a plain `RNN`. Use `deel_style_lip.layers.LipschitzRNN`, which "
    "`Bidirectional` can wrap with any `merge_mode` but 'mul'",
)


@rule(
    "layers.SimpleRNN",
    "units activation use_bias dropout recurrent_dropout return_sequences return_state "
    "go_backwards unroll zero_output_for_mask cell",
    defaults_only="stateful",
    arguments="initial_state",
)
def _simple(call: Call) -> list[Primitive]:
    layer, cell, dtype = call.operation, call.operation.cell, call.inputs[0].dtype
    if type(cell) is not keras.layers.SimpleRNNCell or classes.patched(cell) or not call.args:
        raise NoBound("its cell was replaced, or its sequences are passed by keyword")
    kernel = np.concatenate([np.array(cell.recurrent_kernel, dtype), np.array(cell.kernel, dtype)])
    bias = None if cell.bias is None else np.array(cell.bias, dtype)
    recurrence = Recurrence(
        cell.units, layer.go_backwards, layer.return_sequences, layer.return_state
    )
    dense = Linear(operators.Dense(units=cell.units), kernel, bias)
    return [
        PlainScan(recurrence, dense, activation_of(call, cell.activation), len(call.inputs) > 1)
    ]


def activation_of(call: Call, function: object) -> Primitive:
    """The primitive of a cell's activation, which must be a function of each entry."""
    name, x = classes.stock_name(function), keras.KerasTensor((None, 1), call.inputs[0].dtype)
    if name in RULES:
        layer = keras.layers.Activation(function, dtype=x.dtype)
        found = RULES[name].translate(
            dataclasses.replace(call, operation=layer, args=(x,), kwargs={}, result=x)
        )
        if len(found) == 1 and (
            found[0] is IDENTITY or isinstance(found[0], Smooth | Clip | Leaky)
        ):
            return found[0]
    raise NoBound("its activation is not one of Keras's functions of each entry")


@rule("layers.Masking", "mask_value")
def _masking(call: Call) -> list[Primitive]:
    """It sets padding to 0. Which steps are padding is fixed; see `Presence`."""
    if call.inputs[0].ndim != 3 or not isinstance(value := call.operation.mask_value, numbers.Real):
        raise NoBound("it must read sequences, and have one `mask_value`")
    return [Masked(Presence(float(value)))]
