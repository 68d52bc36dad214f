"""The `pyro-vcl` command, and the one place where errors become messages."""

import atexit
import gc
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

COMMANDS: dict[str, list[click.Command]] = {
    "Commands for benchmarks": [train, refine, sweep, reproduce],
    "Commands for your own data": [learn, predict, inspect, suggest, restore, unlearn, merge],
    "Commands for both": [evaluate, report],
}
ALLOCATION_FAILURES = ("out of memory", "can't allocate memory", "not enough memory")

# At exit, Python would search all of torch's objects for cycles, which delays every command.
atexit.register(gc.freeze)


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
            is_allocation = any(words in str(error) for words in ALLOCATION_FAILURES)
            if isinstance(error, RuntimeError) and not is_allocation:
                raise
            message = "Out of memory. Lower the width or the batch size, or free some."
        raise click.ClickException("\n".join(map(printable, message.split("\n"))))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(str(c.name), c.get_short_help_str(100)) for c in commands])


@click.group(
    cls=Commands,
    commands=[command for commands in COMMANDS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="pyro-vcl")
def main() -> None:
    """Variational Continual Learning: a Bayesian network that learns one task after another.

    Try `pyro-vcl train`, which needs no download.
    """
