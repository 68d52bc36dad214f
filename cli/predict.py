"""`pyro-vcl predict`"""

from pathlib import Path
from typing import Any

import click

import pyro_vcl as vcl

from . import display, options
from .help import Sectioned


@click.command(cls=Sectioned)
@click.argument("model", type=options.PATH)
@click.argument("data", type=options.PATH)
@options.task
@options.id_column
@click.option(
    "--min-confidence",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="Leave the prediction empty for a row where no class has a probability of P or more.",
)
@click.option(
    "--max-novelty",
    type=click.FloatRange(0, 1),
    metavar="X",
    help="Leave the prediction empty for a row whose novelty is above X, which means that it "
    "is unlike the rows learned. An ordinary row has about 0.2.",
)
@click.option(
    "--reject-share",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="Choose that limit so that this share of ordinary rows is lost. Try 0.05.",
)
@click.option(
    "--explain",
    type=click.IntRange(1),
    metavar="N",
    help="Add the N columns that moved each row's prediction most, with their signed effects.",
)
@click.option(
    "--interval",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="P",
    help="The probability that a regression's interval holds the label. By default 0.9.",
)
@options.allow_missing
@options.loading
def predict(model: Path, data: Path, **flags: Any) -> None:
    """Write a model's predictions for DATA to stdout, as CSV."""
    from pyro_vcl.files import make_output_private

    make_output_private(data)
    with display.csv_output() as stream, display.Bars(hidden=stream.isatty()) as bars:
        loaded = vcl.Model.load(model, **options.for_loading(flags), progress=bars.step)
        loaded.write_predictions(data, stream, **flags)
