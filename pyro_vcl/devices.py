"""Choosing a device, checking its memory, and seeding its random numbers."""

import hashlib
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from .errors import InputError
from .machine import usable_memory


def resolve_device(name: str | torch.device) -> torch.device:
    """`auto` is the first CUDA GPU that works, or else the CPU."""
    name = str(name)
    if name == "auto":
        name = next(iter(working_gpus()), "cpu")
    if not re.fullmatch(r"cpu|mps(:0)?|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:N or mps.")
    device = torch.device(name)
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            raise InputError(f"No GPU {name!r} here: torch finds {count}. Use the device 'cpu'.")
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if failure := _failure(str(device)):
            raise InputError(f"{failure} Use the device 'cpu', or a torch that supports this GPU.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError("No Apple GPU ('mps') here. Use the device 'cpu'.")
    return device


def working_gpus() -> Iterator[str]:
    """The GPUs that can run a kernel, the current one first. Torch also lists unsupported ones."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    first = torch.cuda.current_device() if count and torch.cuda.is_initialized() else 0
    failures = []
    for index in range(first, first + count):
        name = f"cuda:{index % count}"
        if failure := _failure(name):
            failures.append(failure)
        else:
            yield name
    if failures and len(failures) == count:
        warnings.warn(f"{failures[0]} Using the CPU.", stacklevel=2)


@cache
def _failure(gpu: str) -> str:
    """Why this GPU cannot run a kernel, or an empty string if it can."""
    try:
        torch.ones(2, device=gpu).exp().sum().item()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0]
        return f"The GPU {gpu} cannot run this build of torch ({reason})."
    return ""


def derive_seed(*parts: object) -> int:
    """A seed for one phase of a run, so that no phase depends on which ran before it."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch for this block, and give the caller's random state back afterwards."""
    gpus = [] if device.type == "cpu" else [device.index or 0]
    with torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[gpus[0]].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make this torch's default type for the block."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)


SURELY_FITS = 2**26  # bytes. To ask the system would slow each update of a stream


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return usable_memory()


def require_memory(floats: int, device: torch.device, what: str, remedy: str) -> None:
    """Refuse `what` before it starts, if its `floats` numbers cannot fit on the device."""
    needed = floats * torch.get_default_dtype().itemsize
    if needed > SURELY_FITS and needed > (total := total_memory(device)):
        raise InputError(
            f"{what} needs about {needed / 1e9:,.0f} GB of memory, and {device} has "
            f"{total / 1e9:,.0f} GB. {remedy}"
        )


def for_doubles(device: torch.device) -> torch.device:
    """Where to compute in double precision: on `device`, unless it is Apple's, which has none."""
    return torch.device("cpu") if device.type == "mps" else device


def as_doubles(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(for_doubles(tensor.device)).double()
