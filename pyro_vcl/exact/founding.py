"""A task's first head, whose units look most at the columns that matter in its first batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .basis import Basis
from .classes import ClassHead
from .head import Head
from .inputs import Input
from .matrix import Matrix, Rearranged
from .quantities import QuantityHead, duplicates_as_weights
from .units import Units

MIN_PILOT_ROWS, MAX_PILOT_ROWS = 100, 4096
# A column with no effect of its own may have one beside another, or in later batches.
LEAST_ODDS, MOST_ODDS = 0.5, 4.5


def found_head(
    x: Matrix, inputs: Sequence[Input], y: Tensor, weights: Tensor, seed: int, device: torch.device
) -> ClassHead | QuantityHead:
    """A head that has learned nothing yet. Whole numbers in `y` are classes."""
    basis, scales = Basis.founded(inputs, seed), {}
    rows = torch.arange(0, len(y), len(y) // MAX_PILOT_ROWS + 1, device="cpu")
    x, y, weights = Rearranged(x, rows), y[rows], weights[rows]
    if y.is_floating_point():
        x, y, weights = duplicates_as_weights(x, y, weights)
    if basis.units.founders and len(y) >= MIN_PILOT_ROWS:
        pilot = _fit_pilot(x, inputs, y, weights)
        # From a flat start, the search may let the units stand in for a few columns' lines.
        basis, scales = replace(basis, units=_favour_columns(basis.units, pilot)), pilot.scales
    is_table = bool(basis.units.founders)
    fields: dict[str, Any] = {"scales": scales, "device": device, "selects_columns": is_table}
    if y.is_floating_point():
        return QuantityHead(basis, **fields)
    return ClassHead(basis, **fields, line_scales={} if is_table else None)


def _fit_pilot(x: Matrix, inputs: Sequence[Input], y: Tensor, weights: Tensor) -> Head:
    """A quick fit that has no units, text or images."""
    places = [at for at, source in enumerate(inputs) if not source.is_vector]
    x, inputs = Rearranged(x, columns=places), [inputs[at] for at in places]
    _, ranks = y.unique(return_inverse=True)  # which no wild label can sway
    targets = ranks[:, None] if y.is_floating_point() else F.one_hot(ranks)
    blank = Head(Basis(Units(0, 0, {})), selects_columns=True)
    pilot, _ = blank.with_batch(x, inputs, targets.double(), weights, source=0)
    return pilot.tuned(1)


def _favour_columns(units: Units, pilot: Head) -> Units:
    """With each column's odds raised by the deviation of its part in the pilot's fit."""
    features = defaultdict(list)
    for at, term in enumerate(pilot.basis.terms):
        features[pilot.basis.inputs[term.input].column].append(at)
    effects = {column: pilot.signal_to_noise(features[column]) ** 0.5 for column in units.founders}
    mean = sum(effects.values()) / len(effects) or 1.0
    odds = {
        column: odds * round(min(LEAST_ODDS + effects[column] / mean, MOST_ODDS), 1)
        for column, odds in units.founders.items()
    }
    return replace(units, founders=odds)
