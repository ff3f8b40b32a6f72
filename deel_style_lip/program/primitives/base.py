"""What every primitive offers: its function, its constant and its rounding error."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.layer import Gain

SQUARED, CUBED = 1e18, 1e12  # the `largest` of a primitive that takes these powers


class NoBound(Exception):
    """Why a call or a primitive has no proven constant."""


@dataclasses.dataclass(frozen=True)
class Rounding:
    """How far a computed output ŷ can be from the exact one, for the same input x, in any runtime.

    The distance is at most γ·(`of_input`·‖x‖ + `of_output`·‖ŷ‖ + `absolute`·√entries of ŷ), where
    γ = nu/(1 − nu) for n roundings of unit u. No partial result is larger than that over u, which
    is how overflow is ruled out.

    Attributes:
        count: n, or the part of it that does not depend on the input's size.
        axes: n grows by the number of input entries along these axes, or by all of them for `None`.
        per_entry: what each of those entries adds to n.
        largest: the size of a partial result at which it fails, if that is below the dtype's.
        single: whether some runtime rounds to float32 here, even on float64 values.
        largest_error: that of its input, at which it fails.
    """

    count: float
    of_input: float = 0.0
    of_output: float = 0.0
    absolute: float = 0.0
    axes: tuple[int, ...] | None = ()
    largest: float = math.inf
    single: bool = False
    largest_error: float = math.inf
    per_entry: float = 1


class Primitive(abc.ABC):
    """An immutable function of each sample on its own. Its arrays are copies of the weights."""

    broadcasts: bool = False  # whether its output may repeat an input, as NumPy's addition does
    hidden_outputs: int = 0  # last ones that are not the layer's. `of_output` is then of them alone

    @abc.abstractmethod
    def apply(self, *inputs: Tensor) -> Any:
        """The function, in `keras.ops`: one tensor, or a list of them."""

    @abc.abstractmethod
    def gain(self, shape: Shape) -> Gain:
        """A proven constant at this shape of its first input, before any broadcasting."""

    @abc.abstractmethod
    def rounding(self, shape: Shape) -> Rounding | None:
        """Its error at this shape of its first input, or `None` if it is exact."""

    def stock(self, name: str) -> Callable[..., Any]:
        """The function for symbolic tensors, with any kernel in a Keras layer of this name."""
        return self.apply

    def outputs(self, inputs: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        """The shapes and dtypes that it produces."""
        return keras.tree.flatten(self.apply(*inputs))


def chained(functions: Iterable[Callable[..., Any]], inputs: Any) -> Tensor:
    """Applies the functions in turn. The first may take a list of tensors."""
    return functools.reduce(lambda x, f: f(*keras.tree.flatten(x)), functions, inputs)


def like(constant: Any, x: Tensor) -> Any:
    """An array in the dtype of `x`. Numbers and tensors stay as they are."""
    is_array = isinstance(constant, np.ndarray | np.generic)
    return np.asarray(constant, backend.dtype_of(x)) if is_array else constant


def array(constant: Any) -> np.ndarray:
    """A float64 copy."""
    return np.array(constant, dtype=np.float64)


def largest(constant: Any) -> float:
    return float(np.abs(constant).max())


def root_mean_square(constant: Any) -> float:
    return 0.0 if constant is None else float(np.sqrt(np.mean(array(constant) ** 2)))
