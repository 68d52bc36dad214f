"""Sweep runs in local processes. Threads would not do: Pyro's handler stack is global."""

import os
import signal
import threading
import warnings
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from multiprocessing import connection
from pathlib import Path
from typing import Any

import torch
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor, cpu_count

from ..devices import working_gpus
from ..errors import VCLError
from ..machine import usable_memory
from .run import train
from .sweep import Run

BYTES_FOR_A_JOB = 1_000_000_000  # torch, and a run on MNIST
KILLED = "Its process was killed, perhaps for lack of memory. Lower --jobs."

Outcomes = Generator[tuple[Run, str | None], None, None]
"""Each run as it ends, with its error message if it failed."""


def error_message(error: Exception) -> str:
    return str(error) if isinstance(error, VCLError) else f"{type(error).__name__}: {error}"


def _attempt(run: Run, root: Path, device: str, data_dir: Path | None, threads: int) -> str | None:
    """Train one run. Returns its error message if it fails."""
    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        # These warnings were shown once already, when the run was validated.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            train(run.config, root / run.id, device=device, data_dir=data_dir, resume=True)
    except Exception as error:
        return error_message(error)
    finally:
        torch.set_num_threads(threads_before)
    return None


def _start_worker(pipe: Any) -> None:
    """Exit when the parent closes the other end of `pipe`, as it also does by dying."""

    def watch() -> None:
        connection.wait([pipe])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _new_pool(pipe: Any) -> ProcessPoolExecutor:
    """A pool of one worker, since a worker's death fails every run in its pool."""
    pool = ProcessPoolExecutor(1, initializer=_start_worker, initargs=(pipe,))
    # The worker inherits this, so that Ctrl-C reaches only us, even while it imports torch.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        pool.submit(int)  # any call starts the worker
    finally:
        signal.signal(signal.SIGINT, handler)
    return pool


def default_jobs(cores: int, devices: Sequence[str]) -> int:
    """One for each GPU, or else for each core, as far as the memory goes."""
    return min(cores if devices == ["cpu"] else len(devices), usable_memory() // BYTES_FOR_A_JOB)


def outcomes(
    runs: Sequence[Run], root: Path, jobs: int | None, device: str, data_dir: Path | None
) -> Outcomes:
    """Train each run in its own folder under `root`. The jobs share out the cores and GPUs."""
    cores = min(torch.get_num_threads(), cpu_count())
    devices = [device]
    if device in ("auto", "cuda"):
        devices = list(working_gpus()) or ["cpu"]
    jobs = min(jobs or default_jobs(cores, devices), len(runs))
    if jobs <= 1:
        yield from ((run, _attempt(run, root, devices[0], data_dir, cores)) for run in runs)
        return

    # Loky warns when it replaces a worker whose memory has grown, though no run is lost.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs")
    workers_end, own_end = connection.Pipe(duplex=False)
    pools = [_new_pool(workers_end) for _ in range(jobs)]
    waiting, idle = deque(runs), deque(range(jobs))
    running: dict[Future, tuple[int, Run]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                job, run = idle.popleft(), waiting.popleft()
                work = run, root, devices[job % len(devices)], data_dir, max(cores // jobs, 1)
                try:
                    future = pools[job].submit(_attempt, *work)
                except BrokenProcessPool:
                    pools[job] = _new_pool(workers_end)
                    future = pools[job].submit(_attempt, *work)
                running[future] = job, run
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, run = running.pop(future)
                idle.append(job)
                yield run, KILLED if future.exception() else future.result()
    finally:
        own_end.close()  # loky's kill_workers prints a traceback if a run is still queued
        for pool in pools:
            pool.shutdown()
