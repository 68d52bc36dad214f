"""`pyro-vcl learn`"""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from pyro_vcl.config.settings import ModelConfig
from pyro_vcl.errors import listing

from . import options

SECTIONS = {
    "categorical": "Reading DATA",
    "text": "Text and photos",
    "forget": "Drift",
    "task": "Other options",
    "coreset": "Network: stored rows (any option from here on makes the model a network)",
    "shared_layers": "Network: layers, likelihood, guide and prior",
    "objective": "Network: the fit",
    "refine_epochs": "Network: refinement and prediction",
    "seed": "Other options",
}
OF_THE_BATCH = ("task", "add_columns", "allow_missing", "force", "min_score")


@click.command(cls=options.Sectioned, sections=SECTIONS)
@click.argument("model", type=options.PATH)
@click.argument("data", type=options.PATH)
@click.option("--label", metavar="COLUMN", help="What to predict. The model remembers it.")
@click.option("--regression", is_flag=True, help="The label is a quantity, not a class.")
@click.option("--ignore", multiple=True, metavar="COLUMNS", help="Columns to drop, such as an id.")
@click.option("--categorical", multiple=True, metavar="COLUMNS", help="Numbers that are names.")
@click.option("--weight", metavar="COLUMN", help="Each row's weight. The model remembers it.")
@click.option("--add-columns", is_flag=True, help="Take in columns that the model has not met.")
@options.allow_missing
@options.dialect
@click.option("--text", multiple=True, metavar="COLUMNS", help="Free text, such as a message.")
@click.option(
    "--image", multiple=True, metavar="COLUMNS", help="Paths of images, from DATA's folder."
)
@options.encoding
@click.option(
    "--image-size",
    type=int,
    metavar="N",
    help="Pixels a side. Fewer are faster, and less accurate.",
)
@click.option(
    "--forget",
    metavar="RATE|auto",
    help="The share of the old evidence to keep at each batch, or auto to let recent scores "
    "choose. By default 1. The model remembers it.",
)
@click.option("--dry-run", is_flag=True, help="Only check and score the batch.")
@click.option(
    "--min-score", type=float, metavar="X", help="Refuse a batch of lower accuracy, or lower R²."
)
@click.option("--task", metavar="NAME", help="The head to update. A new name adds one.")
@click.option("--force", is_flag=True, help="Learn a batch that the model has seen before.")
@options.config
@options.device
@options.as_json
@options.settings(ModelConfig)
def learn(
    model: Path,
    data: Path,
    dry_run: bool,
    config: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Create MODEL from a batch of your own DATA, or continue it.

    DATA is a CSV, TSV, JSON Lines, Parquet, xlsx or NPZ file, - for standard input, or a folder of
    images with one subfolder for each class. It is scored before it is learned.

    By default the model is an exact Bayesian head. It needs no tuning, and remembers whatever the
    order of the batches. --config network gives a Bayesian network instead.
    """
    from pyro_vcl.config import recipes

    settings = {key: flags.pop(key) for key in ModelConfig.model_fields}
    layers = [recipes.read(config) if config else {}, options.given(settings)]
    if not model.exists():
        recipes.resolve_for_tables(layers)  # so that a mistake is reported before torch loads

    from pyro_vcl.own_data.update import opened, updating

    from . import display

    choices, scored = {key: flags.pop(key) for key in OF_THE_BATCH}, []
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
        unscored = " It would be the first batch, so it has no score." * (not scored)
        display.print_lines(f"The batch can be learned.{unscored} Nothing was written.")
    elif as_json:
        updates = learner.summary()["updates"]
        display.print_json({"update": len(updates), **updates[-1]})
    else:
        display.print_lines(*_outcome(model, learner.summary(), bool(choices["task"])))


def _outcome(model: Path, summary: dict[str, Any], names_task: bool) -> Iterator[str]:
    from .display import counted_rows

    last, number = summary["updates"][-1], len(summary["updates"])
    new = f", and the new classes {listing(last['new_classes'])}" if last["new_classes"] else ""
    task = f" for task {last['task']!r}" if len(summary["tasks"]) > 1 or names_task else ""
    yield f"Learned {counted_rows(last['rows'])}{task}{new}. {model} is at update {number}."
    if last["forget"] == "auto" and last["score_before"]:
        used = [f"{rate:g} (weight {weight:.0%})" for rate, weight in last["rates"] if weight]
        yield f"Share of the old evidence kept, as recent scores chose: {', '.join(used)}."
