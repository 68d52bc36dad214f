"""What the text in a cell means: missing, a number, or a name."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from .binary import Typed
from .table import Table, as_text

MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null"}
MISSING_NUMBER = MISSING | {"none", "?", "-", "--", "–", "—", ".", "\\n"}
MAX_MAGNITUDE = 1e30

# Full-width characters, unbreakable spaces and the minus sign, as their ASCII twins.
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {
    0xA0: 32,
    0x202F: 32,
    0x2212: 45,
}
_INFINITE = re.compile(r"[+-]?(inf|infinity|∞)", re.IGNORECASE)
_WITH_UNIT = re.compile(r"[(+-]?[$€£¥]? ?[+-]?\d[\d., ]*[$€£¥%)]?")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}([{other} '’]\d{{3}})+)(\{mark}\d*)?"
        r"([eE][+-]?\d{1,4})?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}


def _tidy(cell: str) -> str:
    return cell.translate(_PLAIN).strip()


def looks_numeric(cell: str) -> bool:
    """Generously, so that a column of prices or percentages is not taken for categories."""
    cell = _tidy(cell)
    return any(p.fullmatch(cell) for p in (*_NUMBERS.values(), _INFINITE, _WITH_UNIT))


class Cells:
    """Reads one file's cells. Its decimal mark is inferred from the first numbers that show it."""

    def __init__(self, mark: str | None = None) -> None:
        self.mark = mark

    def infer_decimal_mark(self, table: Table, names: Sequence[str]) -> None:
        if self.mark:
            return
        votes, doubtful = dict.fromkeys(".,", 0), None
        for name, column in zip(names, table.select(names), strict=True):
            text = "".join(column) if column.dtype == object else ""
            if not any(mark in text for mark in votes):
                continue
            is_plain = table.delimiter != ";" and "," not in text
            for cell in pd.unique(column)[: 100 if is_plain else None]:
                fits = [mark for mark, number in _NUMBERS.items() if number.fullmatch(_tidy(cell))]
                shown = [mark for mark in votes if mark in cell]
                if len(fits) == 1 and not isinstance(cell, Typed):
                    votes[fits[0]] += 1
                elif len(fits) == 2 and shown and shown[0] != self._usual_mark(table):
                    doubtful = doubtful or (int(np.argmax(column == cell)), name, cell)
        if any(votes.values()):
            self.mark = max(votes, key=votes.__getitem__)
        elif doubtful:
            index, name, cell = doubtful
            raise table.error(
                index,
                name,
                f"{cell!r} could be a decimal or a number in the thousands. "
                "Give the file's decimal mark: --decimal . or --decimal ,",
            )

    @staticmethod
    def _usual_mark(table: Table) -> str:
        return "," if table.delimiter == ";" else "."

    def _plain_number(self, table: Table, cell: str) -> str | None:
        """The number in Python's spelling, or `None` if the cell is not one."""
        mark = "." if isinstance(cell, Typed) else self.mark or self._usual_mark(table)
        if not _NUMBERS[mark].fullmatch(cell := _tidy(cell)):
            return None
        return re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", ".")

    def numbers(self, table: Table, name: str, column: np.ndarray, remedy: str) -> np.ndarray:
        """Doubles, with NaN where a value is missing."""
        values = self._plain_numbers(table, column)
        if values is None:
            codes, cells = pd.factorize(column)
            parsed = np.full(len(cells), np.nan)
            for code, cell in enumerate(cells):
                if number := self._plain_number(table, cell):
                    parsed[code] = float(number)
                elif _INFINITE.fullmatch(_tidy(cell)):
                    parsed[code] = np.inf
                elif cell.strip().casefold() not in MISSING_NUMBER:
                    index = int(np.argmax(codes == code))
                    raise table.error(index, name, f"{cell[:40]!r} is not a number. {remedy}")
            values = parsed[codes]
        if (beyond := np.abs(values) > MAX_MAGNITUDE).any():
            index = int(np.argmax(beyond))
            problem = f"{str(column[index])!r} is infinite, or beyond {MAX_MAGNITUDE:g}."
            raise table.error(index, name, f"{problem} Correct it, or leave the cell empty.")
        return values

    def _plain_numbers(self, table: Table, column: np.ndarray) -> np.ndarray | None:
        """The common case, at NumPy's speed: every cell is a number as Python spells them."""
        if column.dtype == object:
            text = "".join(column)
            if "_" in text or ("." in text and (self.mark or self._usual_mark(table)) == ","):
                return None
        try:
            return column.astype(np.float64)
        except ValueError:
            return None

    def names(self, table: Table, column: np.ndarray) -> tuple[np.ndarray, list[str], list[str]]:
        """Each row's code, and for each code its key and its spelling. A missing key is empty.

        Spellings of one name share a key: `1`, `1.0` and `1,0`, or `True` and `TRUE`.
        """
        codes, cells = pd.factorize(as_text(column))
        return codes, [self._key(table, cell) for cell in cells], [cell.strip() for cell in cells]

    def _key(self, table: Table, cell: str) -> str:
        text = unicodedata.normalize("NFC", " ".join(_tidy(cell).split()))
        if (folded := text.casefold()) in MISSING:
            return ""
        number = self._plain_number(table, cell)
        if number is None and re.fullmatch(r"[+-]?\d+[.,]\d+", text, re.ASCII):
            number = text.replace(",", ".")  # a name may keep its point among decimal commas
        if number is not None and len(number) < 28:  # within Decimal's precision
            return f"{Decimal(number).normalize() + 0:f}"
        return folded if folded in ("true", "false") else text
