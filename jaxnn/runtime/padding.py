"""Rounding of array lengths, so that arrays of similar length share one compiled function."""

import numpy as np


def ceil_divide(count: int, size: int) -> int:
    """Return `count / size`, rounded up."""
    return (count + size - 1) // size


def round_up_to_bucket(row_count: int, precision: int = 1) -> int:
    """Return `row_count`, rounded up to `precision` significant binary digits."""
    unit = 1 << max(0, row_count.bit_length() - precision)
    return ceil_divide(row_count, unit) * unit


def pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Return `array` with rows of zeros appended, so that it has `row_count` rows."""
    if len(array) == row_count:
        return array
    padded = np.zeros((row_count, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
