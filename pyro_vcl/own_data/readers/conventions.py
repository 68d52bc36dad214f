"""Settling each column's decimal mark, or its order of day and month.

A column's own cells decide where they can. Only a column that could be read both ways looks to
the user's flag, the file's other columns, and what the model remembers.
"""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from .dates import Dates
from .numbers import Amounts
from .table import Table, name_key

WORDS = {
    ".": "decimal points",
    ",": "decimal commas",
    "dmy": "the day first",
    "mdy": "the month first",
    "ymd": "the year first",
}


def usual_mark(table: Table) -> str:
    return "," if table.delimiter == ";" else "."


class _Convention:
    """One choice for each column of a file.

    Attributes:
        given: The user's flag.
        remembered: What the model's earlier files had.
        chosen: The choice of each column that has one so far.
        proved: Each choice that some column's own cells allow alone, and the first such column.
    """

    flag: str

    def __init__(self, given: str | None, remembered: str | None) -> None:
        self.given, self.remembered = given, remembered
        self.chosen: dict[str, str] = {}
        self.proved: dict[str, str] = {}

    @property
    def to_remember(self) -> str | None:
        only_proved = next(iter(self.proved)) if len(self.proved) == 1 else None
        return self.given or self.remembered or only_proved

    def _record_proof(self, table: Table, name: str, choice: str) -> None:
        self.chosen[name] = choice
        if choice in self.proved:
            return
        fact = f"{table.path}, column {name!r} has {WORDS[choice]}"
        for other, column in self.proved.items():
            warnings.warn(
                f"{fact}, and {column!r} has {WORDS[other]}. Each is read its own way. If one "
                "holds lists or codes, start again with it in --categorical.",
                stacklevel=1,
            )
        if self.remembered and self.remembered != choice and not (self.proved or self.given):
            earlier = f"The model's earlier files had {WORDS[self.remembered]}."
            warnings.warn(f"{fact}, and is read so. {earlier}", stacklevel=1)
        self.proved[choice] = name

    def _use_remembered(self, table: Table, index: int, name: str, cell: str) -> str:
        choice = str(self.remembered)
        warnings.warn(
            f"{table.at(index, name)}: {cell!r} is ambiguous. It is read with {WORDS[choice]}, as "
            f"the model's earlier files were. To confirm or change that, give {self.flag}.",
            stacklevel=1,
        )
        return choice


class DecimalMarks(_Convention):
    flag = "--decimal"

    def settle(self, table: Table, names: Sequence[str], texts: Mapping[str, Amounts]) -> None:
        """`names` are all the numeric columns, and `texts` those that are still to be parsed."""
        for name in [name for name in names if name not in self.chosen]:
            if name_key(name) in table.with_points:
                self._record_proof(table, name, ".")
            elif name in texts and (mark := self._proved_mark(table, texts[name])):
                self._record_proof(table, name, mark)
        for name, amounts in texts.items():
            if name not in self.chosen and amounts.is_ambiguous.any():
                self.chosen[name] = self.given or self._infer(table, name, amounts)

    def of(self, table: Table, name: str) -> str:
        return self.chosen.get(name) or self.given or usual_mark(table)

    def _proved_mark(self, table: Table, amounts: Amounts) -> str | None:
        """The mark of most of the rows that are numbers under one mark alone."""
        counts, fits = amounts.text.counts, amounts.is_number_with
        votes = {mark: counts[fits[mark] & ~fits[other]].sum() for mark, other in (".,", ",.")}
        mark, expected = max(votes, key=votes.__getitem__), self.given or usual_mark(table)
        # One typo must not turn a column of 1.025 and 2.125 into thousands.
        if mark != expected and counts[amounts.is_ambiguous].sum() > 3 * votes[mark]:
            _, cell = amounts.text.first(amounts.is_ambiguous)
            if expected in cell:
                return None
        return mark if votes[mark] else None

    def _infer(self, table: Table, name: str, amounts: Amounts) -> str:
        index, cell = amounts.text.first(amounts.is_ambiguous)
        written = "," if "," in cell else "."
        proved, usual = set(self.proved), usual_mark(table)
        # Another column's commas may be those of lists, so they never make a point mean thousands.
        if proved == {written} or proved == {"."} == {usual}:
            return proved.pop()
        is_usual = not proved and written == usual
        if is_usual and self.remembered in (None, written):
            return written
        if self.remembered and proved <= {self.remembered} and not is_usual:
            return self._use_remembered(table, index, name, cell)
        clues = "".join(f" Column {c!r} has {WORDS[mark]}." for mark, c in self.proved.items())
        if self.remembered:
            clues += f" The model's earlier files had {WORDS[self.remembered]}."
        problem = f"{cell!r} could be a decimal or a number in the thousands.{clues}"
        remedy = "Give this column's decimal mark: --decimal . or --decimal ,"
        raise table.error(index, name, f"{problem} {remedy}")


class DateOrders(_Convention):
    flag = "--dates"

    def settle(self, table: Table, columns: Mapping[str, Dates]) -> None:
        unsettled = {n: d for n, d in columns.items() if n not in self.chosen and d.orders}
        for name, dates in unsettled.items():
            most = dates.count_fitting(dates.orders[0])
            if self.given and dates.count_fitting(self.given) >= most:
                self.chosen[name] = self.given
            elif len(dates.orders) == 1:
                self._record_proof(table, name, dates.orders[0])
        for name, dates in unsettled.items():
            is_ambiguous = np.ptp([dates.days(order) for order in dates.orders], axis=0) > 0
            if name not in self.chosen and is_ambiguous.any():
                self.chosen[name] = self._infer(table, name, dates, *dates.text.first(is_ambiguous))

    def of(self, name: str) -> str:
        return self.chosen.get(name) or self.given or "dmy"

    def _infer(self, table: Table, name: str, dates: Dates, index: int, cell: str) -> str:
        proved = self.proved.keys() & dates.orders
        if len(proved) == 1:
            return proved.pop()
        if self.remembered in dates.orders:
            return self._use_remembered(table, index, name, cell)
        ways = " or ".join(f"--dates {order} for {WORDS[order]}" for order in dates.orders)
        raise table.error(index, name, f"{cell!r} could be more than one date. Give {ways}.")
