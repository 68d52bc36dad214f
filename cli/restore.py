"""`pyro-vcl restore`"""

from pathlib import Path

import click

from . import display, options


@click.command()
@click.argument("model", type=options.PATH)
def restore(model: Path) -> None:
    """Undo a model's last learn, unlearn or merge. Running it again redoes that."""
    from pyro_vcl.own_data import journal, versions

    updates = versions.restore(model).updates
    gone = [str(number) for number, update in enumerate(updates, 1) if "unlearned" in update]
    without = f", with {', '.join(gone)} unlearned" if gone else ""
    display.print_lines(f"{model} is at {journal.described(len(updates), updates[-1])}{without}.")
