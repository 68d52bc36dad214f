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
@options.encoding
@options.device
def suggest(model: Path, data: Path, **flags: Any) -> None:
    """List the rows of DATA that are most worth labelling, as CSV.

    They are the rows that the model doubts most, without near twins, and the best come first.
    Rows that have a label are passed over. `row` is a row's number, as a spreadsheet shows it.
    """
    from pyro_vcl.own_data.api import Model
    from pyro_vcl.own_data.output import write_csv

    from . import display

    with display.Bars() as bars:
        loaded = Model.load(model, **options.of_model(flags), progress=bars.step)
        listed = loaded.suggest(data, **flags)
    with display.csv_output() as stream:
        write_csv([[(name, column.to_numpy()) for name, column in listed.items()]], stream, 6)
