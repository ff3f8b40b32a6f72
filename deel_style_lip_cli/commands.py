"""What each command does. The keywords are the options of `main`."""

import hashlib
import importlib.metadata
import time
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

import deel_style_lip as lip
from deel_style_lip import recipes
from deel_style_lip.certificates import classifier
from deel_style_lip.data import Dataset, Encoding, sources
from deel_style_lip.export import saved_model
from deel_style_lip.program import lowering
from deel_style_lip.report import document, requirements
from deel_style_lip.user_io import files
from deel_style_lip.user_io.formatting import downward, percent

_TEST_SHARE = 0.2
_EXPORTS: dict[str, Any] = {".tflite": lip.export_litert, ".onnx": lip.export_onnx}
_NOT_MET = 3  # the exit status; 1 and 2 are for mistakes


def train(
    data: str,
    epsilon: float | None,
    recipe: str,
    out: Path,
    epochs: int | None,
    image_size: list[int] | None,
    divide_by: float | None,
    seed: int,
    overwrite: bool,
) -> None:
    model_path, served, plot = out / "model.keras", out / "saved_model", out / "certified.png"
    files.check_free(model_path, overwrite)
    files.check_free(plot, overwrite)
    saved_model.check_destination(served, overwrite=overwrite)

    source = _load_data(data, image_size=(image_size[0], image_size[1]) if image_size else None)
    if source.train is None:
        raise ValueError(f"{data}: has a test split but nothing to train on.")
    encoding = Encoding.for_training(source, source.train, divide_by)
    fitted, test = (
        (source.train, source.test) if source.test else source.train.hold_out(_TEST_SHARE)
    )
    x, y = encoding.inputs(fitted), encoding.labels(fitted)
    test_encoding = Encoding.for_model(encoding, len(encoding.classes), source, test, divide_by)
    x_test, y_test = test_encoding.inputs(test, x.shape), test_encoding.labels(test)
    if x_test.shape[1:] != x.shape[1:]:
        raise ValueError(
            f"{data}: training samples are {x.shape[1:]}, test ones {x_test.shape[1:]}."
        )
    epsilon = epsilon or recipes.default_epsilon(x)
    out.mkdir(parents=True, exist_ok=True)  # fails now, not after training, if it cannot be written
    print(
        f"{data}: {len(encoding.classes)} classes; {len(x)} samples to train and validate on, and "
        f"{len(test)} to test on, of shape {x.shape[1:]}.\n"
        f"{encoding.class_order}\n{encoding.units}",
        flush=True,
    )
    start = time.monotonic()

    def progress(done: int, total: int, found: lip.Certificate) -> None:
        print(
            f"epoch {done:>{len(str(total))}}/{total}  {time.monotonic() - start:4.0f} s  "
            f"validation: {percent(found.accuracy):>7} right, "
            f"{percent(found.certified_accuracy(epsilon)):>7} certified",
            flush=True,
        )

    model = recipes.train(
        x,
        y,
        epsilon,
        recipe,
        classes=len(encoding.classes),
        epochs=epochs,
        backup_dir=out,
        progress=progress,
        metadata={**encoding.to_metadata(), "epsilon": epsilon},
        seed=seed % 2**32,
    ).model
    certificate = lip.certify(model, x_test, y_test)
    _report(certificate, [epsilon], "test samples")
    model.save(model_path)
    lip.export_saved_model(model, served, overwrite=overwrite)
    certificate.plot(plot)
    print(f"Wrote {model_path}, {served} and {plot}")


def certify(
    model: Path,
    data: str,
    epsilon: list[float] | None,
    norm: str,
    require: list[str],
    report: Path | None,
    attacked: int | None,
    classes: list[str] | None,
    plot: Path | None,
    divide_by: float | None,
    task: str | None,
    float32: bool,
    overwrite: bool,
) -> int:
    required = requirements.parsed(require)
    if report:
        document.destinations(report, overwrite)
    elif attacked:
        raise ValueError("--attacked is for the report: pass --report too.")
    if plot:
        files.check_free(plot, overwrite)
    loaded, metadata = _load_model(model)
    tensor, outputs = classifier.ends(lowering.lower(loaded))
    shape = tensor.shape
    size = shape[1:3] if len(shape) in (3, 4) and None not in shape[1:3] else None
    source = _load_data(data, image_size=size, test_only=True)
    split = source.test or source.train
    assert split is not None
    saved = Encoding.from_metadata(metadata)
    encoding = Encoding.for_model(saved, outputs, source, split, divide_by, classes)
    x, y = encoding.inputs(split, shape), encoding.labels(split)
    units = encoding.units.replace("L2", norm.capitalize())
    if not (epsilon or required) and saved and norm == "l2":
        epsilon = [metadata["epsilon"]]
    epsilons = list(dict.fromkeys([*(epsilon or []), *(item.epsilon for item in required)]))

    certificate = lip.certify(loaded, x, y, norm=norm, task=task, float32=float32)
    if certificate.subject != repr(loaded.name):
        print(f"The radii hold for {certificate.subject}.")
    print(units)
    _report(certificate, epsilons, "test samples" if source.test else "samples")
    verdicts = [item.verdict(certificate) for item in required]
    for verdict in verdicts:
        print(
            f"{'Met' if verdict['met'] else 'NOT MET'}: {100 * verdict['accuracy']:.10g}% "
            f"certified at radius {verdict['epsilon']:g} (measured: {percent(verdict['measured'])})"
        )
    if plot:
        certificate.plot(plot)
        print(f"Wrote {plot}")
    if report:
        print("Preparing the report...", flush=True)
        with model.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        notes = {
            "Model file": model.name,
            "Model file, SHA-256": digest,
            "Data": f"{Path(data).name or data}, {'test split' if source.test else 'all samples'}",
            "Units": " ".join([units, *source.notes]),
        }
        lip.audit(
            loaded,
            x,
            y,
            epsilons=epsilons,
            require=require,
            norm=norm,
            classes=encoding.classes,
            attacked=attacked,
            notes=notes,
            task=task,
            float32=float32,
            picture_shape=split.x.shape[1:] if x.ndim == 2 else None,
        ).save(report, overwrite=overwrite)
        print(f"Wrote {report} and {report.with_suffix('.json')}")
    return 0 if all(verdict["met"] for verdict in verdicts) else _NOT_MET


def export(
    model: Path, out: Path, classes: list[str] | None, task: str | None, overwrite: bool
) -> None:
    if out.suffix.lower() in (".keras", ".h5"):
        raise ValueError(f"{out}: an export is a SavedModel's folder, or a .tflite or .onnx file.")
    loaded, metadata = _load_model(model)
    write = _EXPORTS.get(out.suffix.lower(), lip.export_saved_model)
    write(loaded, out, overwrite=overwrite, task=task, classes=classes)
    print(_units(metadata))
    print(f"Wrote {out}: it takes `inputs`, and returns logits, prediction and radius.")


def info(model: Path | None) -> None:
    lines = [
        ", ".join(
            f"{name} {importlib.metadata.version(name)}"
            for name in ("deel_style_lip", "keras", "tensorflow")
        ),
        f"Keras backend: {keras.backend.backend()}",
    ]
    status = lip.native_status()
    lines.append(f"Native op: {'active' if status.active else 'not active'} ({status.reason})")
    if model:
        loaded, metadata = _load_model(model)
        bound = lip.lipschitz_bound(loaded)
        lines += [
            f"\nModel {loaded.name!r}: input {loaded.input_shape}, output {loaded.output_shape}, "
            f"{loaded.count_params():,} parameters",
            _units(metadata),
        ]
        if saved := Encoding.from_metadata(metadata):
            lines.append(saved.class_order)
        lines.append(str(bound))
    print(*lines, sep="\n")


def _report(certificate: lip.Certificate, epsilons: list[float], subject: str) -> None:
    print(f"On {len(certificate.radii)} {subject}:")
    print(f"  clean accuracy: {percent(certificate.accuracy)}")
    for epsilon in epsilons:
        print(
            f"  certified accuracy at radius {epsilon:g}: "
            f"{percent(certificate.certified_accuracy(epsilon))}"
        )
    print(f"  median radius: {downward(np.median(certificate.radii))}")


def _units(metadata: dict[str, Any]) -> str:
    saved = Encoding.from_metadata(metadata)
    unknown = "The model does not record the range of its input. Radii are in that input's units."
    return saved.units if saved else unknown


def _load_data(name: str, **options: Any) -> Dataset:
    source = sources.load(name, **options)
    for note in source.notes:
        print(note)
    return source


def _load_model(path: Path) -> tuple[keras.Model, dict[str, Any]]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Keras's are about the optimizer's state
            model = lip.load_model(path)  # with its loss, which tells what the outputs are
    except ValueError:
        model = lip.load_model(path, compile=False)  # a user's own loss or metric is not at hand
    return model, model.metadata if isinstance(model, lip.Sequential | lip.Model) else {}
