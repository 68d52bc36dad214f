"""Standardising numbers by a first batch, in a way that later batches cannot break."""

import numpy as np

LINEAR_RANGE = 5.0
MIN_SHARED_COLUMNS = 32


def fit_scaling(values: np.ndarray, is_pixels: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """An offset and a scale for each column of `values`, in which NaN means missing.

    Pixels share one scale: a corner that is nearly blank in the first batch would otherwise
    be magnified in all later ones. Many non-negative columns that reach the same maximum are
    taken for pixels.
    """
    lows, highs = np.nanmin(values, 0), np.nanmax(values, 0)
    low, high, count = lows.min(), highs.max(), values.shape[1]
    share_a_range = count >= MIN_SHARED_COLUMNS and low >= 0 and np.mean(highs >= 0.98 * high) > 0.2
    if (is_pixels or share_a_range) and high > low:
        return np.full(count, low), np.full(count, high - low)
    offset, deviation = np.nanmean(values, 0), np.nanstd(values, 0)
    is_constant = deviation <= 1e-12 * np.abs(offset)
    return offset, np.where(is_constant, np.where(offset == 0, 1, np.abs(offset)), deviation)


def scaled(values: np.ndarray, offset: np.ndarray | float, scale: np.ndarray | float) -> np.ndarray:
    """Missing values become 0. Beyond five deviations, growth is only logarithmic."""
    z = np.nan_to_num((values - offset) / scale, copy=False)
    far = np.abs(z) > LINEAR_RANGE
    z[far] = np.sign(z[far]) * (LINEAR_RANGE + np.log1p(np.abs(z[far]) - LINEAR_RANGE))
    return z.astype(np.float32)
