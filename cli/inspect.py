"""`pyro-vcl inspect`"""

import math
from pathlib import Path
from typing import Any

import click

import pyro_vcl as vcl
from pyro_vcl.errors import NoTableError, listing

from . import display, options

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
    if column["clock"] == "date":
        return [name, "date", "trend; day, week and year"]
    if column["clock"]:
        return [name, column["clock"], "cycle of the day"]
    kind = f"numeric, in {units[name]}" if units.get(name) else "numeric"
    return [name, kind, f"offset {column['offset']:.4g}, scale {column['scale']:.4g}"]


def _update_row(number: int, update: dict[str, Any]) -> list[object]:
    time, scores = update["time"][:16].replace("T", " "), update["score_before"]
    file = "(unlearned)" if "unlearned" in update else update["file"]
    headline = display.describe_scores(scores).split(",")[0] if scores else "–"
    return [number, time, file, update["task"], f"{update['rows']:,}", headline]


def _print_importance(summary: dict[str, Any], task: str) -> None:
    from pyro_vcl.own_data.effects import IMPORTANCE_COLUMNS, importance_rows

    if rows := importance_rows(summary, task):
        title = f"Importance for {summary['tasks'][task]['label']!r}: how far a column moves"
        display.print_table(f"{title} a prediction on average", IMPORTANCE_COLUMNS, rows, 2)


def _inspect_network(model: Path, as_json: bool) -> None:
    from pyro_vcl.networks import vcl_file  # Pyro is slow to import
    from pyro_vcl.storage.container import ModelFile

    summary = vcl_file.summary(ModelFile.read(model, vcl_file.KIND))
    if as_json:
        display.print_json(summary)
        return
    display.print_lines(
        f"{model}: a Bayesian network, with the heads {listing(summary['heads']) or 'to come'}.",
        f"It holds {summary['stored_rows']:,} raw rows.",
        "",
    )
    for kind in ("learned", "fixed"):
        shapes = summary[kind]
        title = f"{kind.capitalize()}: {sum(map(math.prod, shapes.values())):,} values"
        rows = ([name, " × ".join(map(str, shape))] for name, shape in shapes.items())
        if shapes:
            display.print_table(title, ["Name", "Shape"], rows)


@click.command()
@click.argument("model", type=options.PATH)
@options.as_json
def inspect(model: Path, as_json: bool) -> None:
    """Show a model's tasks, classes, columns and their importance, and updates.

    For a network that `train` or Python saved, show which weights are learned and which are fixed.
    """
    try:
        summary = vcl.Model.load(model).summary(importance=True)
    except NoTableError:
        _inspect_network(model, as_json)
        return
    if as_json:
        display.print_json(summary)
        return
    stored, columns = summary["stored_rows"], summary["columns"]
    display.print_lines(
        f"{model}: {summary['kind']}, with {summary['description']}.",
        f"It holds {stored:,} raw rows, as its coreset." if stored else "It holds no raw rows.",
    )
    if summary["forget"] != 1:
        display.print_lines(f"It forgets old evidence, with --forget {summary['forget']}.")
    if summary["departures"]:
        display.print_lines(f"Not the exact VCL objective: {', '.join(summary['departures'])}.")
    display.print_lines("")
    tasks = ([name, t["label"], listing(t["classes"], 50)] for name, t in summary["tasks"].items())
    display.print_table("Tasks", ["Task", "Label", "Classes"], tasks, text_columns=3)
    images = summary["images"]
    if images and not images["column"]:
        kind = "colour" if images["colour"] else "grey"
        size = f"{images['width']}×{images['height']}"
        display.print_lines(f"Images become {size} {kind} pixels.", "")
    else:
        rows = [_column_row(column, summary["units"]) for column in columns[:MAX_COLUMNS_SHOWN]]
        if more := len(columns) - len(rows):
            rows.append([f"and {more:,} more", "", "see --json"])
        rows += [[name, "no value yet", ""] for name in summary["awaited"]]
        rows += [[name, "ignored", ""] for name in summary["ignored"]]
        display.print_table("Columns", ["Column", "Kind", "Encoding"], rows, text_columns=3)
    for task in summary["tasks"]:
        _print_importance(summary, task)
    updates = (_update_row(*numbered) for numbered in enumerate(summary["updates"], 1))
    names = ["#", "When (UTC)", "File", "Task", "Rows", "Before learning"]
    display.print_table("Updates", names, updates, text_columns=4)
