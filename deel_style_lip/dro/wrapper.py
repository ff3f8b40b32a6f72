"""The base of the models that wrap another, and add its estimated Lipschitz constant to a loss."""

from typing import Any

import keras
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.data import record
from deel_style_lip.dro.penalty import Penalty
from deel_style_lip.dro.terms import Terms
from deel_style_lip.program import lowering, walk
from deel_style_lip.training import containers
from deel_style_lip.user_io import arguments


class PenalizedModel(containers.Model):
    """Shares the weights of `model`, and keeps the vectors of power iteration between steps."""

    def __init__(self, model: keras.Layer, form: str, iterations: int, name: str | None) -> None:
        inputs = keras.tree.map_structure(
            lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name),
            walk.declared_inputs(model),
        )
        super().__init__(inputs, model(inputs), name=name, metadata=record.metadata_of(model))
        self.iterations = arguments.positive_integer("iterations", iterations)
        self._vectors = [
            self.add_weight(
                shape=start.shape,
                initializer=keras.initializers.Constant(ops.convert_to_numpy(start)),
                dtype=backend.dtype_of(start),
                trainable=False,
                autocast=False,
                aggregation="only_first_replica",
            )
            for start in Penalty(lowering.lower(model), form).first_vectors()
        ]

    @property
    def model(self) -> keras.Layer:
        """The model inside, to save, certify or export."""
        return self.layers[-1]

    def make_train_function(self, force: bool = False) -> None:
        self._refresh()
        super().make_train_function(force)

    def make_test_function(self, force: bool = False) -> None:
        self._refresh()
        super().make_test_function(force)

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        return {"model": model, "iterations": self.iterations, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        given = keras.saving.deserialize_keras_object(config, custom_objects)
        if not given["model"].built:  # on JAX, Keras builds only once the whole file is read
            given["model"].build_from_config(config["model"].get("build_config"))
        return cls(**given)

    def _terms_for(self, loss: Any) -> Terms:
        """Reads the model's constants, and refuses a loss that does not fit."""
        raise NotImplementedError  # not by `abc`, since Keras makes an instance of each base class

    def _keep(self, vectors: list[Tensor]) -> None:
        for variable, vector in zip(self._vectors, vectors, strict=True):
            variable.assign(ops.cast(vector, variable.dtype))

    def _compile(self, given: dict[str, Any]) -> None:
        if given.get("loss_weights") is not None:
            raise ValueError(
                f"A {type(self).__name__} takes no `loss_weights`: its penalty is for one loss."
            )
        self._terms = self._terms_for(given.get("loss"))
        super()._compile(given)

    def _refresh(self) -> None:
        """Reads again the constants that training does not change."""
        if self.compiled:
            self._terms = self._terms_for(self.loss)
