"""Bringing an older model file's document up to the newest format."""

from typing import Any

FORMAT = 2


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    return _from_format_1(document) if document["format"] == 1 else document


def _from_format_1(document: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"loss": None, "optim": None, **document["settings"]}
    if settings["guide"] == {"name": "exact", "options": {}}:  # which ignored these two
        for name in ("schedule", "refinement"):
            settings[name] = settings[name] | {"objective": "elbo", "kl_weight": 1.0}
    # Only a run's own config said that its model trains on stored rows.
    method = document["notes"].get("results", {}).get("config", {}).get("method")
    if method in ("coreset-only", "joint"):
        settings["guide"] = {"name": "replay", "options": {}}
    return document | {"format": 2, "kind": "VCL", "settings": settings}
