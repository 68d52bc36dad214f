"""`pyro-vcl suggest`"""

from pathlib import Path
from typing import Any

import click

import pyro_vcl as vcl

from . import display, options
from .help import Sectioned


@click.command(cls=Sectioned)
@click.argument("model", type=options.PATH)
@click.argument("data", type=options.PATH)
@click.option("--count", type=int, default=20, metavar="N", help="List N rows. By default 20.")
@options.id_column
@options.task
@options.allow_missing
@options.loading
def suggest(model: Path, data: Path, **flags: Any) -> None:
    """List the rows of DATA that are most worth labelling, as CSV.

    Rows are ranked by predictive uncertainty, with a penalty for resembling a row already chosen.
    Rows that have a label are skipped. `row` is a row's number, as a spreadsheet shows it.
    """
    from pyro_vcl.files import make_output_private
    from pyro_vcl.own_data.output import write_csv

    with display.Bars() as bars:
        loaded = vcl.Model.load(model, **options.for_loading(flags), progress=bars.step)
        listed = loaded.suggest(data, **flags)
    make_output_private(data)
    with display.csv_output() as stream:
        write_csv([[(name, column.to_numpy()) for name, column in listed.items()]], stream, 6)
