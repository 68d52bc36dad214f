"""Hearing how a run is going. Importing this does not import torch."""

from typing import Any

Results = dict[str, Any]
"""The contents of results.json. See docs/formats.md."""


class Monitor:
    """Ignores every event. The command line overrides these to draw progress bars."""

    def downloading(self, name: str, received: int, size: int | None) -> None: ...

    def starting(self, number: int, count: int, name: str) -> None: ...

    def step(self, phase: str, done: int, steps: int, loss: float) -> None: ...

    def finished(self, results: Results) -> None: ...
