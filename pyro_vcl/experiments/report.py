"""A report on a run or a sweep: one HTML page, its figures, and a tidy table."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from matplotlib.figure import Figure

from .. import pages, plots
from ..files import write_atomically
from ..text import spreadsheet_safe
from .results import UNCHECKED, Cell, Study, predates_checks, read_studies, scenario_in
from .sweep import slug

MAX_LINES = 12  # more settings than this in one figure cannot be told apart
COLUMNS = ("Setting", "Accuracy, %", "Forgetting, points", "NLL", "Calibration error, %", "Seeds")
PREVIEW = "This is only a preview, on the small embedded digits. It does not reproduce the poster."
MARKS = {"departures": "*", "stopped_early": "†", "not_learned": "‡"}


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
                f"{first['config']['unseen']}, by head: {', '.join(each)}."
            )


def summary_rows(study: Study) -> list[list[str]]:
    """For each setting, the mean ± standard deviation over seeds, under `COLUMNS`."""
    return [
        [
            " ".join(
                [cell.label() or study.title, *(MARKS[key] for key in MARKS if cell.has(key))]
            ),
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
    found = ["Mean ± standard deviation over seeds, after the last task."]
    scenarios = {scenario_in(cell.runs[0]) for cell in study.cells}
    if len(scenarios) == 1:
        found.append(f"Scenario: {scenarios.pop()}.")
    if any(cell.runs[0]["config"]["validation"] for cell in study.cells):
        found.append("Runs with `validation` are scored on held-out training rows.")
    departures = dict.fromkeys(", ".join(cell.runs[0]["departures"]) for cell in study.cells)
    if any(departures):
        found.append(f"* Not the exact VCL objective: {'; '.join(filter(None, departures))}.")
    if any(cell.has("stopped_early") for cell in study.cells):
        found.append("† A fit stopped early, far from convergence.")
    if any(cell.has("not_learned") for cell in study.cells):
        found.append("‡ A task was not learned.")
    if any(predates_checks(run) for cell in study.cells for run in cell.runs):
        found.append(UNCHECKED)
    if study.missing:
        found.append(f"{study.missing} of its runs failed or are unfinished, and are left out.")
    return [*found, *_optional_scores(study)]


def _figures(study: Study) -> Iterator[tuple[str, str, Figure]]:
    """Each figure's name, caption and drawing, for one benchmark at a time."""
    benchmarks: dict[str, list[Cell]] = {}
    for cell in study.cells:
        benchmarks.setdefault(Path(cell.runs[0]["config"]["tasks"]).name, []).append(cell)
    for benchmark, cells in benchmarks.items():
        prefix = study.name if len(benchmarks) == 1 else f"{study.name}-{slug(benchmark)}"
        for name, caption, figure in _benchmark_figures(cells, benchmark):
            figure.suptitle(plots.plain(benchmark + (" (preview)" if study.preview else "")))
            yield f"{prefix}-{name}", caption, figure


def _benchmark_figures(cells: list[Cell], benchmark: str) -> Iterator[tuple[str, str, Figure]]:
    runs = {cell.label("tasks") or benchmark: cell.runs for cell in cells}
    for key in dict.fromkeys(key for cell in cells for key in cell.settings):
        values = {cell.settings.get(key) for cell in cells} - {None}
        if len(values) < 2 or any(type(value) not in (int, float) for value in values):
            continue  # only a numeric setting that varies gets an axis
        lines: dict[str, list[Any]] = {}
        for cell in cells:
            lines.setdefault(cell.label("tasks", key) or benchmark, []).extend(cell.runs)
        if len(lines) <= MAX_LINES:
            yield f"by-{key}", f"Final accuracy against {key}.", plots.against(lines, key)
    if len(cells) > 1:
        yield "final", "Final accuracy. Small dots are single seeds.", plots.final_accuracy(runs)
    if len(cells) > MAX_LINES:
        return
    timed = {label: seeds for label, seeds in runs.items() if all(map(_has_every_row, seeds))}
    if timed:
        yield "tasks", "Each task's accuracy as later ones arrive.", plots.task_accuracy(timed)
        yield "average", "Accuracy over the tasks so far.", plots.average_accuracy(timed)
        yield "matrix", "Accuracy on each task, after each task.", plots.accuracy_matrix(timed)
    yield "reliability", "Accuracy against confidence, over all tasks.", plots.reliability(runs)
    fitted = {label: seeds for label, seeds in runs.items() if all(map(_has_an_elbo, seeds))}
    if fitted:
        caption = "Each fit's ELBO and its two terms, for the first seed."
        yield "learning", caption, plots.learning_curves(fitted)


def _has_every_row(run: dict[str, Any]) -> bool:
    return all(run["accuracy"])


def _has_an_elbo(run: dict[str, Any]) -> bool:
    """A point estimate's "KL" is only a penalty, which may be negative."""
    is_point = run["config"]["method"] != "vcl" or run["config"]["guide"] == "delta"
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


def _section(study: Study, figures: Path) -> Iterator[str]:
    yield pages.element("h2", study.title)
    if study.preview:
        yield pages.element("p", PREVIEW, "preview")
    yield pages.element("p", " ".join(study.description.split()))
    yield pages.table(COLUMNS, summary_rows(study))
    yield pages.element("p", " ".join(notes(study)), "note")
    for name, caption, figure in _figures(study):
        png = plots.render(figure, "png")
        write_atomically(figures / f"{name}.png", png)
        write_atomically(figures / f"{name}.pdf", plots.render(figure, "pdf"))
        yield pages.picture(png, figure.get_figwidth(), caption)


def write_report(folder: Path) -> list[Study]:
    """Write report.html, results.csv and figures/ into `folder`."""
    studies = read_studies(folder)
    (folder / "figures").mkdir(exist_ok=True)
    parts = [
        "<h1>Variational Continual Learning</h1>",
        "<p>Bands and bars show one standard deviation over seeds.</p>",
        *(part for study in studies for part in _section(study, folder / "figures")),
    ]
    write_atomically(folder / "results.csv", _csv(studies))
    write_atomically(folder / "report.html", pages.page("pyro-vcl report", parts))
    return studies
