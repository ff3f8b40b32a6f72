"""The report's curves, as SVG. They hold no user's text, which Matplotlib would interpret."""

import base64
import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib import figure, ticker

from deel_style_lip.certificates.curves import NORMS

_PROVEN, _ATTACKED, _VERIFIED = "#1f5fa8", "#c2571a", "#2a7d46"


def accuracy(data: dict[str, Any]) -> str:
    curve = data["curve"]
    ax = _axes((8.5, 3.8), f"{NORMS[data['norm']]} radius", "Accuracy")
    if verified := curve.get("verified"):
        band = curve["epsilon"], verified["value"], curve["not_refuted"]["value"]
        label = "From verified to not refuted (the truth is in here)"
        ax.fill_between(*band, facecolor=(_VERIFIED, 0.3), edgecolor=_VERIFIED, label=label)
    for key, label, colour, style in (
        ("attacked", "Under attack (the truth is at most this)", _ATTACKED, "--"),
        ("certified", "Certified (the truth is at least this)", _PROVEN, "-"),
    ):
        if shares := curve.get(key):
            ax.fill_between(
                curve["epsilon"], shares["low"], shares["high"], color=colour, alpha=0.18, lw=0
            )
            ax.plot(curve["epsilon"], shares["value"], style, color=colour, label=label)
    if required := [(item["epsilon"], item["accuracy"]) for item in data["requirements"]]:
        ax.plot(*np.transpose(required), "k^", label="Required", clip_on=False)
    ax.set_ylim(0, 1.02)
    ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    ax.legend(frameon=False)
    return _encoded(ax)


def shift(data: dict[str, Any], key: str) -> str:
    title = "Worst error rate" if key == "error" else "Worst expected loss"
    ax = _axes((4.2, 3.1), "Wasserstein-1 distance ρ", title)
    ax.plot(data["shift"]["rho"], np.array(data["shift"][key], dtype=float), color=_PROVEN)
    ax.set_ylim(0, 1.02 if key == "error" else None)
    if key == "error":
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return _encoded(ax)


def _axes(size: tuple[float, float], xlabel: str, ylabel: str) -> Any:
    ax = figure.Figure(size, layout="constrained").subplots()
    ax.set(xlabel=xlabel, ylabel=ylabel, xmargin=0)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    return ax


def _encoded(ax: Any) -> str:
    drawn = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": ""}):  # the same data gives the same page
        ax.figure.savefig(drawn, format="svg", metadata={"Date": None})
    return base64.b64encode(drawn.getvalue()).decode()
