"""The lines that several commands print."""

import time
from collections.abc import Iterator
from typing import Any

import deel_style_lip as lip
from deel_style_lip.certificates.certification import lower_median
from deel_style_lip.data import Encoding, Source, Split
from deel_style_lip.data.split import WHOLE, Pair
from deel_style_lip.user_io.formatting import downward, percent

_SECONDS_BETWEEN_LINES = 5


def opened(source: Source, names: list[str]) -> list[Split]:
    """Opens these splits, and says what is skipped or changed."""
    for note in source.skipped(names):
        print(note, flush=True)
    splits = source.open(names)
    for split in splits:
        for note in split.notes:
            print(note, flush=True)
    return splits


def with_progress(split: Split) -> Iterator[Pair]:
    """The split's batches. If reading them takes long, a line now and then says how far it is."""
    done, last = 0, time.monotonic()
    for x, y in split.batches():
        yield x, y
        done += len(x)
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            print(f"Read {done} of {len(split)} {name_of(split)}", flush=True)
            last = time.monotonic()


def name_of(split: Split) -> str:
    return "samples" if split.name == WHOLE else f"samples of the split {split.name!r}"


def figures(found: lip.Certificate | lip.Verification, epsilons: list[float], subject: str) -> None:
    certificate = found.certificate if isinstance(found, lip.Verification) else found
    print(f"On {len(certificate.radii)} {subject}:")
    print(f"  clean accuracy: {percent(certificate.accuracy)}")
    for epsilon in epsilons:
        print(
            f"  certified accuracy at radius {epsilon:g}: "
            f"{percent(certificate.certified_accuracy(epsilon))}"
        )
        if isinstance(found, lip.Verification):
            print(
                f"  verified accuracy at radius {epsilon:g}: "
                f"{percent(found.at(epsilon).verified_accuracy)} "
                f"(attacks leave {percent(found.at(epsilon).accuracy_ceiling, up=True)})"
            )
    print(f"  median radius: {downward(certificate.median_radius)}")
    if isinstance(found, lip.Verification) and not epsilons:
        print(f"  median verified radius: {downward(lower_median(found.radii))}")


def units(metadata: dict[str, Any]) -> str:
    saved = Encoding.from_metadata(metadata)
    unknown = "The model does not record how its input is scaled. Radii are in that input's units."
    return saved.units if saved else unknown
