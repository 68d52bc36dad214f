"""`pyro-vcl predict`"""

from pathlib import Path
from typing import Any

import click

from . import options


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("data", type=options.PATH)
@options.task
@options.id_column
@click.option(
    "--min-confidence",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="Leave the prediction empty where no class is this probable.",
)
@click.option(
    "--max-novelty",
    type=click.FloatRange(0, 1),
    metavar="X",
    help="Leave the prediction empty for a row this unlike every known class. Try 0.5.",
)
@click.option(
    "--interval",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="P",
    help="The probability that a regression's interval covers. By default 0.9.",
)
@options.allow_missing
@options.dialect
@options.encoding
@options.device
def predict(model: Path, data: Path, **flags: Any) -> None:
    """Write a model's predictions for DATA to stdout, as CSV."""
    from pyro_vcl.own_data.api import Model

    from . import display

    with display.csv_output() as stream, display.Bars(hidden=stream.isatty()) as bars:
        loaded = Model.load(model, **options.of_model(flags), progress=bars.step)
        loaded.write_predictions(data, stream, **flags)
