"""The `train` command. Its keywords are the options of `main`."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import deel_style_lip as lip
from deel_style_lip import recipes
from deel_style_lip.data import Encoding, Split, labels, layouts, sources
from deel_style_lip.data.record import TrainingData
from deel_style_lip.data.rows import Rows, Spool
from deel_style_lip.export import saved_model
from deel_style_lip.recipes.examples import Examples, check_class_count
from deel_style_lip.training import resuming
from deel_style_lip.user_io import files
from deel_style_lip.user_io.formatting import percent
from deel_style_lip_cli import printing

_TEST_SHARE = 0.2


def run(
    data: str,
    split: str | None,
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

        encoding, record, fitted, test, subject = _read(
            data, split, image_size, divide_by, task, out
        )
        epsilon = radius = epsilon or recipes.default_epsilon(fitted.x)
        start = time.monotonic()

        def progress(done: int, total: int, found: lip.Certificate) -> None:
            print(
                f"epoch {done:>{len(str(total))}}/{total}  {time.monotonic() - start:4.0f} s  "
                f"validation: {percent(found.accuracy):>7} right, "
                f"{percent(found.certified_accuracy(radius)):>7} certified",
                flush=True,
            )

        model = recipes.train(
            fitted.x,
            fitted.y,
            epsilon,
            recipe,
            classes=fitted.classes,
            epochs=epochs,
            backup_dir=out,
            keep_backup=True,
            progress=progress,
            metadata={**encoding.to_metadata(), **record.to_metadata(), "epsilon": epsilon},
            seed=seed % 2**32,
        ).model
        found: lip.Certificate | lip.Verification
        if recipe == "verified":
            found = lip.verify(model, test.x, test.y, [epsilon])
        else:
            found = lip.certify(model, test.x, test.y)
        printing.figures(found, [epsilon], subject)
        model.save(model_path)
        lip.export_saved_model(model, served, overwrite=overwrite, samples=fitted.x)
        found.plot(plot)
        for path in (model_path, served, plot, out / resuming.BACKUP):
            files.remove_drafts(path)
        print(f"Wrote {model_path}, {served} and {plot}", flush=True)
        (out / resuming.BACKUP).unlink()


def _read(
    data: str,
    asked: str | None,
    image_size: list[int] | None,
    divide_by: float | None,
    task: str | None,
    out: Path,
) -> tuple[Encoding, TrainingData, Examples, Examples, str]:
    """Returns what the model records, what to train and to test on, and the test samples' name."""
    source = sources.find(data, image_size=(image_size[0], image_size[1]) if image_size else None)
    train, *held_out = printing.opened(source, source.to_train(asked))
    encoding = Encoding.for_training(source, train, divide_by)
    check_class_count(len(encoding.classes))
    if not (task or source.classes or train.counts) and all(map(labels.is_number, train.classes)):
        values, counts = np.array(list(train.classes), int), np.array([*train.classes.values()])
        labels.check_not_a_quantity(values, counts, "pass --task classes")

    fitted = _examples(train, encoding, train.shape[1:], out)
    record, shape = TrainingData.of(fitted.x), fitted.x.shape[1:]
    if held_out:
        metadata = {**encoding.to_metadata(), **record.to_metadata()}
        its_own = Encoding.for_model(metadata, fitted.classes, source, held_out[0], divide_by)
        if not (source.full_scale or record.is_like(held_out[0].profile.divided(its_own.divisor))):
            raise ValueError(
                f"{data}: the splits {train.name} and {held_out[0].name} are stored at different "
                "scales, which one --divide-by cannot undo. Save them alike."
            )
        test, subject = _examples(held_out[0], its_own, shape, out), printing.name_of(held_out[0])
        if test.x.shape[1:] != shape:
            raise ValueError(f"{data}: training samples are {shape}, test ones {test.x.shape[1:]}.")
    else:
        fitted, test = fitted.hold_out(_TEST_SHARE)
        subject = "test samples, a held-out fifth of the data"
    print(
        f"{data}: {fitted.classes} classes; {len(fitted.x)} {printing.name_of(train)} to train and "
        f"validate on, and {len(test.x)} to test on, of shape {shape}.\n"
        f"{encoding.class_order}\n{encoding.units}",
        flush=True,
    )
    return encoding, record, fitted, test, subject


def _examples(split: Split, encoding: Encoding, shape: tuple[int, ...], out: Path) -> Examples:
    """Decodes each sample once, and keeps it in its stored dtype."""
    found = []

    def inputs() -> Iterator[np.ndarray]:
        for x, y in printing.with_progress(split):
            found.append(encoding.labels(y))
            yield layouts.shaped(x, shape)

    rows = Rows.of(Spool(inputs(), out, len(split)), encoding.divisor)
    return Examples(rows, np.concatenate(found), len(encoding.classes))
