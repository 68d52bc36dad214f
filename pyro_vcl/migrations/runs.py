"""Run folders, and the folders of sweeps and comparisons."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import configs, require_format

FORMAT = 3  # of results.json and versions.json
INDEX_FORMAT = 1  # of sweep.json and comparison.json

UNCHECKED_FIT = {"converged": None, "learned": None, "variances": None, "precision": "full"}
NO_CURVES: dict[str, Any] = {key: [] for key in ("epochs", "elbo", "log_likelihood", "kl")}


def migrate_index(source: object, index: dict[str, Any]) -> dict[str, Any]:
    require_format(source, index.get("format"), INDEX_FORMAT)
    return index


def migrate_run_config(saved: dict[str, Any]) -> dict[str, Any]:
    """Every format up to 4 saved a temperature, so one that is missing was not set."""
    first = configs.FIRST_RUN_SETTINGS | {"temperature": None}
    return saved | {key: value for key, value in first.items() if key not in saved}


def migrate_results(source: object, results: dict[str, Any]) -> dict[str, Any]:
    require_format(source, results.get("format"), FORMAT)
    fits = results.get("history", [NO_CURVES | {"kl_by_layer": {}}] * len(results.get("tasks", ())))
    complete = {"format": FORMAT, "history": [UNCHECKED_FIT | fit for fit in fits]}
    if "config" in results:
        complete["config"] = migrate_run_config(results["config"])
    return (
        results | {key: results.get(key, []) for key in ("stopped_early", "not_learned")} | complete
    )


def migrate_versions(source: object, versions: dict[str, Any]) -> dict[str, Any]:
    if require_format(source, versions.get("format"), FORMAT) == FORMAT:
        return versions
    reader = versions.pop("reader", 1)  # 1 is the first release, and 2 the second
    rules = {"plain_columns": reader < 2, "ignores_case": reader < 3, "plain_encoder": reader < 3}
    rules["drops_totals"] = reader >= 2
    unknown = dict.fromkeys(["data_dir", "data_digest", "encoder_digest", "encoder_settings"])
    unknown["encoder_processor"] = None
    return unknown | versions | {"format": FORMAT, "rules": rules}


def earlier_config_formats(files: Iterable[Path]) -> list[int]:
    """Those that wrote some runs' configs, the newest first. A sweep may have begun under any."""
    lines = (re.match(rb"format = (\d+)", file.read_bytes()) for file in files if file.is_file())
    return sorted({int(line[1]) for line in lines if line} & {*range(1, configs.FORMAT)})[::-1]
