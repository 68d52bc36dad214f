"""A user's own parts, named as `module:function`. Importing one runs its code."""

import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from ..errors import InputError, VCLError

PATTERN = r"^\w+(\.\w+)*:\w+$"


def is_own_code(name: object) -> bool:
    return isinstance(name, str) and bool(re.match(PATTERN, name))


def module_name(name: str) -> str:
    return name.partition(":")[0]


def imported(name: str) -> Any:
    """The object at `name`. The caller has checked that the user trusts its module."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as under `python -m`, but behind the installed packages
    module, _, attribute = name.partition(":")
    try:
        return getattr(import_module(module), attribute)
    except Exception as error:  # the user's code may raise anything
        remedy = "Name a function in a module that is installed, or in the current folder."
        raise _failure(name, error, [name], remedy) from error


def part(name: str) -> Any:
    """The object at `name` or, if that is a class or function of no arguments, its result."""
    found = imported(name)
    if not (inspect.isclass(found) or inspect.isfunction(found)):
        return found
    parameters = inspect.signature(found).parameters.values()
    if any(each.default is each.empty and each.kind != each.VAR_KEYWORD for each in parameters):
        return found
    return found()


def source_file(name: str) -> Path | None:
    """The file of the module that holds `name`."""
    imported(name)
    file = getattr(sys.modules[module_name(name)], "__file__", None)
    return Path(file) if file else None


def digest(names: Iterable[str]) -> str:
    """Changes when the module of any of these parts is edited."""
    files = filter(None, map(source_file, names))
    return "".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)


@contextmanager
def explained(parts: Mapping[str, str]) -> Iterator[None]:
    """Make a message of whatever a user's own `parts` raise, or cause to be raised."""
    try:
        yield
    except (VCLError, OSError, MemoryError):
        raise
    except Exception as error:
        if not parts:
            raise
        names = " and ".join(f"--{key} {name}" for key, name in parts.items())
        remedy = "Check what it takes and returns against the manual."
        raise _failure(f"The run with {names}", error, parts.values(), remedy) from error


def _failure(subject: str, error: Exception, names: Iterable[str], remedy: str) -> InputError:
    modules = set(map(module_name, names))
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") in modules:
            remedy = f"Correct it at {frame.f_code.co_filename}, line {line}."
    return InputError(f"{subject} failed with {type(error).__name__}: {error}. {remedy}")
