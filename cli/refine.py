"""`pyro-vcl refine`"""

from pathlib import Path
from typing import Any

import click

from pyro_vcl.config.settings import ModelConfig

from . import options


def _help(setting: str) -> str | None:
    return ModelConfig.model_fields[setting].description


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--refine-epochs", "--epochs", metavar="N", help=_help("refine_epochs"))
@click.option("--refine-lr", "--lr", metavar="X", help=_help("refine_lr"))
@click.option("--refine-batch-size", "--batch-size", metavar="N|full", help=_help("batch_size"))
@click.option("--refine-kl-weight", "--kl-weight", metavar="X", help=_help("kl_weight"))
@click.option("--draws", metavar="N", help=_help("draws"))
@click.option("--out", type=options.PATH, metavar="DIR", help="Save the result as a new run.")
@options.network
@options.device
@options.data_dir
@options.as_json
def refine(
    run: Path, out: Path | None, device: str, data_dir: Path | None, as_json: bool, **flags: Any
) -> None:
    """Refine a saved run on its coreset, and score it.

    Settings that you leave out are the run's own. RUN itself does not change.
    """
    from pyro_vcl.errors import InputError
    from pyro_vcl.experiments.folder import RunFolder
    from pyro_vcl.experiments.run import rescore

    from . import display

    config = RunFolder(run).config()
    if config.coreset == "none" or config.method != "vcl":
        raise InputError(f"{run} has no coreset to refine on. Train VCL with --coreset and --size.")
    with display.Bars() as bars:
        results = rescore(
            run,
            settings=options.given(flags),
            out=out,
            device=device,
            data_dir=data_dir,
            monitor=bars,
        )
    (display.print_json if as_json else display.print_results)(results)
    bars.say(f"Saved in {out}." if out else f"{run} is unchanged. To keep this, add --out DIR.")
