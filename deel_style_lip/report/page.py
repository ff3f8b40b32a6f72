"""Draws a report's data as one HTML page. Every value is escaped, and rounded to the safe side."""

from typing import Any

import jinja2

from deel_style_lip.certificates.curves import NORMS
from deel_style_lip.report import charts, requirements
from deel_style_lip.user_io import formatting

_ATTACKS = {"deepfool": "DeepFool", "fgm": "FGM", "pgd": "PGD", "cw": "Carlini-Wagner"}
_ADDED_IN_FORMAT_2 = {"task": "classes"} | dict.fromkeys(
    ("verification", "threshold", "columns", "tolerance", "confusion")
)


def rendered(data: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("deel_style_lip.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        up=lambda value, digits=4: "∞" if value is None else formatting.upward(value, digits),
        down=lambda value: "∞" if value is None else formatting.downward(value, 4),
        percent=formatting.percent,
        count="{:,}".format,
        number=lambda value: "–" if value is None else f"{value:.7g}",
        least=lambda value: "−∞" if value is None else formatting.downward(value, 4),
    )
    data = {**_ADDED_IN_FORMAT_2, **data}
    if data["task"] == "regression":
        drawn = {"error": charts.error(data), "intervals": charts.intervals(data)}
    else:
        drawn = {key: charts.shift(data, key) for key in ("error", "risk") if data["shift"]}
        drawn["accuracy"] = charts.accuracy(data)
    form = "regression.html" if data["task"] == "regression" else "choices.html"
    return environment.get_template(form).render(
        data,
        norm_name=NORMS[data["norm"]],
        attack_names=_ATTACKS,
        charts=drawn,
        described=requirements.described,
        confused={(label, taken): count for label, taken, count in data["confusion"] or []},
    )
