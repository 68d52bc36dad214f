"""A sweep file, expanded into validated runs. Importing this does not import torch."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from ..config import recipes
from ..config.recipes import Layer, normalised, table
from ..config.run import RunConfig, is_own_network
from ..errors import InputError, unknown
from ..files import write_atomically
from .results import MANIFEST, MANIFEST_FORMAT, RUNS, describe, finished_results, read_json

POSTER_STUDIES = ("plasticity", "coreset-size", "task-accuracy", "ordering", "architecture")
MAX_RUNS = 10_000
SIZES = ("size", "budget")


@dataclass(frozen=True)
class Run:
    config: RunConfig
    settings: dict[str, Any]
    """The settings that vary in its study, at this run's values."""

    @cached_property
    def id(self) -> str:
        """Its folder's name, from a hash of config and data, so that studies share equal runs."""
        text = json.dumps(self.config.model_dump(exclude_defaults=True), sort_keys=True)
        text += self.config.data_digest() or ""
        digest = hashlib.sha256(text.encode()).hexdigest()
        return f"{slug(Path(self.config.tasks).stem)}-{digest[:10]}"

    @property
    def label(self) -> str:
        return describe(self.settings) or "the only run"


@dataclass(frozen=True)
class Sweep:
    name: str
    title: str
    description: str
    preview: bool
    runs: list[Run]


def slug(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text).strip("-")[:60] or "study"


def plan(source: str, flags: Layer, quick: bool = False) -> Sweep:
    """Every run of a sweep file. `quick` applies its `[quick]` table, on the embedded digits."""
    base = recipes.read(source)
    report = table(base.pop("report", {}), "report")
    for key in report.keys() - {"title", "description"}:
        raise unknown("key of [report]", key, ("title", "description"))
    grid = _grid(base.pop("grid", {}))
    variants = table(base.pop("variants", {}), "variants") or {"": {}}
    preview = _grid(base.pop("quick", {}))
    if quick:
        grid |= preview
        flags = {"tasks": "split-digits", **flags}

    variants = {name: normalised(table(own, f"variants.{name}")) for name, own in variants.items()}
    grids = {name: grid | _grid(own.pop("grid", {})) for name, own in variants.items()}
    networks = [own.get("network") for own in (base, *variants.values())]
    networks += [network for axes in grids.values() for network in axes.get("network", ())]
    named = flags.get("network", "")
    if is_own_network(named) and named in networks:
        # The flag then only says that the user trusts this code. Other networks stay as they are.
        flags = {key: value for key, value in flags.items() if key != "network"}

    runs: dict[str, Run] = {}
    for name, variant in variants.items():
        fixed = {*variant, *flags}
        if fixed & set(SIZES):  # a size takes the place of a budget, and the other way round
            fixed.update(SIZES)
        label = {"variant": name} if name else {}
        for point in _points({key: axis for key, axis in grids[name].items() if key not in fixed}):
            try:
                layers = [base, point, variant, flags]
                config = recipes.resolve(layers, RunConfig, named=named)
                if point.get("scenario") and config.scenario is None:
                    raise InputError(f"it does not go with --heads {config.heads}. Drop --heads.")
            except InputError as error:
                where = f" ({describe(label | point)})" if label or point else ""
                raise InputError(f"In {source}{where}: {error}") from None
            run = Run(config, label | {key: getattr(config, key, point[key]) for key in point})
            runs.setdefault(name + run.id, run)
    stem = Path(source).stem
    title, description = str(report.get("title", stem)), str(report.get("description", ""))
    return Sweep(slug(stem), title, description, quick, list(runs.values()))


def _grid(value: Any) -> dict[str, list[Any]]:
    grid = normalised(table(value, "grid"))
    keys = [*RunConfig.model_fields, "recipe"]
    for key, values in grid.items():
        if key not in keys:
            raise unknown("setting in [grid]", key, keys)
        if not isinstance(values, list) or not values:
            raise InputError(f"In [grid], {key} must be a list of values, such as [1, 2].")
    return grid


def _points(axes: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    count = math.prod(map(len, axes.values()))
    if count > MAX_RUNS:
        raise InputError(f"The grid has {count:,} runs, above the limit of {MAX_RUNS:,}. Split it.")
    for values in product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        if point.get("coreset") == "none":  # one run with no coreset, not one for each size
            point |= {key: None for key in SIZES if key in point}
        yield point


def write_manifest(out: Path, sweeps: Sequence[Sweep]) -> None:
    """Record the studies in `out`. One of the same name is replaced, but its runs stay."""
    path = out / MANIFEST
    earlier = read_json(path, MANIFEST_FORMAT)["studies"] if path.exists() else []
    studies = {study["name"]: study for study in earlier}
    for sweep in sweeps:
        runs = [{"id": run.id, "settings": run.settings} for run in sweep.runs]
        studies[sweep.name] = vars(sweep) | {"runs": runs}
    document = {"format": MANIFEST_FORMAT, "studies": list(studies.values())}
    write_atomically(path, json.dumps(document, indent=1) + "\n")


def unfinished(sweeps: Sequence[Sweep], out: Path | None) -> list[Run]:
    runs = {run.id: run for sweep in sweeps for run in sweep.runs}
    return [r for r in runs.values() if out is None or not finished_results(out / RUNS / r.id)]
