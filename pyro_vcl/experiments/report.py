"""A report on a run or a sweep: one HTML page, its figures, and its tables in LaTeX and CSV."""

import csv
import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from matplotlib.figure import Figure

from .. import pages, plots
from ..catalogue import guide_named
from ..files import Barriers, barriers_of, write_atomically
from ..text import spreadsheet_safe
from . import latex
from .differences import differences, used_settings
from .replacement import CONFIG
from .results import RUNS, UNCHECKED, Cell, Study, has_unchecked_fits, read_studies, scenario_in
from .sweep import slug

MAX_LINES = 12  # more settings than this in one figure cannot be told apart
COLUMNS = ("Setting", "Accuracy, %", "Forgetting, points", "NLL", "Calibration error, %", "Seeds")
PREVIEW = "This is only a preview, on the small embedded digits. The full study may differ."
MARKS = {"departures": "*", "stopped_early": "†", "not_learned": "‡"}
KEY = {"*": "inexact objective", "†": "stopped early", "‡": "task not learned"}
FROM_PYTHON = "Results from Python do not name their data. Check that it is that of the saved runs."

Runs = list[dict[str, Any]]
Plot = tuple[str, str, Callable[[Any], Figure], dict[str, Runs]]
"""A figure's name and caption, the function that draws it, and the runs that it shows."""


def _marks(runs: Runs) -> list[str]:
    return [mark for key, mark in MARKS.items() if any(run[key] for run in runs)]


def _mean_and_deviation(cell: Cell, key: str, scale: float = 100, digits: int = 2) -> str:
    values = [run[key] * scale for run in cell.runs if run[key] is not None]
    if not values:
        return "–"
    mean = f"{fmean(values):.{digits}f}"
    return f"{mean} ± {stdev(values):.{digits}f}" if len(values) > 1 else mean


def _optional_scores(study: Study) -> Iterator[str]:
    """The scores that only some runs ask for, as the mean over seeds."""
    for cell in study.cells:
        label, first = cell.label() or study.title, cell.runs[0]
        if "forward_transfer" in first:
            gain = _mean_and_deviation(cell, "forward_transfer")
            yield f"{label}: forward transfer {gain} points."
        for measure in first.get("unseen_auroc", ()):
            heads = zip(*(run["unseen_auroc"][measure] for run in cell.runs), strict=True)
            each = (f"{n} {fmean(a):.2f}" for n, a in zip(first["tasks"], heads, strict=True))
            yield (
                f"{label}: AUROC of the {measure.replace('_', ' ')} against "
                f"{first['config'].get('unseen', 'unseen rows')}, by head: {', '.join(each)}."
            )


def summary_rows(study: Study) -> list[list[str]]:
    """For each setting, the mean ± standard deviation over seeds, under `COLUMNS`."""
    return [
        [
            " ".join([cell.label() or study.title, *_marks(cell.runs)]),
            _mean_and_deviation(cell, "average_accuracy"),
            _mean_and_deviation(cell, "forgetting"),
            _mean_and_deviation(cell, "average_nll", scale=1, digits=3),
            _mean_and_deviation(cell, "average_calibration_error"),
            str(len(cell.runs)),
        ]
        for cell in study.cells
    ]


def notes(study: Study) -> list[str]:
    """The sentences that go under a study's table."""
    runs = [run for cell in study.cells for run in cell.runs]
    found = ["Mean ± standard deviation over seeds, after the last task."]
    scenarios = {scenario_in(run) for run in runs}
    if len(scenarios) == 1 and None not in scenarios:
        found.append(f"Scenario: {scenarios.pop()}.")
    if any(run["config"].get("validation") for run in runs):
        found.append("Runs with the setting validation are scored on held-out training rows.")
    departures = dict.fromkeys(", ".join(run["departures"]) for run in runs)
    if any(departures):
        found.append(f"* Not the exact VCL objective: {'; '.join(filter(None, departures))}.")
    if "†" in _marks(runs):
        found.append("† A fit stopped early, far from convergence.")
    if "‡" in _marks(runs):
        found.append("‡ A task was not learned.")
    if any(map(has_unchecked_fits, runs)):
        found.append(UNCHECKED)
    if study.missing:
        found.append(f"{study.missing} of its runs failed or are unfinished, and are left out.")
    if len({"tasks" in run["config"] for run in runs}) > 1:
        found.append(FROM_PYTHON)
    if study.preview:
        found.append(PREVIEW)
    return [*found, *_optional_scores(study), *differences(study.cells)]


def _figures(study: Study) -> Iterator[tuple[str, str, Figure]]:
    """Each figure's name, caption and drawing, for one benchmark at a time."""
    names = [cell.runs[0]["config"].get("tasks") for cell in study.cells]
    benchmarks: dict[str, list[Cell]] = {}
    for tasks, cell in zip(names, study.cells, strict=True):
        benchmarks.setdefault(Path(tasks).name if all(names) else study.title, []).append(cell)
    for benchmark, cells in benchmarks.items():
        prefix = study.name if len(benchmarks) == 1 else f"{study.name}-{slug(benchmark)}"
        title = benchmark + (" (preview)" if study.preview else "")
        for name, caption, draw, groups in _plots(cells, benchmark):
            yield f"{prefix}-{name}", caption, _marked_figure(draw, groups, title)


def _marked_figure(draw: Callable[[Any], Figure], groups: dict[str, Runs], title: str) -> Figure:
    """A figure whose labels have the table's marks, with a key to those beneath it."""
    figure = draw({" ".join([label, *_marks(runs)]): runs for label, runs in groups.items()})
    marks = _marks([run for runs in groups.values() for run in runs])
    # A figure of one setting may not show its label.
    figure.suptitle(plots.plain(" ".join([title, *marks]) if len(groups) == 1 else title))
    if marks:
        key = "   ".join(f"{mark} {KEY[mark]}" for mark in marks)
        figure.supxlabel(f"{figure.get_supxlabel()}\n{key}".strip(), fontsize=9)
    return figure


def _plots(cells: list[Cell], benchmark: str) -> Iterator[Plot]:
    runs = {cell.label("tasks") or benchmark: cell.runs for cell in cells}
    for key in dict.fromkeys(key for cell in cells for key in cell.settings):
        values = {cell.settings.get(key) for cell in cells} - {None}
        if len(values) < 2 or any(type(value) not in (int, float) for value in values):
            continue  # only a numeric setting that varies gets an axis
        lines: dict[str, Runs] = {}
        for cell in cells:
            # A run that does not use the setting gets a level line, not a point at the default.
            seeds = [run | {"config": used_settings(run)} for run in cell.runs]
            lines.setdefault(cell.label("tasks", key) or benchmark, []).extend(seeds)
        is_used = any(key in run["config"] for seeds in lines.values() for run in seeds)
        if is_used and len(lines) <= MAX_LINES:
            draw = partial(plots.against, setting=key)
            yield f"by-{key}", f"Final accuracy against {key}.", draw, lines
    if len(cells) > 1:
        yield "final", "Final accuracy. Small dots are single seeds.", plots.final_accuracy, runs
    if len(cells) > MAX_LINES:
        return
    timed = {label: seeds for label, seeds in runs.items() if all(map(_has_every_row, seeds))}
    if timed:
        yield "tasks", "Each task's accuracy as later ones arrive.", plots.task_accuracy, timed
        yield "average", "Accuracy over the tasks so far.", plots.average_accuracy, timed
        yield "matrix", "Accuracy on each task, after each task.", plots.accuracy_matrix, timed
    yield "reliability", "Accuracy against confidence, over all tasks.", plots.reliability, runs
    fitted = {label: seeds for label, seeds in runs.items() if all(map(_has_an_elbo, seeds))}
    if fitted:
        caption = "Each fit's ELBO and its two terms, for the first seed."
        yield "learning", caption, plots.learning_curves, fitted


def _has_every_row(run: dict[str, Any]) -> bool:
    return all(run["accuracy"])


def _has_an_elbo(run: dict[str, Any]) -> bool:
    """A point estimate's "KL" is only a penalty, which may be negative."""
    config = run["config"]
    is_point = config.get("method") != "vcl" or guide_named(config["guide"]).is_point
    return plots.has_curves(run) and not is_point


def _tidy_rows(study: Study) -> Iterator[dict[str, Any]]:
    """One row for each run, task learned, and task scored."""
    for cell in study.cells:
        for run in cell.runs:
            for after, row in enumerate(run["accuracy"], 1):
                is_last = after == len(run["accuracy"])
                for task, accuracy in enumerate(row or []):
                    yield {
                        "study": study.name,
                        "setting": cell.label(),
                        "after_task": after,
                        "task": task + 1,
                        "task_name": run["tasks"][task],
                        "accuracy": accuracy,
                        "nll": run["nll"][task] if is_last else None,
                        "calibration_error": run["calibration_error"][task] if is_last else None,
                        **run["config"],
                    }


def _csv(studies: list[Study]) -> str:
    rows = [row for study in studies for row in _tidy_rows(study)]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {k: spreadsheet_safe(v) if isinstance(v, str) else v for k, v in row.items()}
        )
    return text.getvalue()


def _section(study: Study, figures: Path, barriers: Barriers) -> Iterator[str]:
    yield pages.element("h2", study.title)
    if study.preview:
        yield pages.element("p", PREVIEW, "preview")
    yield pages.element("p", " ".join(study.description.split()))
    yield pages.table(COLUMNS, summary_rows(study))
    yield from (pages.element("p", note, "note") for note in notes(study) if note != PREVIEW)
    for name, caption, figure in _figures(study):
        png = plots.render(figure, "png")
        write_atomically(figures / f"{name}.png", png, barriers)
        write_atomically(figures / f"{name}.pdf", plots.render(figure, "pdf"), barriers)
        yield pages.picture(png, figure.get_figwidth(), caption)


def write_report(folder: Path) -> list[Study]:
    """Write report.html, report.tex, results.csv and figures/ into `folder`."""
    studies = read_studies(folder)
    # Each run's config is as private as its data, which may have moved since.
    barriers = barriers_of([folder / CONFIG, *folder.glob(f"{RUNS}/*/{CONFIG}")])
    (folder / "figures").mkdir(exist_ok=True)
    parts = [
        "<h1>Variational Continual Learning</h1>",
        "<p>Bands and bars show one standard deviation over seeds.</p>",
        *(part for study in studies for part in _section(study, folder / "figures", barriers)),
    ]
    write_atomically(folder / "results.csv", _csv(studies), barriers)
    tables = [latex.section(s.title, COLUMNS, summary_rows(s), notes(s)) for s in studies]
    write_atomically(folder / "report.tex", latex.document(tables), barriers)
    write_atomically(folder / "report.html", pages.page("pyro-vcl report", parts), barriers)
    return studies
