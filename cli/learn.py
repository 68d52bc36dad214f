"""`pyro-vcl learn`"""

from pathlib import Path
from typing import Any

import click

from pyro_vcl.config.settings import ModelConfig
from pyro_vcl.errors import listing

from . import options


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("data", type=options.PATH)
@click.option("--label", metavar="COLUMN", help="What to predict. The model remembers it.")
@click.option("--task", metavar="NAME", help="The head to update. A new name adds one.")
@click.option("--regression", is_flag=True, help="The label is a quantity, not a class.")
@click.option("--ignore", multiple=True, metavar="COLUMNS", help="Columns to drop, such as an id.")
@click.option("--categorical", multiple=True, metavar="COLUMNS", help="Numbers that are names.")
@click.option("--force", is_flag=True, help="Learn a batch that the model has seen before.")
@options.decimal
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
    **flags: Any,
) -> None:
    """Create MODEL from a batch of your own DATA, or continue it.

    DATA is a CSV, TSV, Parquet, xlsx or NPZ file, or a folder of images with one subfolder for
    each class. It is scored before it is learned. If classes will arrive a few at a time, start
    the model with --config new-classes.
    """
    from pyro_vcl.config import recipes

    settings = {key: flags.pop(key) for key in ModelConfig.model_fields}
    layers = [recipes.read(config) if config else {}, options.given(settings)]
    if not model.exists():
        recipes.resolve(layers, ModelConfig)  # so that a mistake is reported before torch loads

    from pyro_vcl.own_data import update

    from . import display

    with display.Bars() as bars:

        def on_score(scores: dict[str, Any]) -> None:
            line = f"Before learning, on this batch: {display.describe_scores(scores)}"
            with bars.paused():
                (bars.say if as_json else display.print_lines)(line)

        learned = update.learn(
            model,
            data,
            update.Reading(**flags),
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
