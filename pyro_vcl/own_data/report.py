"""A page of a model's life, drawn from the record of its updates, and of its columns' effects."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .. import pages, plots
from ..errors import InputError, listing
from ..files import Barriers, write_atomically
from .drift import is_surprising, totals
from .effects import IMPORTANCE_COLUMNS, Shape, importance_rows, shown
from .encoders.targets import Target
from .journal import Update, described_outliers
from .model import TableModel

Numbered = Sequence[tuple[int, Update]]
BLUE, RED, GREEN, *_ = plots.COLOURS
RECENT_UPDATES = 10
COLUMNS = ("#", "When (UTC)", "File", "What happened", "Rows", "Score before", "Baseline")
MAX_SHAPES, ACROSS = 6, 3


def write_report(model: TableModel, name: str, path: Path, barriers: Barriers) -> None:
    if path.suffix.lower() not in (".html", ".htm"):  # so that no model or batch is overwritten
        raise InputError(
            f"The report is a web page, and {path} is not. Give a name ending in .html."
        )
    summary = model.summary(importance=True)
    regression, numbered = summary["kind"] == "regression", list(enumerate(summary["updates"], 1))
    parts = [pages.element("h1", name), pages.element("p", _overview(summary))]
    events = dict(_events(numbered, regression))
    for task in dict.fromkeys(update["task"] for _, update in numbered):
        own = [(number, update) for number, update in numbered if update["task"] == task]
        if len(own) < len(numbered):
            parts.append(pages.element("h2", f"Task {task}"))
        *scores, table = _section(own, events, regression)
        effects = _effects_section(model, summary, task) if task in model.targets else []
        parts += [*scores, *effects, pages.element("h3", "Updates"), table]
    write_atomically(path, pages.page(f"{name}: pyro-vcl report", parts), barriers)


def _overview(summary: Mapping[str, Any]) -> str:
    kept = [update for update in summary["updates"] if "unlearned" not in update]
    labels = listing(dict.fromkeys(task["label"] for task in summary["tasks"].values()))
    forgetting = {1: "No batch is discounted.", "auto": "Recent scores choose how much it forgets."}
    rate = summary["forget"]
    return (
        f"This model predicts {labels}. It is {summary['description']}. "
        f"Batches learned: {len(kept):,}. Rows: {sum(update['rows'] for update in kept):,}. "
        f"{forgetting.get(rate, f'At each batch it keeps {rate} of its old evidence.')}"
    )


def _events(updates: Numbered, regression: bool) -> Iterator[tuple[int, dict[str, str]]]:
    """For each update, what was special about it, by kind."""
    columns: set[str] = set()
    forget = 1
    for number, update in updates:
        found = {}
        if update["new_classes"]:
            found["classes"] = f"New classes: {listing(update['new_classes'], 12)}."
        if new := [name for name in update["late_columns"] or () if name not in columns]:
            found["columns"] = f"New columns: {listing(new, 12)}."
            columns.update(new)
        if update["forget"] != forget:
            forget = update["forget"]
            found["forget"] = f"Forgetting set to {forget}."
        if update["calibration"] and is_surprising(update["calibration"], regression):
            found["surprise"] = "Far worse than expected."
        if update["outliers"]:
            found["outliers"] = (
                f"Left out for a wild label: {described_outliers(update['outliers'])}."
            )
        if update["repeats"]:
            found["repeats"] = f"Left out as learned before: {update['repeats']:,} rows."
        if "approximate" in update:
            found["merge"] = "Merged approximately."
        if "unlearned" in update:
            found["unlearned"] = f"Unlearned on {update['unlearned'][:10]}."
        yield number, found


def _section(
    updates: Numbered, events: Mapping[int, dict[str, str]], regression: bool
) -> list[str]:
    key, shown = ("rmse", "{:.4g}") if regression else ("accuracy", "{:.1%}")

    def row(number: int, update: Update) -> list[object]:
        scores = update["score_before"]
        pair = [shown.format(s[key]) if s else "–" for s in (scores, scores and scores["baseline"])]
        when, what = update["time"][:16].replace("T", " "), " ".join(events[number].values())
        return [number, when, update["file"] or "–", what, f"{update['rows']:,}", *pair]

    table = pages.table(COLUMNS, (row(*pair) for pair in reversed(updates)), text_columns=4)
    scored = [(number, update) for number, update in updates if update["score_before"]]
    scored = [(number, update) for number, update in scored if "unlearned" not in update]
    if not scored:
        return [pages.element("p", "Scores start with the second batch.", "note"), table]
    figure = Figure((9.8, 3.9), layout="constrained")
    life, calibration = figure.subplots(1, 2, width_ratios=(2.1, 1))
    _draw_scores(life, scored, events, regression)
    _draw_calibration(calibration, scored, regression)
    for panel in (life, calibration):
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        if panel.get_legend_handles_labels()[0]:
            panel.legend(
                loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=9
            )
    caption = (
        "Each batch was scored before it was learned. The baseline always predicts that batch's "
        f"{'mean' if regression else 'commonest class'}. On the right, a calibrated model follows "
        "the diagonal. Unlearned batches are left out."
    )
    return [pages.picture(plots.render(figure, "png"), figure.get_figwidth(), caption), table]


def _draw_scores(
    panel: Axes, scored: Numbered, events: Mapping[int, dict[str, str]], regression: bool
) -> None:
    key, unit = ("rmse", 1) if regression else ("accuracy", 100)
    scores = {number: unit * update["score_before"][key] for number, update in scored}
    baselines = (update["score_before"]["baseline"] for _, update in scored)
    baseline = [unit * each[key] if each else np.nan for each in baselines]
    panel.plot(list(scores), list(scores.values()), ".-", color=BLUE, label="Score", zorder=3)
    panel.plot(list(scores), baseline, ".--", color="0.5", label="Baseline")
    if not regression:
        sums = {n: totals(u["calibration"] or [], regression) for n, u in scored}
        expected = [100 * hits / rows if rows else np.nan for rows, hits, _ in sums.values()]
        panel.plot(list(sums), expected, ":", color=BLUE, label="Expected")
    if at := [number for number in scores if "surprise" in events[number]]:
        style: Any = {"color": RED, "fillstyle": "none", "markersize": 9, "zorder": 4}
        panel.plot(at, [scores[number] for number in at], "o", label="Far worse", **style)
    arrivals = [number for number in scores if events[number].keys() & {"classes", "columns"}]
    for number in arrivals:
        label = "New classes or columns" if number == arrivals[0] else ""
        panel.axvline(number, color=GREEN, alpha=0.5, linewidth=1.2, label=label)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.set(xlabel="Update", ylabel="RMSE" if regression else plots.ACCURACY)


def _draw_calibration(panel: Axes, scored: Numbered, regression: bool) -> None:
    bins = [u["calibration"] for _, u in scored if u["calibration"]]
    spans = {"All": (bins, "0.5" if bins[RECENT_UPDATES:] else BLUE)} if bins else {}
    if bins[RECENT_UPDATES:]:
        spans[f"Last {RECENT_UPDATES} batches"] = bins[-RECENT_UPDATES:], BLUE
    panel.plot([0, 100], [0, 100], color="0.8", linewidth=1)
    for label, (span, colour) in spans.items():
        summed = np.sum(span, 0)
        rows, expected, hits = summed[summed[:, 0] >= plots.MIN_BIN_ROWS].T
        panel.plot(100 * expected / rows, 100 * hits / rows, ".-", color=colour, label=label)
    if regression:
        panel.set(xlabel="Interval (%)", ylabel="Labels inside (%)")
    else:
        panel.set(xlabel="Confidence (%)", ylabel=plots.ACCURACY)


def _effects_section(model: TableModel, summary: Mapping[str, Any], task: str) -> list[str]:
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
