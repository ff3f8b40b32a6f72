"""The lines that several commands print."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

import deel_style_lip as lip
from deel_style_lip.certificates.result import lower_median
from deel_style_lip.data import Encoding, Source, Split, record
from deel_style_lip.data.split import WHOLE, Pair
from deel_style_lip.data.task import Settings
from deel_style_lip.data.units import described
from deel_style_lip.user_io.formatting import downward, percent, upward

_SECONDS_BETWEEN_LINES = 5


def opened(source: Source, names: list[str], task: str = "classes") -> list[Split]:
    """Opens these splits, and says what is skipped or changed."""
    for note in source.skipped(names):
        print(note, flush=True)
    splits = source.open(names)
    if task != "classes":
        if source.classes or any(split.counts for split in splits):
            raise ValueError(f"{source.where}: its labels are classes, but the task is {task}.")
        splits = [dataclasses.replace(split, has_classes=False) for split in splits]
    for split in splits:
        for note in split.notes:
            print(note, flush=True)
    return splits


def with_progress(split: Split) -> Iterator[Pair]:
    """The split's batches; see `counting`."""
    return counting(split.batches(), lambda pair: len(pair[0]), f"of {len(split)} {name_of(split)}")


def counting[T](parts: Iterable[T], size: Callable[[T], int], subject: str) -> Iterator[T]:
    """Passes the parts on. If reading them takes long, a line now and then says how far it is."""
    done, last = 0, time.monotonic()
    for part in parts:
        yield part
        done += size(part)
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            print(f"Read {done} {subject}", flush=True)
            last = time.monotonic()


def name_of(split: Split) -> str:
    return "samples" if split.name == WHOLE else f"samples of the split {split.name!r}"


def figures(found: Any, epsilons: list[float], subject: str) -> None:
    """Prints those of a certificate or of a verification."""
    certificate = getattr(found, "certificate", found)
    lines = _errors if certificate.task == "regression" else _accuracies
    print(f"On {len(certificate.predictions)} {subject}:")
    for line in lines(certificate, None if found is certificate else found, epsilons):
        print(f"  {line}")


def progress(found: Any, epsilon: float) -> str:
    """A few words on the validation data."""
    if found.task == "regression":
        clean, certified = (
            upward(e, 4) for e in (found.mean_error, found.certified_error(epsilon))
        )
        return f"mean error {clean}, {certified} certified"
    return (
        f"{percent(found.accuracy):>7} right, {percent(found.certified_accuracy(epsilon)):>7} "
        "certified"
    )


def units(model: keras.Model) -> str:
    """What the model takes, and what its radii count in."""
    settings, encoding = Settings.of_model(model), Encoding.from_metadata(record.metadata_of(model))
    tolerance = None if settings.tolerance is None else np.array(settings.tolerance)
    return described(encoding, lip.Schema.of_model(model), tolerance, settings.norm or "l2")


def _accuracies(
    certificate: lip.Certificate, verified: Any, epsilons: list[float]
) -> Iterator[str]:
    kind = {"classes": "accuracy", "labels": "label accuracy", "pixels": "pixel accuracy"}[
        certificate.task
    ]
    is_labelled = certificate.labels is not None and certificate.counted().any()
    if is_labelled:
        if certificate.task == "classes" and (missing := (~certificate.counted()).sum()):
            yield f"without a label, and so in no accuracy: {missing}"
        yield f"clean {kind}: {percent(certificate.accuracy)}"
    for epsilon in epsilons:
        where = f"at radius {epsilon:g}"
        if not is_labelled:
            proven = (verified or certificate).radii > np.float64(epsilon)
            yield f"predictions that hold {where}: {percent(proven.mean())}"
            continue
        yield f"certified {kind} {where}: {percent(certificate.certified_accuracy(epsilon))}"
        if verified:
            found = verified.at(epsilon)
            ceiling = percent(found.accuracy_ceiling, up=True)
            each = ", each pixel on its own" if certificate.task == "pixels" else ""
            yield (
                f"verified {kind} {where}{each}: {percent(found.verified_accuracy)} (attacks leave "
                f"{ceiling})"
            )
    yield f"median radius: {downward(certificate.median_radius)}"
    if verified and not epsilons:
        yield f"median verified radius: {downward(lower_median(verified.radii))}"


def _errors(certificate: Any, verified: Any, epsilons: list[float]) -> Iterator[str]:
    has_targets = certificate.targets is not None and not np.isnan(certificate.targets).all()
    if has_targets:
        yield (
            f"mean absolute error: {upward(certificate.mean_error, 4)} (R² "
            f"{downward(certificate.r2)})"
        )
    for epsilon in epsilons:
        lower, upper = certificate.interval(epsilon)
        yield f"intervals at radius {epsilon:g}: ±{upward(np.max(upper - lower) / 2, 4)} at most"
        if has_targets:
            error, r2 = certificate.certified_error(epsilon), certificate.certified_r2(epsilon)
            yield f"certified error at radius {epsilon:g}: {upward(error, 4)} (R² {downward(r2)})"
    if verified and has_targets:
        error, reached = upward(verified.verified_error(), 4), downward(verified.attacked_error())
        yield f"verified error at radius {verified.epsilon:g}: {error} (attacks reach {reached})"
