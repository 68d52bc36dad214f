"""`pyro-vcl learn`"""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from pyro_vcl.config.settings import ModelConfig
from pyro_vcl.errors import listing

from . import display, options
from .help import Sectioned

BATCH_FLAGS = (
    *("task", "add_columns", "allow_missing", "min_score"),
    *("force", "new_rows_only", "keep_outliers", "drop_outliers"),
)


@click.command(cls=Sectioned, first=["label", "regression", "ignore", "task", "config"])
@click.argument("model", type=options.PATH)
@click.argument("data", type=options.PATH)
@click.option("--label", metavar="COLUMN", help="The column to predict. The model remembers it.")
@click.option("--regression", is_flag=True, help="Treat the label as a quantity, not as a class.")
@options.setting("ignore", multiple=True)
@options.setting("categorical", multiple=True)
@click.option("--weight", metavar="COLUMN", help="The column of row weights, which is remembered.")
@click.option("--add-columns", is_flag=True, help="Learn from columns that are new to the model.")
@options.allow_missing
@options.setting("text", multiple=True)
@click.option(
    "--image",
    multiple=True,
    metavar="COLUMNS",
    help="The columns that hold paths of images, relative to DATA's folder.",
)
@options.setting("image_size", type=int)
@click.option(
    "--forget",
    metavar="RATE|auto",
    help="The share of the old evidence to keep at each batch, or auto to let recent scores "
    "choose. By default 1, which keeps all of it. The model remembers it.",
)
@click.option("--dry-run", is_flag=True, help="Check and score the batch, but do not learn it.")
@click.option(
    "--min-score", type=float, metavar="X", help="Refuse a batch whose accuracy, or R², is below X."
)
@click.option("--task", metavar="NAME", help="The task to update. A new name adds a head for it.")
@click.option("--force", is_flag=True, help="Learn rows even if the model has seen them before.")
@click.option("--new-rows-only", is_flag=True, help="Leave out the rows that it has seen before.")
@click.option(
    "--keep-outliers",
    is_flag=True,
    help="Learn a batch even if its labels would wreck the model: wild values, other units, or "
    "swapped classes.",
)
@click.option("--drop-outliers", is_flag=True, help="Leave out the rows that have wild labels.")
@options.config
@options.loading
@options.as_json
@options.settings(ModelConfig)
def learn(
    model: Path, data: Path, dry_run: bool, config: str | None, as_json: bool, **flags: Any
) -> None:
    """Create MODEL from a batch of your own DATA, or continue it.

    DATA is a CSV, TSV, JSON Lines, Parquet, xlsx or NPZ file, - for standard input, or a folder of
    images with one subfolder for each class. It is scored before it is learned.

    By default the model is an exact Bayesian head. It needs no tuning, and remembers whatever the
    order of the batches. --config network gives a Bayesian network instead, and so does any option
    in the sections from Network to Coreset and refinement.
    """
    from pyro_vcl.config import documents, recipes

    layers = [documents.read(config) if config else {}, flags.pop("settings")]
    if not model.exists():
        # So that a mistake is reported before torch loads. Learning gives the warnings.
        with warnings.catch_warnings(action="ignore"):
            recipes.resolve_for_tables(layers)

    from pyro_vcl.own_data.update import opened, updating

    choices, scored = {key: flags.pop(key) for key in BATCH_FLAGS}, []
    bars = display.Bars()
    flags |= {"config": layers, "may_create": True, "progress": bars.step}
    access = nullcontext(opened(model, **flags)) if dry_run else updating(model, **flags)
    with bars, access as learner:

        def on_score(scores: dict[str, Any]) -> None:
            scored.append(scores)
            with bars.paused():
                say = bars.say if as_json else display.print_lines
                say(f"Before learning, on this batch: {display.describe_scores(scores)}")
                say(display.describe_baseline(scores))

        learner.learn(data, **choices, dry_run=dry_run, on_score=on_score)
    if dry_run and as_json:
        display.print_json({"update": None, "score_before": scored[0] if scored else None})
    elif dry_run:
        unscored = "" if scored else " It would be the first batch, so it has no score."
        display.print_lines(f"The batch can be learned.{unscored} Nothing was written.")
    elif as_json:
        updates = learner.summary()["updates"]
        display.print_json({"update": len(updates), **updates[-1]})
    else:
        display.print_lines(*_outcome(model, learner.summary(), bool(choices["task"])))


def _outcome(model: Path, summary: dict[str, Any], names_task: bool) -> Iterator[str]:
    last, number = summary["updates"][-1], len(summary["updates"])
    new = f", and the new classes {listing(last['new_classes'])}" if last["new_classes"] else ""
    task = f" for task {last['task']!r}" if len(summary["tasks"]) > 1 or names_task else ""
    rows = display.counted_rows(last["rows"])
    yield f"Learned {rows}{task}{new}. {model} is at update {number}."
    if last["repeats"]:
        yield f"Left out {display.counted_rows(last['repeats'])} that it had learned before."
    if last["forget"] == "auto" and last["score_before"]:
        used = [f"{rate:g} (weight {weight:.0%})" for rate, weight in last["rates"] if weight]
        yield f"Share of the old evidence kept, as recent scores chose: {', '.join(used)}."
