"""The labelled splits of a source of data, and the choice among them."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from deel_style_lip.data import batches, labels
from deel_style_lip.data.statistics import Profile

WHOLE = "all"  # the name of the one split of a source that has none
MOST_SAMPLES = 2 * 10**7  # each keeps a label and a result in memory
MOST_VALUES_IN_A_SAMPLE = 2**26
_MOST_LABELS = 10**5
_ROLES = {
    "test": r"test(ing|set|data)?",
    "validation": r"(e?val|valid|validate|validation|evaluation|dev|holdout|held(out)?)(set|data)?",
    "train": r"train(ing|val)?(set|data)?",
}

Pair = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Labelled samples as they are stored. They are read anew in each pass, a batch at a time.

    Attributes:
        name: what its source calls it.
        where: its source and name, for messages.
        shape, dtype: those of all the inputs together.
        read: returns the batches of inputs and labels.
        notes: what reading does to the data, for the user to see.
        counts: the samples of each class, if they are known without a pass.
        has_classes: whether each label is one class, and not the target of another task.
    """

    name: str
    where: str
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Iterable[Pair]]
    notes: tuple[str, ...] = ()
    counts: Mapping[str, int] | None = None
    has_classes: bool = True

    def __post_init__(self) -> None:
        if self.dtype.kind not in "biuf":
            raise ValueError(
                f"{self.where}: the inputs must be numbers, but have dtype {self.dtype}."
            )
        if not self.shape or 0 in self.shape:
            raise ValueError(f"{self.where}: there are no samples.")
        if len(self) > MOST_SAMPLES or math.prod(self.shape[1:]) > MOST_VALUES_IN_A_SAMPLE:
            raise ValueError(
                f"{self.where}: data of shape {self.shape} is past the limit of {MOST_SAMPLES:,} "
                f"samples of {MOST_VALUES_IN_A_SAMPLE:,} values each. Use fewer or smaller ones."
            )

    def __len__(self) -> int:
        return self.shape[0]

    def batches(self) -> Iterator[Pair]:
        """The inputs and their labels. Classes are integers or text."""
        for x, y in self.read():
            targets = labels.as_classes(y, self.where) if self.has_classes else y
            yield x.reshape(len(x), *(self.shape[1:] or (1,))), targets

    @property
    def profile(self) -> Profile:
        return self._scan[0]

    @property
    def classes(self) -> Mapping[str, int]:
        """How many samples each class has, by its name."""
        return self.counts or self._scan[1]

    @functools.cached_property
    def _scan(self) -> tuple[Profile, dict[str, int]]:
        counts: collections.Counter[str] = collections.Counter()

        def inputs() -> Iterator[np.ndarray]:
            for x, y in self.batches():
                if x.dtype.kind == "f":
                    try:
                        batches.finite(x, x.dtype.name, counts.total())
                    except ValueError as error:
                        raise ValueError(f"{self.where}: {error}") from None
                found, sizes = np.unique(y if self.has_classes else [], return_counts=True)
                counts.update(dict(zip(map(str, found.tolist()), sizes.tolist(), strict=True)))
                if len(counts) > _MOST_LABELS:
                    raise ValueError(f"{self.where}: over {_MOST_LABELS:,} labels are no classes.")
                yield x

        return Profile.of(inputs(), self.shape), counts


@dataclasses.dataclass(frozen=True)
class Source:
    """A file, folder or data set, before any of its samples is read.

    Attributes:
        where: its name, for messages.
        labelled: the names of its splits that have labels.
        open: returns the splits of these names, with samples of one shape if it can.
        unlabelled: the names of the other splits.
        full_scale: the value of a white pixel, if the source says what it is.
        classes: the class names, if the source gives them an order.
        notes: what else it holds, for the user to see.
    """

    where: str
    labelled: tuple[str, ...]
    open: Callable[[list[str]], list[Split]]
    unlabelled: tuple[str, ...] = ()
    full_scale: float | None = None
    classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def to_score(self, asked: str | None = None) -> str:
        """The held-out split, or the only one. It is never the training split by a guess."""
        if held_out := self._held_out(asked):
            return held_out
        if len(self.labelled) > 1 or self.unlabelled:
            raise self._question("which holds the samples to score")
        return self.labelled[0]

    def to_train(self, asked: str | None = None) -> list[str]:
        """The training split, and then the held-out one if there is any."""
        if len(self.labelled) == 1 and asked is None and not self._held_out(None):
            return [*self.labelled]
        training = [name for name in self.labelled if role(name) == "train"]
        training = [name for name in training if name.lower() == "train"] or training
        if len(training) != 1:
            raise ValueError(
                f"{self.where}: expected one split to train on, such as `train`, but found "
                f"{', '.join(self.labelled)}."
            )
        if (held_out := self._held_out(asked)) is None:
            raise self._question(f"the one to test on, or {training[0]} to hold out a part of that")
        return list(dict.fromkeys([*training, held_out]))

    def skipped(self, read: list[str]) -> list[str]:
        """Notes on all that is not read."""
        others = [name for name in self.labelled if name not in read]
        others += [f"{name} (it has no labels)" for name in self.unlabelled]
        return [f"Skipped the split(s) {', '.join(others)}."] * bool(others) + [*self.notes]

    def _held_out(self, asked: str | None) -> str | None:
        if asked is not None:
            same = [name for name in self.labelled if name.lower() == asked.rstrip("/").lower()]
            if asked not in self.labelled and len(same) != 1:
                raise self._question(f"one of them, since no labelled split is called {asked!r}")
            return asked if asked in self.labelled else same[0]
        for wanted in ("test", "validation"):
            found = [name for name in self.labelled if role(name) == wanted]
            found = [name for name in found if name.lower() == wanted] or found
            if len(found) > 1:
                raise self._question("which holds the samples to score")
            if found:
                return found[0]
        return None

    def _question(self, what: str) -> ValueError:
        others = f", and {', '.join(self.unlabelled)} without labels" if self.unlabelled else ""
        return ValueError(
            f"{self.where} has the split(s) {', '.join(self.labelled)}{others}. "
            f"Name with --split {what}."
        )


def role(name: str) -> str | None:
    """`"train"`, `"test"` or `"validation"`, if a split's name says so.

    >>> [role(name) for name in ("seg_train", "TestSet", "val2017", "train+test", "valley")]
    ['train', 'test', 'validation', 'train', None]
    """
    words = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    found = [key for key, word in _ROLES.items() if any(re.fullmatch(word, w) for w in words)]
    return "train" if "train" in found or name == WHOLE else next(iter(found), None)


def held_out(classes: np.ndarray, share: float, seed: int = 0) -> np.ndarray:
    """Marks `share` of each class, given their numbers. Every class keeps a sample in the rest."""
    order = np.random.default_rng(seed).permutation(len(classes))
    held = np.zeros(len(classes), bool)
    by_class = order[np.argsort(classes[order], kind="stable")]
    for members in np.split(by_class, np.cumsum(np.bincount(classes))[:-1]):
        held[members[: min(math.ceil(share * len(members)), len(members) - 1)]] = True
    if not held.any():
        raise ValueError("No class has enough samples to hold one out. Add more data.")
    return held
