"""`Sequential` and `Model`: Keras's own, with safer defaults. They never modify their layers."""

import inspect
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from deel_style_lip.backend import internals, trainer_hooks
from deel_style_lip.callbacks import CertificationCallback
from deel_style_lip.core.holding import HoldsKernels
from deel_style_lip.core.layer import ScaledContainer, condense, scaled, serializable
from deel_style_lip.data import labels, pipelines
from deel_style_lip.data.schema import Schema
from deel_style_lip.data.sequences import Padding
from deel_style_lip.export import saved_model
from deel_style_lip.losses import RadiusLoss
from deel_style_lip.losses.base import LipschitzLoss, ours
from deel_style_lip.metrics import check_assumptions
from deel_style_lip.program import heads, stock_model
from deel_style_lip.training import thresholds
from deel_style_lip.user_io import arguments, files

_SAVED_MODEL = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "assets.extra"}
_METRICS = ("metrics", "weighted_metrics")


class _Container(ScaledContainer, trainer_hooks.AnyWorkers, HoldsKernels):
    """What the two share. It comes before the Keras class in the method order."""

    k_coef_lip = 1.0  # until Keras's constructor has run
    _metadata = "{}"

    def update_metadata(self, entries: dict[str, Any]) -> None:
        """Adds JSON data to `metadata`, in place of any under the same keys."""
        self._metadata = json.dumps({**self.metadata, **entries})

    def _configure(self, k_coef_lip: float, metadata: dict[str, Any] | None) -> None:
        self.k_coef_lip = arguments.positive_number("k_coef_lip", k_coef_lip)
        self._metadata = json.dumps(metadata or {})  # as text, which Keras does not track

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the JSON data that is saved with the model."""
        return json.loads(self._metadata)

    @property
    def outputs(self: Any) -> list[keras.KerasTensor]:
        """The symbolic outputs, after `k_coef_lip`. Keras itself reads those of the layers."""
        outputs = super().outputs  # type: ignore[misc]
        return outputs if internals.is_called_by_keras() else self._scaled(outputs)

    def condense(self: Any) -> None:
        """Overwrites each layer's free weights with the constrained ones."""
        condense(self)

    def vanilla_export(self) -> keras.Model:
        """See `deel_style_lip.vanilla_export`."""
        return stock_model.vanilla_export(self)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Keras's `export`, of the `vanilla_export`. For radii too, use `export_saved_model`.

        A failed write leaves an earlier local SavedModel, LiteRT or ONNX file whole.
        """
        plain, name = self.vanilla_export(), os.fspath(filepath)
        plain(plain.input)  # Keras writes no ONNX file of a model that was never called
        others = {entry.name for entry in Path(name).glob("*")} - _SAVED_MODEL
        if format not in ("tf_saved_model", "litert", "onnx") or "://" in name or others:
            plain.export(filepath, format, verbose, input_signature, **kwargs)
            return
        with files.staged(name) as draft, saved_model.os_errors():
            plain.export(str(draft), format, False, input_signature, **kwargs)
        if verbose is None or verbose:
            print(f"Saved artifact at '{name}'.")

    def compile(self: Any, *args: Any, **kwargs: Any) -> None:
        """Keras's `compile`. Under a loss of ours, metrics with a threshold decide as it does.

        `"accuracy"` becomes `SignAccuracy` under a binary loss, and metrics such as `"Recall"` and
        `"AUC"` are wrapped in `FromLogits`.

        Raises:
            ValueError: if a provable metric assumes a constant that the layers do not keep.
        """
        given = inspect.signature(self._keras("compile")).bind(*args, **kwargs).arguments
        for key in _METRICS:
            check_assumptions(self, given.get(key))
        self._compile(given)

    def compile_from_config(self: Any, config: dict[str, Any]) -> None:
        """Keras does not restore the optimizer of a model that overrides `compile`.

        The weights are not loaded yet, so the metrics' assumptions cannot be checked here.
        """
        self._compile(keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_variables)

    def compute_metrics(self: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """Keras's. What a loss of ours ignores gets a valid label here, and the weight 0."""
        if (ignored := thresholds.ignored_label(self.loss)) is not None:
            y, counted = labels.without_ignored(y, ignored)
            counted = keras.ops.reshape(counted, keras.ops.shape(y_pred)[:-1])
            if sample_weight is not None:
                counted *= keras.ops.cast(labels.by_pixel(sample_weight, y_pred), counted.dtype)
            sample_weight = counted
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def fit(self: Any, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`. Labels in an array are checked before the first step.

        In `class_weight`, 0 and −1 both name the negative class, however the labels spell it.
        """
        fit_model = self._keras("fit")
        given = inspect.signature(fit_model).bind(*args, **kwargs).arguments
        losses, y = keras.tree.flatten(self.loss if self.compiled else None), given.get("y")
        loss = losses[0] if len(losses) == 1 else None
        width, *others = thresholds.output_widths(self)
        if isinstance(loss, LipschitzLoss) and isinstance(y, np.ndarray) and width and not others:
            _check_labels(self, loss, y, width)
        if isinstance(loss, LipschitzLoss) and (weights := given.get("class_weight")):
            negative = weights.get(0, weights.get(-1, 1.0))
            given["class_weight"] = {-1: negative, 0: negative, **weights}
            if width == 1:
                given["x"] = pipelines.with_binary_labels(given.get("x"))
        if isinstance(given.get("callbacks"), list | tuple):
            given["callbacks"] = sorted(
                given["callbacks"], key=lambda c: not isinstance(c, CertificationCallback)
            )
        return fit_model(**given)

    def predict(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's `predict`. A recipe's model also takes a table, or unequal sequences."""
        if isinstance(x, pd.DataFrame) and (table := Schema.of_model(self)):
            x = table.encode(x)
        elif (padding := Padding.of_model(self)) and padding.is_needed(x):
            x = padding.padded(x)
        return super().predict(x, *args, **kwargs)

    def save(self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> None:
        """Keras's `save`. A failed write leaves an earlier `.keras` or `.h5` file whole."""
        self._write("save", (".keras", ".h5", ".hdf5"), filepath, overwrite, *args, **kwargs)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Keras's `save_weights`. A failed write leaves an earlier `.weights.h5` file whole."""
        self._write("save_weights", (".weights.h5",), filepath, overwrite, *args, **kwargs)

    def get_config(self: Any) -> dict[str, Any]:
        config = self._keras("get_config")()
        if internals.is_being_written_as_h5(self):
            self._check_nothing_is_lost("An .h5 file", "Save it as `.keras`")
            return config
        return {**config, "k_coef_lip": self.k_coef_lip, "metadata": self.metadata}

    def _check_nothing_is_lost(self: Any, route: str, remedy: str) -> None:
        """For the routes on which Keras builds one of its own classes in place of this one."""
        own = {"`k_coef_lip`": self.k_coef_lip != 1, "`metadata`": self.metadata}
        if lost := " and ".join(name for name, value in own.items() if value):
            raise ValueError(f"{route} would lose the {lost} of model {self.name!r}. {remedy}.")

    def _scaled(self, outputs: Any) -> Any:
        return keras.tree.map_structure(lambda y: scaled(y, self.k_coef_lip), outputs)

    def _compile(self: Any, given: dict[str, Any]) -> None:
        loss = given.get("loss")
        if thresholds.ignored_label(loss) is not None and given.get("metrics"):
            # Keras gives no weights to plain metrics, and ignored labels need the weight 0.
            parts = (given.pop(key, None) or [] for key in _METRICS)
            given["weighted_metrics"] = [
                metric for part in parts for metric in keras.tree.flatten(part)
            ]
        for key in given.keys() & _METRICS:
            given[key] = thresholds.adapted(self, loss, given[key])
        if any(isinstance(part, RadiusLoss) for part in ours(loss)):
            given["loss"] = keras.tree.map_structure(lambda part: self._bound(part, loss), loss)
        self._keras("compile")(**given)
        trainer_hooks.carry_variables(
            self, [variable for part in ours(loss) for variable in part.variables]
        )

    def _bound(self: Any, part: Any, loss: Any) -> Any:
        """A `RadiusLoss` that is for one output reads the class vectors of that output."""
        output = heads.output_of(self, loss, part) if isinstance(part, RadiusLoss) else None
        return part if output is None else part.for_model(self, output)

    def _write(
        self,
        method: str,
        suffixes: tuple[str, ...],
        path: Any,
        overwrite: bool,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        write = self._keras(method)
        name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
        one_local_file = name.endswith(suffixes) and "://" not in name and not (args or kwargs)
        if not (one_local_file and overwrite):
            write(path, overwrite, *args, **kwargs)
            return
        with files.staged(path) as draft:
            write(str(draft))

    def _keras(self, method: str) -> Callable[..., Any]:
        return getattr(super(), method)


def _check_labels(model: keras.Model, loss: LipschitzLoss, y: np.ndarray, width: int) -> None:
    """Decodes each different class number once. The labels of maps are checked as they come."""
    graph = internals.functional_of(model)
    if y.ndim > 2 or (graph is not None and graph.outputs[0].ndim > 2):
        return
    if y.shape[1:] in ((), (1,)):
        y = np.unique(y)
        y = y if loss.ignore_class is None else y[y != loss.ignore_class]
    loss.decode(y, width)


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

    @property
    def layers(self) -> list[keras.Layer]:
        """The layers, without the input and without `k_coef_lip`."""
        if internals.is_being_cloned(self):
            self._check_nothing_is_lost(
                "`keras.models.clone_model`",
                "Copy it with `type(model).from_config(model.get_config())`, or for a "
                "`clone_function` clone `keras.Model(model.inputs, model.outputs)`",
            )
        return super().layers

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Sequential":
        model = super().from_config(config, custom_objects)
        model._configure(config["k_coef_lip"], config["metadata"])
        first = config["layers"][0] if config["layers"] else {}
        if first.get("class_name") == "InputLayer" and not internals.is_called_by_keras():
            # Keras's loader builds it next. Left to its first call, it would refuse the batch size.
            model.build(first["config"]["batch_shape"])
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
        original = internals.cloned_original(args[1]) if len(args) == 2 else None
        if isinstance(original, Model):  # `clone_model` passes only the graph and the name
            k_coef_lip, metadata = original.k_coef_lip, original.metadata
        self._configure(k_coef_lip, metadata)

    @property
    def output(self) -> Any:
        """The symbolic output, after `k_coef_lip`."""
        return self._scaled(super().output)
