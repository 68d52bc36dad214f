"""Dates and times, in their usual spellings."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import Column, Text, as_text, mask
from .numbers import LETTER, tidied
from .request import DATE_ORDERS

Clock = Literal["date", "time"]

EXAMPLES = {"date": "2024-01-31 or 2024-01-31 14:30", "time": "14:30 or 14:30:15"}
# How each month's name starts in English, and in German, French, Spanish, Italian or Dutch.
MONTHS = (
    *("jan jän ene gen", "feb fév fev", "mar mär mrz maa mrt", "apr avr abr", "may mai mag mei"),
    *("jun juin giu", "jul juil lug", "aug aoû ago", "sep set", "oct okt ott", "nov"),
    "dec dez déc dic",
)
_NAME = rf"(?P<name>{'|'.join(' '.join(MONTHS).split())}){LETTER}*\.?"
_TIME = (
    r"(?P<hour>\d\d?)[:时時](?P<minute>\d\d)分?(?::?(?P<second>\d\d(?:[.,]\d+)?)秒?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)?(?: ?(?:z|utc|gmt|[a-z]{2,3}t)?(?:[+-]\d\d?(?::?\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_DATES = (
    r"(?P<year>\d{4})(?:[-/]|[.年년] ?)(?P<month>\d\d?)(?:[-/]|[.月월] ?)(?P<day>\d\d?)[日일.]?",
    rf"(?P<first>\d\d?)[-/](?P<next>\d\d?)[-/]{_YEAR}",
    r"(?P<first>\d\d?)(?P<dot>\.) ?(?P<next>\d\d?)\. ?(?P<year>\d{4})",
    r"(?P<first>\d\d)(?P<dot>\.)(?P<next>\d\d)\.(?P<year>\d\d)",  # but 1.2.10 is a version
    rf"{_DAY}[-/ ]?(?:of |de )?{_NAME}[-/, ]*(?:de )?{_YEAR}",
    rf"{_NAME}[-/ ]{_DAY}(?:, ?|[-/ ]){_YEAR}",
    rf"(?P<year>\d{{4}})[-/ ]{_NAME}[-/ ]{_DAY}",
    r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
    r"(?P<year>(?:19|20)\d\d)[-/年](?P<month>\d\d|\d月)月?",
    r"(?P<month>\d\d?)/(?P<year>(?:19|20)\d\d)",
    rf"{_NAME}[-/, ]+(?P<year>\d{{4}})",
)
_PATTERNS: dict[Clock, list[str]] = {
    "date": [rf"^{_WEEKDAY}{date}(?:(?:t|,? +|,? at ){_TIME})?$" for date in _DATES],
    "time": [rf"^{_TIME}$"],
}
_FIELDS = ("year", "month", "day", "first", "next", "hour", "minute", "second")
LAST_SHORT_YEAR = 68  # of two digits, in this century, as POSIX has it
# Databases and libraries mark "never" with the ends of their ranges.
_OPEN_ENDS = np.array(["0001-01-01", "1677-09-21", "2262-04-11", "9999-12-31"], "datetime64[D]")


@dataclass(frozen=True)
class Dates:
    """A column's distinct cells, as days since 1970 or since midnight.

    A zone is dropped: the cycles of the day and the week follow the clock as it was written.
    """

    text: Text
    clock: Clock

    @cached_property
    def cells(self) -> pa.Array:
        return tidied(self.text.cells)

    @cached_property
    def orders(self) -> list[str]:
        """The orders of day, month and year that fit the most rows. None, if no cell needs one."""
        if self._iso is not None or not (is_open := ~np.isnan(self._parts["first"])).any():
            return []
        first, last = self._parts["first"][is_open], self._parts["year"][is_open]
        orders = ["dmy", "mdy"]
        # A year of two digits might come first, if that part varies less.
        if last.max() <= 31 and len(np.unique(first)) < len(np.unique(last)):
            orders.append("ymd")
        counts = self.text.counts
        fitted = {order: counts[~np.isnan(self.days(order))].sum() for order in orders}
        orders = [order for order in orders if fitted[order] == max(fitted.values())]
        if "dmy" in orders and "mdy" in orders and self._parts["dot"][is_open].all():
            orders.remove("mdy")  # nobody writes that with points
        return orders

    def fits_as_well(self, order: str) -> bool:
        """As the best of the `orders`."""
        return np.isnan(self.days(order)).sum() <= np.isnan(self.days(self.orders[0])).sum()

    def differ(self, orders: list[str]) -> np.ndarray:
        """Which cells are different dates under these orders."""
        return np.ptp([self.days(order) for order in orders], axis=0) > 0

    def days(self, order: str = "dmy") -> np.ndarray:
        """NaN where a cell is not a date."""
        if self._iso is not None:
            return self._iso
        parts = self._parts
        hour, minute, second = (np.nan_to_num(parts[name]) for name in ("hour", "minute", "second"))
        is_valid = parts["found"] & (hour <= np.where(parts["half"], 12, 24))
        is_valid &= (minute < 60) & (second < 61)
        hour = np.where(parts["half"], hour % 12 + 12 * parts["pm"], hour)
        time = (hour + (minute + second / 60) / 60) / 24
        return np.where(
            is_valid, time + (self._whole(order) if self.clock == "date" else 0), np.nan
        )

    def _whole(self, order: str) -> np.ndarray:
        parts, is_open = self._parts, ~np.isnan(self._parts["first"])
        written = dict(zip(order, (parts["first"], parts["next"], parts["year"]), strict=True))
        year, month, day = (
            np.where(is_open, written[name[0]], np.nan_to_num(parts[name], nan=1)).astype(np.int64)
            for name in ("year", "month", "day")
        )
        year += parts["short"] * np.where(year <= LAST_SHORT_YEAR, 2000, 1900)
        months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
        dates = months.astype("datetime64[D]") + (day - 1)
        is_valid = (month >= 1) & (month <= 12) & (dates.astype("datetime64[M]") == months)
        return np.where(is_valid, dates.astype(np.int64), np.nan)

    @cached_property
    def _iso(self) -> np.ndarray | None:
        """The common case, at Arrow's speed."""
        if self.clock == "date":
            cells = pc.if_else(pc.equal(self.cells, ""), None, self.cells)
            with suppress(pa.ArrowInvalid):
                for part in (cells[:32], cells):  # a failure is slow, so a few cells go first
                    stamps = part.cast(pa.timestamp("us"))
                return stamps.cast(pa.int64()).to_numpy(zero_copy_only=False) / 86_400e6
        return None

    @cached_property
    def _parts(self) -> dict[str, np.ndarray]:
        count = len(self.cells)
        parts = {name: np.full(count, np.nan) for name in _FIELDS}
        parts |= {name: np.zeros(count, bool) for name in ("found", "half", "pm", "dot", "short")}
        left, cells = np.arange(count), pc.utf8_lower(self.cells)
        for pattern in _PATTERNS[self.clock]:
            found = pc.extract_regex(cells.take(left), pattern)
            is_found = mask(found.is_valid())
            at, left, found = left[is_found], left[~is_found], found.drop_null()
            parts["found"][at] = True
            for field, values in zip(found.type, found.flatten() if len(at) else (), strict=False):
                for name, column in _read_field(field.name, values).items():
                    parts[name][at] = column
        return parts


def _read_field(name: str, values: pa.Array) -> dict[str, np.ndarray]:
    is_given = mask(pc.not_equal(values, ""))
    if name == "half":
        return {"half": is_given, "pm": mask(pc.equal(values, "p"))}
    if name == "dot":
        return {"dot": is_given}
    if name == "name":
        numbers = {start: n for n, starts in enumerate(MONTHS, 1) for start in starts.split()}
        names = Text.of(values)
        return {"month": np.array([numbers[start] for start in names.distinct()])[names.codes]}
    digits = pc.replace_substring(pc.utf8_rtrim(values, "月"), ",", ".")
    read = {name: pc.if_else(is_given, digits, None).cast(pa.float64()).to_numpy(False)}
    return read | {"short": mask(pc.equal(pc.utf8_length(values), 2))} if name == "year" else read


def dated_text(column: Column) -> Text:
    """A date such as 20240131 may have been stored, or already parsed, as a number."""
    text = as_text(column)
    if isinstance(column, Text):
        return text
    return Text(text.codes, pc.replace_substring_regex(text.cells, r"\.0\D?$", ""))


def is_open_end(days: np.ndarray) -> np.ndarray:
    return np.isin(np.floor(days), _OPEN_ENDS.astype(np.int64))


def is_dated(text: Text, clock: Clock) -> np.ndarray:
    """Which of the distinct cells are dates in some order, or times."""
    dates = Dates(text, clock)
    return ~np.isnan(np.fmax.reduce([dates.days(order) for order in DATE_ORDERS]))
