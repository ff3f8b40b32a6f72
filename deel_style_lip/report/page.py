"""Draws a report's data as one HTML page. Every value is escaped, and rounded to the safe side."""

from typing import Any

import jinja2

from deel_style_lip.certificates.curves import NORMS
from deel_style_lip.report import charts
from deel_style_lip.user_io import formatting

_ATTACKS = {"deepfool": "DeepFool", "fgm": "FGM", "pgd": "PGD", "cw": "Carlini-Wagner"}


def rendered(data: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("deel_style_lip.report", "."),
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
    )
    return environment.get_template("page.html").render(
        {"verification": None, **data},  # an earlier report lacks that key
        norm_name=NORMS[data["norm"]],
        attack_names=_ATTACKS,
        accuracy_chart=charts.accuracy(data),
        shift_charts={key: charts.shift(data, key) for key in ("error", "risk")},
    )
