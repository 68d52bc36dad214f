"""Sweep runs on a Dask cluster. Data and results travel over it, so workers need no shared disk."""

import getpass
import logging
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..config.own_code import source_file
from ..config.run import RunConfig
from ..devices import working_gpus
from ..errors import InputError, VCLError
from ..files import write_atomically
from .benchmarks.tasks import Task
from .folder import FILES, data_barriers
from .processes import Outcomes, error_message
from .run import train
from .sweep import Run

CONNECT_SECONDS, POLL_SECONDS = 5, 0.1
PACKAGE = "pyro-vcl"

Groups = Iterable[tuple[list[Task], list[Run]]]


@contextmanager
def share_of_host(device: str) -> Iterator[str]:
    """A GPU for one run. A host's runs lock numbered slots, which take the GPUs in turn."""
    gpus = list(working_gpus()) if device in ("auto", "cuda") else []
    if not gpus:
        yield device
        return
    for slot in count():
        lock = FileLock(Path(tempfile.gettempdir(), f"{PACKAGE}-{getpass.getuser()}-{slot}.lock"))
        with suppress(Timeout):
            lock.acquire(timeout=0)
            break
    try:
        yield gpus[slot % len(gpus)]
    finally:
        lock.release()


def _require_version(where: str, found: object, wanted: str) -> None:
    if found != wanted:
        has = f"{PACKAGE} {found}" if isinstance(found, str) else f"no {PACKAGE}"
        raise VCLError(f"{where} has {has}. Install {PACKAGE} {wanted} there, as it is here.")


def _train_remotely(
    config: RunConfig, tasks: list[Task], device: str, wanted: str
) -> dict[str, bytes] | str:
    """The run folder's files, or why there are none."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _require_version("Its worker", version(PACKAGE), wanted)  # it may have joined late
            with share_of_host(device) as place:
                train(config, Path(scratch), device=place, tasks=tasks)
        except Exception as error:
            return error_message(error)
        return {name: (Path(scratch) / name).read_bytes() for name in FILES}


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask. Install pyro-vcl's extra `cluster`.") from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise VCLError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, and give "
            "the address that it prints."
        ) from error
    # Dask logs a traceback for each thing that a lost connection breaks.
    was_disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield client
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError):
            raise
        raise VCLError(
            f"Lost the Dask scheduler at {address}. The finished runs are kept. Start it again, "
            "and repeat this command."
        ) from error
    finally:
        with suppress(OSError):
            client.close()
        logging.disable(was_disabled)


def _check_cluster(client: Any, address: str) -> None:
    wanted, found = version(PACKAGE), None
    with suppress(ImportError):
        found = client.run_on_scheduler(version, PACKAGE)
    _require_version(f"The scheduler at {address}", found, wanted)
    workers = client.run(version, PACKAGE, on_error="return")
    if not workers:
        warnings.warn(f"Waiting for a worker to join {address}.", stacklevel=1)
    for worker, found in workers.items():
        _require_version(f"The worker at {worker}", found, wanted)


def _local_modules(config: RunConfig) -> set[Path]:
    """The user's own modules in the current folder. Workers must have any others installed."""
    # The tasks travel as data, so the workers need no code for them.
    names = [name for key, name in config.own_code.items() if key != "tasks"]
    return {file for file in map(source_file, names) if file and file.parent == Path.cwd()}


def _submitted(client: Any, groups: Groups, device: str) -> dict[Any, Run]:
    pending = {}
    uploaded: set[Path] = set()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        for tasks, runs in groups:
            # Submitted, not scattered: the scheduler can then resend it if a worker dies.
            data = client.submit(list, tuple(tasks), pure=False)
            for run in runs:
                for file in _local_modules(run.config) - uploaded:
                    client.upload_file(str(file))
                    uploaded.add(file)
                arguments = run.config, data, device, version(PACKAGE)
                pending[client.submit(_train_remotely, *arguments, pure=False)] = run
    return pending


def _as_done(client: Any, futures: list[Any]) -> Iterator[Any]:
    """Dask's own as_completed can wait for ever once the scheduler is gone."""
    while futures:
        if client.status != "running":
            raise CancelledError
        for future in [future for future in futures if future.done()]:
            futures.remove(future)
            yield future
        time.sleep(POLL_SECONDS)


def outcomes(groups: Groups, root: Path, address: str, device: str) -> Outcomes:
    """Train each run on the cluster at `address`, and write its folder under `root`."""
    with _connected(address) as client:
        _check_cluster(client, address)
        pending = _submitted(client, groups, device)
        for future in _as_done(client, list(pending)):
            run = pending.pop(future)
            try:
                files = future.result()
            except Exception as error:
                if isinstance(error, CancelledError) or client.status != "running":
                    raise
                files = error_message(error)
            future.release()
            if isinstance(files, str):
                yield run, files
                continue
            (root / run.id).mkdir(exist_ok=True)
            barriers = data_barriers(run.config)
            for name in FILES:
                write_atomically(root / run.id / name, files[name], barriers)
            yield run, None
