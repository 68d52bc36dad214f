"""Reading the results in a run folder or a sweep folder. Importing this does not import torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from ..catalogue import scenario_of
from ..config.own_code import is_own_code
from ..errors import InputError, unknown
from ..migrations.runs import migrate_index, migrate_results
from .replacement import RESULTS, recover

MANIFEST, RUNS, COMPARISON = "sweep.json", "runs", "comparison.json"
SCORES = ("accuracy", "average_accuracy", "average_nll", "average_calibration_error")
DETAILS = ("tasks", "config", "nll", "calibration_error", "reliability", "forgetting", "departures")
UNCHECKED = "Some fits were not checked for convergence, and may have stopped early."


@dataclass
class Cell:
    """Runs that differ only in their seed."""

    settings: dict[str, Any]
    runs: list[dict[str, Any]] = field(default_factory=list)

    def label(self, *without: str) -> str:
        return describe({k: v for k, v in self.settings.items() if k not in without})


@dataclass
class Study:
    """The results of one sweep file. `missing` counts its runs that have not finished."""

    name: str
    title: str
    cells: list[Cell]
    description: str = ""
    preview: bool = False
    missing: int = 0


def describe(settings: dict[str, Any]) -> str:
    """Such as "kcenter, size 40": a name speaks for itself, and a number needs its key."""
    if "name" in settings:  # a label that was given in Python
        return settings["name"]
    words = [v if isinstance(v, str) else f"{k} {v}" for k, v in settings.items() if v is not None]
    return ", ".join("no coreset" if word == "none" else word for word in words)


def scenario_in(results: dict[str, Any]) -> str | None:
    """The scenario in words, or `None` where the user's own code made the tasks."""
    config = results["config"]
    if "tasks" not in config or is_own_code(config["tasks"]):
        return None
    name = scenario_of(config["tasks"], config["heads"], config.get("scenario"))
    return "task known" if name == "task" else f"{name}-incremental"


def has_unchecked_fits(results: dict[str, Any]) -> bool:
    return any(fit["converged"] is None for fit in results["history"])


def read_json(path: Path, migrate: Callable[[Path, Any], Any] = migrate_index) -> dict[str, Any]:
    try:
        return migrate(path, json.loads(path.read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and run it again.") from None


def finished_results(folder: Path) -> dict[str, Any] | None:
    if not (folder / RESULTS).is_file():
        return None
    results = read_json(folder / RESULTS, migrate_results)
    if not results.get("complete"):
        return None
    for key in (*SCORES, *DETAILS):
        if key not in results:
            raise InputError(f"{folder / RESULTS} lacks {key}. Delete it, and resume the run.")
    return results


def holds_runs(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / RESULTS).is_file()


def comparison_of(results: dict[str, list[Any]], title: str) -> Study:
    """The study of results that were gathered in Python, by label."""
    for label, runs in (results or {title: []}).items():
        if not runs or any(key not in run for run in runs for key in (*SCORES, *DETAILS)):
            raise InputError(f"{label!r} needs results of run_tasks, compare or load_results.")
        if any(run["tasks"] != runs[0]["tasks"] for run in runs):
            raise InputError(f"The runs of {label!r} have different tasks. Give each a label.")
    cells = [
        Cell({"name": name}, [migrate_results(name, r) if "format" in r else r for r in runs])
        for name, runs in results.items()
    ]
    return Study("comparison", title, cells)


def read_studies(folder: Path) -> list[Study]:
    """The finished runs of a sweep folder, or a run folder as a study of one run."""
    recover(folder)
    if (folder / COMPARISON).is_file() and not holds_runs(folder):
        stored = read_json(folder / COMPARISON)
        try:
            return [comparison_of(stored["results"], stored["title"])]
        except (InputError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder / COMPARISON} is damaged. Write it again.") from error
    if not (folder / MANIFEST).is_file():
        if not (folder / RESULTS).is_file():
            raise InputError(f"{folder} holds no run or sweep. Give the folder that --out named.")
        results = finished_results(folder)
        if results is None:
            raise InputError(f"The run in {folder} is unfinished. Finish it with train --resume.")
        tasks = Path(results["config"]["tasks"]).name
        return [Study("run", tasks, [Cell({"tasks": tasks}, [results])])]
    try:
        entries = read_json(folder / MANIFEST)["studies"]
        studies = [_read_study(folder, entry) for entry in entries]
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged. Delete it, and sweep again.") from error
    if not any(study.cells for study in studies):
        raise InputError(f"No run in {folder} has finished. Run the sweep again to continue it.")
    return studies


def _read_study(folder: Path, entry: dict[str, Any]) -> Study:
    cells: dict[str, Cell] = {}
    missing = 0
    for run in entry["runs"]:
        results = finished_results(folder / RUNS / run["id"])
        if results is None:
            missing += 1
            continue
        settings = {key: value for key, value in run["settings"].items() if key != "seed"}
        cells.setdefault(repr(settings), Cell(settings)).runs.append(results)
    words = entry["description"], entry["preview"]
    return Study(entry["name"], entry["title"], list(cells.values()), *words, missing)


def load_results(
    folder: str | PathLike[str], study: str | None = None
) -> dict[str, list[dict[str, Any]]]:
    """Read the finished runs of a run's or a sweep's folder.

    Args:
        folder: The `--out` of a run or a sweep, or a folder that `report` wrote.
        study: The name of the study to read, if the folder holds several.

    Returns:
        A dict from each setting's label to its seeds' results, as `pyro_vcl.plots` takes it.
    """
    studies = {found.name: found for found in read_studies(Path(folder))}
    if study is None and len(studies) == 1:
        [study] = studies
    if study not in studies:
        raise unknown("study", study, studies)
    return {cell.label() or "run": cell.runs for cell in studies[study].cells}
