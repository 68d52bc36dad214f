"""The `pyro-vcl` command, and the one place where errors become messages."""

import io
import sys
import warnings
from typing import Any

import click

from pyro_vcl import __version__
from pyro_vcl.errors import VCLError
from pyro_vcl.text import printable

from .evaluate import evaluate
from .inspect import inspect
from .learn import learn
from .merge import merge
from .predict import predict
from .refine import refine
from .report import report
from .restore import restore
from .suggest import suggest
from .sweep import reproduce, sweep
from .train import train
from .unlearn import unlearn

ALLOCATION_FAILURES = ("out of memory", "can't allocate memory", "not enough memory")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)


class Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            # Windows redirects output in a code page, which lacks most characters.
            if isinstance(stream, io.TextIOWrapper) and stream.errors != "backslashreplace":
                stream.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except VCLError as error:
            message = str(error)
        except BrokenPipeError:
            raise  # as in `| head`, which click ends quietly
        except OSError as error:
            message = f"{error}. Check the path, its permissions and the free space."
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not any(
                words in str(error) for words in ALLOCATION_FAILURES
            ):
                raise
            message = "Out of memory. Lower the width or the batch size, or free some."
        raise click.ClickException("\n".join(map(printable, message.split("\n"))))

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=Commands,
    commands=[
        *(train, evaluate, refine, sweep, reproduce, report),
        *(learn, predict, inspect, restore, unlearn, merge, suggest),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="pyro-vcl")
def main() -> None:
    """Variational Continual Learning: a Bayesian network that learns one task after another.

    Try `pyro-vcl train`, which needs no download.
    """
