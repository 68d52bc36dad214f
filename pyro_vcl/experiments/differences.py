"""What differs between the rows of a comparison, other than what their labels say."""

from typing import Any

from ..config.run import RunConfig
from ..config.usage import unused
from ..core.schedule import Schedule, resolve_fits
from ..networks.model.images import CHANNELS, FILTERS
from .results import Cell, describe, scenario_in

MAX_NAMES = 8


def used_settings(run: dict[str, Any]) -> dict[str, Any]:
    """The settings that `run` is known to have used, with one spelling for each meaning."""
    settings = dict(run["config"])
    config = RunConfig.model_construct(**settings)
    settings["scenario"] = scenario_in(run)
    settings["channels"] = config.channels or (CHANNELS if config.network == "cnn" else FILTERS)
    if settings.get("init_epochs") == "auto":
        schedule = Schedule(variances=config.variances)
        fits = resolve_fits(schedule, config.guide_entry, centre_prior=config.centre_prior)
        settings["init_epochs"] = fits.init_epochs
    idle = set(unused(config))
    idle.update(key for key in ("scenario", "size", "budget") if settings.get(key) is None)
    if config.method != "vcl":
        idle.add("guide")
    return {key: value for key, value in settings.items() if key not in idle}


def differences(cells: list[Cell]) -> list[str]:
    """A line for each such setting, with its values and the rows that have them."""
    configs = [run["config"] for cell in cells for run in cell.runs]
    # What only Python can set is recorded only where it is not the default.
    extras = {key: None for each in configs for key in each if key not in RunConfig.model_fields}
    names_its_data = all("tasks" in each for each in configs)
    values: dict[str, list[tuple[Cell, Any]]] = {}
    for cell in cells:
        for run in cell.runs:
            settings = extras | used_settings(run)
            if not names_its_data:  # so compare what the scores show of it
                settings["task names"] = " ".join(run["tasks"])
                settings["test rows"] = round(sum(rows for rows, *_ in run["reliability"]))
            for key, value in settings.items():
                values.setdefault(key, []).append((cell, value))
    lines = []
    for key, rows in values.items():
        axes = {"heads", "scenario"} if key in ("heads", "scenario") else {key}
        is_on_an_axis = key == "seed" or all(axes & cell.settings.keys() for cell, _ in rows)
        if len({value for _, value in rows}) > 1 and not is_on_an_axis:
            lines.append(f"{key}: {_values_by_row(rows)}.")
    return ["These settings differ between the rows that use them.", *lines] if lines else []


def _values_by_row(values: list[tuple[Cell, Any]]) -> str:
    """Such as "0.002 (adam), 0.005 (natural)". One axis names the rows, if it decides the value."""
    named = [(cell.label(), value) for cell, value in values]
    for axis in values[0][0].settings:
        by_axis = [(describe({axis: cell.settings.get(axis)}), value) for cell, value in values]
        if all(dict(by_axis)) and len(set(by_axis)) == len(dict(by_axis)):
            named = by_axis
            break
    names: dict[Any, list[str]] = {}
    for name, value in dict.fromkeys(named):
        names.setdefault("default" if value is None else value, []).append(name)
    for rows in names.values():
        if len(rows) > MAX_NAMES:
            rows[MAX_NAMES:] = [f"{len(rows) - MAX_NAMES} more"]
    return ", ".join(f"{value} ({'; '.join(rows)})" for value, rows in names.items())
