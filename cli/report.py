"""`pyro-vcl report`"""

from pathlib import Path

import click

import pyro_vcl as vcl

from . import display, options


def write_and_print(folder: Path) -> None:
    from pyro_vcl.experiments.report import COLUMNS, notes, summary_rows, write_report

    for study in write_report(folder):
        display.print_table(study.title, COLUMNS, summary_rows(study))
        display.print_lines(*notes(study), "")
    display.print_lines(f"Wrote report.html, report.tex, results.csv and figures/ in {folder}.")


@click.command()
@click.argument("source", metavar="DIR|MODEL", type=options.PATH)
@click.option(
    "--out",
    type=options.PATH,
    metavar="FILE",
    help="The file for a model's page. By default it is beside the model.",
)
def report(source: Path, out: Path | None) -> None:
    """Write an HTML report on a run, a sweep or a model.

    A run or a sweep also gets figures, and tables in CSV and LaTeX. A model's page has its score
    before each batch, its calibration, its columns' effects, and when classes and columns arrived.
    """
    if source.is_dir() and out:
        raise click.UsageError("--out is for a model. A folder's report is written into it.")
    if source.is_dir() or not (source.suffix == ".safetensors" or out or source.exists()):
        write_and_print(source)
        return

    page = out or source.with_name(f"{source.name.removesuffix('.safetensors')}.html")
    vcl.Model.load(source).report(page)
    display.print_lines(f"Wrote {page}.")
