"""`pyro-vcl unlearn`"""

from pathlib import Path
from typing import Any

import click

from . import display, options
from .help import Sectioned


@click.command(cls=Sectioned)
@click.argument("model", type=options.PATH)
@click.argument("data", type=options.PATH)
@options.task
@click.option(
    "--erase", is_flag=True, help="Keep no previous version, so that `restore` cannot undo this."
)
@options.loading
def unlearn(model: Path, data: Path, task: str | None, erase: bool, **flags: Any) -> None:
    """Take back any earlier batch, given its DATA.

    The posterior becomes what it would be without that batch. Only the exact head can unlearn.
    """
    from pyro_vcl.own_data.journal import described, standing
    from pyro_vcl.own_data.update import updating
    from pyro_vcl.own_data.versions import previous_version

    flags["keep_previous"], previous = not erase, previous_version(model)
    with display.Bars() as bars, updating(model, **flags, progress=bars.step) as opened:
        before = dict(standing(opened.summary()["updates"]))
        after = dict(standing(opened.unlearn(data, task=task).summary()["updates"]))
    [number] = before.keys() - after.keys()
    rows = display.counted_rows(before[number]["rows"])
    display.print_lines(
        f"Unlearned {described(number, before[number])}: {rows}.",
        f"No previous version is kept, as {previous} is deleted. Delete any copies and reports too."
        if erase
        else f"{previous} still holds the whole batch, for `restore`. To erase the batch, delete "
        "that file, as --erase would have, and any copies and reports.",
    )
