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
    ax = _axes((8.5, 3.8), _radius_title(data), "Accuracy")
    if verified := curve.get("verified"):
        band = curve["epsilon"], verified["value"], curve["not_refuted"]["value"]
        label = "From verified to not refuted (the truth is in here)"
        ax.fill_between(*band, facecolor=(_VERIFIED, 0.3), edgecolor=_VERIFIED, label=label)
    for key, label, colour, style in (
        ("attacked", "Under attack, drawn inputs (their truth is at most this)", _ATTACKED, "--"),
        ("certified", "Certified (the truth is at least this)", _PROVEN, "-"),
        ("separately", "Certified by each pixel's own radius", _PROVEN, ":"),
    ):
        if shares := curve.get(key):
            ax.fill_between(
                curve["epsilon"], shares["low"], shares["high"], color=colour, alpha=0.18, lw=0
            )
            ax.plot(curve["epsilon"], shares["value"], style, color=colour, label=label)
    if "attacked" in data["table"] and "attacked" not in curve:
        _mark_attacks(ax, data["table"]["epsilon"], data["table"]["attacked"]["value"])
    _mark_requirements(ax, data, "accuracy", "k^")
    ax.set_ylim(0, 1.02)
    ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    ax.legend(frameon=False)
    return _encoded(ax)


def error(data: dict[str, Any]) -> str:
    curve, table = data["curve"], data["table"]
    ax = _axes((4.2, 3.4), _radius_title(data), "Mean absolute error")
    ax.plot(curve["epsilon"], _floats(curve["certified"]), color=_PROVEN, label="Certified")
    if "attacked" in table:
        _mark_attacks(ax, table["epsilon"], table["attacked"])
    _mark_requirements(ax, data, "error", "kv")
    ax.set_ylim(0, None)
    ax.legend(frameon=False)
    return _encoded(ax)


def intervals(data: dict[str, Any]) -> str:
    target, prediction, lower, upper = map(_floats, data["points"].values())
    ax = _axes(
        (4.2, 3.4), "Target", f"Prediction, with its interval at {data['table']['epsilon'][0]:g}"
    )
    ax.vlines(target, lower, upper, color=_PROVEN, alpha=0.4)
    ax.plot(target, prediction, ".", color=_PROVEN, markersize=3)
    ax.plot(*[np.sort(target)] * 2, color="black", lw=0.7)
    ax.margins(x=0.03)
    return _encoded(ax)


def shift(data: dict[str, Any], key: str) -> str:
    title = "Worst error rate" if key == "error" else "Worst expected loss"
    ax = _axes((4.2, 3.1), "Wasserstein-1 distance ρ", title)
    ax.plot(data["shift"]["rho"], _floats(data["shift"][key]), color=_PROVEN)
    ax.set_ylim(0, 1.02 if key == "error" else None)
    if key == "error":
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return _encoded(ax)


def _radius_title(data: dict[str, Any]) -> str:
    return f"{NORMS[data['norm']]} radius" + (", in tolerances" if data.get("tolerance") else "")


def _mark_attacks(ax: Any, radii: list[float], values: list[Any]) -> None:
    ax.plot(radii, _floats(values), "o", color=_ATTACKED, label="Under attack, drawn inputs")


def _mark_requirements(ax: Any, data: dict[str, Any], key: str, style: str) -> None:
    """Those on the whole model."""
    if points := [
        (item["epsilon"], item[key]) for item in data["requirements"] if "of" not in item
    ]:
        ax.plot(*np.transpose(points), style, label="Required", clip_on=False)


def _floats(values: list[Any]) -> np.ndarray:
    """JSON's `null` becomes NaN, which is not drawn."""
    return np.array(values, dtype=float)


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
