"""`pyro-vcl merge`"""

from pathlib import Path

import click

from . import options


@click.command()
@click.argument("copies", metavar="A B [C ...]", type=options.PATH, nargs=-1, required=True)
@click.option("--base", type=options.PATH, required=True, help="The model that each began as.")
@click.option("--out", type=options.PATH, required=True, help="Where to write the result.")
@click.option(
    "--approximate", is_flag=True, help="Go on if the copies encode a column differently."
)
def merge(copies: tuple[Path, ...], base: Path, out: Path, approximate: bool) -> None:
    """Combine copies of one model that learned apart.

    The posterior is that of learning every batch in turn, and no rows change hands. This needs
    the exact head.
    """
    from pyro_vcl.own_data import update
    from pyro_vcl.own_data.journal import standing

    from . import display

    updates = [each for _, each in standing(update.merge(copies, base, out, approximate))]
    rows = display.counted_rows(sum(each["rows"] for each in updates))
    display.print_lines(f"Merged {len(copies)} copies. {out} has learned {rows} in all.")
