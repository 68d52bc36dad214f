"""Keeping users' text as text, wherever it is written."""

import re

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def printable(text: object) -> str:
    """Spell out control characters, so that a terminal or a plot cannot obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def spreadsheet_safe(text: str) -> str:
    """Put an apostrophe before anything that a spreadsheet would take for a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else text
