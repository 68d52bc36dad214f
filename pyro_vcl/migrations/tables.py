"""What `learn` stores in a model file: its table, and the exact heads."""

import math
import zlib
from typing import Any

from .configs import FIRST_MODEL_SETTINGS, without_ignored_weights

Document = dict[str, Any]

# The keys that formats have added, with the values that mean what their absence did.
FEATURE = {"clock": None, "buckets": 0} | dict.fromkeys(
    ["is_constant", "is_pixel", "is_late", "is_verbatim", "keeps_case"], False
)
DIALECT = dict.fromkeys(["decimal", "dates", "missing", "encoding", "header"])
SCHEMA = {"pixel_row": 0, "awaited": [], "habits": {"dialect": DIALECT, "units": {}}}
UPDATE = {"forget": 1.0, "outliers": [], "repeats": 0, "calibration": None} | dict.fromkeys(
    ["id", "weight", "late_columns", "misses", "rates", "residue", "slack", "weighing", "labels"]
)
WILD = 1000.0


def migrate_table(table: Document) -> None:
    table |= {"forget": 1.0, "profiles": {}, "hashes": {}} | table
    table["config"] = FIRST_MODEL_SETTINGS | table["config"]
    if table.pop("format", None) == 1:
        table["config"] = without_ignored_weights(table["config"])
    schema = table["schema"] = SCHEMA | table["schema"]
    schema["habits"] = schema["habits"] | {"zones": {}}
    schema.pop("grows", None)  # which the kind of learner implies
    for feature in schema["features"]:
        feature |= FEATURE | feature
        if encoder := feature.get("encoder"):
            encoder |= {"settings": None, "processor": None} | encoder
    if schema["images"]:
        schema["images"] = {"levels": None, "column": None} | schema["images"]
    for profile in table["profiles"].values():
        for key, counts in profile["categories"].items():
            profile["categories"][key] = {_hash(f"{key}\n={n}"): c for n, c in counts.items()}
    for target in table["targets"].values():
        target |= {"is_count": False, "weight": None, "is_categorical": True} | target
    for update in table["updates"]:
        update["hashed"] = "each row" if "residue" in update else "sorted rows"
        update |= UPDATE | update
        if update["score_before"]:
            update["score_before"].setdefault("baseline", None)


def _hash(name: str) -> str:
    """Up to format 6, a category went by its text, and this hash of it seeded its weights."""
    return f"hash:{zlib.crc32(name.encode(errors='replace')):08x}"


def migrate_exact_heads(heads: list[Document], tensors: dict[str, Any]) -> None:
    for number, head in enumerate(heads):
        # Format 4 did not tell batches apart. All of its own count as the source 0.
        head |= {"regret": 0.0, "gradients": None, "ledger": {"0": 1.0}} | head
        head["selects_columns"] = False
        if head["kind"] == "classes":
            head |= {"line_scales": None, "pool": []}
        else:
            ends = [head[key] for key in ("least", "greatest", "least_positive")]
            head |= {"ranges": {"0": ends}, "squares": {}, "mean_leverage": 0.0} | head
        records = tensors[f"exact/{number}/records"]
        tensors.setdefault(f"exact/{number}/sources", records.new_zeros(len(records)).long())
        tensors.setdefault(f"exact/{number}/novelties", records.new_full([len(records)], math.nan))
        # A head may take format 6's limit on values, unless its sums hold a wild one.
        basis = head["basis"]
        spans = [span for name, span in basis["ranges"].items() if name not in basis["periods"]]
        is_tame = all(abs(end) <= WILD for span in spans for end in span)
        basis.setdefault("wild", WILD if is_tame else None)
        for at, (name, column, *others) in enumerate(basis["inputs"]):
            seed = None
            if name.startswith(f"{column}\n="):
                name, seed = f"{column}\n={_hash(name)}", int(_hash(name)[-8:], 16)
            basis["inputs"][at] = [name, column, *others[:3], seed]
