"""Dates and times in ISO 8601, which is also how Parquet and xlsx cells arrive."""

import re
from datetime import date
from typing import Literal

import numpy as np
import pandas as pd

from .cells import MISSING_NUMBER
from .table import Table, as_text

Clock = Literal["date", "time"]

_TIME = r"(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d+)?))?"
_ZONE = r"(?: ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?))?"
_PATTERNS: dict[Clock, re.Pattern[str]] = {
    "date": re.compile(rf"(\d{{4}})[-/](\d\d?)[-/](\d\d?)(?:[T ]{_TIME}{_ZONE})?", re.ASCII),
    "time": re.compile(_TIME + _ZONE, re.ASCII),
}
_EXAMPLES = {"date": "2024-01-31 or 2024-01-31 14:30", "time": "14:30 or 14:30:15"}


def clock_of(cell: str) -> Clock | None:
    """Whether the cell is a date, with or without a time, or a time of day alone."""
    return next((clock for clock in _PATTERNS if _days(cell, clock) is not None), None)


def looks_like_a_date(cell: str) -> bool:
    """In any spelling, such as 31/01/2024, 31 Jan 2024 or 2024-01."""
    return bool(re.match(r"\w{1,9}[-/. ]\w{1,9}[-/., ]+(19|20)\d\d\b|(19|20)\d\d-[01]\d$", cell))


def read_days(table: Table, name: str, column: np.ndarray, clock: Clock) -> np.ndarray:
    """Days since 1970, or since midnight, with NaN where one is missing.

    A zone is dropped: the cycles of the day and the week follow the clock as it was written.
    """
    codes, cells = pd.factorize(as_text(column))
    days = np.full(len(cells), np.nan)
    for code, cell in enumerate(cells):
        if (value := _days(cell, clock)) is not None:
            days[code] = value
        elif cell.strip().casefold() not in {*MISSING_NUMBER, "nat"}:
            problem = (
                f"{cell[:40]!r} is not a {clock}. Write it as {_EXAMPLES[clock]}, or empty it."
            )
            raise table.error(int(np.argmax(codes == code)), name, problem)
    return days[codes]


def _days(cell: str, clock: Clock) -> float | None:
    if not (match := _PATTERNS[clock].fullmatch(cell.strip())):
        return None
    *day, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    if hours > 24 or minutes >= 60 or seconds >= 61:
        return None
    try:
        whole = (date(*map(int, day)) - date(1970, 1, 1)).days if day else 0
    except ValueError:
        return None
    return whole + (hours + (minutes + seconds / 60) / 60) / 24
