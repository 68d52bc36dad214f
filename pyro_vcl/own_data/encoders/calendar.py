"""The cycles of a date, from its days since 1970."""

import re

import numpy as np

from ..readers.dates import Clock
from ..readers.table import name_key

DAYS_IN_A_YEAR = 365.2425
DAYS_IN_A_MONTH = 31
LEAST_AGREEMENT = 0.7  # a date in another time zone differs around midnight
CYCLES: dict[Clock | None, dict[str, int]] = {
    "time": {"day": 4},
    "date": {"day": 4, "week": 7, "year": 14},
}
"""How many of the rows of `cycles_of` each cycle takes."""


def cycles_of(days: np.ndarray) -> np.ndarray:
    """Two harmonics of the day; each weekday; one harmonic of the year, and each month."""
    is_known, days = ~np.isnan(days), np.nan_to_num(days)
    day, year = 2 * np.pi * (days % 1), 2 * np.pi * days / DAYS_IN_A_YEAR
    weekday, month = np.floor(days) % 7, _parts(days)["month"]
    cycles = [np.sin(day), np.cos(day), np.sin(2 * day) / 2, np.cos(2 * day) / 2]
    cycles += [weekday == number for number in range(7)]
    cycles += [np.sin(year), np.cos(year), *(month == number for number in range(1, 13))]
    return np.array(cycles, np.float32) * is_known


def repeats_a_date(name: str, values: np.ndarray, days: np.ndarray) -> bool:
    """Whether a column is a date's year, month or day, by its name and by its values."""
    key, is_known = name_key(name), ~np.isnan(days)
    values, parts = values[is_known], _parts(days[is_known])
    # A flag such as `working_day` can agree by chance with one day's date.
    words = re.findall("[a-z]+", key) if len(np.unique(values)) > 2 else [key]
    return any(np.mean(values == parts[word]) > LEAST_AGREEMENT for word in words if word in parts)


def _parts(days: np.ndarray) -> dict[str, np.ndarray]:
    dates = np.floor(days).astype(np.int64).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    year, month = np.divmod(months.astype(np.int64), 12)
    return {"year": year + 1970, "month": month + 1, "day": (dates - months).astype(np.int64) + 1}
