"""`pyro-vcl refine`"""

from pathlib import Path
from typing import Any

import click

from pyro_vcl.errors import InputError
from pyro_vcl.experiments.monitor import Resources

from . import display, options
from .help import Sectioned


@click.command(cls=Sectioned, first=["out", "draws", "network"])
@click.argument("run", type=options.PATH)
@options.setting("refine_epochs", "--epochs")
@options.setting("refine_lr", "--lr")
@options.setting("refine_batch_size", "--batch-size")
@options.setting("refine_kl_weight", "--kl-weight")
@options.setting("draws")
@click.option(
    "--out", type=options.PATH, metavar="DIR", help="Save the result as a new run in DIR."
)
@options.network
@options.imports
@options.device
@options.data_dir
@options.as_json
def refine(
    run: Path, out: Path | None, device: str, data_dir: Path | None, as_json: bool, **flags: Any
) -> None:
    """Refine a saved run on its coreset, and score it.

    Settings that you leave out are the run's own. RUN itself does not change.
    """
    from pyro_vcl.experiments.folder import RunFolder
    from pyro_vcl.experiments.run import rescore

    config = RunFolder(run).config()
    if config.coreset == "none" or config.method != "vcl":
        raise InputError(f"{run} has no coreset to refine on. Train VCL with --coreset and --size.")
    if config.rehearses:
        raise InputError(f"{run} rehearsed its coreset. Train with --coreset-use refine.")
    imports = flags.pop("imports")
    with display.Bars() as bars:
        resources = Resources(device, data_dir, bars)
        results = rescore(run, options.given(flags), resources, out=out, imports=imports)
    display.print_results(results, as_json)
    bars.say(f"Saved in {out}." if out else f"{run} is unchanged. To keep this, add --out DIR.")
