"""Dates and times, in their usual spellings. pandas parses each with the format of its shape."""

import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .columns import Column, Text, as_text, matches, normalized, substituted
from .numbers import LETTER
from .request import DATE_ORDERS

Clock = Literal["date", "time"]

EXAMPLES = {"date": "2024-01-31 or 2024-01-31 14:30", "time": "14:30 or 14:30:15"}
# How each month's name starts in English, and in German, French, Spanish, Italian or Dutch.
MONTHS = (
    *("jan|jän|ene|gen", "feb|fév|fev", "mar|mär|mrz|maa|mrt", "apr|avr|abr", "may|mai|mag|mei"),
    *("jun|juin|giu", "jul|juil|lug", "aug|aoû|ago", "sep|set", "oct|okt|ott", "nov"),
    "dec|dez|déc|dic",
)
_MONTH, _DAY = rf"(?:{'|'.join(MONTHS)}){LETTER}*\.?", r"\d\d?(?:st|nd|rd|th|\.)?"
_DAY_MONTH = rf"{_DAY}[-/ ]?(?:of |de )?{_MONTH}[-/, ]*(?:de )?"
_MONTH_DAY = rf"{_MONTH}[-/ ]{_DAY}(?:, ?|[-/ ])"
# Day and month could stand in either order. Points need two digits, since 1.2.10 is a version.
_LONG_YEAR_LAST = r"\d\d?[-/]\d\d?[-/]\d{4}|\d\d?\. ?\d\d?\. ?\d{4}"
_SHORT_YEAR = r"\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
# Each shape of date, and the format of its numbers once spaces alone separate them.
_FORMATS = {
    r"\d{4}(?:[-/]|[.年년] ?)\d\d?(?:[-/]|[.月월] ?)\d\d?[日일.]?": "%Y %m %d",
    rf"\d{{4}}[-/ ]{_MONTH}[-/ ]{_DAY}": "%Y %m %d",
    rf"{_DAY_MONTH}\d{{4}}": "%d %m %Y",
    rf"{_DAY_MONTH}\d\d": "%d %m %y",
    rf"{_MONTH_DAY}\d{{4}}": "%m %d %Y",
    rf"{_MONTH_DAY}\d\d": "%m %d %y",
    r"(?:19|20)\d{6}": "%Y%m%d",
    r"(?:19|20)\d\d[-/年](?:\d\d|\d月)月?": "%Y %m",
    rf"\d\d?/(?:19|20)\d\d|{_MONTH}[-/, ]+\d{{4}}": "%m %Y",
}
_FORMATS_BY_ORDER = {
    "dmy": {_LONG_YEAR_LAST: "%d %m %Y", _SHORT_YEAR: "%d %m %y"},
    "mdy": {_LONG_YEAR_LAST: "%m %d %Y", _SHORT_YEAR: "%m %d %y"},
    "ymd": {_SHORT_YEAR: "%y %m %d"},
}
_TIME = (
    r"(?P<hour>\d\d?)[:时時](?P<minute>\d\d)分?(?::?(?P<second>\d\d(?:[.,]\d+)?)秒?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?:(?P<utc>z|utc|gmt)|[a-z]{2,3}t)?"
    r"(?:(?P<sign>[+-])(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_PATTERNS = {
    "date": rf"^{_WEEKDAY}(?P<date>.*?)(?:(?:t|,? +|,? at ){_TIME})?$",
    "time": rf"^{_TIME}$",
}
# Databases and libraries mark "never" with the ends of their ranges.
OPEN_ENDS = np.array(["0001-01-01", "1677-09-21", "2262-04-11", "9999-12-31"], "M8[D]").astype(int)


class Dates:
    """A column's distinct cells, as days since 1970 or since midnight.

    The cycles of the day and the week follow the clock as it was written, whatever its zone.
    """

    def __init__(self, text: Text, clock: Clock) -> None:
        self.text, self.clock, self.cells = text, clock, normalized(text.cells)
        self._days_by_order: dict[str, np.ndarray] = {}

    def days(self, order: str) -> np.ndarray:
        """NaN where a cell is not a date. `order` applies to cells such as 01/02/2024."""
        if self._iso_days is not None:
            return self._iso_days
        if self.clock == "time":
            return self._time_of_day
        if order not in self._days_by_order:
            days = _parse_dates(self._dates.cells, _FORMATS | _FORMATS_BY_ORDER[order])
            self._days_by_order[order] = days[self._dates.codes] + self._time_of_day
        return self._days_by_order[order]

    def count_fitting(self, order: str) -> int:
        """How many rows are dates under this order."""
        return int(self.text.counts[~np.isnan(self.days(order))].sum())

    @cached_property
    def orders(self) -> list[str]:
        """The orders of day, month and year that fit the most rows, if any cell needs one."""
        if self.clock == "time" or self._iso_days is not None:
            return []
        cells = self._dates.cells
        dates = cells.filter(matches(cells, f"{_LONG_YEAR_LAST}|{_SHORT_YEAR}")).to_pylist()
        if not dates:
            return []
        firsts, _, lasts = np.array([re.findall(r"\d+", date) for date in dates], int).T
        orders = ["dmy", "mdy"]
        # A year of two digits might come first, if that part varies less than the last.
        if lasts.max() <= 31 and len(set(firsts)) < len(set(lasts)):
            orders.append("ymd")
        most = max(map(self.count_fitting, orders))
        orders = [order for order in orders if self.count_fitting(order) == most]
        if "dmy" in orders and "mdy" in orders and all("." in date for date in dates):
            orders.remove("mdy")  # nobody writes that order with points
        return orders

    @cached_property
    def _iso_days(self) -> np.ndarray | None:
        """The common case, at Arrow's speed."""
        if self.clock == "date":
            cells = pc.if_else(pc.equal(self.cells, ""), None, self.cells)
            with suppress(pa.ArrowInvalid):
                cells[:32].cast(pa.timestamp("us"))  # each failed cell is slow, so a few go first
                microseconds = cells.cast(pa.timestamp("us")).cast(pa.int64())
                return microseconds.to_numpy(zero_copy_only=False) / 86_400e6
        return None

    @cached_property
    def _parts(self) -> pa.StructArray:
        return pc.extract_regex(pc.utf8_lower(self.cells), _PATTERNS[self.clock])

    @cached_property
    def _dates(self) -> Text:
        """The cells without their times, so that each day is parsed once."""
        return Text.of(pc.struct_field(self._parts, "date"))

    def _number(self, part: str) -> np.ndarray:
        cells = substituted(pc.struct_field(self._parts, part), {"^$": "0", ",": "."})
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)

    @property
    def offsets(self) -> np.ndarray:
        """Each cell's hours ahead of UTC, or NaN if it does not say."""
        if self._iso_days is not None:
            return np.full(len(self.cells), np.nan)
        sign, utc = (pc.struct_field(self._parts, part) for part in ("sign", "utc"))
        hours = self._number("zone_hour") + self._number("zone_minute") / 60
        cases = [matches(sign, "-"), matches(sign, r"\+") | matches(utc, ".+")]
        return np.select(cases, [-hours, hours], np.nan)

    @cached_property
    def _time_of_day(self) -> np.ndarray:
        """As a fraction of a day. A date with no time is at midnight."""
        hour, minute, second = map(self._number, ("hour", "minute", "second"))
        is_am, is_pm = (matches(pc.struct_field(self._parts, "half"), half) for half in "ap")
        is_valid = (hour <= np.where(is_am | is_pm, 12, 24)) & (minute < 60) & (second < 61)
        hour = np.select([is_am, is_pm], [hour % 12, hour % 12 + 12], hour)
        return np.where(is_valid, (hour + (minute + second / 60) / 60) / 24, np.nan)


def _parse_dates(dates: pa.Array, formats: dict[str, str]) -> np.ndarray:
    """Days since 1970, with NaN where a date has none of the shapes or is not in the calendar."""
    days = np.full(len(dates), np.datetime64("NaT", "D"))
    months = {name: f" {number} " for number, name in enumerate(MONTHS, 1)}
    for shape, date_format in formats.items():
        found = np.flatnonzero(matches(dates, shape))
        if not len(found):
            continue
        numbers = substituted(dates.take(found), months | {r"\D+": " ", "^ | $": ""}).to_pylist()
        days[found] = pd.to_datetime(numbers, format=date_format, errors="coerce").to_numpy()
        for at in np.flatnonzero(np.isnat(days[found])):  # pandas 2 stops at the year 2262
            with suppress(ValueError):
                days[found[at]] = datetime.strptime(numbers[at], date_format)
    return np.where(np.isnat(days), np.nan, days.astype(np.int64))


def dated_text(column: Column) -> Text:
    """A column as text, where a date such as 20240131 may have been read as a number."""
    text = as_text(column)
    if isinstance(column, Text):
        return text
    return Text(text.codes, pc.replace_substring_regex(text.cells, r"\.0\D?$", ""))


def is_dated(text: Text, clock: Clock) -> np.ndarray:
    """Which of the distinct cells are dates in some order, or times."""
    dates = Dates(text, clock)
    return np.any([~np.isnan(dates.days(order)) for order in DATE_ORDERS], axis=0)
