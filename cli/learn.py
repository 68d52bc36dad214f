"""`pyro-vcl learn`"""

from pathlib import Path
from typing import Any

import click

from pyro_vcl.config.settings import ModelConfig
from pyro_vcl.errors import listing

from . import options

SECTIONS = {
    "categorical": "Reading DATA",
    "task": "Other options",
    "coreset": "Network: stored rows (any option from here on makes the model a network)",
    "shared_layers": "Network: layers, likelihood, guide and prior",
    "objective": "Network: the fit",
    "refine_epochs": "Network: refinement and prediction",
    "seed": "Other options",
}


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
@click.option("--task", metavar="NAME", help="The head to update. A new name adds one.")
@click.option("--force", is_flag=True, help="Learn a batch that the model has seen before.")
@options.config
@options.device
@options.as_json
@options.settings(ModelConfig)
def learn(
    model: Path,
    data: Path,
    force: bool,
    config: str | None,
    device: str,
    as_json: bool,
    dialect: dict[str, Any],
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

    from pyro_vcl.own_data import update
    from pyro_vcl.own_data.encoders.batches import Reading
    from pyro_vcl.own_data.readers.request import Dialect

    from . import display

    with display.Bars() as bars:

        def on_score(scores: dict[str, Any]) -> None:
            with bars.paused():
                say = bars.say if as_json else display.print_lines
                say(f"Before learning, on this batch: {display.describe_scores(scores)}")
                say(display.describe_baseline(scores))

        learned = update.learn(
            model,
            data,
            Reading(**flags, dialect=Dialect(**dialect)),
            layers,
            force=force,
            device=device,
            on_score=on_score,
            progress=bars.step,
        )
    last = learned.updates[-1]
    if as_json:
        display.print_json({"update": len(learned.updates), **last})
        return
    new = f", and the new classes {listing(last['new_classes'])}" if last["new_classes"] else ""
    task = f" for task {last['task']!r}" if len(learned.targets) > 1 or flags["task"] else ""
    display.print_lines(
        f"Learned {last['rows']:,} rows{task}{new}. {model} is at update {len(learned.updates)}."
    )
