"""`pyro-vcl report`"""

from pathlib import Path

import click

from . import options


def write_and_print(folder: Path) -> None:
    from pyro_vcl.experiments.report import COLUMNS, PREVIEW, notes, summary_rows, write_report

    from . import display

    for study in write_report(folder):
        display.print_table(study.title, COLUMNS, summary_rows(study))
        display.print_lines(*notes(study), *[PREVIEW] * study.preview, "")
    display.print_lines(f"Wrote report.html, results.csv and figures/ in {folder}.")


@click.command()
@click.argument("folder", metavar="DIR", type=options.PATH)
def report(folder: Path) -> None:
    """Write a page, figures and a table for a run or a sweep."""
    write_and_print(folder)
