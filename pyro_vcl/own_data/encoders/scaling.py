"""Standardising numbers, and telling an image's pixels from the columns of a table."""

import math

import numpy as np

ROUNDING = 1e-12
MIN_IMAGE_SIDE = 7
IMAGE_SAMPLE = 1000
MIN_EXTRA_LIKENESS = 0.15


def fit_scaling(values: np.ndarray) -> tuple[float, float, bool]:
    """A column's offset and scale, and whether it is constant. NaN means missing."""
    is_missing = np.isnan(values)
    if is_missing.any():
        values = values[~is_missing]
    offset, deviation = float(values.mean()), float(values.std())
    if deviation > ROUNDING * abs(offset):
        return offset, deviation, False
    value = float(values.max())  # the mean of equal numbers may be off by rounding
    return value, abs(value) or 1.0, True


def find_pixel_row(values: np.ndarray) -> int:
    """If these rows are square images, in grey or in colour, the columns in a row of one. Else 0.

    The columns must share one range, and each must resemble both the next and the one below it
    far more than it resembles distant ones.
    """
    count = values.shape[1]
    depth = next((d for d in (1, 3) if d * math.isqrt(count // d) ** 2 == count), None)
    if depth is None:
        return 0
    side = math.isqrt(count // depth)
    if side < MIN_IMAGE_SIDE or len(values) < 10 or not np.isfinite(values).all():
        return 0
    low, highs = values.min(), values.max(0)
    varies = values.std(0) > 0
    if not varies.any() or np.median(highs[varies] - low) < (highs.max() - low) / 2:
        return 0
    centred = values - values.mean(0)

    def likeness(gap: int) -> float:
        return float(np.mean(centred[:, gap:] * centred[:, :-gap]) / np.mean(centred**2))

    # Colours come as three planes, or side by side. Half a row along is far in either layout.
    for step in (depth, 1):
        far = max(likeness(step * (side // 2)), 0)
        if min(likeness(step), likeness(step * side)) > far + MIN_EXTRA_LIKENESS:
            return step * side
    return 0
