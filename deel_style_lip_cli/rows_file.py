"""The file of `certify --out`, with a line for each sample."""

import csv
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import deel_style_lip as lip
from deel_style_lip.user_io import files

_FORMULA = r"^(?=\s*[=+\-@＝＋－＠]|[\t\r\n])(?![-+]?\d+(\.\d+)?$)"  # a plain number is none
_MOST_OUTPUTS = 1000


def check(path: Path, overwrite: bool, data: str) -> None:
    if path.suffix.lower() != ".csv":
        raise ValueError(f"{path}: the name of --out must end in .csv.")
    if path.exists() and Path(data).exists() and path.samefile(data):
        raise FileExistsError(f"{path} is the data itself. Choose another path for --out.")
    files.check_free(path, overwrite)


def write(path: Path, found: Any, epsilons: list[float], identifiers: list[pd.DataFrame]) -> None:
    """`found` is a certificate or a verification. Rows are counted from 1."""
    certificate = getattr(found, "certificate", found)
    columns: list[tuple[str, Any]] = [("row", np.arange(1, len(certificate.predictions) + 1))]
    if identifiers:
        columns += [
            (name, _as_text(ids)) for name, ids in pd.concat(identifiers, ignore_index=True).items()
        ]
    if certificate.task == "regression":
        columns += _intervals(found, certificate, epsilons)
    else:
        columns += _radii(found, certificate)
    table = pd.DataFrame(dict(enumerate(values for _, values in columns)))
    header = _as_text(pd.Series([name for name, _ in columns])).tolist()
    with files.staged(path) as draft:
        # Text is quoted, so that no spreadsheet splits it at a semicolon into a formula.
        table.to_csv(draft, header=header, index=False, quoting=csv.QUOTE_NONNUMERIC)


def _radii(found: Any, certificate: lip.Certificate) -> list[tuple[str, Any]]:
    if certificate.task == "pixels":
        flat = certificate.radii.reshape(len(certificate.radii), -1)
        return [
            ("least radius", flat.min(axis=1)),
            ("median radius", np.quantile(flat, 0.5, 1, method="lower")),
        ]
    arrays = {
        "label": certificate.labels,
        "prediction": certificate.predictions,
        "radius": certificate.radii,
        "verified radius": None if found is certificate else found.radii,
        "probability": certificate.confidences,
    }
    count = (
        max(
            certificate.predictions.max(),
            0 if certificate.labels is None else certificate.labels.max(),
        )
        + 1
    )
    names = certificate.names if certificate.task == "classes" else None
    for key in ("label", "prediction"):
        if arrays[key] is not None:  # the last name is that of a missing label
            arrays[key] = np.array([*_as_text(pd.Series(names or range(count))), ""], object)[
                arrays[key]
            ]
    return _by_output(arrays, certificate.names)


def _intervals(found: Any, certificate: Any, epsilons: list[float]) -> list[tuple[str, Any]]:
    arrays = {"target": certificate.targets, "prediction": certificate.predictions}
    for epsilon in epsilons:
        is_verified = found is not certificate and epsilon == found.epsilon
        lower, upper = found.interval if is_verified else certificate.interval(epsilon)
        suffix = f" at {epsilon:g}" if len(epsilons) > 1 else ""
        arrays |= {f"lower{suffix}": lower, f"upper{suffix}": upper}
    return _by_output(arrays, certificate.names)


def _by_output(arrays: dict[str, Any], names: list[str] | None) -> list[tuple[str, Any]]:
    flat = {key: v.reshape(len(v), -1) for key, v in arrays.items() if v is not None}
    count = flat["prediction"].shape[1]
    if count > _MOST_OUTPUTS:
        raise ValueError(f"--out takes {_MOST_OUTPUTS} outputs at most, but the model has {count}.")
    titles = names if names and len(names) == count else [f"output {j}" for j in range(count)]
    return [
        (key if count == 1 else f"{titles[j]}: {key}", values[:, j])
        for j in range(count)
        for key, values in flat.items()
    ]


def _as_text(values: pd.Series) -> pd.Series:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    return values.astype(str).str.replace(re.compile(_FORMULA), "'", regex=True)
