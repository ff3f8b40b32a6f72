"""Accuracy against radius, as counts and as a plot."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from deel_style_lip.user_io import files

NORMS = {"l2": "L2", "l1": "L1", "linf": "L∞"}


def count_above(radii: np.ndarray, epsilons: np.ndarray) -> np.ndarray:
    """For each epsilon, how many of the radii are above it."""
    return len(radii) - np.searchsorted(np.sort(radii).astype(np.float64), epsilons, side="right")


def axis_title(norm: str, tolerance: Any) -> str:
    units = "the units of the model's input" if tolerance is None else "tolerances"
    return f"{NORMS[norm]} radius, in {units}"


def plot(
    radii: Mapping[str, np.ndarray],
    kind: str,
    title: str,
    path: str | os.PathLike[str] | None,
    ax: Any,
) -> Any:
    """For each named array, draws the share of its radii above ε. See `Certificate.plot`."""
    from matplotlib import ticker  # slow to import, and rarely needed

    reach = max(float(values[np.isfinite(values)].max(initial=0)) for values in radii.values())
    grid = np.linspace(0, 1.05 * reach or 1, 500)
    with drawing(path, ax) as axes:
        for name, values in radii.items():
            shares = count_above(values.ravel(), grid) / values.size
            axes.plot(grid, shares, label=name if len(radii) > 1 else None)
        axes.set(
            xlabel=title,
            ylabel=kind.capitalize() if len(radii) > 1 else f"Certified {kind}",
            xlim=(0, grid[-1]),
            ylim=(0, 1.02),
        )
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        if len(radii) > 1:
            axes.legend()
    return axes.figure


@contextlib.contextmanager
def drawing(path: str | os.PathLike[str] | None, ax: Any) -> Iterator[Any]:
    """Yields `ax` or new axes, and then saves their figure if there is a path."""
    from matplotlib import figure, pyplot

    if path:
        check_plot_name(path)
    if ax is None:
        ax = (figure.Figure if path else pyplot.figure)(layout="constrained").subplots()
    ax.grid(alpha=0.3)
    yield ax
    if path:
        with files.staged(path) as draft:
            ax.figure.savefig(draft, dpi=150)


def check_plot_name(path: str | os.PathLike[str]) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path}: a plot's name must end in a format, such as .png, .svg or .pdf.")
