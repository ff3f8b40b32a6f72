"""Proofs as files, one for each input and rival, and their check without any search."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from deel_style_lip.user_io import files
from deel_style_lip.verification.checker import Multipliers
from deel_style_lip.verification.judge import Claim

FORMAT = 1


def check_empty(folder: str | os.PathLike[str]) -> None:
    if Path(folder).exists() and (not Path(folder).is_dir() or any(Path(folder).iterdir())):
        raise FileExistsError(f"{folder} is not empty. Choose a new folder for the proofs.")
    files.check_writable(Path(folder, "0-0.npz"))
    Path(folder).mkdir(parents=True, exist_ok=True)


def write(folder: str | os.PathLike[str], first: int, claim: Claim, given: Multipliers) -> None:
    """`first` is the place of the claim's batch in the data. A larger radius replaces a smaller."""
    arrays: dict[str, Any] = {
        f"{name}{k}": column
        for name, part in given._asdict().items()
        for k, column in enumerate(part)
    }
    with files.staged(Path(folder, f"{first + claim.index}-{claim.classes[1]}.npz")) as draft:
        np.savez(
            draft,
            format=FORMAT,
            radius=claim.radius,
            split=claim.split,
            reference=claim.reference,
            **arrays,
        )


def listed(folder: str | os.PathLike[str]) -> dict[int, dict[int, Path]]:
    """The files of each input, by rival."""
    found: dict[int, dict[int, Path]] = {}
    for path in Path(folder).iterdir():
        if match := re.fullmatch(r"(\d+)-(\d+)\.npz", path.name):
            found.setdefault(int(match[1]), {})[int(match[2])] = path
    return found


def read(
    path: Path, index: int, x: np.ndarray, classes: tuple[int, int]
) -> tuple[Claim, Multipliers]:
    """The input and its prediction are the caller's, so that a file cannot swap them."""
    try:
        with np.load(path) as saved:
            version, radius = int(saved["format"]), float(saved["radius"])
            split = bool(saved["split"])
            reference = saved["reference"].astype(x.dtype).reshape(x.shape)
            parts = [
                [
                    saved[f"{name}{k}"].astype(np.float64)
                    for k in range(len(saved))
                    if f"{name}{k}" in saved
                ]
                for name in Multipliers._fields
            ]
    except Exception as error:  # zipfile and NumPy share no class of errors
        raise ValueError(
            f"{path}: not a proof for inputs of this shape, or a damaged one."
        ) from error
    if version != FORMAT:
        raise ValueError(f"{path}: written by a newer deel_style_lip. Upgrade to read it.")
    return Claim(index, x, classes, radius, reference, split), Multipliers(*parts)
