"""Settling each column's decimal mark, or its order of day and month.

A column's own cells decide where they can. Only a column that could be read both ways looks to
the user's flag, the file's other columns, and what the model remembers.
"""

import warnings
from collections.abc import Mapping, Sequence

from .dates import Dates
from .numbers import Amounts
from .table import Table, name_key

MARKS = {".": "decimal points", ",": "decimal commas"}
ORDERS = {"dmy": "the day first", "mdy": "the month first", "ymd": "the year first"}


def usual_mark(table: Table) -> str:
    return "," if table.delimiter == ";" else "."


class _Choices:
    """One choice for each column of a file, and those that a column's own cells have proved."""

    words: dict[str, str]
    flag: str

    def __init__(self, given: str | None, remembered: str | None) -> None:
        self.given, self.remembered = given, remembered
        self.chosen: dict[str, str] = {}
        self.proved: dict[str, str] = {}

    @property
    def usual(self) -> str | None:
        """What the model should remember."""
        only = next(iter(self.proved)) if len(self.proved) == 1 else None
        return self.given or self.remembered or only

    def _prove(self, table: Table, name: str, choice: str) -> None:
        self.chosen[name] = choice
        if choice in self.proved:
            return
        has = f"{table.path}, column {name!r} has {self.words[choice]}"
        for other, column in self.proved.items():
            warnings.warn(
                f"{has}, and {column!r} has {self.words[other]}. Each is read its own way. If one "
                "holds lists or codes, start again with it in --categorical.",
                stacklevel=1,
            )
        if not self.proved and not self.given and self.remembered not in (None, choice):
            earlier = self.words[str(self.remembered)]
            message = f"{has}, and is read so. The model's earlier files had {earlier}."
            warnings.warn(message, stacklevel=1)
        self.proved[choice] = name

    def _recall(self, table: Table, index: int, name: str, cell: str) -> str:
        warnings.warn(
            f"{table.at(index, name)}: {cell!r} is ambiguous. It is read with "
            f"{self.words[str(self.remembered)]}, as the model's earlier files were. To confirm "
            f"or change that, give {self.flag}.",
            stacklevel=1,
        )
        return str(self.remembered)


class Marks(_Choices):
    words, flag = MARKS, "--decimal"

    def of(self, table: Table, name: str) -> str:
        return self.chosen.get(name) or self.given or usual_mark(table)

    def survey(self, table: Table, names: Sequence[str], texts: Mapping[str, Amounts]) -> None:
        for name in [name for name in names if name not in self.chosen]:
            if name_key(name) in table.points:
                self._prove(table, name, ".")
            elif name in texts and (mark := self._own(table, texts[name])):
                self._prove(table, name, mark)
        for name, amounts in texts.items():
            if name not in self.chosen and amounts.is_doubtful.any():
                self.chosen[name] = self.given or self._inferred(table, name, amounts)

    def _own(self, table: Table, amounts: Amounts) -> str | None:
        counts = amounts.text.counts
        votes = {mark: counts[amounts.shows(mark)].sum() for mark in MARKS}
        mark, doubtful = max(votes, key=votes.__getitem__), counts[amounts.is_doubtful].sum()
        # One typo must not turn a column of 1.025 and 2.125 into thousands.
        expected = self.given or usual_mark(table)
        if mark != expected and doubtful > 3 * votes[mark]:
            _, cell = amounts.text.first(amounts.is_doubtful)
            if expected in cell:
                return None
        return mark if votes[mark] else None

    def _inferred(self, table: Table, name: str, amounts: Amounts) -> str:
        index, cell = amounts.text.first(amounts.is_doubtful)
        shown, others, usual = "," if "," in cell else ".", set(self.proved), usual_mark(table)
        # Another column's commas may be those of lists, so they never make a point mean thousands.
        if others == {shown} or (others == {"."} and usual == "."):
            return next(iter(others))
        if not others and shown == usual and self.remembered in (None, shown):
            return shown
        if self.remembered and others <= {self.remembered} and (others or shown != usual):
            return self._recall(table, index, name, cell)
        clue = "".join(f" Column {c!r} has {MARKS[mark]}." for mark, c in self.proved.items())
        if self.remembered:
            clue += f" The model's earlier files had {MARKS[self.remembered]}."
        raise table.error(
            index,
            name,
            f"{cell!r} could be a decimal or a number in the thousands.{clue} Give this column's "
            "decimal mark: --decimal . or --decimal ,",
        )


class Orders(_Choices):
    words, flag = ORDERS, "--dates"

    def of(self, name: str) -> str:
        return self.chosen.get(name) or self.given or "dmy"

    def survey(self, table: Table, columns: Mapping[str, Dates]) -> None:
        open_ = {n: dates for n, dates in columns.items() if n not in self.chosen and dates.orders}
        for name, dates in open_.items():
            if self.given and dates.fits_as_well(self.given):
                self.chosen[name] = self.given
            elif len(dates.orders) == 1:
                self._prove(table, name, dates.orders[0])
        for name, dates in open_.items():
            if name not in self.chosen and (differ := dates.differ(dates.orders)).any():
                self.chosen[name] = self._inferred(table, name, dates, *dates.text.first(differ))

    def _inferred(self, table: Table, name: str, dates: Dates, index: int, cell: str) -> str:
        if len(shown := self.proved.keys() & dates.orders) == 1:
            return shown.pop()
        if self.remembered in dates.orders:
            return self._recall(table, index, name, cell)
        ways = " or ".join(f"--dates {order} for {ORDERS[order]}" for order in dates.orders)
        raise table.error(index, name, f"{cell!r} could be more than one date. Give {ways}.")
