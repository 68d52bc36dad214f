"""Sweep runs in local processes. Threads would not do: Pyro's handler stack is global."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from ..devices import working_gpus
from ..errors import VCLError
from ..machine import usable_cores, usable_memory
from .run import train
from .sweep import Run

BYTES_FOR_A_JOB = 1_000_000_000  # torch, and a run on MNIST
MAX_WINDOWS_JOBS = 60  # it waits for at most 63 things at once

Outcomes = Generator[tuple[Run, str | None], None, None]


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, VCLError) else f"{type(error).__name__}: {error}"


def _attempt(run: Run, root: Path, device: str, data_dir: Path | None) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # shown once, when the run was validated
            train(run.config, root / run.id, device=device, data_dir=data_dir, resume=True)
    except Exception as error:
        return explain(error)
    return None


def _serve(pipe: Connection, threads: int, *where: Any) -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    try:
        while True:
            pipe.send(_attempt(pipe.recv(), *where))
    except (EOFError, OSError):
        return


class _Worker:
    """A process that takes one run at a time, so that its death costs only that run."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, *arguments), daemon=True)
        # The child inherits this, so that Ctrl-C reaches only us, even while it imports torch.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            self.process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def job_count(asked: int | None, runs: int, cores: int, devices: Sequence[str]) -> int:
    """By default one for each GPU, or else for each core, as far as the memory goes."""
    usual = min(cores if devices == ["cpu"] else len(devices), usable_memory() // BYTES_FOR_A_JOB)
    return min(asked or usual, runs, MAX_WINDOWS_JOBS if sys.platform == "win32" else runs)


def outcomes(
    runs: Sequence[Run], root: Path, jobs: int | None, device: str, data_dir: Path | None
) -> Outcomes:
    cores = min(torch.get_num_threads(), usable_cores())
    devices = (device in ("auto", "cuda") and list(working_gpus())) or [device]
    devices = ["cpu"] if devices == ["auto"] else devices
    if (jobs := job_count(jobs, len(runs), cores, devices)) <= 1:
        threads = torch.get_num_threads()
        torch.set_num_threads(cores)
        try:
            yield from ((run, _attempt(run, root, devices[0], data_dir)) for run in runs)
        finally:
            torch.set_num_threads(threads)
        return

    waiting = deque(runs)
    workers: list[_Worker] = []
    busy: dict[_Worker, Run] = {}
    try:
        for job in range(jobs):
            workers.append(
                _Worker(max(cores // jobs, 1), root, devices[job % len(devices)], data_dir)
            )
        while waiting or busy:
            for slot, worker in enumerate(workers):
                if waiting and worker not in busy:
                    if not worker.process.is_alive():
                        worker = workers[slot] = _Worker(*worker.arguments)
                    busy[worker] = waiting.popleft()
                    worker.pipe.send(busy[worker])
            ready = wait([worker.pipe for worker in busy])
            for worker in [worker for worker in busy if worker.pipe in ready]:
                try:
                    error = worker.pipe.recv()
                except (EOFError, OSError):
                    worker.stop()
                    error = "Its process was killed, perhaps for lack of memory. Lower --jobs."
                yield busy.pop(worker), error
    finally:
        for worker in workers:
            worker.stop()
