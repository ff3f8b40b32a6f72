"""Makes the mask of a padded batch a tensor of the graph, which recurrent layers read.

Keras passes a mask from layer to layer as a mark on a tensor, which its graph does not show. This
follows the mark where Keras's rule is plain, and refuses a layer that may act on it or lose it.
"""

import dataclasses
import inspect
import numbers
from typing import Any

import keras

from deel_style_lip.program import blocks, walk
from deel_style_lip.program.primitives.base import NoBound
from deel_style_lip.program.primitives.recurrent import Presence
from deel_style_lip.program.walk import Call

_LOST = object()  # in place of the mask of a sequence whose mark a layer has dropped


class MaskError(NoBound):
    """Why this call cannot take part in a model that has a mask."""

    def __init__(self, call: Call, reason: str) -> None:
        super().__init__(reason)
        self.call = call


def resolved(graph: walk.Graph) -> walk.Graph:
    """The graph with a call that computes each mask, and a `mask` argument wherever it is read."""
    sources, calls = set(map(id, keras.tree.flatten(graph.inputs))), []
    masks: dict[int, Any] = {}
    for call in graph.calls:
        if call.kwargs.get("mask") is not None:
            raise MaskError(call, "it is called with `mask`. Only that of `Masking` is understood")
        marked = call.operation.like if call.kind is walk.KeepsMask else call.inputs
        arriving = [masks[id(x)] for x in keras.tree.flatten(marked) if id(x) in masks]
        if call.stock_name == "layers.Masking":
            calls.append(_presence(call, sources))
            masks[id(call.result)] = calls[-1].result
        elif arriving:
            kept = arriving[0] if _keeps_mask(call, len(arriving)) else _LOST
            masks.update({id(y): kept for y in call.outputs if y.ndim > 2})
            if is_recurrent(call):
                call = _with_mask(call, arriving[0])
        calls.append(call)
    return dataclasses.replace(graph, calls=walk.leading_to(graph.outputs, calls))


def is_recurrent(call: Call) -> bool:
    return hasattr(call.operation, "go_backwards")


def _presence(call: Call, sources: set[int]) -> Call:
    (x,), value = call.inputs, call.operation.mask_value
    if (
        id(x) not in sources
        or "/" in call.name
        or x.ndim != 3
        or not isinstance(value, numbers.Real)
    ):
        raise MaskError(
            call,
            "it must read an input of the outermost model, of shape (batch, steps, features), "
            "with one `mask_value`",
        )
    block = blocks.Block(Presence(float(value)), [], "mask", x.dtype)
    return Call(f"{call.name}_mask", block, (x,), {}, keras.KerasTensor(x.shape[:2], x.dtype))


def _keeps_mask(call: Call, masks: int) -> bool:
    """It raises for a layer that could act on the mask in a way that no rule covers."""
    layer = call.operation
    if not isinstance(layer, keras.Layer):
        return False
    reads = "mask" in inspect.signature(layer.call).parameters or len(call.inputs) > 1
    if "/" in call.name.removesuffix("/cast") or (reads and not is_recurrent(call)):
        raise MaskError(call, "it gets a mask from `Masking`, and may act on that or pass it on")
    is_plain = is_recurrent(call) or type(layer).compute_mask is keras.Layer.compute_mask
    return layer.supports_masking and is_plain and masks == 1


def _with_mask(call: Call, mask: Any) -> Call:
    if mask is _LOST:
        raise MaskError(
            call,
            "a layer before it drops the mask, so that it would read the padding. After a "
            "`Bidirectional`, set that layer's `supports_masking = True` before you call it",
        )
    return dataclasses.replace(call, kwargs={**call.kwargs, "mask": mask})
