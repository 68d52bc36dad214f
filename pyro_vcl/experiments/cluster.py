"""Sweep runs on a Dask cluster. Data and results travel over it, so workers need no shared disk."""

import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

from ..config.settings import RunConfig
from ..data.tasks import Task
from ..errors import InputError, VCLError
from ..files import write_atomically
from .folder import FILES
from .processes import Outcomes, explain
from .run import train
from .sweep import Run

CONNECT_SECONDS = 5


def _hold(tasks: tuple[Task, ...]) -> list[Task]:
    return list(tasks)


def _train_remotely(config: RunConfig, tasks: list[Task], device: str) -> dict[str, bytes] | str:
    """The run folder's files, or why there are none."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            train(config, Path(scratch), device=device, tasks=tasks)
        except Exception as error:
            return explain(error)
        return {name: (Path(scratch) / name).read_bytes() for name in FILES}


def outcomes(
    groups: Iterable[tuple[list[Task], list[Run]]], root: Path, address: str, device: str
) -> Outcomes:
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise InputError("--scheduler needs Dask. Install pyro-vcl's extra `cluster`.") from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise VCLError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, and give "
            "the address that it prints."
        ) from error
    with client:
        if not client.nthreads():
            warnings.warn(f"Waiting for a worker to join {address}.", stacklevel=1)
        pending = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            for tasks, runs in groups:
                # Submitted, not scattered: the scheduler can then resend it if a worker dies.
                data = client.submit(_hold, tuple(tasks), pure=False)
                for run in runs:
                    future = client.submit(_train_remotely, run.config, data, device, pure=False)
                    pending[future] = run
        for future in as_completed(list(pending), loop=client.loop):
            run = pending.pop(future)
            try:
                files = future.result()
            except Exception as error:
                files = explain(error)
            future.release()
            if isinstance(files, str):
                yield run, files
                continue
            (root / run.id).mkdir(exist_ok=True)
            for name in FILES:
                write_atomically(root / run.id / name, files[name])
            yield run, None
