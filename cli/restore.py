"""`pyro-vcl restore`"""

from pathlib import Path

import click

from . import options


@click.command()
@click.argument("model", type=options.PATH)
def restore(model: Path) -> None:
    """Undo a model's last update. Running it again redoes the update."""
    from pyro_vcl.own_data import update

    from . import display

    updates = update.restore(model).updates
    display.print_lines(f"{model} is at update {len(updates)} ({updates[-1]['file']}).")
