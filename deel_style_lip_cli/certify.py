"""The `certify` command. Its keywords are the options of `main`."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

import deel_style_lip as lip
from deel_style_lip.certificates import classifier, curves
from deel_style_lip.data import Encoding, layouts, record, rows, sources
from deel_style_lip.data.record import Digest, TrainingData
from deel_style_lip.data.split import WHOLE, Pair, role
from deel_style_lip.program import lowering
from deel_style_lip.report import document, requirements
from deel_style_lip.user_io import arguments, files
from deel_style_lip.user_io.formatting import percent
from deel_style_lip_cli import loading, printing

_NOT_MET = 3  # the exit status; 1 and 2 are for mistakes
_TRAINING_SPLIT = (
    "This is the training split. If the model was trained on it, these figures say little about "
    "new data."
)


def run(
    model: Path,
    data: str,
    split: str | None,
    epsilon: list[float] | None,
    norm: str,
    require: list[str],
    verify: bool,
    input_range: list[float] | None,
    seconds: float | None,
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
    if (input_range or seconds) and not verify:
        raise ValueError("--input-range and --seconds are for --verify: pass that too.")
    _check_destinations(report, attacked, plot, overwrite)
    loaded, metadata = loading.load(model)
    tensor, outputs = classifier.ends(lowering.lower(loaded))
    shape = tensor.shape[1:]
    source = sources.find(data, model_size=layouts.image_size(shape))
    (scored,) = printing.opened(source, [source.to_score(split)])
    encoding = Encoding.for_model(metadata, outputs, source, scored, divide_by, classes)
    units = encoding.units.replace("L2", norm.capitalize())
    trained_on = TrainingData.from_metadata(metadata)
    if (
        divide_by
        and trained_on
        and not source.full_scale
        and not trained_on.is_like(scored.profile.divided(divide_by))
    ):
        units += " These values are unlike its training inputs."
    if axis := layouts.colour_axis(scored.shape[1:], shape):
        lip.Certifier(loaded, task=task, float32=float32)  # it refuses what the wrapper would hide
        loaded, task = _for_grey_images(loaded, shape, axis), "classes"
        shape = loaded.input_shape[1:]
        units += " They are between the grey images, which the model gets in all three channels."
    if not (epsilon or required) and Encoding.from_metadata(metadata) and norm == "l2":
        epsilon = [metadata["epsilon"]]
    epsilons = list(dict.fromkeys([*(epsilon or []), *(item.epsilon for item in required)]))

    def batches() -> Iterator[Pair]:
        for x, y in printing.with_progress(scored):
            yield rows.scaled(layouts.shaped(x, shape), encoding.divisor), encoding.labels(y)

    digest = Digest()
    stream = ((digest.add(x), y) for x, y in batches())
    options: dict[str, Any] = {"norm": norm, "task": task, "float32": float32}
    verification = None
    if verify:
        # With a list of radii it also finds each nearest example, which a curve needs.
        radii = epsilons[0] if len(epsilons) == 1 and not (report or plot) else epsilons or None
        limits = arguments.value_range("--input-range", input_range)
        verification = lip.verify(
            loaded, stream, None, radii, input_range=limits, seconds=seconds, **options
        )
    certificate = (
        verification.certificate if verification else lip.certify(loaded, stream, **options)
    )
    caution = _caution(trained_on, digest, scored.name)
    if certificate.subject != repr(loaded.name):
        print(f"The radii hold for {certificate.subject}.")
    print(*filter(None, [units, caution]), sep="\n")
    printing.figures(verification or certificate, epsilons, printing.name_of(scored))
    verdicts = [item.verdict(verification or certificate) for item in required]
    for verdict in verdicts:
        print(
            f"{'Met' if verdict['met'] else 'NOT MET'}: {100 * verdict['accuracy']:.10g}% "
            f"{'verified' if verify else 'certified'} at radius {verdict['epsilon']:g} "
            f"(measured: {percent(verdict['measured'])}"
            f"{', on training data' if caution else ''})"
        )
    if plot:
        (verification or certificate).plot(plot)
        print(f"Wrote {plot}")
    if report:
        print("Preparing the report...", flush=True)
        with model.open("rb") as file:
            model_digest = hashlib.file_digest(file, "sha256").hexdigest()
        notes = {
            "Model file": model.name,
            "Model file, SHA-256": model_digest,
            "Data": f"{Path(data).name or data}, all {printing.name_of(scored)}",
            "Units": " ".join([units, *source.skipped([scored.name]), *scored.notes]),
        }
        lip.audit(
            loaded,
            batches(),
            epsilons=epsilons,
            require=require,
            verification=verification,
            classes=encoding.classes,
            attacked=attacked,
            confidence=None if caution else 0.95,
            notes=notes | ({"Caution": caution} if caution else {}),
            picture_shape=scored.shape[1:] if len(shape) == 1 else None,
            **options,
        ).save(report, overwrite=overwrite)
        print(f"Wrote {report} and {report.with_suffix('.json')}")
    return 0 if all(verdict["met"] for verdict in verdicts) else _NOT_MET


def _check_destinations(
    report: Path | None, attacked: int | None, plot: Path | None, overwrite: bool
) -> None:
    if report:
        document.destinations(report, overwrite)
    elif attacked:
        raise ValueError("--attacked is for the report: pass --report too.")
    if plot:
        curves.check_plot_name(plot)
        files.check_free(plot, overwrite)


def _for_grey_images(model: keras.Model, shape: tuple[int | None, ...], axis: int) -> keras.Model:
    """Copying a channel makes each distance √3 times as long, so the copy is certified too."""
    grey = keras.Input(
        [1 if i == axis else size for i, size in enumerate(shape, 1)], dtype=model.inputs[0].dtype
    )
    coloured = keras.layers.Concatenate(axis, dtype=grey.dtype, name="grey_to_colour")([grey] * 3)
    return keras.Model(grey, model(coloured), name=model.name)


def _caution(trained_on: TrainingData | None, digest: Digest, split: str) -> str | None:
    if trained_on and trained_on.sha256 == str(digest):
        return record.TRAINED_ON_THESE
    return _TRAINING_SPLIT if split != WHOLE and role(split) == "train" else None
