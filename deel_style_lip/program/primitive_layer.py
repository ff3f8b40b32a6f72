"""The base of this package's own layers, which say only which primitives they are."""

import abc
import math
from collections.abc import Callable
from typing import Any

import keras

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.core.layer import Gain, LipschitzLayer
from deel_style_lip.program.primitives.base import Primitive, chained
from deel_style_lip.program.walk import Call


class PrimitiveLayer(LipschitzLayer):
    """A `LipschitzLayer` whose `gain` and `frozen` follow from its `primitives`."""

    @abc.abstractmethod
    def primitives(self, input_shape: Any) -> list[Primitive]:
        """What `forward` applies in turn, on copies of the present weights."""

    def primitives_of(self, call: Call) -> list[Primitive]:
        """Those of one call. A layer that takes further arguments overrides this."""
        shapes = [x.shape for x in call.inputs]
        return self.primitives(shapes if len(shapes) > 1 else shapes[0])

    def gain(self, input_shape: Any) -> Gain:
        shape: Any = input_shape[0] if isinstance(input_shape[0], tuple | list) else input_shape
        gains = [primitive.gain(shape) for primitive in self.primitives(input_shape)] or [Gain(1.0)]
        return Gain(math.prod(gain.constant for gain in gains), weights=gains[0].weights)

    def frozen(self) -> Callable[[Tensor], Tensor]:
        if not self.built and self.has_kernel:
            raise ValueError(f"Layer {self.name!r} has no weights yet. Call it on an input first.")
        held = self.primitives(self.get_build_config()["input_shape"]) if self.weights else None

        def function(x: Tensor) -> Tensor:
            with backend.eagerly():
                primitives = held or self.primitives(tuple(x.shape))
            symbolic = keras.backend.is_keras_tensor(keras.tree.flatten(x)[0])
            y = chained([p.stock(self.name) if symbolic else p.apply for p in primitives], x)
            return y[0] if isinstance(y, list) else y

        return function
