"""How stored values and class names become a model's inputs and class numbers."""

import dataclasses
import functools
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from deel_style_lip.data import labels, record
from deel_style_lip.data.record import TrainingData
from deel_style_lip.data.split import Source, Split

_KEY = "encoding"
_FORMAT = 1
_UNKNOWN_SCALE = "Say what to divide the values by: --divide-by 255 for [0, 1], or --divide-by 1."


@dataclasses.dataclass(frozen=True)
class Encoding:
    """It is saved with a model that the command trains, so that later data is read the same way.

    Attributes:
        classes: the name of each class, in the order of the model's outputs. Other tasks have none.
        divisor: the model takes the stored values divided by this.
        stored_as: what the stored values look like; see `_stored_as`.
    """

    classes: tuple[str, ...]
    divisor: float
    stored_as: str

    @classmethod
    def for_training(cls, source: Source, train: Split, divisor: float | None) -> "Encoding":
        """Scales 8-bit images to [0, 1], leaves other values alone, and refuses to guess."""
        stored_as = _stored_as(source, train)
        if divisor is None and stored_as == "maybe pixels":
            raise ValueError(
                f"{_describe(source, train)}, which may be 8-bit pixels. {_UNKNOWN_SCALE}"
            )
        classes = source.classes or sorted(train.classes, key=labels.natural_order)
        if train.has_classes and len(classes) < 2:
            raise ValueError(
                f"Training needs two classes or more, but all labels are {classes[0]}."
            )
        default = (source.full_scale or 255.0) if stored_as.startswith("pixels") else 1.0
        return cls(tuple(classes) if train.has_classes else (), divisor or default, stored_as)

    @classmethod
    def for_model(
        cls,
        metadata: dict[str, Any],
        outputs: int,
        source: Source,
        split: Split,
        divisor: float | None,
        classes: Sequence[str] | None = None,
    ) -> "Encoding":
        """The encoding under which a model reads new data: as told, as it records, or an error."""
        saved, stored_as = cls.from_metadata(metadata), _stored_as(source, split)
        if divisor is None:
            divisor = _known_divisor(saved, TrainingData.from_metadata(metadata), source, split)
        if not split.has_classes:
            return cls((), divisor, stored_as)
        # Release 0.4 could record numbers for the classes of a data set that names them.
        if (
            saved
            and saved.classes
            and not classes
            and not (source.classes and saved.classes == _numbers(outputs))
        ):
            classes = saved.classes
        classes = classes or source.classes or _numbered(split, outputs)
        if not len(classes) == len(set(classes)) == max(outputs, 2):
            raise ValueError(
                f"The model has {max(outputs, 2)} classes, so it needs that many different names, "
                f"but received {list(classes)}."
            )
        encoding = cls(tuple(classes), divisor, stored_as)
        encoding.labels(np.array(list(split.classes)))  # an unknown label is found before the work
        return encoding

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> "Encoding | None":
        saved = record.read_entry(metadata, _KEY, _FORMAT)
        return saved and cls(tuple(saved["classes"]), saved["divisor"], saved["stored_as"])

    def to_metadata(self) -> dict[str, Any]:
        return {_KEY: {"format": _FORMAT, **dataclasses.asdict(self)}}

    def labels(self, stored: np.ndarray) -> np.ndarray:
        """The class number of each stored label. The targets of other tasks stay as they are."""
        if not self.classes:
            return stored
        values, inverse = np.unique(stored, return_inverse=True)
        names = map(str, values.tolist())
        found = [n if n in self._numbers else unicodedata.normalize("NFC", n) for n in names]
        if unknown := [name for name in found if name not in self._numbers]:
            raise ValueError(
                f"The model does not know the labels {unknown[:5]}. {order_of(self.classes)}"
            )
        return np.array([self._numbers[name] for name in found], np.int32)[inverse]

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        # macOS spells an accent in a folder's name apart from its letter.
        numbers = {unicodedata.normalize("NFC", name): i for i, name in enumerate(self.classes)}
        return numbers | {name: i for i, name in enumerate(self.classes)}

    @property
    def takes(self) -> str:
        """A sentence that says what the model takes."""
        values = "the values as stored"
        if self.divisor != 1:
            values = f"the stored values divided by {self.divisor:g}"
        if self.stored_as == f"pixels up to {self.divisor:g}":
            values = f"pixels in [0, 1] ({values})"
        return f"The model takes {values}."


def order_of(names: Sequence[str], task: str | None = None) -> str:
    """A sentence that says which output is which class."""
    kind = {"labels": "labels", "regression": "outputs"}.get(task or "", "classes")
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return f"The {kind}, numbered from 0, are {list(names[:20])}{more}."


def class_names(classes: Sequence[Any] | None, count: int) -> list[str]:
    """A user's names for this many classes, as text. By default they are numbers."""
    names = [str(name) for name in (range(count) if classes is None else classes)]
    if len(names) != count:
        raise ValueError(f"The model has {count} classes, but `classes` names {len(names)}.")
    if len(set(names)) < count:
        raise ValueError(f"Each class needs a name of its own, but `classes` is {names[:20]}.")
    return names


def _stored_as(source: Source, split: Split) -> str:
    """`pixels up to <white>`, `maybe pixels`, `unit range` or `numbers`."""
    if source.full_scale:
        return f"pixels up to {source.full_scale:g}"
    low, high, is_map = split.profile.low, split.profile.high, len(split.shape) > 2
    if split.dtype == np.uint8 and is_map and high > 1:
        return "pixels up to 255"
    if low < 0 or high > 255:
        return "numbers"
    if high <= 1:
        return "unit range"
    whole = bool((split.profile.drawn % 1 == 0).all())
    if is_map:
        return "maybe pixels" if whole or high > 127 else "numbers"
    flattened = split.dtype == np.uint8 or (whole and high == 255 and split.shape[-1] >= 64)
    return "maybe pixels" if flattened else "numbers"


def _known_divisor(
    saved: Encoding | None, trained_on: TrainingData | None, source: Source, split: Split
) -> float:
    stored_as = _stored_as(source, split)
    if saved and stored_as == saved.stored_as and source.full_scale:
        return saved.divisor
    if not (saved or trained_on):
        if "pixels" not in stored_as and not _may_be_other_pixels(split):
            return 1.0
        raise ValueError(
            f"{_describe(source, split)}, and the model does not record the range that it takes. "
            + _UNKNOWN_SCALE
        )
    if saved is None:
        divisor = None if source.full_scale else 1.0
    else:
        divisor, trained_on = (
            _implied_divisor(saved, stored_as),
            trained_on or _implied_range(saved),
        )
    if divisor and (trained_on is None or trained_on.is_like(split.profile.divided(divisor))):
        return divisor
    took = f" It took inputs from {trained_on.low:g} to {trained_on.high:g}." if trained_on else ""
    raise ValueError(
        f"{_describe(source, split)}, unlike the data that the model was trained on.{took} "
        f"{saved.takes + ' ' if saved else ''}{_UNKNOWN_SCALE}"
    )


def _implied_divisor(saved: Encoding, stored_as: str) -> float | None:
    if stored_as == saved.stored_as:
        return saved.divisor
    if saved.stored_as == f"pixels up to {saved.divisor:g}" and stored_as == "unit range":
        return 1.0
    no_pixels = "pixels" not in stored_as + saved.stored_as
    return 1.0 if saved.divisor == 1 and no_pixels else None


def _implied_range(saved: Encoding) -> TrainingData | None:
    """For a model of release 0.4, which records only how its data was stored."""
    if saved.stored_as == "numbers":
        return None
    white = {"unit range": "1", "maybe pixels": "255"}.get(saved.stored_as, saved.stored_as)
    return TrainingData(0, float(white.split()[-1]) / saved.divisor)


def _may_be_other_pixels(split: Split) -> bool:
    """Images of 16 bits, or of 8 after a filter or noise."""
    low, high = split.profile.low, split.profile.high
    return (
        len(split.shape) > 2 and high > 127 and (split.dtype.kind == "u" or -128 < low < high < 512)
    )


def _numbers(outputs: int) -> tuple[str, ...]:
    return tuple(map(str, range(outputs)))


def _numbered(split: Split, outputs: int) -> tuple[str, ...]:
    """The classes of a model that does not record them: the labels must then be its numbers."""
    if not all(map(labels.is_number, split.classes)):
        raise ValueError(
            "The labels are names, and the model does not record which output is which. "
            "List them in order with --classes."
        )
    return ("-1" if "-1" in split.classes else "0", "1") if outputs == 1 else _numbers(outputs)


def _describe(source: Source, split: Split) -> str:
    if source.full_scale:
        return f"The data is pixels from 0 to {source.full_scale:g}"
    return f"The data is {split.dtype} from {split.profile.low:g} to {split.profile.high:g}"
