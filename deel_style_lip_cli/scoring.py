"""Opens what `certify --data` names, as the model must read it."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import pandas as pd

from deel_style_lip.certificates.decision import Decision
from deel_style_lip.data import Encoding, cells, layouts, record, rows, schema, sources
from deel_style_lip.data.csv_files import CsvFile
from deel_style_lip.data.record import TrainingData
from deel_style_lip.data.schema import Schema
from deel_style_lip.data.split import WHOLE, role
from deel_style_lip_cli import printing

_SCALE_WARNING = "These values are unlike its training inputs."


@dataclasses.dataclass(frozen=True)
class Scored:
    """The samples to certify.

    Attributes:
        batches: reads them anew, as pairs of the model's inputs and their labels or `None`.
        subject: what to call them.
        notes: what was done to them, for the report.
        remarks: what to add to the sentence on units.
        encoding: how the stored values and labels were read.
        is_training_split: whether the name of their split says that they are for training.
        stored_shape: that of one sample in the file.
        columns: for a table and a model that records no schema, their names.
        identifiers: a table's columns that name its rows, as the last pass has read them.
        gaps: how many values each column lacked in that pass.
    """

    batches: Callable[[], Iterator[tuple[np.ndarray, Any]]]
    subject: str
    notes: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    encoding: Encoding | None = None
    is_training_split: bool = False
    stored_shape: tuple[int, ...] | None = None
    columns: list[str] | None = None
    identifiers: list[pd.DataFrame] = dataclasses.field(default_factory=list)
    gaps: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @property
    def note_on_gaps(self) -> str:
        counts = ", ".join(f"{count} of {name!r}" for name, count in self.gaps.items())
        return counts and f"Missing values were filled in as in training: {counts}."


def from_arrays(
    data: str,
    split: str | None,
    model: keras.Model,
    decision: Decision,
    divide_by: float | None,
    classes: list[str] | None,
) -> tuple[Scored, keras.Model]:
    """An `.npz`, a folder or a data set; and the model, adapted if the images are grey."""
    if len(decision.program.inputs) > 1 or Schema.of_model(model):
        needed = (
            "a CSV file" if Schema.of_model(model) else "several inputs, so certify it in Python"
        )
        raise ValueError(f"{data}: model {model.name!r} takes {needed}.")
    metadata, shape = record.metadata_of(model), decision.program.inputs[0].shape[1:]
    source = sources.find(data, model_size=layouts.image_size(shape))
    (scored,) = printing.opened(source, [source.to_score(split)], decision.task)
    encoding = Encoding.for_model(metadata, decision.outputs, source, scored, divide_by, classes)
    trained_on, remarks = TrainingData.from_metadata(metadata), []
    if divide_by and trained_on and not source.full_scale:
        remarks += [_SCALE_WARNING] * (not trained_on.is_like(scored.profile.divided(divide_by)))
    if axis := layouts.colour_axis(scored.shape[1:], shape):
        model = _for_grey_images(model, shape, axis)
        shape = model.input_shape[1:]
        remarks.append(
            "They are between the grey images, which the model gets in all three channels."
        )

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for x, y in printing.with_progress(scored):
            yield rows.scaled(layouts.shaped(x, shape), encoding.divisor), encoding.labels(y)

    found = Scored(
        batches,
        printing.name_of(scored),
        (*source.skipped([scored.name]), *scored.notes),
        tuple(remarks),
        encoding,
        scored.name != WHOLE and role(scored.name) == "train",
        scored.shape[1:] if len(shape) == 1 else None,
    )
    return found, model


def from_table(
    data: str, target: list[str] | None, model: keras.Model, decision: Decision
) -> Scored:
    """A CSV file. A model that records no columns takes all but the targets, in their order."""
    file, table = CsvFile.open(data), Schema.of_model(model)
    header = pd.DataFrame(columns=file.names)

    def spelled(names: Any) -> list[str]:
        return [str(column.name) for column in schema.select(header, names)]

    if target is None and table and schema.has(header, table.targets):
        target = list(table.targets)
    targets = spelled(target or [])
    columns = None if table else [name for name in file.names if name not in targets]
    size = decision.program.inputs[0].shape[1:]
    if columns is not None and (len(columns),) != size:
        raise ValueError(
            f"{data}: the model takes {size} values and records no column names, so the file must "
            f"hold just those and its --target. It has {schema.shortened(columns)}."
        )
    ids, as_text = [], targets
    if table:
        spelled([column.name for column in table.columns])  # which names a missing one at once
        ids = spelled([name for name in table.identifiers if schema.has(header, [name])])
        as_text = [*ids, *targets, *spelled(table.text_columns)]

    def batches() -> Iterator[tuple[np.ndarray, Any]]:
        found.identifiers.clear()
        found.gaps.clear()
        for part in printing.counting(file.parts(as_text), len, "rows"):
            found.identifiers.append(part[ids])
            x = _encoded(part, table, found.gaps) if table else _plain(part[columns])
            truth = [part[name] for name in targets]
            truth = table.in_target_order(truth) if table else truth
            yield x, _labels(truth, decision) if targets else None

    found = Scored(batches, "rows", columns=columns)
    return found


def _encoded(part: pd.DataFrame, table: Schema, gaps: collections.Counter[str]) -> np.ndarray:
    """The model's inputs. It adds the number of each column's missing values to `gaps`."""
    missing = np.isnan(matrix := table.matrix(part))
    if len(table.columns) > 1 and missing.all(axis=1).any():
        raise ValueError(
            f"Line {part.index[missing.all(axis=1).argmax()]} has no value in any of the model's "
            "columns, so it is no sample. Remove it."
        )
    gaps.update({c.name: int(n) for c, n in zip(table.columns, missing.sum(0), strict=True) if n})
    return table.features(matrix, np)


def _plain(part: pd.DataFrame) -> np.ndarray:
    values = np.stack([cells.numbers(part[name]) for name in part], axis=1)
    if (missing := np.isnan(values)).any():
        line, place = np.argwhere(missing)[0]
        raise ValueError(
            f"Column {part.columns[place]!r} is empty in line {part.index[line]}, and the "
            "model does not record what stands for a missing value."
        )
    return values


def _labels(columns: list[pd.Series], decision: Decision) -> np.ndarray:
    """They are checked here, where an error can name the line."""
    if decision.task == "classes" and decision.names and len(columns) == 1:
        column = cells.without(columns[0], decision.ignore_class)
        numbers = schema.numbered(column, decision.names, f"Column {column.name!r} has the class")
        if (
            not decision.is_of_a_table
            and not np.isnan(numbers).any()
            and decision.ignore_class is None
        ):
            return numbers  # since only this command may know the names
    elif decision.task != "labels":
        return np.stack(list(map(cells.numbers, columns)), axis=1)
    return np.stack([column.to_numpy(object) for column in columns], axis=1)


def _for_grey_images(model: keras.Model, shape: tuple[int | None, ...], axis: int) -> keras.Model:
    """Copying a channel makes each distance √3 times as long, so the copy is certified too."""
    grey = keras.Input(
        [1 if i == axis else size for i, size in enumerate(shape, 1)], dtype=model.inputs[0].dtype
    )
    coloured = keras.layers.Concatenate(axis, dtype=grey.dtype, name="grey_to_colour")([grey] * 3)
    return keras.Model(grey, model(coloured), name=model.name)
