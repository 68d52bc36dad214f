"""Numbers as people write them: with either decimal mark, and with a currency or a unit."""

import re
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import TYPED, Column, Text, matches, normalized, strings_of, substituted

_CURRENCY = (
    r"[A-Z]{0,2}\p{Sc}|(?:kr|Kr|Rs|Rp|Fr)\.?|zł|Kč|RM|"
    "USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|NZD|HKD|SGD|SEK|NOK|DKK|PLN|CZK|HUF|RON|RUB|UAH|TRY|INR|"
    "IDR|KRW|THB|MYR|PHP|VND|BRL|MXN|ARS|CLP|COP|ZAR|NGN|KES|EGP|AED|SAR|ILS"
)
_SAME_CURRENCY = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹", "￥": "¥"}
# Anything beyond ASCII counts. Arrow compiles a pattern at each call, and \pL takes it 10 ms.
LETTER = r"[^\x00-\x40\x5b-\x60\x7b-\x7f]"
_WORD = rf"(?:/|{LETTER})(?:[/.]|{LETTER})*[23]?"
_NOT_UNITS = r"(?i:st|nd|rd|th|[ap]\.?m\.?|(?:jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec).*)"
_EXPONENT = r"(?:[eE][+-]?\d{1,4})?"
_AMOUNT = (
    rf"^(?P<sign>[+-]?) ?(?P<prefix>{_CURRENCY}|%)? ?"
    rf"(?P<digits>[.,]?\d(?:[\d., '’]*\d)?[.,]?{_EXPONENT})(?P<typed>{TYPED}?)"
    rf" ?(?P<suffix>{_CURRENCY}|%|{_WORD})?$"
)
# How accountants write zero and negative amounts, and the ordinary spelling of each.
_ACCOUNTING = {
    rf"^({_CURRENCY}) ?-+$|^-+ ?({_CURRENCY})$": r"\1\2 0",  # $ -
    rf"^({_CURRENCY}|%)? ?\((.+)\)( ?(?:{_CURRENCY}))?$": r"-\1\2\3",  # (30) EUR
    rf"^(.*[\d.,])-( ?(?:{_CURRENCY}|%))?$": r"-\1\2",  # 30-
    rf"^({_CURRENCY}|%) ?([+-])": r"\2\1",  # $-30
}
SPELLINGS = {
    mark: rf"(?:\d*|[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+|[1-9]\d?(?:[{other}]\d\d)+"
    rf"[{other}]\d{{3}})(?:[{mark}]\d*)?{_EXPONENT}"
    for mark, other in (".,", ",.")
}
"""For each decimal mark, a number with no sign. Digits may be grouped in threes, or as in India."""
INFINITE = rf"(?i:[+-]?(?:inf|infinity|∞)){TYPED}?"
_NO_SURE_POINT = r"[^.]*|[+-]?[1-9]\d{0,2}\.\d{3}"  # the point of 1.234 could mark thousands


def parse_plain_numbers(cells: pa.Array, missing: pa.Array) -> tuple[Column, bool]:
    """The common case, at Arrow's speed: the numbers, and whether they have decimal points.

    The column stays text if a cell is anything else, or if its points could all mark thousands.
    """
    try:
        _to_floats(cells[:32], missing)  # each failed cell is slow, so a few go first
        values = _to_floats(cells, missing)
    except pa.ArrowInvalid:
        return Text.of(cells), False
    is_sure = not all(re.fullmatch(_NO_SURE_POINT, cell) for cell in cells[:8].to_pylist())
    has_point = is_sure or bool(pc.any(pc.match_substring(cells, ".")).as_py())
    if has_point and not is_sure and matches(cells, _NO_SURE_POINT).all():
        return Text.of(cells), False
    # A copy, since Arrow's allocator would keep the memory after the chunks are joined.
    return np.array(values.to_numpy(zero_copy_only=False)), has_point


def _to_floats(cells: pa.Array, missing: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        cells = pc.ascii_trim_whitespace(cells)
        return pc.if_else(pc.is_in(cells, missing), None, cells).cast(pa.float64())


class Amounts:
    """A column's distinct cells, each taken apart into a sign, digits and a unit.

    Every array here has one entry for each of `cells`.
    """

    def __init__(self, text: Text) -> None:
        self.text = text
        self.cells = normalized(text.cells)

    @cached_property
    def _parts(self) -> dict[str, pa.Array]:
        found = pc.extract_regex(substituted(self.cells, {" +": " ", **_ACCOUNTING}), _AMOUNT)
        names = (field.name for field in found.type)
        return {name: part.fill_null("") for name, part in zip(names, found.flatten(), strict=True)}

    def _part_is(self, part: str, pattern: str) -> np.ndarray:
        return matches(self._parts[part], pattern)

    @cached_property
    def is_typed(self) -> np.ndarray:
        """Which cells the file stored as numbers, and not as text."""
        return self._part_is("typed", TYPED)

    @cached_property
    def has_word(self) -> np.ndarray:
        """Which cells have a unit other than a currency or percent. They may be mere names."""
        return ~self._part_is("suffix", f"|%|{_CURRENCY}")

    @cached_property
    def is_number_with(self) -> dict[str, np.ndarray]:
        """For each decimal mark, which cells are numbers under it."""
        has_two_units = ~self._part_is("prefix", "") & ~self._part_is("suffix", f"|{_CURRENCY}")
        is_list_item = self._part_is("digits", ".*[.,]") & self.has_word  # as in "1. Yes"
        is_name = self._part_is("digits", "") | self._part_is("suffix", _NOT_UNITS)
        is_amount = ~(has_two_units | is_list_item | is_name)
        return {
            mark: is_amount & (self.is_typed | self._part_is("digits", spelling))
            for mark, spelling in SPELLINGS.items()
        }

    @property
    def is_number(self) -> np.ndarray:
        return self.is_number_with["."] | self.is_number_with[","]

    @cached_property
    def is_ambiguous(self) -> np.ndarray:
        """Which cells, such as 1,234, are different numbers under the two marks."""
        fits_both = self.is_number_with["."] & self.is_number_with[","]
        return fits_both & self._part_is("digits", ".*[.,].*") & ~self.is_typed

    @cached_property
    def units(self) -> np.ndarray:
        """Each cell's unit, in one spelling. It is empty where there is none."""
        prefix, suffix = self._parts["prefix"], self._parts["suffix"]
        written = Text.of(pc.if_else(pc.equal(suffix, ""), prefix, suffix))
        singular = [re.sub(r"(?<=\w\w)s$", "", unit.rstrip(".")) for unit in written.distinct()]
        units = [_SAME_CURRENCY.get(u, u.lower() if len(u) > 1 else u) for u in singular]
        return np.where(self.is_number, np.array(units, object)[written.codes], "")

    def values(self, mark: str) -> np.ndarray:
        """NaN where a cell is not a number. A percentage is a fraction, as in a spreadsheet."""
        digits = substituted(self._parts["digits"], {rf"[^\deE+\-{mark}]": "", ",": "."})
        digits = pc.if_else(self.is_typed, self._parts["digits"], digits)
        digits = pc.if_else(self.is_number_with[mark], digits, None)
        values = digits.cast(pa.float64()).to_numpy(zero_copy_only=False)
        values = np.where(self._part_is("sign", "-"), -values, values)
        values = np.where(self.units == "%", values / 100, values)
        return np.where(matches(self.cells, INFINITE), np.inf, values)


def is_currency(unit: str) -> bool:
    return bool(matches(strings_of([unit, unit.upper(), unit.title()]), _CURRENCY).any())
