"""Reading a table's labels and weights."""

import shlex
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...errors import InputError, listing
from ..readers.cells import Cells
from ..readers.columns import Text, as_text, matches, strings_of
from ..readers.numbers import INFINITE
from ..readers.table import MAX_CLASSES, Table, name_key
from ..readers.totals import refuse_totals
from .features import Values, is_nearly_unique
from .parsing import first_clash, merged_numbers
from .targets import Target

LEAST_WEIGHT = 1e-100  # below it, a square would underflow
FEW_NUMBERS, FEW_EVEN_NUMBERS = 10, 20  # these are surely classes; the second, if none is rare
LONGEST_CODE = 2  # in letters. Case may well tell such labels apart, as it does genotypes


@dataclass(frozen=True)
class Labelled:
    """The rows that have a label, and a weight above zero.

    Attributes:
        target: With any classes that these rows are the first to have.
        y: Class numbers, or quantities in the label's own units.
        labels: As they were read, whatever classes the model already has.
    """

    table: Table
    target: Target
    y: np.ndarray
    labels: Values
    weights: np.ndarray


Labeller = Callable[[Table, Target, Cells, bool], Labelled]
"""`labelled`, or a stand-in for a caller whose labels are not in the table."""


def labelled(table: Table, target: Target, cells: Cells, regression: bool) -> Labelled:
    """Parse the labels and weights of `table`, and leave out the rows that teach nothing."""
    table.require([target.label])
    if cells.is_strict:
        refuse_totals(table, target.label)
    [column] = table.select([target.label])
    if regression:
        remedy = "Correct it, or learn it as a class."
        sizes = {target.label: sum(map(abs, target.scaling))} if target.scaling else {}
        [y] = cells.numbers(table, {target.label: column}, remedy, sizes).values()
        is_missing = np.isnan(y)
    else:
        text = as_text(column)
        if len(text.cells) > 10 * MAX_CLASSES:  # before each is parsed
            raise _too_many(table, target, len(text.cells))
        y, keys, spellings = cells.names(table, text)
        is_missing = np.array([not key for key in keys])[y]
        _require_no_doubtful_gap(table, target, cells, text, [*keys, *target.classes])
    if is_missing.any():
        _report_missing(table, target, is_missing)
        table, y = table.take(~is_missing), y[~is_missing]
    weights = _weights(table, target, cells)
    if not weights.all():
        table, y, weights = table.take(weights > 0), y[weights > 0], weights[weights > 0]
    if regression:
        y = y.copy()  # torch wants it writable
        if target.is_count and (is_wrong := (y < 0) | (y != y.round())).any():
            problem = "a count must be a whole number from 0. Correct it, or drop --likelihood."
            raise table.error(int(is_wrong.argmax()), target.label, problem)
        return Labelled(table, target.scaled_to(y), y, y, weights)

    codes, used = pd.factorize(y)
    # One gap turns a column of whole numbers into floats.
    suffix = "" if isinstance(column, Text) else ".0"
    keys, spellings = [keys[at] for at in used], [spellings[at].removesuffix(suffix) for at in used]
    if not target.is_categorical:
        if not target.classes and not table.has_images:
            _require_no_quantity(table, target, codes, keys)
        keys = _folded(table, target, keys)
    target = _with_classes(table, target, codes, keys, spellings)
    numbers = {key: number for number, key in enumerate(target.classes)}
    y = np.array([numbers[key] for key in keys])[codes]
    return Labelled(table, target, y, (codes, keys), weights)


def _require_no_doubtful_gap(
    table: Table, target: Target, cells: Cells, text: Text, keys: list[str]
) -> None:
    """Among names, NA may be North America, and N/A an answer."""
    is_doubtful = matches(text.cells, r"(?i:\s*n/?a\s*)")
    are_names = any(_natural(key)[0] for key in set(keys) - {"", "true", "false"})
    if cells.is_strict and cells.dialect.missing is None and are_names and is_doubtful.any():
        index, cell = text.first(is_doubtful)
        remedy = f'To skip such rows, add --missing {cell.strip()}. To learn them, --missing "".'
        raise table.error(index, target.label, f"{cell!r} could be a class or a gap. {remedy}")


def _report_missing(table: Table, target: Target, is_missing: np.ndarray) -> None:
    [column] = table.select([target.label])
    why = "An image's label is the subfolder that it is in." if table.has_images else ""
    if words := {cell.strip() for cell in as_text(column[is_missing]).distinct()} - {""}:
        why = (
            f"{listing(sorted(words))} counts as missing. If it is a label, say what is missing "
            'with --missing WORDS, or --missing "" for empty cells alone.'
        )
    if is_missing.all():
        raise InputError(f"No row of {table.path} has a label in {target.label!r}. {why}".strip())
    warnings.warn(
        f"Skipped {is_missing.sum():,} of {len(table):,} rows of {table.path} for having no label, "
        f"from row {table.rows[is_missing][0]}. {why}".strip(),
        stacklevel=2,
    )


def _weights(table: Table, target: Target, cells: Cells) -> np.ndarray:
    name = target.weight
    if name is None:
        return np.ones(len(table))
    table.require([name], " The model takes its weights from it, so add it.")
    if name_key(name) == name_key(target.label):
        raise InputError(f"{target.label!r} is the label. Give --weight another column.")
    [column] = table.select([name])
    [weights] = cells.numbers(table, {name: column}, "Correct it.", sizes={}).values()
    is_wrong = np.isnan(weights) | (weights < 0)
    if is_wrong.any():
        problem = "a weight must be a number, zero or above. Correct it, or delete the row."
        raise table.error(int(is_wrong.argmax()), name, problem)
    if not (weights > LEAST_WEIGHT).any():
        raise InputError(f"Every weight in {table.path} is zero. Check --weight.")
    return np.where(weights > LEAST_WEIGHT, weights, 0)


def _require_no_quantity(table: Table, target: Target, codes: np.ndarray, keys: list[str]) -> None:
    if any(_natural(key)[0] or not np.isfinite(float(key)) for key in keys):
        return
    counts = np.bincount(pd.factorize(np.array(keys))[0][codes])
    is_even = len(counts) <= FEW_EVEN_NUMBERS and 4 * counts.min() >= counts.mean() >= 4
    are_large = any(abs(float(key)) > FEW_EVEN_NUMBERS for key in keys)
    are_own = are_large and len(counts) > max(len(codes) / 2, 2)  # as a few rows' prices are
    if are_own or (len(counts) > FEW_NUMBERS and not is_even):
        raise InputError(
            f"{table.path}, column {target.label!r}: {len(counts):,} different numbers could be a "
            f"quantity or classes. For a quantity, add --regression. For classes, add "
            f"--categorical {shlex.quote(target.label)}."
        )


def _folded(table: Table, target: Target, keys: list[str]) -> list[str]:
    """Each key, whatever its letter case."""
    folded = [key.casefold() for key in keys]
    if clash := first_clash(folded, keys):
        flag = f"--categorical {shlex.quote(target.label)}"
        if not target.classes and max(map(len, keys)) <= LONGEST_CODE:
            raise InputError(
                f"{table.path}: the labels {listing(clash)} differ only in letter case. If they "
                f"are one class, spell them alike. If they are not, add {flag}."
            )
        warnings.warn(
            f"The labels {listing(clash)} count as one class, since they differ only in letter "
            f"case. To keep them apart, start again with {flag}.",
            stacklevel=2,
        )
    return folded


def _with_classes(
    table: Table, target: Target, codes: np.ndarray, keys: list[str], spellings: list[str]
) -> Target:
    first = dict(zip(keys[::-1], spellings[::-1], strict=True))  # each class's first spelling
    new = {key: first[key] for key in sorted(first, key=_natural) if key not in target.classes}
    grown = target.with_classes(new)
    if is_nearly_unique(len(new), len(table)) or len(grown.classes) > MAX_CLASSES:
        raise _too_many(table, target, len(new))
    are_numbers = all(_natural(key)[0] == 0 for key in grown.classes)
    is_infinite = matches(strings_of(keys), INFINITE) & np.isin(keys, list(new))
    if are_numbers and is_infinite.any():
        index = int(is_infinite[codes].argmax())
        problem = f"{spellings[codes[index]]!r} is infinite. Correct it, or leave the cell empty."
        raise table.error(index, target.label, problem)
    if merged := merged_numbers(keys, spellings):
        warnings.warn(f"The labels {listing(merged)} count as one number.", stacklevel=2)
    return grown


def _too_many(table: Table, target: Target, count: int) -> InputError:
    return InputError(
        f"{table.path}, column {target.label!r}: {count:,} new classes in rows {table.rows[0]} to "
        f"{table.rows[-1]} are too many to learn (the limit is {MAX_CLASSES:,}, and rows must "
        "share them). For a quantity, use learn --regression; otherwise check --label."
    )


def _natural(key: str) -> tuple[int, float, str]:
    """Numbers in their order, then names in theirs."""
    try:
        number = float(key)
    except ValueError:
        return 1, 0.0, key
    return (0, number, key) if number == number else (1, 0.0, key)
