"""`pyro-vcl inspect`"""

from pathlib import Path
from typing import Any

import click

from pyro_vcl.errors import listing

from . import options

MAX_COLUMNS_SHOWN = 40


def _column_row(column: dict[str, Any], units: dict[str, str]) -> list[str]:
    name = column["name"]
    if encoder := column.get("encoder"):
        revision = f" at {encoder['revision'][:12]}" if encoder["revision"] else ""
        size = f", {encoder['image_size']} pixels" if encoder["image_size"] else ""
        return [name, encoder["kind"], f"{encoder['name']}{revision}{size}"]
    if "width" in column:
        return [name, "text", f"n-grams, hashed into {column['width']:,} inputs"]
    if column["categories"] is not None:
        named = listing(category or "missing" for category in column["categories"])
        if column["buckets"]:
            named = f"{named}; others are hashed" if named else "hashed"
        return [name, "categorical", named]
    if column["clock"]:
        is_date = column["clock"] == "date"
        return [
            name,
            column["clock"],
            "trend; day, week and year" if is_date else "cycle of the day",
        ]
    kind = f"numeric, in {unit}" if (unit := units.get(name)) else "numeric"
    return [name, kind, f"offset {column['offset']:.4g}, scale {column['scale']:.4g}"]


@click.command()
@click.argument("model", type=options.PATH)
@options.as_json
def inspect(model: Path, as_json: bool) -> None:
    """Show a model's tasks, classes, columns and updates."""
    from pyro_vcl.own_data.api import Model

    from . import display

    summary = Model.load(model).summary()
    if as_json:
        display.print_json(summary)
        return
    config, stored, columns = summary["config"], summary["stored_rows"], summary["columns"]
    learner = "the exact head"
    if summary["learner"] == "network":
        units = f"{config['shared_layers']}×{config['width']} shared units"
        learner = f"the {config['guide']} guide and {units}"
    display.print_lines(
        f"{model}: {summary['kind']}, with {learner}.",
        f"It holds {stored:,} raw rows, as its coreset." if stored else "It holds no raw rows.",
        *[f"It forgets old evidence, with --forget {summary['forget']}."]
        * (summary["forget"] != 1),
        *[f"Not the exact VCL objective: {', '.join(summary['departures'])}."]
        * any(summary["departures"]),
        "",
    )
    tasks = ([name, t["label"], listing(t["classes"], 50)] for name, t in summary["tasks"].items())
    display.print_table("Tasks", ["Task", "Label", "Classes"], tasks, text_columns=3)
    if (images := summary["images"]) and not images["column"]:
        kind = "colour" if images["colour"] else "grey"
        display.print_lines(
            f"Images become {images['width']}×{images['height']} {kind} pixels.", ""
        )
    else:
        rows = [_column_row(column, summary["units"]) for column in columns[:MAX_COLUMNS_SHOWN]]
        if more := len(columns) - len(rows):
            rows.append([f"and {more:,} more", "", "see --json"])
        rows += [[name, "no value yet", ""] for name in summary["awaited"]]
        rows += [[name, "ignored", ""] for name in summary["ignored"]]
        display.print_table("Columns", ["Column", "Kind", "Encoding"], rows, text_columns=3)
    updates = (
        [
            *(
                number,
                u["time"][:16].replace("T", " "),
                u["file"] + " (unlearned)" * ("unlearned" in u),
                u["task"],
                f"{u['rows']:,}",
            ),
            display.describe_scores(u["score_before"]).split(",")[0] if u["score_before"] else "–",
        ]
        for number, u in enumerate(summary["updates"], 1)
    )
    names = ["#", "When (UTC)", "File", "Task", "Rows", "Before learning"]
    display.print_table("Updates", names, updates, text_columns=4)
