"""What the text in a cell means: missing, a number, a date, or a name."""

import re
import unicodedata
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..pretrained.embedder import Embedder
from .columns import TYPED, Column, Text, as_text, mask, matches, strings_of, written
from .dates import EXAMPLES, Clock, Dates, dated_text, is_open_end
from .marks import Marks, Orders, usual_mark
from .numbers import SPELLINGS, Amounts, is_currency, tidy
from .request import MISSING, Dialect
from .table import Table, name_key

# Where a value must be a number or a date, these cannot be anything but a gap.
GAPS = MISSING | {"none", "nat", "?", "-", "--", "–", "—", ".", "\\n"}
MAX_MAGNITUDE = 1e30
_NUMBERS = {
    mark: re.compile(rf"[+-]?(?=\{mark}?\d){spelling}", re.ASCII)
    for mark, spelling in SPELLINGS.items()
}


@dataclass(frozen=True)
class Habits:
    """What a model remembers of how its files are written, and each column's unit."""

    dialect: Dialect = field(default_factory=Dialect)
    units: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(Dialect(**stored["dialect"]), dict(stored["units"]))


class Cells:
    """Reads one file's cells. What one chunk shows about a column holds for the later chunks."""

    def __init__(
        self,
        given: Dialect | None = None,
        habits: Habits | None = None,
        embedder: Embedder | None = None,
    ) -> None:
        self.embedder = embedder or Embedder()
        given, habits = given or Dialect(), habits or Habits()
        self.dialect, self.units = given.over(habits.dialect), dict(habits.units)
        self.given, self.missing = given, self.dialect.missing_words
        self.codes = [float(word) for word in self.missing if _NUMBERS["."].fullmatch(word)]
        self.marks = Marks(given.decimal, habits.dialect.decimal)
        self.orders = Orders(given.dates, habits.dialect.dates)

    @property
    def habits(self) -> Habits:
        dialect = replace(self.dialect, decimal=self.marks.usual, dates=self.orders.usual)
        return Habits(dialect, dict(self.units))

    def is_gap(self, cells: pa.Array) -> np.ndarray:
        cells = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
        return mask(pc.is_in(cells, strings_of([*GAPS, *self.missing])))

    def without_codes(self, values: np.ndarray) -> np.ndarray:
        """With NaN for numbers that the user's words for missing name, such as -999."""
        return np.where(np.isin(values, self.codes), np.nan, values) if self.codes else values

    def numbers(
        self, table: Table, columns: Mapping[str, Column], remedy: str, are_new: bool = False
    ) -> dict[str, np.ndarray]:
        """Doubles, with NaN where a value is missing. Columns that `are_new` set their units."""
        amounts = {name: Amounts(c) for name, c in columns.items() if isinstance(c, Text)}
        self.marks.survey(table, list(columns), amounts)
        read = {}
        for name, column in columns.items():
            if isinstance(column, Text):
                values, unit = self._amounts(table, name, amounts[name], remedy)
            else:
                values, unit = column.astype(np.float64, copy=False), ""
            values = self.without_codes(values)
            if (beyond := np.abs(values) > MAX_MAGNITUDE).any():
                [cell] = as_text(column[(index := int(beyond.argmax())) : index + 1]).tolist()
                problem = f"{cell!r} is infinite, or beyond {MAX_MAGNITUDE:g}."
                raise table.error(index, name, f"{problem} Correct it, or leave the cell empty.")
            self._check_unit(table, name, unit, values, are_new)
            read[name] = values
        return read

    def _amounts(
        self, table: Table, name: str, amounts: Amounts, remedy: str
    ) -> tuple[np.ndarray, str]:
        text, is_gap = amounts.text, self.is_gap(amounts.cells)
        if (
            not amounts.is_number.any()
            and (is_gap | matches(amounts.cells, "(?i:true|false)")).all()
        ):
            return np.where(is_gap, np.nan, matches(amounts.cells, "(?i:true)"))[text.codes], ""
        values = np.where(is_gap, np.nan, amounts.values(mark := self.marks.of(table, name)))
        units, weights = amounts.units, text.counts * (np.nan_to_num(values) != 0)
        unit, is_wrong = "", np.isnan(values) & ~is_gap
        if (has_unit := (units != "") & ~is_gap).any():
            found, codes = np.unique(units[has_unit], return_inverse=True)
            unit = found[np.bincount(codes, text.counts[has_unit]).argmax()]
            # A price may lack its sign, and a spreadsheet stores a bare number under any unit.
            lacks_it = (weights > 0) & ~amounts.is_typed & (not is_currency(unit))
            if 2 * weights[has_unit].sum() < weights.sum() and amounts.has_word.any():
                is_wrong |= has_unit
            elif (is_odd := ~is_gap & (units != unit) & (has_unit | lacks_it)).any():
                index, cell = text.first(is_odd)
                problem = f"{cell[:40]!r} is not in {unit!r}, as the others are. {remedy}"
                problem += _unless_names(unit, remedy)
                raise table.error(index, name, problem)
        if is_wrong.any():
            index, cell = text.first(is_wrong)
            if amounts.is_number[text.codes[index]] and not amounts.fits[mark][text.codes[index]]:
                remedy = f"The others have the decimal mark {mark!r}. {remedy}"
            raise table.error(index, name, f"{cell[:40]!r} is not a number. {remedy}")
        return values[text.codes], unit

    def _check_unit(
        self, table: Table, name: str, unit: str, values: np.ndarray, is_new: bool
    ) -> None:
        known, where = self.units.get(name_key(name), ""), f"{table.path}, column {name!r}"
        if unit and known and unit != known:
            problem = f"it is in {unit!r}, and the model learned it in {known!r}. Convert it."
            problem += _unless_names(known)
            raise table.error(int(np.isfinite(values).argmax()), name, problem)
        if unit and not known and not is_new and not is_currency(unit):
            taken = "12% is read as 0.12" if unit == "%" else "It is dropped"
            warnings.warn(f"{where}: the unit {unit!r} is new to the model. {taken}.", stacklevel=1)
        if known == "%" and not unit and (np.abs(values) > 1).any():
            message = "the model learned it in percent. With no sign, 12 is read as 1200%."
            warnings.warn(f"{where}: {message}", stacklevel=1)
        if unit and (is_new or is_currency(unit)):
            self.units[name_key(name)] = unit

    def days(
        self, table: Table, columns: Mapping[str, tuple[Column, Clock]]
    ) -> dict[str, np.ndarray]:
        """Days since 1970, or since midnight, with NaN where one is missing."""
        found = {
            name: Dates(dated_text(column), clock) for name, (column, clock) in columns.items()
        }
        self.orders.survey(table, found)
        read = {}
        for name, dates in found.items():
            is_gap = self.is_gap(dates.cells)
            days = np.where(is_gap, np.nan, dates.days(self.orders.of(name)))
            if (is_wrong := np.isnan(days) & ~is_gap).any():
                index, cell = dates.text.first(is_wrong)
                problem = f"{cell[:40]!r} is not a {dates.clock}"
                remedy = f"Write it as {EXAMPLES[dates.clock]}, or empty it."
                raise table.error(index, name, f"{problem}. {remedy}")
            if (is_open := is_open_end(days)).any():
                index, cell = dates.text.first(is_open)
                message = f"{cell!r} stands for no date, so it counts as missing."
                warnings.warn(f"{table.at(index, name)}: {message}", stacklevel=1)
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
            self._key(written(cell), "." if TYPED in cell else mark, verbatim) for cell in cells
        ]
        return text.codes, keys, [written(cell).strip() for cell in cells]

    def _key(self, cell: str, mark: str, verbatim: bool) -> str:
        text = unicodedata.normalize("NFC", " ".join(tidy(cell).split()))
        if (folded := text.casefold()) in self.missing:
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
            return text.removesuffix(" 00:00:00" * verbatim)  # as a spreadsheet gives a date
        if verbatim:
            return re.sub(r"\.0+$", "", number)  # one gap turns whole numbers into floats
        # A longer one is beyond Decimal's precision.
        return f"{Decimal(number).normalize() + 0:f}" if len(number) < 28 else text


def _unless_names(unit: str, said: str = "") -> str:
    """A first batch whose cells were all "1 Low" took them for numbers with a unit."""
    if unit == "%" or is_currency(unit) or "--categorical" in said:
        return ""
    return " If they are names, start a new model with the column in --categorical."
