"""`pyro-vcl inspect`"""

from pathlib import Path
from typing import Any

import click

from pyro_vcl.errors import listing

from . import options

MAX_COLUMNS_SHOWN = 40


def _column_row(column: dict[str, Any]) -> list[str]:
    if column["categories"] is None:
        return [
            column["name"],
            "numeric",
            f"offset {column['offset']:.4g}, scale {column['scale']:.4g}",
        ]
    return [column["name"], "categorical", listing(c or "missing" for c in column["categories"])]


@click.command()
@click.argument("model", type=options.PATH)
@options.as_json
def inspect(model: Path, as_json: bool) -> None:
    """Show a model's tasks, classes, columns and updates."""
    from pyro_vcl.own_data.model import TableModel

    from . import display

    summary = TableModel.load(model, "cpu").summary()
    if as_json:
        display.print_json(summary)
        return
    config, stored, columns = summary["config"], summary["stored_rows"], summary["columns"]
    display.print_lines(
        f"{model}: {summary['kind']}, with the {config['guide']} guide and "
        f"{config['shared_layers']}×{config['width']} shared units.",
        f"It holds {stored:,} raw rows, as its coreset." if stored else "It holds no raw rows.",
        *[f"Not the exact VCL objective: {', '.join(summary['departures'])}."]
        * any(summary["departures"]),
        "",
    )
    tasks = ([name, t["label"], listing(t["classes"], 50)] for name, t in summary["tasks"].items())
    display.print_table("Tasks", ["Task", "Label", "Classes"], tasks, text_columns=3)
    if images := summary["images"]:
        kind = "colour" if images["colour"] else "grey"
        display.print_lines(
            f"Images become {images['width']}×{images['height']} {kind} pixels.", ""
        )
    else:
        rows = [_column_row(column) for column in columns[:MAX_COLUMNS_SHOWN]]
        if more := len(columns) - len(rows):
            rows.append([f"and {more:,} more", "", "see --json"])
        rows += [[name, "ignored", ""] for name in summary["ignored"]]
        display.print_table("Columns", ["Column", "Kind", "Encoding"], rows, text_columns=3)
    updates = (
        [
            *(number, u["time"][:16].replace("T", " "), u["file"], u["task"], f"{u['rows']:,}"),
            display.describe_scores(u["score_before"]).split(",")[0] if u["score_before"] else "–",
        ]
        for number, u in enumerate(summary["updates"], 1)
    )
    names = ["#", "When (UTC)", "File", "Task", "Rows", "Before learning"]
    display.print_table("Updates", names, updates, text_columns=4)
