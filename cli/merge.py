"""`pyro-vcl merge`"""

from pathlib import Path

import click

from . import display, options


@click.command()
@click.argument("copies", metavar="A B [C ...]", type=options.PATH, nargs=-1, required=True)
@click.option("--base", type=options.PATH, required=True, help="The model the copies came from.")
@click.option("--out", type=options.PATH, required=True, help="The file for the merged model.")
@click.option(
    "--approximate",
    is_flag=True,
    help="Merge even if the copies encode a column differently, or share rows.",
)
def merge(copies: tuple[Path, ...], base: Path, out: Path, approximate: bool) -> None:
    """Combine copies of one model that have learned different batches.

    The result has the posterior of a model that learned every batch in turn, and needs none of
    their rows. Only the exact head can be merged.
    """
    from pyro_vcl.own_data import update
    from pyro_vcl.own_data.journal import standing

    updates = [each for _, each in standing(update.merge(copies, base, out, approximate))]
    rows = display.counted_rows(sum(each["rows"] for each in updates))
    display.print_lines(f"Merged {len(copies)} copies. {out} has learned {rows} in all.")
