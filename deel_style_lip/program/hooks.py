"""What Keras's trainer does not offer: ways from a model to its loss, and several workers."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras import ops
from keras.src.backend.common import stateless_scope, tensor_attributes

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, replicas
from deel_style_lip.core.layer import scaled

_CLASS_VECTORS = "_deel_style_lip_class_vectors"


def with_class_vectors(logits: Tensor, kernel: Callable[[], Tensor]) -> Tensor:
    """Marks a dense layer's output with a way to its kernel, as Keras marks one with its mask.

    A loss sees no model, so this is how one learns the distances between the classes.
    """
    tensor_attributes.set_tensor_attr(logits, _CLASS_VECTORS, kernel)
    return logits


def class_vectors(logits: Any) -> Callable[[], Tensor] | None:
    """What `with_class_vectors` marked this very tensor with."""
    return tensor_attributes.get_tensor_attr(logits, _CLASS_VECTORS)


class ScaledContainer:
    """The part of a model that multiplies its outputs by `k_coef_lip`."""

    k_coef_lip: float

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        outputs = super().call(inputs, training=training, mask=mask)  # type: ignore[misc]
        return keras.tree.map_structure(self._scaled, outputs)

    def _scaled(self, outputs: Tensor) -> Tensor:
        kernel, result = class_vectors(outputs), scaled(outputs, self.k_coef_lip)
        if kernel is None or result is outputs:
            return result
        return with_class_vectors(result, lambda: kernel() * self.k_coef_lip)


def carry_variables(model: keras.Model, variables: Iterable[keras.Variable]) -> None:
    """Makes variables that are not the model's, such as its loss's, inputs of its compiled steps.

    JAX would otherwise compile their values in. They ride with the variables of the metrics.
    """
    if backend.TENSORFLOW:
        return
    carried = set(map(id, model.metrics_variables))
    missing = {id(variable): variable for variable in variables if id(variable) not in carried}
    if missing:
        model._metrics.append(_LossStateMetric(missing.values()))
        model.train_function = model.test_function = None


def keeps_updates(variable: Any) -> bool:
    """Whether an assignment would last. A step on JAX keeps only those to what it carries."""
    if not isinstance(variable, keras.Variable) or backend.TENSORFLOW:
        return isinstance(variable, keras.Variable)
    scope = stateless_scope.get_stateless_scope()
    return id(variable) in scope.state_mapping if scope else not backend.is_traced(ops.zeros(()))


class _LossStateMetric(keras.metrics.Metric):
    def __init__(self, variables: Iterable[keras.Variable]) -> None:
        super().__init__(name="loss_variables")
        self._variables.extend(variables)

    def reset_state(self) -> None:
        """They last from one epoch to the next."""

    def result(self) -> dict[str, Any]:
        return {}


class AnyWorkers:
    """The part of a model that lets `fit` and `evaluate` run under any `tf.distribute` strategy."""

    def compute_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Keras averages the logs of several workers over an axis 0, which a scalar lacks."""
        logs = super().compute_metrics(*args, **kwargs)  # type: ignore[misc]
        if not replicas.on_one_of_several_workers():
            return logs
        return keras.tree.map_structure(lambda value: ops.expand_dims(value, 0), logs)

    def _maybe_symbolic_build(self: Any, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras builds on the mean of the replicas' batches, which need not have one size."""
        if backend.TENSORFLOW and self._distribute_strategy is not None and iterator is not None:
            _, _, batches = next(iter(iterator))
            iterator = None
            data_batch, *_ = self.distribute_strategy.experimental_local_results(next(batches))
        trainer: Any = super()
        trainer._maybe_symbolic_build(iterator=iterator, data_batch=data_batch)
