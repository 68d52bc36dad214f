"""`pyro-vcl predict`"""

import io
import sys
from pathlib import Path
from typing import Any

import click

from . import options


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("data", type=options.PATH)
@options.task
@click.option("--id", "id_column", metavar="COLUMN", help="A column to copy into the output.")
@click.option(
    "--min-confidence",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="Leave the prediction empty where no class is this probable.",
)
@click.option(
    "--interval",
    "level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="P",
    help="The probability that a regression's interval covers. By default 0.9.",
)
@options.allow_missing
@options.dialect
@options.device
def predict(
    model: Path,
    data: Path,
    device: str,
    task: str | None,
    allow_missing: bool,
    dialect: dict[str, Any],
    **choices: Any,
) -> None:
    """Write a model's predictions for DATA to stdout, as CSV."""
    from pyro_vcl.own_data.encoders.batches import Reading
    from pyro_vcl.own_data.model import TableModel
    from pyro_vcl.own_data.output import write_predictions
    from pyro_vcl.own_data.readers.request import Dialect

    if isinstance(sys.stdout, io.TextIOWrapper):  # the same bytes under every locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    reading = Reading(task, dialect=Dialect(**dialect), allow_missing=allow_missing)
    write_predictions(TableModel.load(model, device), data, sys.stdout, reading, **choices)
    sys.stdout.flush()
