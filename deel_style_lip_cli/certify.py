"""The `certify` command. Its keywords are the options of `main`."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import deel_style_lip as lip
from deel_style_lip.certificates import certification, curves
from deel_style_lip.certificates.decision import Decision
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data import record, units
from deel_style_lip.data.record import Digest, TrainingData
from deel_style_lip.data.task import Settings
from deel_style_lip.program import lowering
from deel_style_lip.report import document, requirements
from deel_style_lip.user_io import arguments, files
from deel_style_lip_cli import loading, printing, rows_file, scoring

_NOT_MET = 3  # the exit status; 1 and 2 are for mistakes
_TRAINING_SPLIT = (
    "This is the training split. If the model was trained on it, these figures say little about "
    "new data."
)


def run(
    model: Path,
    data: str,
    split: str | None,
    target: list[str] | None,
    epsilon: list[float] | None,
    norm: str | None,
    require: list[str],
    verify: bool,
    input_range: list[float] | None,
    seconds: float | None,
    report: Path | None,
    attacked: int | None,
    classes: list[str] | None,
    plot: Path | None,
    out: Path | None,
    divide_by: float | None,
    task: str | None,
    threshold: list[float] | None,
    tolerance: Any,
    ignore_class: int | None,
    float32: bool,
    overwrite: bool,
) -> int:
    required = requirements.parsed(require)
    if (input_range or seconds) and not verify:
        raise ValueError("--input-range and --seconds are for --verify: pass that too.")
    _check_destinations(report, attacked, plot, overwrite)
    if out:
        rows_file.check(out, overwrite, data)
    loaded, metadata = loading.load(model)
    given = Settings(task, threshold, tolerance, norm, ignore_class, classes)
    recorded = Settings.of_model(loaded)
    decision = Decision.of(loaded, lowering.lower(loaded), given.over(recorded))
    if loading.is_table(data, target, split=split, divide_by=divide_by):
        scored, scorer = scoring.from_table(data, target, loaded, decision), loaded
    else:
        scored, scorer = scoring.from_arrays(data, split, loaded, decision, divide_by, classes)
    function = RadiusFunction(loaded, given, float32, scored.columns)
    names = (
        list(scored.encoding.classes)
        if scored.encoding and scored.encoding.classes
        else decision.names
    )
    options: dict[str, Any] = {
        "task": decision.task,
        "threshold": threshold,
        "tolerance": function.tolerance,
        "norm": function.norm,
        "ignore_class": decision.ignore_class,
    }
    if scorer is not loaded or names != decision.names:
        function = RadiusFunction(
            scorer, Settings(**options, names=names, temperature=recorded.temperature), float32
        )
    for item in required:
        item.check(decision.task, names)
    epsilons = list(dict.fromkeys([*(epsilon or []), *(item.epsilon for item in required)]))
    is_recorded = function.tolerance is not None or function.norm == (recorded.norm or "l2")
    if not epsilons and is_recorded and (own := given.over(recorded).epsilon):
        epsilons = [own]
    if decision.task == "regression" and (not epsilons or (verify and len(epsilons) > 1)):
        raise ValueError(
            "The model is a regression, so its intervals need --epsilon, and --verify takes "
            "just one. If its largest output is its prediction, pass --task classes."
        )

    digest = Digest()
    stream = ((digest.add(x), y) for x, y in scored.batches())
    if verify:
        # With a list of radii it also finds each nearest example, which a curve needs.
        is_one = len(epsilons) == 1 and not (report or plot)
        limits = arguments.value_range("--input-range", input_range)
        radii = epsilons[0] if is_one else epsilons or None
        found = lip.verify(
            scorer,
            stream,
            None,
            radii,
            input_range=limits,
            seconds=seconds,
            float32=float32,
            **options,
        )
        found = dataclasses.replace(
            found, certificate=dataclasses.replace(found.certificate, names=names)
        )
    else:
        found = certification.certified(function, stream, None)
    caution = _caution(TrainingData.from_metadata(metadata), digest, scored.is_training_split)
    sentence = units.described(
        scored.encoding, function.inputs.table, function.tolerance, function.norm
    )
    if function.subject != repr(loaded.name):
        print(f"The radii hold for {function.subject}.")
    print(
        *filter(None, [" ".join([sentence, *scored.remarks]), scored.note_on_gaps, caution]),
        sep="\n",
    )
    printing.figures(found, epsilons, scored.subject)
    verdicts = [item.verdict(found) for item in required]
    for verdict in verdicts:
        wanted, measured = requirements.described(verdict, verify)
        where = ", on training data" if caution else ""
        print(f"{'Met' if verdict['met'] else 'NOT MET'}: {wanted} (measured: {measured}{where})")
    if out:
        rows_file.write(out, found, epsilons, scored.identifiers)
        print(f"Wrote {out}")
    if plot:
        found.plot(plot)
        print(f"Wrote {plot}")
    if report:
        print("Preparing the report...", flush=True)
        with model.open("rb") as file:
            model_digest = hashlib.file_digest(file, "sha256").hexdigest()
        notes = {
            "Model file": model.name,
            "Model file, SHA-256": model_digest,
            "Data": f"{Path(data).name or data}, all {scored.subject}",
            "Units": " ".join(
                [sentence, *scored.remarks, *scored.notes, scored.note_on_gaps]
            ).strip(),
        }
        lip.audit(
            scorer,
            scored.batches(),
            epsilons=epsilons,
            require=require,
            verification=found if verify else None,
            classes=names,
            columns=scored.columns,
            attacked=attacked,
            confidence=None if caution else 0.95,
            notes=notes | ({"Caution": caution} if caution else {}),
            picture_shape=scored.stored_shape,
            float32=float32,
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


def _caution(
    trained_on: TrainingData | None, digest: Digest, is_training_split: bool
) -> str | None:
    if trained_on and trained_on.sha256 == str(digest):
        return record.TRAINED_ON_THESE
    return _TRAINING_SPLIT if is_training_split else None
