"""Bringing an older model file's document up to the newest format."""

from typing import Any

# Format 4 added the exact head, 5 a checksum, and 6 the settings of a pretrained encoder.
# What a file lacks of those has a default.
FORMAT = 6


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    if document["format"] == 1:
        document = _from_format_1(document)
    if document["format"] == 2:
        document = _from_format_2(document)
    return _from_format_5(document) if document["format"] <= 5 else document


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


def _from_format_2(document: dict[str, Any]) -> dict[str, Any]:
    if document["kind"] != "VCL":
        return document | {"format": 3}
    settings = dict(document["settings"])
    for name in ("schedule", "refinement"):
        settings[name] = settings[name] | {"variances": "adam"}
    unknown: dict[str, Any] = {"layers": [], "converged": None, "learned": None}
    history = [unknown] * len(document["tasks"])
    return document | {"format": 3, "settings": settings, "history": history}


def _from_format_5(document: dict[str, Any]) -> dict[str, Any]:
    """Every fit had full precision. Under one term of the ELBO, Adam updated the variances."""
    if document["kind"] != "VCL":
        return document
    settings = dict(document["settings"])
    for name in ("schedule", "refinement"):
        settings[name] = settings[name] | {"precision": "full"}
        if settings[name]["objective"] != "elbo":
            settings[name] = settings[name] | {"variances": "adam"}
    return document | {"settings": settings}
