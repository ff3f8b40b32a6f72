"""A `predict` that derives each effective kernel once, instead of once for each batch."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable
from typing import Any

import keras

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, internals, tracing, trainer_hooks
from deel_style_lip.core.layer import LipschitzLayer

_kernels: contextvars.ContextVar[dict[int, Tensor]] = contextvars.ContextVar("held_kernels")
_predicting: contextvars.ContextVar[tuple[Any, list[Tensor]]] = contextvars.ContextVar("predicting")


def held_kernel(layer: keras.Layer) -> Tensor | None:
    """The layer's effective kernel, if the step that is being traced is handed it."""
    return _kernels.get({}).get(id(layer))


def kernels_of(model: keras.Layer) -> dict[int, Tensor]:
    """The present effective kernel of each layer that has one, for `holding`."""
    with tracing.custom_ops(False):
        return {id(layer): layer.effective_kernel() for layer in _with_kernels(model)}


def holding(kernels: dict[int, Tensor]) -> contextlib.AbstractContextManager[None]:
    """Makes the layers that are called inside use these kernels."""
    return tracing.setting(_kernels, kernels)


def _with_kernels(model: keras.Layer) -> list[Any]:
    ours = [layer for layer in internals.all_layers(model) if isinstance(layer, LipschitzLayer)]
    return [layer for layer in ours if layer.built and layer.has_kernel]


class HoldsKernels:
    """Mixin: on TensorFlow, `predict` computes each constrained kernel once.

    The kernels are arguments of the compiled step, and live only as long as one call of `predict`,
    so they cannot go stale. Callbacks could change the weights, so with them nothing is held.
    """

    def predict(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's `predict`."""
        trainer: Any = super()
        given = inspect.signature(trainer.predict).bind(*args, **kwargs).arguments
        plain = backend.TENSORFLOW and self.built and not trainer_hooks.is_distributed(self)
        if not plain or self.run_eagerly or given.get("callbacks") or self.steps_per_execution > 1:
            return trainer.predict(**given)
        with tracing.setting(_predicting, (self, [])):
            return trainer.predict(**given)

    def make_predict_function(self: Any, force: bool = False) -> None:
        earlier = self.predict_function
        super().make_predict_function(force)  # type: ignore[misc]
        if backend.TENSORFLOW and self.predict_function is not earlier:
            self.predict_function = _Step(self, self.predict_function)


class _Step:
    """Keras's step, and beside it the one for `HoldsKernels.predict`."""

    def __init__(self, model: keras.Model, usual: Callable[[Any], Any]) -> None:
        self._model, self._usual = model, usual
        self._layers = _with_kernels(model)
        self._derive = backend.graph_function(self._derived)
        self._run = backend.graph_function(self._held, xla=bool(model.jit_compile))

    def __call__(self, data: list[Any]) -> Any:
        model, kernels = _predicting.get((None, []))
        if model is not self._model:
            return self._usual(data)
        if self._layers and not kernels:
            kernels += self._derive()
        return self._run(data[0], kernels)

    def _derived(self) -> list[Tensor]:
        with tracing.custom_ops(False):
            return [layer.effective_kernel() for layer in self._layers]

    def _held(self, batch: Any, kernels: list[Tensor]) -> Any:
        held = dict(zip(map(id, self._layers), kernels, strict=True))
        with holding(held), tracing.custom_ops(True):
            return trainer_hooks.predict_step(self._model)(batch)
