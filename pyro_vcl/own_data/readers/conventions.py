"""Settling each column's decimal mark, or its order of day and month.

A column's own cells decide where they can. One that could be read in two ways follows the user's
flag, or else the file's other columns, or else the model's earlier files. Otherwise the user is
asked.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ...errors import InputError
from .columns import matches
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
        shown: Each choice that some column's own cells allow alone, and the first such column.
    """

    def __init__(self, given: str | None, remembered: str | None) -> None:
        self.given, self.remembered = given, remembered
        self.chosen: dict[str, str] = {}
        self.shown: dict[str, str] = {}

    @property
    def to_remember(self) -> str | None:
        only_shown = next(iter(self.shown)) if len(self.shown) == 1 else None
        return self.given or self.remembered or only_shown

    @property
    def _clues(self) -> str:
        clues = "".join(f" Column {name!r} has {WORDS[way]}." for way, name in self.shown.items())
        if self.remembered:
            clues += f" The model's earlier files had {WORDS[self.remembered]}."
        return clues

    def _record(self, table: Table, name: str, choice: str) -> None:
        has_changed = self.remembered not in (None, choice) and not self.given
        if choice not in self.shown and (self.shown or has_changed):
            warnings.warn(
                f"{table.path}, column {name!r} has {WORDS[choice]}, and is read so.{self._clues} "
                "If a column holds lists or codes, start again with it in --categorical.",
                stacklevel=1,
            )
        self.chosen[name] = choice
        self.shown.setdefault(choice, name)

    def _follow_clue(self, problem: str, allowed: Collection[str | None], remedy: str) -> str:
        clues = list(self.shown) or [self.remembered or ""]
        if len(clues) > 1 or clues[0] not in allowed:
            raise InputError(f"{problem}{self._clues} Give {remedy}.")
        if not self.shown:
            warnings.warn(
                f"{problem} It is read with {WORDS[clues[0]]}, as the model's earlier files were. "
                f"To confirm or change that, give {remedy}.",
                stacklevel=1,
            )
        return clues[0]


class DecimalMarks(_Convention):
    def settle(self, table: Table, names: Sequence[str], texts: Mapping[str, Amounts]) -> None:
        """`names` are all the numeric columns, and `texts` those that are still to be parsed."""
        for name in [name for name in names if name not in self.chosen]:
            if name_key(name) in table.with_points:
                self._record(table, name, ".")
            elif name in texts and (mark := _shown_mark(texts[name], self.of(table, name))):
                self._record(table, name, mark)
        for name, amounts in texts.items():
            if name not in self.chosen and amounts.is_ambiguous.any():
                self.chosen[name] = self.given or self._infer(table, name, amounts)

    def of(self, table: Table, name: str) -> str:
        return self.chosen.get(name) or self.given or usual_mark(table)

    def _infer(self, table: Table, name: str, amounts: Amounts) -> str:
        index, cell = amounts.text.first(amounts.is_ambiguous)
        written, usual = "," if "," in cell else ".", usual_mark(table)
        is_usual = written == usual and not self.shown
        if is_usual and self.remembered in (None, written):
            return written
        # Another column's commas may be those of lists, so they never make a point mean thousands.
        allowed = [] if is_usual else [written, self.remembered, "." if usual == "." else None]
        problem = f"{table.at(index, name)}: {cell!r} could be a decimal or in the thousands."
        return self._follow_clue(problem, allowed, "--decimal . or --decimal , as its decimal mark")


def _shown_mark(amounts: Amounts, expected: str) -> str | None:
    """The mark of most of the rows that are numbers under one mark alone."""
    counts, fits = amounts.text.counts, amounts.is_number_with
    votes = {mark: counts[fits[mark] & ~fits[other]].sum() for mark, other in (".,", ",.")}
    mark = max(votes, key=votes.__getitem__)
    # One typo must not turn a column of 1.025 and 2.125 into thousands.
    with_expected = amounts.is_ambiguous & matches(amounts.cells, f".*[{expected}].*")
    if mark != expected and counts[with_expected].sum() > 3 * votes[mark]:
        return None
    return mark if votes[mark] else None


class DateOrders(_Convention):
    def settle(self, table: Table, columns: Mapping[str, Dates]) -> None:
        unsettled = {n: d for n, d in columns.items() if n not in self.chosen and d.orders}
        for name, dates in unsettled.items():
            most = dates.count_fitting(dates.orders[0])
            if self.given and dates.count_fitting(self.given) >= most:
                self.chosen[name] = self.given
            elif len(dates.orders) == 1:
                self._record(table, name, dates.orders[0])
        for name, dates in unsettled.items():
            is_ambiguous = np.ptp([dates.days(order) for order in dates.orders], axis=0) > 0
            if name not in self.chosen and is_ambiguous.any():
                index, cell = dates.text.first(is_ambiguous)
                problem = f"{table.at(index, name)}: {cell!r} could be more than one date."
                ways = " or ".join(f"--dates {order} for {WORDS[order]}" for order in dates.orders)
                self.chosen[name] = self._follow_clue(problem, dates.orders, ways)

    def of(self, name: str) -> str:
        return self.chosen.get(name) or self.given or "dmy"
