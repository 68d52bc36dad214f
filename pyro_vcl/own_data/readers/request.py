"""What a reader is told before it opens a file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import pyarrow as pa

from ...errors import InputError, unknown
from .columns import strings_of
from .table import name_key

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null"})
DATE_ORDERS = ("dmy", "mdy", "ymd")


@dataclass(frozen=True)
class Dialect:
    """What a file may fail to show about how it is written. `None` leaves it to be inferred.

    Attributes:
        decimal: The decimal mark, a point or a comma.
        dates: The order of the day, the month and the year: `dmy`, `mdy` or `ymd`.
        missing: The words for a missing value, separated by commas.
        encoding: The encoding of text that is not Unicode, such as `cp1250`.
        header: Whether the file has a row of column names.
    """

    decimal: str | None = None
    dates: str | None = None
    missing: str | None = None
    encoding: str | None = None
    header: bool | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise unknown("decimal mark", self.decimal, ".,")
        if self.dates not in (None, *DATE_ORDERS):
            raise unknown("order of dates", self.dates, DATE_ORDERS)
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, ValueError):
                raise InputError(
                    f"Unknown encoding {self.encoding!r}. Give --encoding a name such as cp1251, "
                    "cp1250, gb18030 or shift_jis."
                ) from None

    def over(self, other: "Dialect") -> "Dialect":
        """This dialect, with each `None` filled in from `other`."""
        answers = {name: value for name, value in asdict(self).items() if value is not None}
        return replace(other, **answers)

    @property
    def missing_words(self) -> frozenset[str]:
        if self.missing is None:
            return MISSING
        return frozenset(word.strip().casefold() for word in ["", *self.missing.split(",")])


@dataclass(frozen=True)
class Request:
    """Which columns are wanted, and how.

    Attributes:
        expected: Names that help to find the header.
        verbatim: Columns that stay text even if every cell is a number, such as labels and ids.
        skipped: Columns whose cells are not needed. They arrive empty.
        dialect: What the user's flags, or the model, say about how the file is written.
        is_batch: Whether every row will be held at once, so that the limits on a batch apply.
    """

    expected: Sequence[str] = ()
    verbatim: Sequence[str] = ()
    skipped: Sequence[str] = ()
    dialect: Dialect = Dialect()
    is_batch: bool = True

    @cached_property
    def text_keys(self) -> set[str]:
        return set(map(name_key, self.verbatim))

    @cached_property
    def skipped_keys(self) -> set[str]:
        return set(map(name_key, self.skipped)) - set(map(name_key, self.expected)) - self.text_keys

    @cached_property
    def missing_cells(self) -> pa.Array:
        """The words for a missing value, in their usual letter cases."""
        words = self.dialect.missing_words
        return strings_of([case(w) for w in words for case in (str.lower, str.upper, str.title)])
