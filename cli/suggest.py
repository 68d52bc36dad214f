"""`pyro-vcl suggest`"""

from pathlib import Path
from typing import Any

import click

from . import options


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("data", type=options.PATH)
@click.option("--count", type=int, default=20, metavar="N", help="How many rows. By default 20.")
@options.id_column
@options.task
@options.allow_missing
@options.dialect
@options.device
def suggest(model: Path, data: Path, device: str, dialect: dict[str, Any], **choices: Any) -> None:
    """List the rows of DATA that are most worth labelling, as CSV.

    They are the rows that the model doubts most, without near twins, and the best come first.
    Rows that have a label are passed over. `row` is a row's number, as a spreadsheet shows it.
    """
    from pyro_vcl.own_data.api import Model
    from pyro_vcl.own_data.output import write_csv

    from . import display

    listed = Model.load(model, dialect=dialect, device=device).suggest(data, **choices)
    with display.csv_output() as stream:
        write_csv([[(name, column.to_numpy()) for name, column in listed.items()]], stream, 6)
