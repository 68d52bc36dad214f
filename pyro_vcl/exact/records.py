"""Records: a bounded sample of leave-one-out errors, which calibrates predictions.

They are the rows of a matrix whose first column is their weights. They hold no inputs.
"""

import numpy as np
import torch
from torch import Tensor

MAX_RECORDS = 3000
MAX_CLASS_RECORD_CELLS, MIN_CLASS_RECORDS = 150_000, 500

Sample = tuple[Tensor, Tensor]
"""The indices of the rows that are kept, and their new weights."""


def priority_sample(weights: Tensor, importance: Tensor, most: int, seed: list[int]) -> Sample:
    """At most `most` rows, with weights that keep weighted sums unbiased.

    The method is that of Duffield, Lund and Thorup (2007).
    """
    if len(weights) <= most:
        return torch.arange(len(weights), device="cpu"), weights
    random = np.random.default_rng([*seed, len(weights)])
    priority = importance / torch.from_numpy(1 - random.random(len(weights)))
    top, chosen = priority.topk(most + 1)
    threshold, chosen = top[-1], chosen[:-1]
    return chosen, weights[chosen] * (threshold / importance[chosen]).clamp_min(1)


def sample_by_class(weights: Tensor, y: Tensor, classes: int, seed: list[int]) -> Sample:
    """A priority sample in which a rare class keeps more of its rows."""
    most = min(MAX_RECORDS, max(MAX_CLASS_RECORD_CELLS // classes, MIN_CLASS_RECORDS))
    return priority_sample(weights, weights / y.bincount(weights)[y].sqrt(), most, seed)


def sampled_records(records: Tensor, sample: Sample) -> Tensor:
    """Rounded as a file stores them, so that saving changes no prediction."""
    chosen, weights = sample
    return torch.column_stack([weights, records[chosen, 1:]]).float().double()
