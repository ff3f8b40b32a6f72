"""What Keras's trainer does not offer in public: state for a loss, and several workers."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, replicas


def is_distributed(model: keras.Model) -> bool:
    """Whether the model was made under a `tf.distribute` strategy."""
    return backend.TENSORFLOW and model._distribute_strategy is not None


def predict_step(model: keras.Model) -> Callable[[Any], Any]:
    """The step as Keras's `predict` runs it on TensorFlow, with optional inputs unwrapped."""
    return model._autoconvert_optionals(model.predict_step)


def carry_variables(model: keras.Model, variables: Iterable[keras.Variable]) -> None:
    """Makes variables that are not the model's, such as its loss's, inputs of its compiled steps.

    JAX would otherwise compile their values in. They are stored with those of the metrics.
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
    from keras.src.backend.common.stateless_scope import get_stateless_scope

    scope = get_stateless_scope()
    return id(variable) in scope.state_mapping if scope else not backend.is_traced(ops.zeros(()))


class _LossStateMetric(keras.metrics.Metric):
    """A metric that reports nothing, and only holds the variables of a loss."""

    def __init__(self, variables: Iterable[keras.Variable]) -> None:
        super().__init__(name="loss_variables")
        self._variables.extend(variables)

    def reset_state(self) -> None:
        """They last from one epoch to the next."""

    def result(self) -> dict[str, Any]:
        return {}


class AnyWorkers:
    """Mixin: `fit` and `evaluate` run under any `tf.distribute` strategy."""

    def compute_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Keras averages the logs of several workers over an axis 0, which a scalar lacks."""
        logs = super().compute_metrics(*args, **kwargs)  # type: ignore[misc]
        if not replicas.on_one_of_several_workers():
            return logs
        return keras.tree.map_structure(lambda value: ops.expand_dims(value, 0), logs)

    def _maybe_symbolic_build(self: Any, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras builds on the mean of the replicas' batches, which need not have one size."""
        if is_distributed(self) and iterator is not None:
            _, _, batches = next(iter(iterator))
            iterator = None
            data_batch, *_ = self.distribute_strategy.experimental_local_results(next(batches))
        trainer: Any = super()
        trainer._maybe_symbolic_build(iterator=iterator, data_batch=data_batch)
