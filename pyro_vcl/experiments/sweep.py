"""A sweep file, expanded into validated runs. Importing this does not import torch."""

import hashlib
import json
import math
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from ..config import own_code
from ..config.documents import Document, Layer, Source, normalised, read, table
from ..config.recipes import explain
from ..config.run import RunConfig
from ..config.sections import check_setting
from ..errors import InputError, unknown
from ..files import write_atomically
from ..migrations.configs import FIRST_RUN_SETTINGS
from ..migrations.runs import INDEX_FORMAT, earlier_config_formats
from .replacement import CONFIG
from .results import MANIFEST, RUNS, describe, finished_results, read_json

POSTER_STUDIES = ("plasticity", "coreset-size", "task-accuracy", "ordering", "architecture")
MAX_RUNS = 10_000
SIZES = ("size", "budget")
KEEPS_DEFAULTS = "The sweep in {out} keeps the defaults that it began with."


@dataclass(frozen=True)
class Run:
    config: RunConfig
    settings: dict[str, Any]
    """The settings that vary in its study, at this run's values."""

    @cached_property
    def id(self) -> str:
        """Its folder's name, from a hash of config and data, so that studies share equal runs."""
        # Not against the defaults, or a name would come to mean other settings when one moves.
        changed = {key: value for key, value in self.config if value != FIRST_RUN_SETTINGS[key]}
        text = json.dumps(changed, sort_keys=True) + (self.config.data_digest() or "")
        text += own_code.digest(self.config.own_code.values())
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

    @property
    def ids(self) -> set[str]:
        return {run.id for run in self.runs}


def slug(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text).strip("-")[:60] or "study"


def plan(
    source: str,
    flags: Layer,
    quick: bool = False,
    imports: Collection[str] = (),
    out: Path | None = None,
) -> Sweep:
    """Every run of a sweep file, with a warning for each setting that some run does not use.

    Args:
        source: A shipped study's name, or a file.
        flags: Settings that override the file's.
        quick: Apply the file's `[quick]` table, on the embedded digits.
        imports: The modules whose code the file may name.
        out: Its folder. If the sweep began there under other defaults, it keeps those.
    """
    sweep, messages = _expand(read(source), source, flags, quick, imports)
    studies = _studies(out) if out else {}
    if out and sweep.name in studies:
        begun = {run["id"] for run in studies[sweep.name]["runs"]}
        for version in earlier_config_formats(out / RUNS / name / CONFIG for name in begun):
            with suppress(InputError):
                then, said = _expand(read(source, version), source, flags, quick, imports)
                if len(begun & then.ids) > len(begun & sweep.ids):
                    sweep, messages = then, [*said, KEEPS_DEFAULTS.format(out=out)]
    for message in dict.fromkeys(messages):
        warnings.warn(message, stacklevel=2)
    return sweep


def _expand(
    base: Document, source: str, flags: Layer, quick: bool, imports: Collection[str]
) -> tuple[Sweep, list[str]]:
    title, description = _words(table(base.pop("report", {}), "report"), Path(source).stem)
    grid = _grid(base.pop("grid", {}), base.source)
    variants = table(base.pop("variants", {}), "variants") or {"": {}}
    quick_grid = _grid(base.pop("quick", {}), base.source)
    if quick:
        flags = {"tasks": "split-digits", **flags}

    variants = {name: normalised(table(own, f"variants.{name}")) for name, own in variants.items()}
    grids = {name: grid | _grid(own.pop("grid", {}), base.source) for name, own in variants.items()}
    unlabelled = set()  # a preview's fixed settings would lengthen every label
    if quick:
        grids = {name: axes | quick_grid for name, axes in grids.items()}
        unlabelled = {key for key, axis in quick_grid.items() if len(axis) == 1}
    networks = [own.get("network") for own in (base, *variants.values())]
    networks += [network for axes in grids.values() for network in axes.get("network", ())]
    if own_code.is_own_code(flags.get("network")) and flags["network"] in networks:
        # The flag then only says that the user trusts this code. Other networks stay as they are.
        imports = [*imports, flags["network"]]
        flags = {key: value for key, value in flags.items() if key != "network"}

    runs: dict[str, Run] = {}
    messages: list[str] = []
    for name, variant in variants.items():
        fixed = {*variant, *flags}
        if fixed & set(SIZES):  # a size takes the place of a budget, and the other way round
            fixed.update(SIZES)
        label = {"variant": name} if name else {}
        for point in _points({key: axis for key, axis in grids[name].items() if key not in fixed}):
            layers = [*_recipes_first(base, [point, variant]), flags]
            try:
                resolution = explain(layers, RunConfig, trusted=imports)
                config = resolution.config
                if point.get("scenario") and config.scenario is None:
                    raise InputError(f"it does not go with --heads {config.heads}. Drop --heads.")
            except InputError as error:
                where = f" ({describe(label | point)})" if label or point else ""
                preview = ", which --quick moves to the digits" if quick else ""
                raise InputError(f"In {source}{where}{preview}: {error}") from None
            messages += resolution.warnings()
            # Runs that differ only in what they do not use are one run.
            idle = resolution.unused.keys()
            shown = [key for key in point if key not in idle and key not in unlabelled]
            varied = {key: getattr(config, key, point[key]) for key in shown}
            identity = name + config.model_dump_json(exclude=set(idle))
            runs.setdefault(identity, Run(config, label | varied))
    return Sweep(slug(Path(source).stem), title, description, quick, [*runs.values()]), messages


def _recipes_first(base: Document, parts: Sequence[Layer]) -> list[Document]:
    """The parts of one file, so that no part's recipe overrides what another part says."""
    own = {key: value for key, value in base.items() if key != "recipe"}
    first = {key: value for key, value in base.items() if key == "recipe"}
    recipes, settings = zip(*map(_recipes_and_settings, parts), strict=True)
    return [Document(layer, base.source) for layer in (first, *recipes, own, *settings)]


def _recipes_and_settings(layer: Layer) -> tuple[Layer, Layer]:
    """Each has the `when` sections of `layer`."""
    recipes, settings = {}, {}
    for key, value in layer.items():
        if isinstance(value, Mapping):
            recipes[key], settings[key] = _recipes_and_settings(value)
        else:
            (recipes if key == "recipe" else settings)[key] = value
    return recipes, settings


def _words(report: dict[str, Any], default_title: str) -> tuple[str, str]:
    for key, value in report.items():
        if key not in ("title", "description"):
            raise unknown("key of [report]", key, ("title", "description"))
        if not isinstance(value, str):
            raise InputError(f"In [report], {key} must be text in quotes, but is {value!r}.")
    return report.get("title", default_title), report.get("description", "")


def _grid(value: Any, source: Source) -> dict[str, list[Any]]:
    grid = normalised(table(value, "grid"))
    keys = [*RunConfig.model_fields, "recipe"]
    for key, values in grid.items():
        if key not in keys:
            raise unknown("setting in [grid]", key, keys)
        if not isinstance(values, list) or not values:
            raise InputError(f"In [grid], {key} must be a list of values, such as [1, 2].")
        for each in values:
            try:
                check_setting(key, each)
            except InputError as error:
                raise InputError(f"In the [grid] of {source.name}: {error}") from None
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


def _studies(out: Path) -> dict[str, Any]:
    stored = read_json(out / MANIFEST)["studies"] if (out / MANIFEST).exists() else []
    return {study["name"]: study for study in stored}


def write_manifest(out: Path, sweeps: Sequence[Sweep]) -> None:
    """Record the studies in `out`. One of the same name is replaced, but its runs stay."""
    studies = _studies(out)
    for sweep in sweeps:
        runs = [{"id": run.id, "settings": run.settings} for run in sweep.runs]
        studies[sweep.name] = vars(sweep) | {"runs": runs}
    document = {"format": INDEX_FORMAT, "studies": list(studies.values())}
    write_atomically(out / MANIFEST, json.dumps(document, indent=1) + "\n")


def unfinished(sweeps: Sequence[Sweep], out: Path | None) -> list[Run]:
    runs = {run.id: run for sweep in sweeps for run in sweep.runs}
    return [r for r in runs.values() if out is None or not finished_results(out / RUNS / r.id)]
