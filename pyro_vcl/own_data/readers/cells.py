"""What the text in a cell means: missing, a number, a date, or a name."""

import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..pretrained.embedder import Embedder
from .columns import (
    TYPED,
    Column,
    Text,
    as_text,
    from_arrow_text,
    matches,
    normalized_cell,
    strings_of,
    to_mask,
)
from .conventions import DateOrders, DecimalMarks, usual_mark
from .dates import EXAMPLES, OPEN_ENDS, Clock, Dates, dated_text
from .numbers import SPELLINGS, Amounts, is_currency
from .request import MISSING, Dialect
from .table import Table, name_key

# Where a value must be a number or a date, these cannot be anything but a gap.
GAPS = MISSING | {"none", "nat", "?", "-", "--", "–", "—", ".", "\\n"}
MAX_MAGNITUDE = 1e30
SUMMER_HOURS = 1
_NUMBERS = {
    mark: re.compile(rf"[+-]?(?=\{mark}?\d){spelling}", re.ASCII)
    for mark, spelling in SPELLINGS.items()
}


@dataclass(frozen=True)
class Habits:
    """What a model remembers of how its files are written.

    Attributes:
        units: Each column's, by its key.
        zones: The least and the greatest offset from UTC, in hours, that a column's times had.
    """

    dialect: Dialect = field(default_factory=Dialect)
    units: Mapping[str, str] = field(default_factory=dict)
    zones: Mapping[str, Sequence[float]] = field(default_factory=dict)


class Cells:
    """Reads one file's cells. What one chunk shows about a column holds for the later chunks.

    Args:
        given: The user's flags.
        habits: What the model remembers of its earlier files.
        embedder: Runs the pretrained encoders of text and image columns.
        is_strict: Whether to refuse what is doubtful. Rows that were learned already are not.
    """

    def __init__(
        self,
        given: Dialect | None = None,
        habits: Habits | None = None,
        embedder: Embedder | None = None,
        is_strict: bool = True,
    ) -> None:
        self.embedder, self.is_strict = embedder or Embedder(), is_strict
        given, habits = given or Dialect(), habits or Habits()
        self.dialect, self.units = given.over(habits.dialect), dict(habits.units)
        self.learned_zones, self.zones = habits.zones, dict(habits.zones)
        self.given, self.missing = given, self.dialect.missing_words
        self.missing_numbers = [
            float(word) for word in self.missing if _NUMBERS["."].fullmatch(word)
        ]
        self.marks = DecimalMarks(given.decimal, habits.dialect.decimal)
        self.orders = DateOrders(given.dates, habits.dialect.dates)

    @property
    def habits(self) -> Habits:
        dialect = replace(
            self.dialect, decimal=self.marks.to_remember, dates=self.orders.to_remember
        )
        return Habits(dialect, dict(self.units), dict(self.zones))

    def is_gap(self, cells: pa.Array) -> np.ndarray:
        """Which cells mean a missing value in a column of numbers or dates."""
        cells = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
        return to_mask(pc.is_in(cells, strings_of([*GAPS, *self.missing])))

    def without_codes(self, values: np.ndarray) -> np.ndarray:
        """With NaN for numbers that the user's words for missing name, such as -999."""
        if not self.missing_numbers:
            return values
        return np.where(np.isin(values, self.missing_numbers), np.nan, values)

    def numbers(
        self, table: Table, columns: Mapping[str, Column], remedy: str, sizes: Mapping[str, float]
    ) -> dict[str, np.ndarray]:
        """Floats, with NaN for gaps. `remedy` ends an error.

        `sizes` has a usual magnitude for each column that the model knows. The others set units.
        """
        amounts = {name: Amounts(c) for name, c in columns.items() if isinstance(c, Text)}
        self.marks.settle(table, list(columns), amounts)
        read = {}
        for name, column in columns.items():
            if isinstance(column, Text):
                values, unit = self._parse_amounts(table, name, amounts[name], remedy)
            else:
                values, unit = column.astype(np.float64, copy=False), ""
            values = self.without_codes(values)
            is_huge = np.abs(values) > MAX_MAGNITUDE
            if is_huge.any():
                index = int(is_huge.argmax())
                cell = as_text(column[index : index + 1]).cell(0)
                problem = f"{cell!r} is infinite, or beyond {MAX_MAGNITUDE:g}."
                raise table.error(index, name, f"{problem} Correct it, or leave the cell empty.")
            self._check_unit(table, name, unit, values, sizes.get(name))
            read[name] = values
        return read

    def _parse_amounts(
        self, table: Table, name: str, amounts: Amounts, remedy: str
    ) -> tuple[np.ndarray, str]:
        """Each row's number, and the column's unit. A column of true and false gives 1 and 0."""
        text, is_gap = amounts.text, self.is_gap(amounts.cells)
        is_boolean = matches(amounts.cells, "(?i:true|false)")
        if (is_gap | is_boolean).all():
            return np.where(is_gap, np.nan, matches(amounts.cells, "(?i:true)"))[text.codes], ""
        mark = self.marks.of(table, name)
        values = np.where(is_gap, np.nan, amounts.values(mark))
        is_wrong, has_unit = np.isnan(values) & ~is_gap, (amounts.units != "") & ~is_gap
        unit = ""
        if has_unit.any():
            units, codes = np.unique(amounts.units[has_unit], return_inverse=True)
            unit = units[np.bincount(codes, text.counts[has_unit]).argmax()]
            is_nonzero = np.nan_to_num(values) != 0  # a zero needs no unit
            is_rare = 2 * text.counts[has_unit & is_nonzero].sum() < text.counts[is_nonzero].sum()
            # A price may lack its sign, and a spreadsheet stores a bare number under any unit.
            needs_unit = is_nonzero & ~amounts.is_typed & (not is_currency(unit))
            has_other_unit = (amounts.units != unit) & (has_unit | needs_unit)
            if is_rare and amounts.has_word.any():  # a typo, such as 1.5o
                is_wrong |= has_unit
            elif has_other_unit.any():
                index, cell = text.first(has_other_unit)
                problem = f"{cell[:40]!r} is not in {unit!r}, as the others are. {remedy}"
                raise table.error(index, name, problem + _advice_for_names(unit, remedy))
        if is_wrong.any():
            index, cell = text.first(is_wrong)
            has_other_mark = amounts.is_number & ~amounts.is_number_with[mark]
            if has_other_mark[text.codes[index]]:
                remedy = f"The others have the decimal mark {mark!r}. {remedy}"
            raise table.error(index, name, f"{cell[:40]!r} is not a number. {remedy}")
        return values[text.codes], unit

    def _check_unit(
        self, table: Table, name: str, unit: str, values: np.ndarray, size: float | None
    ) -> None:
        def refuse(is_wrong: np.ndarray, problem: str) -> None:
            if self.is_strict and is_wrong.any():
                raise table.error(int(is_wrong.argmax()), name, problem)

        known = self.units.get(name_key(name), "")
        if unit and known and unit != known:
            problem = f"it is in {unit!r}, and the model learned it in {known!r}. Convert it."
            refuse(np.isfinite(values), problem + _advice_for_names(known))
        elif known == "%" and not unit:
            problem = "the model learned it in percent, so a bare 12 could be 12% or 1200%."
            refuse(np.abs(values) > 1, f"{problem} Write the column with its % signs.")
        elif unit == "%" and not known and size and size > 1:
            problem = "12% is read as 0.12, and the model learned it as bare numbers beyond 1."
            refuse(np.isfinite(values), f"{problem} Write the column as it was then.")
        elif size is None or is_currency(unit):
            self.units |= {name_key(name): unit} if unit else {}
        elif unit not in (known, "", "%"):
            message = f"the unit {unit!r} is new to the model. It is dropped."
            warnings.warn(f"{table.path}, column {name!r}: {message}", stacklevel=1)

    def _check_zone(self, table: Table, name: str, dates: Dates) -> None:
        """Times are learned as they are written, so a column that had one zone must stay in it."""
        offsets, key = dates.offsets, name_key(name)
        if np.isnan(offsets).all():
            return
        ends = [np.nanmin(offsets), np.nanmax(offsets), *self.zones.get(key, ())]
        self.zones[key] = float(min(ends)), float(max(ends))
        low, high = self.learned_zones.get(key, (-np.inf, np.inf))
        is_other = (offsets < high - SUMMER_HOURS) | (offsets > low + SUMMER_HOURS)
        if self.is_strict and high - low <= SUMMER_HOURS and is_other.any():
            index, cell = dates.text.first(is_other)
            problem = f"{cell!r} is in another time zone than the model's, which is UTC{low:+g}."
            remedy = "Convert the column to that, or remove its zones to take the times as written."
            raise table.error(index, name, f"{problem} {remedy}")

    def days(
        self, table: Table, columns: Mapping[str, tuple[Column, Clock]]
    ) -> dict[str, np.ndarray]:
        """Days since 1970, or since midnight, with NaN where one is missing."""
        found = {
            name: Dates(dated_text(column), clock) for name, (column, clock) in columns.items()
        }
        self.orders.settle(table, found)
        read = {}
        for name, dates in found.items():
            is_gap = self.is_gap(dates.cells)
            days = np.where(is_gap, np.nan, dates.days(self.orders.of(name)))
            is_wrong, is_open = np.isnan(days) & ~is_gap, np.isin(np.floor(days), OPEN_ENDS)
            if is_wrong.any():
                index, cell = dates.text.first(is_wrong)
                problem = f"{cell[:40]!r} is not a {dates.clock}"
                remedy = f"Write it as {EXAMPLES[dates.clock]}, or empty it."
                raise table.error(index, name, f"{problem}. {remedy}")
            if is_open.any():
                index, cell = dates.text.first(is_open)
                message = f"{cell!r} stands for no date, so it counts as missing."
                warnings.warn(f"{table.at(index, name)}: {message}", stacklevel=1)
            self._check_zone(table, name, dates)
            read[name] = np.where(is_open, np.nan, days)[dates.text.codes]
        return read

    def names(
        self, table: Table, column: Column, verbatim: bool = False
    ) -> tuple[np.ndarray, list[str], list[str]]:
        """Each row's code, and for each code its key and its spelling. A missing key is empty.

        Spellings of one name share a key: `1`, `1.0` and `1,0`, or `True` and `TRUE`. So do `3.1`
        and `3.10`, or `7` and `007`, unless the names are `verbatim`.
        """
        text, mark = as_text(column), self.given.decimal or usual_mark(table)
        cells = text.cells.to_pylist()
        keys = [
            self._key(from_arrow_text(cell), "." if TYPED in cell else mark, verbatim)
            for cell in cells
        ]
        return text.codes, keys, [from_arrow_text(cell).strip() for cell in cells]

    def _key(self, cell: str, mark: str, verbatim: bool) -> str:
        text = unicodedata.normalize("NFC", " ".join(normalized_cell(cell).split()))
        folded = text.casefold()
        if folded in self.missing:
            return ""
        if folded in ("true", "false"):
            return folded
        if not text[-1].isdigit() and text[-1] != mark:
            return text
        if _NUMBERS[mark].fullmatch(text) and not verbatim:
            number = re.sub(rf"[^\deE+\-{mark}]", "", text).replace(",", ".")
        elif re.fullmatch(r"[+-]?\d+[.,]\d+", text, re.ASCII):
            number = text.replace(",", ".")  # a name may keep its point among decimal commas
        else:
            return text.removesuffix(" 00:00:00") if verbatim else text  # a spreadsheet's date
        if verbatim:
            return re.sub(r"\.0+$", "", number)  # one gap turns whole numbers into floats
        # A longer one is beyond Decimal's precision.
        return f"{Decimal(number).normalize() + 0:f}" if len(number) < 28 else text


def _advice_for_names(unit: str, remedy: str = "") -> str:
    """If a first batch had only cells such as "1 Low", they were read as numbers with a unit."""
    if unit == "%" or is_currency(unit) or "--categorical" in remedy:
        return ""
    return " If they are names, start a new model with the column in --categorical."
