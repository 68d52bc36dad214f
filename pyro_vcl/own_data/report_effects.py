"""The part of a model's report that shows which columns matter, and how."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from .. import pages, plots
from .effects import IMPORTANCE_COLUMNS, Shape, importance_rows, shown
from .encoders.targets import Target
from .model import TableModel

MAX_SHAPES, ACROSS = 6, 3
BLUE = plots.COLOURS[0]


def effects_section(model: TableModel, summary: Mapping[str, Any], task: str) -> list[str]:
    leading = [name for name, value in summary["importance"][task].items() if value][:MAX_SHAPES]
    if not leading:
        return []
    effects, rows = model.effects(task), math.ceil(len(leading) / ACROSS)
    figure = Figure((9.8, 3 * rows), layout="constrained")
    for number, name in enumerate(leading, 1):
        panel = figure.add_subplot(rows, min(len(leading), ACROSS), number)
        _draw_shape(panel, effects.shape(name), model.targets[task])
    caption = (
        "How the prediction for a typical row changes with one column, over the central 98% of its "
        "values or its commonest categories. The bands show the uncertainty about the weights, at "
        "90%. These are the model's effects, which need not be causes. Read columns that rise and "
        "fall together as a group: no real row changes only one of them."
    )
    note = "A column's importance is how far it moves a prediction on average."
    return [
        pages.element("h3", "What moves the predictions"),
        pages.picture(plots.render(figure, "png"), figure.get_figwidth(), caption),
        pages.table(IMPORTANCE_COLUMNS, importance_rows(summary, task), text_columns=2),
        pages.element("p", note, "note"),
    ]


def _draw_shape(panel: Axes, shape: Shape, target: Target) -> None:
    unit, label = 1, f"Effect on {target.label}"
    if target.classes:
        unit, label = 100, f"Effect on {list(target.classes.values())[shape.output]}, points"
    effects, lower, upper = (unit * curve for curve in (shape.effects, shape.lower, shape.upper))
    values: Any = shape.values
    clock = shape.feature.clock
    is_discrete = shape.feature.categories is not None or len(values) <= 2
    if is_discrete:
        names = [plots.plain(shown(value), 14) for value in values]
        values = range(len(names))
        is_crowded = len(names) * max(map(len, names)) > 27
        style: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        panel.set_xticks(values, names, **style if is_crowded else {})
        panel.set_xlim(-0.5, len(names) - 0.5)
    elif clock:
        day = "1970-01-01T" if clock == "time" else ""
        values = np.array([day + value for value in values], "datetime64[s]")
        panel.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))
        panel.xaxis.set_major_formatter(ConciseDateFormatter(locator, show_offset=clock == "date"))
    else:
        panel.locator_params("x", nbins=4)
    if is_discrete or clock == "date":  # a line between dates would skip over their cycles
        panel.vlines(values, lower, upper, BLUE, alpha=0.35, linewidth=3 if is_discrete else 1.5)
        panel.plot(values, effects, "o", color=BLUE, markersize=5 if is_discrete else 2)
    else:
        panel.plot(values, effects, color=BLUE)
        panel.fill_between(values, lower, upper, color=BLUE, alpha=0.2)
    panel.axhline(0, color="0.5", linewidth=0.8)
    panel.set(xlabel=plots.plain(shape.feature.name), ylabel=plots.plain(label, 28))
    panel.spines[["top", "right"]].set_visible(False)
