"""What a run uses besides its settings. Importing this does not import torch."""

from pathlib import Path
from typing import Any, NamedTuple

Results = dict[str, Any]
"""The contents of results.json."""


class Monitor:
    """Hears how a run is going, and does nothing. The command line's subclass draws bars."""

    def downloading(self, name: str, received: int, size: int | None) -> None: ...

    def starting(self, number: int, count: int, name: str) -> None: ...

    def step(self, phase: str, done: int, steps: int, loss: float) -> None: ...

    def finished(self, results: Results) -> None: ...


class Resources(NamedTuple):
    """Where a run computes, where it finds a benchmark's data, and who hears of its progress."""

    device: str = "cpu"
    data_dir: Path | None = None
    monitor: Monitor = Monitor()


class Rules(NamedTuple):
    """How a run encodes the user's own data. Its folder keeps them, since it stores no schema.

    Attributes:
        plain_columns: Dates and units are categories, totals are rows, and no folder is for tests.
        ignores_case: Even under `categorical`.
        plain_encoder: A sentence encoder ignores most of its settings.
        drops_totals: An exact row of totals is left out, and no row is refused as one.
    """

    plain_columns: bool = False
    ignores_case: bool = False
    plain_encoder: bool = False
    drops_totals: bool = False
