"""Accuracy against radius, as counts and as a plot."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from deel_style_lip.user_io import files

NORMS = {"l2": "L2", "l1": "L1", "linf": "L∞"}


def count_above(radii: np.ndarray, epsilons: np.ndarray) -> np.ndarray:
    """For each epsilon, how many of the radii are above it."""
    return len(radii) - np.searchsorted(np.sort(radii).astype(np.float64), epsilons, side="right")


def plot(
    radii: Mapping[str, np.ndarray],
    right: np.ndarray | None,
    norm: str,
    path: str | os.PathLike[str] | None,
    ax: Any,
) -> Any:
    """Draws one curve for each named array of radii. See `Certificate.plot`."""
    from matplotlib import figure, pyplot, ticker  # slow to import, and rarely needed

    if path:
        check_plot_name(path)
    if ax is None:
        ax = (figure.Figure if path else pyplot.figure)(layout="constrained").subplots()
    counted = {name: values if right is None else values[right] for name, values in radii.items()}
    reach = max(float(values[np.isfinite(values)].max(initial=0)) for values in counted.values())
    grid = np.linspace(0, 1.05 * reach or 1, 500)
    for name, values in counted.items():
        ax.plot(
            grid,
            count_above(values, grid) / len(radii[name]),
            label=name if len(radii) > 1 else None,
        )
    kind = "predictions" if right is None else "accuracy"
    ax.set(
        xlabel=f"{NORMS[norm]} radius, in the units of the model's input",
        ylabel=kind.capitalize() if len(radii) > 1 else f"Certified {kind}",
        xlim=(0, grid[-1]),
        ylim=(0, 1.02),
    )
    ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    ax.grid(alpha=0.3)
    if len(radii) > 1:
        ax.legend()
    if path:
        with files.staged(path) as draft:
            ax.figure.savefig(draft, dpi=150)
    return ax.figure


def check_plot_name(path: str | os.PathLike[str]) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path}: a plot's name must end in a format, such as .png, .svg or .pdf.")
