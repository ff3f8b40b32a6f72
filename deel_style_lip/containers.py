"""`Sequential` and `Model`: Keras's own, with safer defaults. They never modify their layers."""

import inspect
import json
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from deel_style_lip import arguments, export, files, graph
from deel_style_lip.callbacks import CertificationCallback
from deel_style_lip.contract import LipschitzLayer, ScaledContainer, serializable
from deel_style_lip.losses import MarginLoss
from deel_style_lip.metrics import SignAccuracy


class _Container(ScaledContainer):
    """What the two share. It comes before the Keras class in the method order."""

    def _configure(self, k_coef_lip: float, metadata: dict[str, Any] | None) -> None:
        self.k_coef_lip = arguments.positive_number("k_coef_lip", k_coef_lip)
        self._metadata = json.dumps(metadata or {})  # as text, which Keras does not track

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the JSON data that is saved with the model."""
        return json.loads(self._metadata)

    def condense(self: Any) -> None:
        """Overwrites each layer's free weights with the constrained ones."""
        for layer in graph.every_layer(self):
            if isinstance(layer, LipschitzLayer) and layer.built:
                layer.condense()

    def vanilla_export(self) -> keras.Model:
        """See `deel_style_lip.vanilla_export`."""
        return export.vanilla_export(self)

    def export(self, *args: Any, **kwargs: Any) -> None:
        """Keras's `export`, of the `vanilla_export`. For radii too, use `export_saved_model`."""
        self.vanilla_export().export(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Keras's `compile`. Under a binary hinge or KR loss, `"accuracy"` is `SignAccuracy`."""
        compile_model = self._keras("compile")
        given = inspect.signature(compile_model).bind(*args, **kwargs).arguments
        loss = given.get("loss")
        if isinstance(loss, MarginLoss) and not loss.multiclass:
            for key in {"metrics", "weighted_metrics"} & given.keys():
                given[key] = keras.tree.map_structure(_by_sign, given[key])
        compile_model(**given)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras does not restore the optimizer of a model that overrides `compile`."""
        model: Any = self
        model.compile(**keras.saving.deserialize_keras_object(config))
        if model.optimizer is not None and model.built:
            model.optimizer.build(model.trainable_variables)

    def fit(self: Any, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`. Labels in an array are checked before the first step."""
        fit_model = self._keras("fit")
        given = inspect.signature(fit_model).bind(*args, **kwargs).arguments
        loss = self.loss if self.compiled else None
        output_shape = getattr(self, "output_shape", None)  # unknown until the model is built
        if isinstance(loss, MarginLoss) and isinstance(given.get("y"), np.ndarray) and output_shape:
            y = given["y"]
            y = np.unique(y) if y.shape[1:] in ((), (1,)) else y  # not a row for each sample
            loss.decode(y, output_shape[-1] if len(output_shape) > 1 else 1)
        if isinstance(given.get("callbacks"), list | tuple):
            given["callbacks"] = sorted(
                given["callbacks"], key=lambda c: not isinstance(c, CertificationCallback)
            )
        return fit_model(**given)

    def save(self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> None:
        """Keras's `save`. A failed write leaves an earlier `.keras` file whole."""
        self._write("save", ".keras", filepath, overwrite, *args, **kwargs)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Keras's `save_weights`. A failed write leaves an earlier `.weights.h5` file whole."""
        self._write("save_weights", ".weights.h5", filepath, overwrite, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        config = self._keras("get_config")()
        return {**config, "k_coef_lip": self.k_coef_lip, "metadata": self.metadata}

    def _write(
        self, method: str, suffix: str, path: Any, overwrite: bool, *args: Any, **kwargs: Any
    ) -> None:
        write = self._keras(method)
        name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
        one_local_file = name.endswith(suffix) and "://" not in name and not (args or kwargs)
        if not (one_local_file and overwrite):
            write(path, overwrite, *args, **kwargs)
            return
        with files.staged(path) as draft:
            write(str(draft))

    def _keras(self, method: str) -> Callable[..., Any]:
        return getattr(super(), method)


@serializable
class Sequential(_Container, keras.Sequential):
    """A `keras.Sequential` with `condense()`, `vanilla_export()` and a model-wide constant.

    Args:
        layers: the layers, which can also be added one at a time with `add`.
        name: the model's name.
        k_coef_lip: a factor on the model's output, which should then be logits.
        trainable: whether the weights are trained.
        metadata: JSON data to save with the model.

    >>> from deel_style_lip import layers, lipschitz_bound
    >>> model = Sequential([keras.Input((4,)), layers.SpectralDense(2)], k_coef_lip=3)
    >>> round(lipschitz_bound(model).value, 4)
    3.0
    """

    def __init__(
        self,
        layers: list[Any] | None = None,
        name: str | None = None,
        k_coef_lip: float = 1.0,
        *,
        trainable: bool = True,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(layers, trainable=trainable, name=name)
        self._configure(k_coef_lip, metadata)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Sequential":
        model = super().from_config(config, custom_objects)
        model._configure(config["k_coef_lip"], config["metadata"])
        return model


@serializable
class Model(_Container, keras.Model):
    """A functional `keras.Model(inputs, outputs)`, with the additions of `Sequential`."""

    def __init__(
        self,
        *args: Any,
        k_coef_lip: float = 1.0,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if len(args) + len({"inputs", "outputs"} & kwargs.keys()) != 2:
            raise TypeError(
                "deel_style_lip.Model takes `inputs` and `outputs`. A model with a `call` of its "
                "own cannot be bounded: write it with the functional API."
            )
        super().__init__(*args, **kwargs)
        self._configure(k_coef_lip, metadata)


def _by_sign(metric: Any) -> Any:
    return SignAccuracy(metric) if metric in ("accuracy", "acc") else metric
