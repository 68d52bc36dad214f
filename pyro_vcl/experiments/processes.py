"""Sweep runs in local processes. Threads would not do: Pyro's handler stack is global."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from ..errors import VCLError
from .run import train
from .sweep import Run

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


def outcomes(
    runs: Sequence[Run], root: Path, jobs: int | None, device: str, data_dir: Path | None
) -> Outcomes:
    """By default one job for each GPU, or else for each core."""
    cores, devices = torch.get_num_threads(), [device]
    if device in ("auto", "cuda") and torch.cuda.is_available():
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    on_cpu = devices[0] in ("auto", "cpu")
    jobs = min(jobs or (cores if on_cpu else len(devices)), len(runs))
    if jobs <= 1:
        yield from ((run, _attempt(run, root, device, data_dir)) for run in runs)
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
