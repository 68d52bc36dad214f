"""Errors whose messages name a cause and a remedy, and helpers that word them."""

import math
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from numbers import Integral, Real


class VCLError(Exception):
    """A failure that the user can act on. The command line prints it without a traceback."""


class InputError(VCLError, ValueError):
    """A setting, a file or an array cannot be used."""


class NoTableError(InputError):
    """A model file holds a network alone, and not how to read a table for it."""


class ForgettingError(InputError):
    """A batch would make a head forget the `classes` that it lacks."""

    def __init__(self, message: str, classes: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.classes = list(classes)


class DivergenceError(VCLError, ArithmeticError):
    """A fit stopped being finite. The learner is as it was before the fit."""


class FitWarning(UserWarning):
    """A fit ended far from convergence, or has not learned its task."""


class EarlyStopWarning(FitWarning):
    """A fit ended far from convergence. A caller that stops early on purpose can ignore it."""


def expecting_early_stop(is_expected: bool) -> AbstractContextManager[object]:
    """A block in which `EarlyStopWarning` is silenced, if `is_expected`."""
    if is_expected:
        return warnings.catch_warnings(action="ignore", category=EarlyStopWarning)
    return nullcontext()


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, suggesting the nearest."""
    return InputError(f"Unknown {kind} {name!r}. {suggestion(name, choices)}")


def suggestion(name: object, choices: Iterable[str], otherwise: str = "Choose from") -> str:
    known = list(choices)
    nearest = get_close_matches(str(name), known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"{otherwise}: {listing(known, 12)}."


def listing(items: Iterable[object], most: int = 6) -> str:
    """The first `most` items, quoted, and a count of the rest."""
    shown = [repr(item) for item in items]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, at least {least}, but is {value!r}.")


def require_positive(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a finite number above zero, but is {value!r}.")
