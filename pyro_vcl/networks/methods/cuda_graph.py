"""Recording a step as a CUDA graph, and replaying it without Python.

A step of a small network is about a hundred short kernels. Python takes far longer to launch them
than the GPU takes to run them.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import InputError

ORDINARY_STEPS = 2  # of each kind, before it is recorded; the first one creates Adam's state

Step = Callable[..., Tensor]
"""From the tensors of a batch to the loss. All else that it changes, it changes in place."""


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: tuple[Tensor, ...]
    loss: Tensor


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot record. Each new one would get its own workspace from cuBLAS."""
    return torch.cuda.Stream(device)


class StepGraphs:
    """Takes the first steps of each kind in the ordinary way, and replays the rest.

    A replay runs the same kernels with the same random numbers, so it gives the same result.

    Args:
        is_required: Whether a step that cannot be recorded is an error.
    """

    def __init__(self, device: torch.device, is_required: bool) -> None:
        self.device, self.is_required = device, is_required
        self._taken: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}

    def take(self, step: Step, batch: tuple[Tensor, ...], kind: Hashable) -> Tensor:
        """Steps of one `kind` must do the same work, on batches of the same shape."""
        kind = kind, *(tensor.shape for tensor in batch)
        if kind not in self._recordings:
            return self._take_and_record(step, batch, kind)
        recording = self._recordings[kind]
        for place, tensor in zip(recording.batch, batch, strict=True):
            place.copy_(tensor)
        recording.graph.replay()
        return recording.loss.clone()

    def clear(self) -> None:
        """Forget the recordings, because the tensors that a step reads have been replaced."""
        self._taken.clear()
        self._recordings.clear()

    def _take_and_record(self, step: Step, batch: tuple[Tensor, ...], kind: Hashable) -> Tensor:
        # Autograd ties each parameter to the stream of its first step, so all steps use this one.
        stream, callers = _stream(self.device), torch.cuda.current_stream(self.device)
        stream.wait_stream(callers)
        self._taken[kind] += 1
        try:
            with torch.cuda.stream(stream):
                if self._taken[kind] != ORDINARY_STEPS:
                    return step(*batch)
                loss, waits = _watched(step, batch)
                if not waits:
                    self._recordings[kind] = self._record(step, batch)
                elif self.is_required:
                    raise InputError(
                        f"The step waits for the GPU at {waits[0]}, so it cannot be a CUDA graph. "
                        "Remove calls such as .item() and copies from the CPU, or drop cuda_graph."
                    )
                return loss
        finally:
            callers.wait_stream(stream)

    def _record(self, step: Step, batch: tuple[Tensor, ...]) -> _Recording:
        """Recording runs the step's Python, but none of its kernels."""
        graph, places = torch.cuda.CUDAGraph(), tuple(tensor.clone() for tensor in batch)
        # Only one graph runs at a time, so all can share the memory of their temporaries.
        pool = next((other.graph.pool() for other in self._recordings.values()), None)
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            return _Recording(graph, places, step(*places))
        finally:
            graph.capture_end()


def _watched(step: Step, batch: tuple[Tensor, ...]) -> tuple[Tensor, list[str]]:
    """Take a step, and list the lines at which it waited for the GPU, as no recording may."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            loss = step(*batch)
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits = [w for w in caught or () if "called a synchronizing" in str(w.message)]
    return loss, [f"{wait.filename}:{wait.lineno}" for wait in waits]
