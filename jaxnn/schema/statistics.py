"""Statistics of the training columns, and the anomaly counts that drift detection compares."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxnn.schema.column import UNSEEN_CODE, Column
from jaxnn.schema.table import Matrix

# Anomalies are counted in a sample of about this many cells, within these limits on its rows.
SAMPLE_CELL_COUNT, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 2**20, 256, 4096
RANGE_RTOL = 1e-6  # so that rounding to float32 does not move a value out of the range
# The kinds of anomaly, as row indices of `anomaly_fractions`. OUT_OF_RANGE covers unseen levels,
# and nonzero numbers of smaller magnitude than any in training. FAR_OUT_OF_RANGE is outside the
# range by more than its width.
MISSING, ZERO, OUT_OF_RANGE, FAR_OUT_OF_RANGE = range(4)

_FIELDS_BY_STORED_KEY = {
    "usual.used": "is_used",
    "usual.low": "minimum",
    "usual.high": "maximum",
    "usual.gaps": "missing_fraction",
    "usual.odd": "rare_fraction",
    "usual.smallest": "min_magnitude",
    "usual.anomalies": "anomaly_fractions",
    "usual.rows": "reference_row_count",
}


class ColumnStatistics(NamedTuple):
    """Statistics of each column in training, with NaN where one is unknown."""

    is_used: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    missing_fraction: np.ndarray
    rare_fraction: np.ndarray  # of rows whose level would be unseen without that row
    min_magnitude: np.ndarray  # of the nonzero values
    anomaly_fractions: np.ndarray  # (4, columns), among the reference rows
    reference_row_count: np.ndarray  # a scalar

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {key: getattr(self, name) for key, name in _FIELDS_BY_STORED_KEY.items()}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> ColumnStatistics:
        return ColumnStatistics(
            **{name: arrays[key] for key, name in _FIELDS_BY_STORED_KEY.items()}
        )


def compute_anomaly_bounds(
    columns: Sequence[Column], minimum: np.ndarray, maximum: np.ndarray, min_magnitude: np.ndarray
) -> np.ndarray:
    """Return the six numbers by which `_classify_cells` judges the cells of each column."""
    is_text, is_date = np.array([(column.is_text, column.kind == "date") for column in columns]).T
    # New rows are expected to have later dates, so dates get a margin of the range's width.
    margin = np.where(is_date, maximum - minimum, RANGE_RTOL * np.maximum(-minimum, maximum))
    # Unseen levels have a negative code. Free text is expected to have them.
    min_codes = [-np.inf if column.has_text_features else 0 for column in columns]
    return np.array([
        [column.get_level_code(None) if column.is_text else np.nan for column in columns],
        np.where(is_text, np.nan, 0),
        np.where(is_text, min_codes, minimum - margin),
        np.where(is_text, np.inf, maximum + margin),
        np.where(is_text, np.inf, np.where(is_date, 0, maximum - minimum)),
        np.where(is_text | is_date, 0, min_magnitude * (1 - RANGE_RTOL)),
    ])  # fmt: skip


def _classify_cells(cells: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return a mask for each kind of anomaly."""
    missing_code, zero, lower, upper, width, min_magnitude = bounds
    is_missing = np.isnan(cells) | (cells == missing_code)
    distance = np.maximum(lower - cells, cells - upper)
    is_too_small = (cells != 0) & (abs(cells) < min_magnitude)
    is_outside = ((distance > 0) & ~is_missing) | is_too_small
    return np.array([is_missing, cells == zero, is_outside, distance > width])


def count_anomalies(values: Matrix, bounds: np.ndarray) -> np.ndarray:
    """Return counts of shape (4, columns)."""
    if isinstance(values, np.ndarray):
        return _classify_cells(values.astype(float, copy=False), bounds).sum(axis=1)
    row_count, column_count = values.shape
    masks = _classify_cells(values.data.astype(float), bounds[:, values.indices])
    stored = [np.bincount(values.indices, mask, column_count) for mask in masks]
    zero_counts = row_count - np.bincount(values.indices, minlength=column_count)
    return stored + _classify_cells(np.zeros(column_count), bounds) * zero_counts


def get_sample_size(row_count: int, column_count: int) -> int:
    return min(row_count, max(SAMPLE_CELL_COUNT // column_count, MIN_SAMPLE_SIZE), MAX_SAMPLE_SIZE)


def sample_rows(values: Matrix) -> Matrix:
    """Return up to `get_sample_size` rows, in a fixed pseudorandom order."""
    return values[
        np.random.default_rng(0).choice(
            values.shape[0], size=get_sample_size(*values.shape), replace=False
        )
    ]


def compute_statistics(values: Matrix, columns: Sequence[Column]) -> ColumnStatistics:
    row_count, (minimum, maximum) = values.shape[0], _compute_range(values)
    is_nan = values != values  # unlike np.isnan, this also accepts a sparse matrix
    missing_fraction = np.ravel(is_nan.sum(axis=0)) / row_count
    rare_fraction = np.zeros(len(columns))

    # Each half of a sample is checked against the bounds of the other half, as new rows would be.
    sample = sample_rows(values).astype(float)
    half_size = (sample.shape[0] + 1) // 2
    halves = sample[:half_size], sample[-half_size:]
    bounds = (
        compute_anomaly_bounds(columns, *_compute_range(half), _compute_min_magnitude(half))
        for half in reversed(halves)
    )
    anomaly_fractions = (
        np.mean(list(map(count_anomalies, halves, bounds, strict=True)), 0) / half_size
    )

    for index in np.flatnonzero([column.is_text for column in columns]).tolist():
        codes, column = values[:, index].astype(int), columns[index]
        # Without one of its two rows, a level would occur once and be dropped.
        pair_count = np.count_nonzero(np.bincount(codes[codes >= 0]) == 2)
        rare_count = np.count_nonzero(codes == UNSEEN_CODE) + 2 * pair_count
        rare_fraction[index] = anomaly_fractions[OUT_OF_RANGE, index] = rare_count / row_count
        missing_fraction[index] = np.mean(codes == column.get_level_code(None))
        maximum[index] = maximum[index] if column.levels else minimum[index]
    is_partly_missing = (missing_fraction > 0) & (missing_fraction < 1) & ~np.isnan(minimum)
    return ColumnStatistics(
        is_used=(minimum < maximum) | is_partly_missing,
        minimum=minimum,
        maximum=maximum,
        missing_fraction=missing_fraction,
        rare_fraction=rare_fraction,
        min_magnitude=_compute_min_magnitude(sample),
        anomaly_fractions=anomaly_fractions,
        reference_row_count=np.array(2 * half_size),
    )


def _compute_range(values: Matrix) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(values, np.ndarray):
        return np.fmin.reduce(values).astype(float), np.fmax.reduce(values).astype(float)
    floats = values.astype(float)
    return floats.nanmin(axis=0).toarray().ravel(), floats.nanmax(axis=0).toarray().ravel()


def _compute_min_magnitude(values: Matrix) -> np.ndarray:
    entries, result = sparse.coo_array(values), np.full(values.shape[1], np.inf)
    np.minimum.at(result, entries.col, np.where(abs(entries.data) > 0, abs(entries.data), np.inf))
    return result
