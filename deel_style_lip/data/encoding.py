"""How stored values and class names become a model's inputs and class numbers."""

import dataclasses
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from deel_style_lip.backend import Shape
from deel_style_lip.data.split import Dataset, Split

_KEY = "encoding"
_FORMAT = 1
_UNKNOWN_SCALE = "Say what to divide the values by: --divide-by 255 for [0, 1], or --divide-by 1."


@dataclasses.dataclass(frozen=True)
class Encoding:
    """It is saved with a model that the command trains, so that later data is read the same way.

    Attributes:
        classes: the name of each class, in the order of the model's outputs.
        divisor: the model takes the stored values divided by this.
        stored_as: what the stored values look like; see `_stored_as`.
    """

    classes: tuple[str, ...]
    divisor: float
    stored_as: str

    @classmethod
    def for_training(cls, data: Dataset, train: Split, divisor: float | None) -> "Encoding":
        """Scales 8-bit images to [0, 1], leaves other values alone, and refuses to guess."""
        stored_as = _stored_as(data, train)
        if divisor is None and stored_as == "maybe pixels":
            raise ValueError(f"{_describe(train)}, which may be 8-bit pixels. {_UNKNOWN_SCALE}")
        classes = data.classes or sorted(np.unique(train.names).tolist(), key=_natural)
        if len(classes) < 2:
            raise ValueError(
                f"Training needs two classes or more, but all labels are {classes[0]}."
            )
        default = (data.full_scale or 255.0) if stored_as.startswith("pixels") else 1.0
        return cls(tuple(classes), divisor or default, stored_as)

    @classmethod
    def for_model(
        cls,
        saved: "Encoding | None",
        outputs: int,
        data: Dataset,
        split: Split,
        divisor: float | None,
        classes: Sequence[str] | None = None,
    ) -> "Encoding":
        """The encoding under which a model reads new data: as told, as `saved`, or an error."""
        stored_as = _stored_as(data, split)
        if divisor is None:
            divisor = _known_divisor(saved, stored_as, split)
        classes = classes or (saved.classes if saved else data.classes or _numbered(split, outputs))
        if not len(classes) == len(set(classes)) == max(outputs, 2):
            raise ValueError(
                f"The model has {max(outputs, 2)} classes, so it needs that many different names, "
                f"but received {list(classes)}."
            )
        return cls(tuple(classes), divisor, stored_as)

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> "Encoding | None":
        if _KEY not in metadata:
            return None
        saved = metadata[_KEY]
        if saved["format"] != _FORMAT:
            raise ValueError("The model was saved by a newer deel_style_lip. Upgrade to read it.")
        return cls(tuple(saved["classes"]), saved["divisor"], saved["stored_as"])

    def to_metadata(self) -> dict[str, Any]:
        return {_KEY: {"format": _FORMAT, **dataclasses.asdict(self)}}

    def inputs(self, split: Split, shape: Shape | None = None) -> np.ndarray:
        """Scaled float32 inputs, with the channels of a model of this input `shape`."""
        x = _shaped(split.x, shape) if shape else split.x
        return np.divide(x, self.divisor, dtype=np.float32, casting="unsafe")

    def labels(self, split: Split) -> np.ndarray:
        names, inverse = np.unique(split.names, return_inverse=True)
        # macOS spells an accent in a folder's name apart from its letter.
        numbers = {unicodedata.normalize("NFC", name): i for i, name in enumerate(self.classes)}
        numbers |= {name: i for i, name in enumerate(self.classes)}
        found = [n if n in numbers else unicodedata.normalize("NFC", n) for n in names.tolist()]
        if unknown := [name for name in found if name not in numbers]:
            raise ValueError(
                f"The model does not know the labels {unknown[:5]}. {self.class_order}"
            )
        return np.array([numbers[name] for name in found])[inverse]

    @property
    def class_order(self) -> str:
        """A sentence that says which output is which class."""
        more = f" and {len(self.classes) - 20} more" if len(self.classes) > 20 else ""
        return f"The classes, numbered from 0, are {list(self.classes[:20])}{more}."

    @property
    def units(self) -> str:
        """A sentence that says what the model takes, and so what a radius means."""
        values = "the values as stored"
        if self.divisor != 1:
            values = f"the stored values divided by {self.divisor:g}"
        if self.stored_as == f"pixels up to {self.divisor:g}":
            values = f"pixels in [0, 1] ({values})"
        return f"The model takes {values}. Radii are L2 distances in those units."


def class_names(classes: Sequence[Any] | None, count: int) -> list[str]:
    """A user's names for this many classes, as text. By default they are numbers."""
    names = [str(name) for name in (range(count) if classes is None else classes)]
    if len(names) != count:
        raise ValueError(f"The model has {count} classes, but `classes` names {len(names)}.")
    return names


def _shaped(x: np.ndarray, shape: Shape) -> np.ndarray:
    """Flattens the samples, or changes how grey images hold their one channel, to suit a model."""
    found, wanted = x.shape[1:], tuple(shape[1:])
    if len(wanted) == 1 and x.ndim > 2 and x[0].size == wanted[0]:
        return x.reshape(len(x), -1)
    if len(found) < 2 or found == wanted:
        return x
    sizes = found[:2]
    if found[2:] == (3,) and wanted in (sizes, (*sizes, 1)):
        if (coloured := (x != x[..., :1]).any(axis=(1, 2, 3))).any():
            raise ValueError(
                f"The model takes grey images, but {coloured.sum()} of these {len(x)} are in "
                "colour. Convert them as its training data was."
            )
        return x[..., 0].reshape(-1, *wanted)
    if found[2:] in ((), (1,)) and wanted == (*sizes, 3):
        return x.reshape(-1, *sizes, 1).repeat(3, axis=-1)
    if [n for n in found if n != 1] == [n for n in wanted if n != 1]:
        return x.reshape(-1, *wanted)
    return x


def _stored_as(data: Dataset, split: Split) -> str:
    """`pixels up to <white>`, `maybe pixels`, `unit range` or `numbers`."""
    x = split.x
    low, high = x.min(), x.max()
    if data.full_scale or (x.dtype == np.uint8 and x.ndim > 2 and high > 1):
        return f"pixels up to {data.full_scale or 255:g}"
    if low < 0 or high > 255:
        return "numbers"
    if high <= 1:
        return "unit range"
    whole = x.dtype.kind != "f" or bool((x[:1000] == np.round(x[:1000])).all())
    if x.ndim > 2:
        return "maybe pixels" if whole or high > 127 else "numbers"
    flattened = x.dtype == np.uint8 or (whole and high == 255 and x.shape[1] >= 64)
    return "maybe pixels" if flattened else "numbers"


def _known_divisor(saved: Encoding | None, stored_as: str, split: Split) -> float:
    if saved is None:
        if "pixels" not in stored_as:
            return 1.0
        raise ValueError(
            f"{_describe(split)}, and the model does not record the range that it takes. "
            + _UNKNOWN_SCALE
        )
    if stored_as == saved.stored_as:
        return saved.divisor
    if saved.divisor == 1 and not any("pixels" in kind for kind in (stored_as, saved.stored_as)):
        return 1.0
    if saved.stored_as == f"pixels up to {saved.divisor:g}" and stored_as == "unit range":
        return 1.0
    raise ValueError(
        f"{_describe(split)}, unlike the data that the model was trained on. {saved.units} "
        + _UNKNOWN_SCALE
    )


def _numbered(split: Split, outputs: int) -> tuple[str, ...]:
    """The classes of a model that does not record them: the labels must then be its numbers."""
    if not all(name.removeprefix("-").isdecimal() for name in np.unique(split.names)):
        raise ValueError(
            "The labels are names, and the model does not record which output is which. "
            "List them in order with --classes."
        )
    if outputs == 1:
        return ("-1" if "-1" in split.names else "0", "1")
    return tuple(map(str, range(outputs)))


def _describe(split: Split) -> str:
    return f"The data is {split.x.dtype} from {split.x.min():g} to {split.x.max():g}"


def _natural(name: str) -> tuple[int, int, str]:
    """Numbers in their order, so that class 10 comes after class 9; then names."""
    return (0, int(name), name) if name.removeprefix("-").isdecimal() else (1, 0, name)
