"""The `train` command. Its keywords are the options of `main`."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import deel_style_lip as lip
from deel_style_lip import recipes
from deel_style_lip.data import Encoding, Split, labels, layouts, sources, units
from deel_style_lip.data.csv_files import CsvFile
from deel_style_lip.data.encoding import order_of
from deel_style_lip.data.record import TrainingData
from deel_style_lip.data.rows import Rows, Spool
from deel_style_lip.data.schema import shortened
from deel_style_lip.export import saved_model
from deel_style_lip.recipes import tables
from deel_style_lip.recipes.examples import Examples, check_class_count
from deel_style_lip.training import resuming
from deel_style_lip.user_io import files
from deel_style_lip_cli import loading, printing

_TEST_SHARE = 0.2
_COUNTED = {
    "classes": "classes",
    "pixels": "classes",
    "labels": "labels",
    "regression": "output(s)",
}

# What the model records, what to train and to test on, and the name of the test samples.
_Data = tuple[dict[str, Any], Examples, Examples, str]


def run(
    data: str,
    split: str | None,
    target: list[str] | None,
    categorical: list[str],
    drop: list[str],
    tolerance: Any,
    norm: str | None,
    ignore_class: int | None,
    epsilon: float | None,
    recipe: str,
    out: Path,
    epochs: int | None,
    image_size: list[int] | None,
    divide_by: float | None,
    task: str | None,
    seed: int,
    overwrite: bool,
) -> None:
    model_path, served, plot = out / "model.keras", out / "saved_model", out / "certified.png"
    with files.owned(out):
        # The backup of a finished run outlives its last write, so these files are that run's own.
        overwrite = overwrite or resuming.is_finished(out)
        files.check_free(model_path, overwrite)
        files.check_free(plot, overwrite)
        saved_model.check_destination(served, overwrite=overwrite)

        if loading.is_table(
            data,
            target,
            split=split,
            image_size=image_size,
            divide_by=divide_by,
            ignore_class=ignore_class is not None,
        ):
            metadata, fitted, test, subject = _read_table(data, target, task, categorical, drop)
        elif categorical or drop:
            raise ValueError(f"{data}: --categorical and --drop name the columns of a .csv file.")
        else:
            metadata, fitted, test, subject = _read(
                data, split, image_size, divide_by, task, ignore_class, out
            )
        norm = norm or "l2"
        tolerance, radius = recipes.training.region(fitted, tolerance, epsilon, norm)
        print(units.described(Encoding.from_metadata(metadata), fitted.table, tolerance, norm))
        start = time.monotonic()

        def progress(done: int, total: int, found: Any) -> None:
            print(
                f"epoch {done:>{len(str(total))}}/{total}  {time.monotonic() - start:4.0f} s  "
                f"validation: {printing.progress(found, radius)}",
                flush=True,
            )

        model = recipes.train(
            fitted,
            None,
            radius,
            recipe,
            tolerance=tolerance,
            norm=norm,
            epochs=epochs,
            backup_dir=out,
            keep_backup=True,
            progress=progress,
            metadata={**metadata, "epsilon": radius},
            seed=seed % 2**32,
            verbose=False,
        ).model
        if recipe == "verified":
            found = lip.verify(model, test.x, test.given_labels, [radius])
        else:
            found = lip.certify(model, test.x, test.given_labels)
        printing.figures(found, [radius], subject)
        model.save(model_path)
        lip.export_saved_model(
            model, served, overwrite=overwrite, samples=None if fitted.table else fitted.x
        )
        found.plot(plot)
        for path in (model_path, served, plot, out / resuming.BACKUP):
            files.remove_drafts(path)
        print(f"Wrote {model_path}, {served} and {plot}", flush=True)
        (out / resuming.BACKUP).unlink()


def _read_table(
    data: str, target: list[str] | None, task: str | None, categorical: list[str], drop: list[str]
) -> _Data:
    file = CsvFile.open(data)
    if not target:
        raise ValueError(
            f"{data}: name the column to predict with --target. It has {shortened(file.names)}."
        )
    frame = pd.concat(printing.counting(file.parts(), len, "rows"))
    whole, notes = tables.examples_of(
        frame, target if len(target) > 1 else target[0], task, categorical, drop
    )
    fitted, test = whole.hold_out(_TEST_SHARE)
    assert whole.table is not None
    print(
        *notes,
        f"{data}: the task is {whole.task}; {len(fitted.x)} rows to train and validate on, and "
        f"{len(test.x)} to test on, with {len(whole.table.columns)} columns.",
        order_of(whole.names or [], whole.task),
        sep="\n",
        flush=True,
    )
    return (
        TrainingData.of(whole.x).to_metadata(),
        fitted,
        test,
        "test rows, a held-out fifth of the data",
    )


def _read(
    data: str,
    asked: str | None,
    image_size: list[int] | None,
    divide_by: float | None,
    task: str | None,
    ignore_class: int | None,
    out: Path,
) -> _Data:
    source = sources.find(data, image_size=(image_size[0], image_size[1]) if image_size else None)
    train, *held_out = printing.opened(source, source.to_train(asked), task or "classes")
    encoding = Encoding.for_training(source, train, divide_by)
    if not (task or source.classes or train.counts) and all(map(labels.is_number, train.classes)):
        values, counts = np.array(list(train.classes), int), np.array([*train.classes.values()])
        labels.check_not_a_quantity(values, counts, "pass --task classes")

    if train.has_classes:
        check_class_count(len(encoding.classes))
    x, y = _arrays(train, encoding, train.shape[1:], out)
    fitted = Examples.of(x, y, len(encoding.classes) or None, None, task or "classes", ignore_class)
    record, shape = TrainingData.of(fitted.x), fitted.x.shape[1:]
    metadata = {**encoding.to_metadata(), **record.to_metadata()}
    if held_out:
        its_own = Encoding.for_model(metadata, fitted.classes, source, held_out[0], divide_by)
        if not (source.full_scale or record.is_like(held_out[0].profile.divided(its_own.divisor))):
            raise ValueError(
                f"{data}: the splits {train.name} and {held_out[0].name} are stored at different "
                "scales, which one --divide-by cannot undo. Save them alike."
            )
        x, y = _arrays(held_out[0], its_own, shape, out)
        if x.shape[1:] != shape:
            raise ValueError(f"{data}: training samples are {shape}, test ones {x.shape[1:]}.")
        test, subject = fitted.like(x, y, None), printing.name_of(held_out[0])
    else:
        fitted, test = fitted.hold_out(_TEST_SHARE)
        subject = "test samples, a held-out fifth of the data"
    print(
        f"{data}: {fitted.classes} {_COUNTED[fitted.task]}; {len(fitted.x)} "
        f"{printing.name_of(train)} to train and validate on, and {len(test.x)} to test on, of "
        f"shape {shape}.",
        *[order_of(encoding.classes)] * train.has_classes,
        sep="\n",
        flush=True,
    )
    return metadata, fitted, test, subject


def _arrays(
    split: Split, encoding: Encoding, shape: tuple[int, ...], out: Path
) -> tuple[Rows, np.ndarray]:
    """Decodes each sample once, and keeps it in its stored dtype."""
    found = []

    def inputs() -> Iterator[np.ndarray]:
        for x, y in printing.with_progress(split):
            found.append(encoding.labels(y))
            yield layouts.shaped(x, shape)

    rows = Rows.of(Spool(inputs(), out, len(split)), encoding.divisor)
    return rows, np.concatenate(found)
