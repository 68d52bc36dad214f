"""Figures of results, for reports and notebooks.

Each function takes one run's results (from `run_tasks` or results.json), a list of them that
differ in their seed, or a dict of either by label, as `compare` and `load_results` return. Bands
and bars are one standard deviation.
"""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from .errors import InputError
from .text import printable

__all__ = [
    "accuracy_matrix",
    "against",
    "average_accuracy",
    "final_accuracy",
    "learning_curves",
    "reliability",
    "task_accuracy",
]

Results = Mapping[str, Any]
Runs = Results | Sequence[Results] | Mapping[str, Results | Sequence[Results]]

# Okabe and Ito's colour-blind safe palette. Markers and dashes repeat what the colours say.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPX<>*"
DASHES = ("-", "--", ":", "-.")
ACCURACY = "Accuracy (%)"
MIN_BIN_ROWS = 10
MAX_CURVE_TASKS = 5


class _Figure(Figure):
    """Outside pyplot, so nothing needs closing, but a notebook still shows it."""

    def _repr_png_(self) -> bytes:
        return render(self, "png", dpi=100)


def render(figure: Figure, kind: str, dpi: int = 160) -> bytes:
    """The bytes of `figure` as a file of this `kind`, such as "png" or "pdf"."""
    content = io.BytesIO()
    # Journals refuse the Type 3 fonts that are the default.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format=kind, dpi=dpi)
    return content.getvalue()


def plain(text: object, width: int = 36) -> str:
    """Text that matplotlib will not read as mathematics, on at most two lines.

    The marks that a report puts after a label are never cut off.
    """
    words = re.sub(r"( [*†‡]){1,3}$", "", printable(text))
    wrapped = textwrap.fill(words, width, max_lines=2, placeholder="…")
    return wrapped.replace("$", r"\$") + printable(text).removeprefix(words)


def by_label(runs: Any, of_accuracy: bool = True) -> dict[str, list[Results]]:
    """Any form of `Runs` as a dict from a label to its seeds' results."""
    if not isinstance(runs, Mapping) or isinstance(runs.get("complete"), bool):
        runs = {"": runs}
    groups = {k: [each] if isinstance(each, Mapping) else list(each) for k, each in runs.items()}
    if of_accuracy and any("rmse" in run for group in groups.values() for run in group):
        raise InputError('These figures show accuracy. For regression, plot results["rmse"].')
    return groups


def _matrices(runs: Sequence[Results]) -> np.ndarray:
    """Percentages by seed, task learned and task scored; NaN where there is none."""
    count = len(runs[0]["accuracy"])
    values = np.full((len(runs), count, count), np.nan)
    for seed, run in enumerate(runs):
        for after, row in enumerate(run["accuracy"]):
            values[seed, after, : len(row or [])] = row or []
    return 100 * values


def _deviation(values: Any) -> Any:
    return np.std(values, axis=0, ddof=1 if len(values) > 1 else 0)


def _style(number: int) -> dict[str, Any]:
    colour, marker = COLOURS[number % len(COLOURS)], MARKERS[number % len(MARKERS)]
    dashes = DASHES[number // len(COLOURS) % len(DASHES)]
    return {"color": colour, "marker": marker, "linestyle": dashes, "markersize": 4.5}


def _panels(
    count: int = 1, size: tuple[float, float] = (4.8, 3.2), most_across: int = 1, **shared: Any
) -> tuple[Figure, Any]:
    columns = math.ceil(count / math.ceil(count / most_across))
    rows = math.ceil(count / columns)
    figure = _Figure((size[0] * columns + 0.6, size[1] * rows + 0.4), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared).flatten()
    for spare in axes[count:]:
        spare.remove()
    for panel in axes[:count]:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes[:count]


def _curve(panel: Axes, values: np.ndarray, number: int) -> Any:
    x, mean, spread = np.arange(values.shape[1]) + 1, values.mean(0), _deviation(values)
    style = _style(number)
    band = mean - spread, np.minimum(mean + spread, 100)
    panel.fill_between(x, *band, color=style["color"], alpha=0.15, linewidth=0)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return panel.plot(x, mean, **style)[0]


def _legend(figure: Figure, handles: Mapping[str, Any] | list[tuple[str, Any]]) -> None:
    """Beside the axes, in room made for it, so that it covers nothing."""
    pairs = list(handles.items()) if isinstance(handles, Mapping) else handles
    if not any(label for label, _ in pairs):
        return
    legend = figure.legend(
        [handle for _, handle in pairs],
        ["-"] * len(pairs),  # set below: matplotlib would drop a label that starts with "_"
        loc="outside right center",
        frameon=False,
        ncols=math.ceil(len(pairs) / 14),
    )
    for text, (label, _) in zip(legend.get_texts(), pairs, strict=True):
        text.set_text(plain(label, 28))
    box = legend.get_window_extent()
    figure.set_figwidth(figure.get_figwidth() + box.width / figure.dpi)
    figure.set_figheight(max(figure.get_figheight(), box.height / figure.dpi + 0.6))


def task_accuracy(runs: Runs) -> Figure:
    """Each task's accuracy as later ones arrive. Several settings get a panel for each task.

    Args:
        runs: One run's results, a list of results for several seeds, or a dict of either by label.
    """
    groups = by_label(runs)
    matrices = {label: _matrices(group) for label, group in groups.items()}
    names = [group[0]["tasks"] for group in groups.values()]
    if len(groups) == 1:
        figure, [panel] = _panels()
        [values] = matrices.values()
        _legend(figure, [(n, _curve(panel, values[:, :, k], k)) for k, n in enumerate(names[0])])
        panel.set(xlabel="Tasks learned", ylabel=ACCURACY)
        return figure
    figure, panels = _panels(max(map(len, names)), (1.8, 2.6), 5, sharex=True, sharey=True)
    handles = {}
    for task, panel in enumerate(panels):
        for number, (label, values) in enumerate(matrices.items()):
            if task < values.shape[2]:
                handles[label] = _curve(panel, values[:, :, task], number)
        shared = len({tuple(tasks) for tasks in names}) == 1
        panel.set_title(plain(names[0][task], 18) if shared else f"Task {task + 1}", fontsize=10)
        panel.set_xlabel("Tasks learned")
    figure.supylabel(ACCURACY, fontsize=10)
    _legend(figure, handles)
    return figure


def average_accuracy(runs: Runs) -> Figure:
    """The mean accuracy over the tasks learned so far.

    Args:
        runs: One run's results, a list of results for several seeds, or a dict of either by label.
    """
    figure, [panel] = _panels()
    handles = {}
    for number, (label, group) in enumerate(by_label(runs).items()):
        rows = [[np.mean(row or np.nan) for row in run["accuracy"]] for run in group]
        handles[label] = _curve(panel, 100 * np.array(rows), number)
    panel.set(xlabel="Tasks learned", ylabel="Average accuracy (%)")
    _legend(figure, handles)
    return figure


def final_accuracy(runs: Runs) -> Figure:
    """Each setting's average accuracy after the last task, with a dot for each seed.

    Args:
        runs: One run's results, a list of results for several seeds, or a dict of either by label.
    """
    groups = by_label(runs)
    figure, [panel] = _panels(size=(6.2, 0.38 * len(groups) + 0.7))
    for row, group in enumerate(groups.values()):
        values = [100 * run["average_accuracy"] for run in group]
        panel.plot(values, [row] * len(values), ".", color="0.55")
        panel.errorbar(np.mean(values), row, xerr=_deviation(values), capsize=3, **_style(0))
    panel.set_yticks(range(len(groups)), [plain(label) for label in groups])
    panel.set(xlabel="Final average accuracy (%)", ylim=(len(groups) - 0.5, -0.5))
    return figure


def against(runs: Runs, setting: str) -> Figure:
    """Final accuracy against a numeric setting, with a line for each label.

    Runs that have no number for it, such as `size` with no coreset, are drawn as a level line.

    Args:
        runs: The results, as a list or as a dict of lists by label.
        setting: The name of the setting for the horizontal axis, such as `"size"`.
    """
    groups = by_label(runs)
    configs = [run.get("config", {}) for group in groups.values() for run in group]
    if all(isinstance(config.get(setting, ""), str) for config in configs):
        raise InputError(f'These results have no numeric setting {setting!r}. See their "config".')
    figure, [panel] = _panels()
    handles: dict[str, Any] = {}
    ticks: set[float] = set()
    for number, (label, group) in enumerate(groups.items()):
        points: dict[Any, list[float]] = {}
        for run in group:
            value = run.get("config", {}).get(setting)
            place = None if isinstance(value, str) else value
            points.setdefault(place, []).append(100 * run["average_accuracy"])
        style = _style(number)
        level = points.pop(None, None)
        if level:
            mean, spread = float(np.mean(level)), _deviation(level)
            panel.axhspan(mean - spread, mean + spread, color=style["color"], alpha=0.12, lw=0)
            handles[label] = panel.axhline(mean, color=style["color"], linestyle="--")
        if points:
            x = sorted(points)
            means, spreads = ([f(points[value]) for value in x] for f in (np.mean, _deviation))
            handles[label] = panel.errorbar(x, means, spreads, capsize=3, **style)
            ticks.update(x)
    if ticks and min(ticks) > 0 and max(ticks) / min(ticks) >= 8:
        panel.set_xscale("log")
        panel.xaxis.set_minor_locator(NullLocator())
    if len(ticks) <= 8:
        panel.set_xticks(sorted(ticks), [f"{tick:g}" for tick in sorted(ticks)])
    name = {"size": "Coreset size for each task", "lr": "Learning rate"}.get(setting)
    panel.set_xlabel(name or plain(setting.replace("_", " ").capitalize()))
    panel.set_ylabel("Final average accuracy (%)")
    _legend(figure, handles)
    return figure


def accuracy_matrix(runs: Runs) -> Figure:
    """The accuracy on each task after each task, averaged over seeds.

    Args:
        runs: One run's results, a list of results for several seeds, or a dict of either by label.
    """
    groups = by_label(runs)
    means = [_matrices(group).mean(0) for group in groups.values()]
    side = min(max(0.42 * max(map(len, means)) + 1, 3.2), 6)
    figure, panels = _panels(len(groups), (side, side), 3)
    lowest = min(99.0, *(float(np.nanmin(mean)) for mean in means))
    for panel, mean, (label, group) in zip(panels, means, groups.items(), strict=True):
        count = len(mean)
        extent = (0.5, count + 0.5, count + 0.5, 0.5)
        image = panel.imshow(mean, "cividis", vmin=lowest, vmax=100, extent=extent)
        panel.grid(False)
        panel.set(xlabel="Task scored", ylabel="Tasks learned")
        panel.set_title(plain(label, 30), fontsize=10)
        if count <= 12:
            names = [plain(name, 12) for name in group[0]["tasks"]]
            rotation = 90 if max(map(len, names)) > 4 else 0
            panel.set_xticks(range(1, count + 1), names, rotation=rotation)
            panel.set_yticks(range(1, count + 1))
            for after, task in np.argwhere(~np.isnan(mean)):
                value = mean[after, task]
                ink = "black" if value > (lowest + 100) / 2 else "white"
                place = {"ha": "center", "va": "center", "fontsize": 8}
                panel.text(task + 1, after + 1, f"{value:.1f}", color=ink, **place)
    figure.colorbar(image, ax=list(panels), label=ACCURACY, shrink=0.8)
    return figure


def reliability(runs: Runs) -> Figure:
    """Accuracy against confidence, pooling tasks and seeds. Bins of under 10 rows are left out.

    Args:
        runs: One run's results, a list of results for several seeds, or a dict of either by label.
    """
    figure, [panel] = _panels(size=(3.6, 3.5))
    handles = [("Perfect calibration", panel.axline((100, 100), slope=1, color="0.6", ls=":"))]
    for number, (label, group) in enumerate(by_label(runs).items()):
        bins = np.sum([run["reliability"] for run in group], axis=0)
        rows, confidence, correct = bins[bins[:, 0] >= MIN_BIN_ROWS].T
        [line] = panel.plot(100 * confidence / rows, 100 * correct / rows, **_style(number))
        handles.append((label or "Predictions", line))
    panel.set(xlabel="Confidence (%)", ylabel=ACCURACY)
    _legend(figure, handles)
    return figure


def has_curves(run: Results) -> bool:
    return any(fit["epochs"] for fit in run.get("history", ()))


def learning_curves(runs: Runs) -> Figure:
    """The negative ELBO and its two terms in each fit, for the first seed of each setting.

    One setting also shows its KL by layer. Of many tasks, five are drawn, from first to last.

    Args:
        runs: One run's results, a list of results for several seeds, or a dict of either by label.
    """
    firsts = {label: group[0] for label, group in by_label(runs, of_accuracy=False).items()}
    if not all(map(has_curves, firsts.values())):
        raise InputError("These results have no learning curves. Train again, with an SVI guide.")
    count = min(len(run["history"]) for run in firsts.values())
    tasks = np.unique(np.linspace(0, count - 1, MAX_CURVE_TASKS).round().astype(int))
    terms = {"elbo": "−ELBO, nats", "log_likelihood": "−E log p(y), nats", "kl": "KL, nats"}
    figure, panels = _panels(3 * len(tasks), (2.0, 1.8), len(tasks), sharey="row")
    handles: dict[str, Any] = {}

    def draw(panel: Axes, x: Any, y: Any, label: str) -> None:
        style = _style([*handles, label].index(label))
        if len(x) > 1:  # only a lone point needs a marker to be seen
            style["markersize"] = 0
        [handles[label]] = panel.plot(x, y, **style)

    for row, (term, name) in zip(panels.reshape(3, -1), terms.items(), strict=True):
        for task, panel in zip(tasks, row, strict=True):
            for label, run in firsts.items():
                fit, sign = run["history"][task], 1 if term == "kl" else -1
                draw(panel, fit["epochs"], sign * np.array(fit[term]), label or "Whole network")
                if term == "kl" and len(firsts) == 1:
                    for site, kl in fit["kl_by_layer"].items():
                        draw(panel, fit["epochs"], kl, re.sub(r"^heads\.\d+", "head", site))
            panel.xaxis.set_major_locator(MaxNLocator(3, integer=True, min_n_ticks=1))
            if term == "elbo":
                panel.set_title(plain(run["tasks"][task], 18), fontsize=10)
        is_positive = all(np.all(line.get_ydata() > 0) for panel in row for line in panel.lines)
        row[0].set(ylabel=name, yscale="log" if is_positive else "symlog")
    figure.supxlabel("Epoch", fontsize=10)
    _legend(figure, handles)
    return figure
