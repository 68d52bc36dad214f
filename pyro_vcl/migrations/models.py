"""Model files."""

from typing import Any

from . import require_format
from .runs import UNCHECKED_FIT
from .tables import migrate_exact_heads, migrate_table

FORMAT = 7
TRIAL = ("auto", None)  # the KL weights under which `learn` tried a stronger refinement

Document = dict[str, Any]


def migrate_model(source: object, document: Document, tensors: dict[str, Any]) -> None:
    """Change a file's `document` and its `tensors` in place."""
    found = require_format(source, document["format"], FORMAT)
    if found == FORMAT:
        return
    if table := document["notes"].get("table"):
        migrate_table(table)
    if found == 1:
        _from_format_1(document)
    if document["kind"] == "VCL":
        _migrate_network(document, tensors, found)
    elif document["kind"] == "Continual":
        document["settings"].setdefault("local_guide", None)
        _migrate_posterior(document["posterior"], "posterior", tensors)
        _complete_history(document, document.pop("batches"))
    else:
        migrate_exact_heads(document["heads"], tensors)
    document["format"] = FORMAT


def _from_format_1(document: Document) -> None:
    settings = document["settings"]
    document["kind"] = "VCL"
    if settings["guide"] == {"name": "exact", "options": {}}:  # which ignored these two
        for name in ("schedule", "refinement"):
            settings[name] |= {"objective": "elbo", "kl_weight": 1.0}
    # Only a run's own config said that its model trains on stored rows.
    method = document["notes"].get("results", {}).get("config", {}).get("method")
    if method in ("coreset-only", "joint"):
        settings["guide"] = {"name": "replay", "options": {}}


def _migrate_network(document: Document, tensors: dict[str, Any], found: int) -> None:
    absent: Document = {"traits": None, "pretrained": {}, "prior_latents": [], "columns": None}
    document |= absent | document
    document["network"] = {
        "own_head": False,
        "unreplaced": [],
        "is_double": False,
        "has_fast_path": True,
    }
    settings = document["settings"]
    settings |= {"loss": None, "optim": None, "augment": None, "terms": []} | settings
    settings["forget"] = 1.0
    if isinstance(settings["guide"], dict) and settings["guide"]["name"] == "kronecker":
        settings["guide"]["name"] = "tempered"
    likelihood = settings["likelihood"]
    if isinstance(likelihood, dict) and likelihood["kind"] == "calibrated":
        likelihood.setdefault("classes_per_task", None)
    for schedule in (settings["schedule"], settings["refinement"]):
        schedule |= {"precision": "full", "cuda_graph": None} | schedule
        # Up to format 5, Adam moved the variances under one term of the ELBO.
        if found < 3 or (found < 6 and schedule["objective"] != "elbo"):
            schedule["variances"] = "adam"
    _complete_history(document, len(document["tasks"]))
    _migrate_posterior(document["posterior"], "posterior", tensors)
    _migrate_coreset(document, tensors)
    for number, (_, refined) in enumerate(document["refined"]):
        _migrate_posterior(refined, f"refined/{number}", tensors)


def _migrate_coreset(document: Document, tensors: dict[str, Any]) -> None:
    """Every coreset was for refinement. Rehearsal replaces the stronger one that `learn` tried."""
    settings, tasks = document["settings"], document.pop("tasks")
    is_replay = settings["guide"] == {"name": "replay", "options": {}}
    document["coreset"] = [[head, is_replay] for head in tasks]
    if not isinstance(settings["coreset"], dict):
        return
    settings["coreset"]["use"] = "refine"
    table = document["notes"].get("table")
    if not table or (table["config"]["kl_weight"], table["config"]["refine_kl_weight"]) != TRIAL:
        return
    settings["coreset"]["use"], table["config"]["coreset_use"] = None, "auto"
    sites = [site for factor in document["posterior"]["factors"] for site, _ in factor]
    for number, (head, outputs) in enumerate(document["heads"]):
        # The classes' counts were not recorded, so the kept rows' shares stand in.
        labels = [tensors[f"coreset/{at}/y"] for at, own in enumerate(tasks) if own == head]
        if not labels[0].is_floating_point():
            kept = sum((y.bincount(minlength=outputs) for y in labels), labels[0].new_zeros(()))
            rows = sum(update["rows"] for update in table["updates"] if update["task"] == head)
            layers = (
                s for s in sites if s.startswith(f"heads.{number}.") and s.endswith(".weight")
            )
            name = max(layers, key=lambda site: int(site.split(".")[2])) + "/rows"
            document["posterior"]["statistics"].append(name)
            tensors[f"posterior/statistics/{name}"] = kept * rows / kept.sum().clamp_min(1)


def _complete_history(document: Document, fits: int) -> None:
    history = document.get("history", [{"layers": []}] * fits)
    document["history"] = [UNCHECKED_FIT | fit for fit in history]


def _migrate_posterior(posterior: Document, prefix: str, tensors: dict[str, Any]) -> None:
    posterior["output_bases"] = []
    # Format 5 kept an output layer's calibration, a sharpness, under the layer's own name.
    names = posterior.setdefault("statistics", [])
    for at, name in enumerate(names):
        if name.endswith(".weight"):
            names[at] = f"{name}/sharpness"
            tensors[f"{prefix}/statistics/{names[at]}"] = tensors.pop(f"{prefix}/statistics/{name}")
