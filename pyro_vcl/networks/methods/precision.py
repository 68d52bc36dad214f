"""When a fit multiplies its matrices in bfloat16, which keeps two or three digits.

A step's sampling noise is far larger than that rounding on images, but need not be on tables or in
regression.
"""

import math

import torch

from ...core.schedule import Schedule
from ..model.architecture import Architecture
from ..rows.batches import Data

LEAST_WEIGHTS = 2**14  # in a smaller layer, the conversions cost more than they save


def has_native_bfloat16() -> bool:
    """Without these instructions, bfloat16 is emulated and slower."""
    # Torch has had no public test in all of its versions that we allow.
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def bfloat16_sites(architecture: Architecture, data: Data, schedule: Schedule) -> list[str]:
    """The dense layers whose products have that type in a fit to `data`."""
    sites = architecture.sites(data.keys())
    dense = [name for name, site in sites.items() if architecture.is_plain_dense(name, site)]
    if schedule.precision != "auto":
        return dense if schedule.precision == "bfloat16" else []
    are_images = all(x[:1].dtype == torch.uint8 for x, _ in data.values())
    is_safe = are_images and architecture.likelihood.has_classes and schedule.variances == "natural"
    is_usual = architecture.device.type == "cpu" and torch.get_default_dtype() == torch.float32
    if not (is_safe and is_usual and has_native_bfloat16()):
        return []
    return [name for name in dense if math.prod(sites[name].shape) >= LEAST_WEIGHTS]
