"""When a fit multiplies its matrices in bfloat16, which keeps two or three digits.

A step's sampling noise is far larger than that rounding on images, but need not be on tables or in
regression.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from ...core.schedule import Schedule
from ..model.architecture import Architecture
from ..model.multi_head import MultiHead
from ..rows.batches import Data

LEAST_WEIGHTS = 2**14  # in a smaller layer, the conversions cost more than they save


def has_native_bfloat16() -> bool:
    """Without these instructions, bfloat16 is emulated and slower."""
    return torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001 (older releases have no other)


def with_precision(schedule: Schedule, architecture: Architecture, data: Data) -> Schedule:
    """`schedule`, with `auto` decided for this fit."""
    if schedule.precision != "auto":
        return schedule
    are_images = all(x[:1].dtype == torch.uint8 for x, _ in data.values())
    is_safe = are_images and architecture.likelihood.has_classes and schedule.variances == "natural"
    is_usual = architecture.device.type == "cpu" and torch.get_default_dtype() == torch.float32
    lowers = is_safe and is_usual and has_native_bfloat16()
    return replace(schedule, precision="bfloat16" if lowers else "full")


def product_types(
    model: MultiHead, sites: Iterable[str], schedule: Schedule
) -> dict[str, torch.dtype]:
    """Those of `sites` whose products have a lower precision, with its type."""
    if schedule.precision != "bfloat16":
        return {}
    return {
        name: torch.bfloat16
        for name in sites
        if model.architecture.is_plain_dense(name, model.active[name])
        and math.prod(model.active[name].shape) >= LEAST_WEIGHTS
    }
