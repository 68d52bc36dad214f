"""Numbers as people write them: with either decimal mark, and with a currency or a unit."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import TYPED, Text, bytes_of, mask, matches, strings_of

# Full-width characters, unbreakable spaces and the minus sign, as their ASCII twins.
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PLAIN |= {0xA0: 32, 0x202F: 32, 0x2212: 45}
_CODES = (
    "USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|NZD|HKD|SGD|SEK|NOK|DKK|PLN|CZK|HUF|RON|RUB|UAH|TRY|INR|"
    "IDR|KRW|THB|MYR|PHP|VND|BRL|MXN|ARS|CLP|COP|ZAR|NGN|KES|EGP|AED|SAR|ILS"
)
_CURRENCY = rf"[A-Z]{{0,2}}\p{{Sc}}|{_CODES}|(?:kr|Kr|Rs|Rp|Fr)\.?|zł|Kč|RM"
_SAME_CURRENCY = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹", "￥": "¥"}
# Anything beyond ASCII counts. Arrow compiles a pattern at each call, and \pL takes it 10 ms.
LETTER = r"[^\x00-\x40\x5b-\x60\x7b-\x7f]"
_WORD = rf"(?:/|{LETTER})(?:[/.]|{LETTER})*[23]?"
_NOT_UNITS = r"(?i:st|nd|rd|th|[ap]\.?m\.?|(?:jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec).*)"
_EXPONENT = r"(?:[eE][+-]?\d{1,4})?"
_AMOUNT = (
    rf"^(?P<open>\(?)(?P<sign>[+-]?) ?(?P<before>{_CURRENCY}|%)? ?(?P<late>[(+-]?)"
    rf"(?P<body>[.,]?\d(?:[\d., '’]*\d)?[.,]?{_EXPONENT})(?P<typed>{TYPED}?)(?P<minus>-?)"
    rf" ?(?P<after>{_CURRENCY}|%|{_WORD})?(?P<close>\)?)$"
)
SPELLINGS = {
    mark: rf"(?:\d*|[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+|[1-9]\d?(?:{re.escape(other)}\d\d)+"
    rf"{re.escape(other)}\d{{3}})(?:{re.escape(mark)}\d*)?{_EXPONENT}"
    for mark, other in (".,", ",.")
}
"""For each decimal mark, a number with no sign. Digits may be grouped in threes, or as in India."""
INFINITE = rf"(?i:[+-]?(?:inf|infinity|∞)){TYPED}?"
_DIGITS = b"0123456789.eE+-"
_DOUBTFUL = r"[+-]?[1-9]\d{0,2}\.\d{3}"


def tidy(cell: str) -> str:
    return (cell if cell.isascii() else cell.translate(_PLAIN)).strip()


def tidied(cells: pa.Array) -> pa.Array:
    if matches(cells, "(?s:.*[\xa0\u202f\u2212\uff01-\uff5e].*)").any():
        return strings_of([tidy(cell) for cell in cells.to_pylist()])
    return pc.utf8_trim_whitespace(cells)


def plain_numbers(strings: pa.Array, gaps: pa.Array) -> tuple[np.ndarray, bool] | None:
    """The common case, at Arrow's speed: the values, and whether they show a decimal point.

    `None` unless each cell is in `gaps` or is a number as Python spells it. Nor may every point
    have three digits after it, since it could then mark thousands.
    """
    try:
        for part in (strings[:32], strings):  # a failure is slow, so a few cells go first
            data = bytes_of(part)
            if data.translate(None, _DIGITS) or pc.min(pc.binary_length(part)).as_py() == 0:
                part = pc.if_else(pc.is_in(part, gaps), None, part)
                if (data := bytes_of(part.drop_null())).translate(None, _DIGITS):
                    return None
            values = part.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    has_point = b"." in data
    if has_point and not _proves_a_point(part):
        return None
    # A copy, since Arrow's allocator would keep the memory after the pieces are joined.
    return np.array(values.to_numpy(zero_copy_only=False)), has_point


def _proves_a_point(cells: pa.Array) -> bool:
    if any("." in c and not re.fullmatch(_DOUBTFUL, c) for c in cells[:8].drop_null().to_pylist()):
        return True
    return bool((mask(pc.match_substring(cells, ".")) & ~matches(cells, _DOUBTFUL)).any())


@dataclass(frozen=True)
class Amounts:
    """A column's distinct cells, each taken apart into a sign, digits and a unit."""

    text: Text

    @cached_property
    def cells(self) -> pa.Array:
        # Accountants write zero as a currency and a dash.
        dash = rf"^((?:{_CURRENCY})) *-+$|^-+ *((?:{_CURRENCY}))$"
        return pc.replace_substring_regex(tidied(self.text.cells), dash, r"\1\2 0")

    @cached_property
    def _parts(self) -> dict[str, pa.Array]:
        found = pc.extract_regex(pc.replace_substring_regex(self.cells, " +", " "), _AMOUNT)
        names = (field.name for field in found.type)
        return {name: part.fill_null("") for name, part in zip(names, found.flatten(), strict=True)}

    def _has(self, part: str, value: str | None = None) -> np.ndarray:
        cells = self._parts[part]
        return mask(pc.not_equal(cells, "") if value is None else pc.equal(cells, value))

    @cached_property
    def is_typed(self) -> np.ndarray:
        return self._has("typed")

    @cached_property
    def fits(self) -> dict[str, np.ndarray]:
        """For each decimal mark, which cells are numbers under it."""
        is_open = self._has("open") | self._has("late", "(")
        signs = sum(self._has(part).astype(int) for part in ("open", "sign", "late", "minus"))
        is_whole = self._has("body") & (is_open == self._has("close")) & (signs <= 1)
        is_whole &= ~(self._has("before") & self._has("after") & ~self._is_currency("after"))
        is_whole &= ~matches(self._parts["after"], _NOT_UNITS)
        body = self._parts["body"]
        is_list_item = matches(body, ".*[.,]") | self._has("minus")  # as in "1. Yes" or "1-Low"
        is_whole &= ~(is_list_item & self.has_word)
        return {m: is_whole & (self.is_typed | matches(body, s)) for m, s in SPELLINGS.items()}

    @property
    def is_number(self) -> np.ndarray:
        return self.fits["."] | self.fits[","]

    def shows(self, mark: str) -> np.ndarray:
        """Which cells are numbers under this decimal mark alone."""
        return self.fits[mark] & ~self.fits["," if mark == "." else "."]

    @cached_property
    def is_doubtful(self) -> np.ndarray:
        """Which cells, such as 1,234, are different numbers under the two marks."""
        has_mark = mask(pc.match_substring_regex(self._parts["body"], "[.,]"))
        return self.fits["."] & self.fits[","] & has_mark & ~self.is_typed

    def _is_currency(self, part: str) -> np.ndarray:
        return matches(self._parts[part], _CURRENCY)

    @cached_property
    def has_word(self) -> np.ndarray:
        """Which cells have a unit other than a currency or percent. They may be mere names."""
        return self._has("after") & ~self._has("after", "%") & ~self._is_currency("after")

    @cached_property
    def units(self) -> np.ndarray:
        """Each cell's unit, in one spelling. It is empty where there is none."""
        after = self._parts["after"]
        written = Text.of(pc.if_else(pc.equal(after, ""), self._parts["before"], after))
        singular = [re.sub(r"(?<=\w\w)s$", "", unit.rstrip(".")) for unit in written.distinct()]
        units = [_SAME_CURRENCY.get(u, u.lower() if len(u) > 1 else u) for u in singular]
        return np.where(self.is_number, np.array(units, object)[written.codes], "")

    def values(self, mark: str) -> np.ndarray:
        """NaN where a cell is not a number. A percentage is a fraction, as in a spreadsheet."""
        body = self._parts["body"]
        digits = pc.replace_substring_regex(body, rf"[^\deE+\-{mark}]", "")
        digits = pc.if_else(self.is_typed, body, pc.replace_substring(digits, ",", "."))
        values = pc.if_else(self.fits[mark], digits, None).cast(pa.float64()).to_numpy(False)
        is_negative = self._has("close") | self._has("minus")
        is_negative |= self._has("sign", "-") | self._has("late", "-")
        values = np.where(is_negative, -values, values) / np.where(self.units == "%", 100, 1)
        return np.where(matches(self.cells, INFINITE), np.inf, values)


def is_currency(unit: str) -> bool:
    return bool(matches(strings_of([unit, unit.upper(), unit.title()]), _CURRENCY).any())
