"""A comparison as one page that loads nothing and runs nothing."""

from __future__ import annotations

import jinja2

from anygpu.bench.comparison import Comparison
from anygpu.bench.report import cells, charts, summary


def render(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("page.html")
    return template.render(comparison=comparison, summary=summary.of(comparison), cells=cells, charts=charts)
