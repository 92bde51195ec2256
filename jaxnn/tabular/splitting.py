"""Splitting rows by group and time.

One `Splitter` makes every split of a table: the folds for early stopping, target encoding, the
linear model and conformal calibration, and the test set of the command line.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, csgraph

from jaxnn.schema.schema import ParsedRows, Schema
from jaxnn.tabular.duplicates import find_duplicate_rows

TEST_FRACTION, MAX_TEST_ROWS = 0.2, 10_000
CALIBRATION_FOLD_COUNT = 5
CALIBRATION_GROUP_COUNT = 500  # Later folds are skipped once about this many groups are tested.
BACKTEST_FRACTIONS = (0.3, 0.2, 0.1)  # The fraction of the rows that follows each forecast origin.


class SplitError(ValueError):
    """The groups, timestamps or classes allow no split into training rows and test rows."""


@dataclass(frozen=True, eq=False)
class Splitter:
    """Splits that keep each group, and the duplicates of each row, on one side.

    Attributes:
        group_ids: An id for each row, starting at 0, that rows of one group and duplicate rows
            share. An independent row is a group of its own.
        timestamps: The rank of each row's time, starting at 1. An undated row has 0, and a
            duplicate has the rank of its earliest copy. None if the rows are not ordered.
        has_groups: Whether the caller passed groups.
        duplicate_count: The number of rows that repeat an earlier row.
    """

    group_ids: np.ndarray
    timestamps: np.ndarray | None = None
    has_groups: bool = False
    duplicate_count: int = 0

    def select_rows(self, indices: np.ndarray) -> Splitter:
        """Return the splitter for the rows at `indices`."""
        times = self.timestamps
        times = times[indices] if times is not None and np.ptp(times[indices]) else None
        return replace(self, group_ids=pd.factorize(self.group_ids[indices])[0], timestamps=times)

    def assign_folds(self, fold_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return each row's fold index. Folds are balanced; few groups give fewer folds.

        With timestamps and no groups, the folds are consecutive periods. Fold 0 is the second
        latest, and later folds go back in time. The latest period matters most for a forecast, so
        it is the last fold, which the fewest members hold out.
        """
        if self.timestamps is not None and not self.has_groups:
            periods = _partition_units(self.timestamps, fold_count)
            return (periods.max() - 1 - periods) % (periods.max() + 1)
        order = rng.permutation(self.group_ids.max() + 1)
        if len(order) == len(self.group_ids):
            return order % fold_count
        return _partition_units(order.argsort()[self.group_ids], fold_count)

    def get_calibration_splits(self, rng: np.random.Generator) -> list[tuple[np.ndarray, ...]]:
        """Return masks of (training rows, test rows) for backtests, or else for folds of groups."""
        if (times := self.timestamps) is not None:
            origins = sorted({_find_cutoff(times, fraction) for fraction in BACKTEST_FRACTIONS})
            periods = np.searchsorted(origins, times, side="right")
            return [(periods <= index, periods == index + 1) for index in range(len(origins))]
        folds = self.assign_folds(CALIBRATION_FOLD_COUNT, rng)
        needed_count = CALIBRATION_FOLD_COUNT * CALIBRATION_GROUP_COUNT / (self.group_ids.max() + 1)
        return [(folds != fold, folds == fold) for fold in np.unique(folds) if fold < needed_count]

    def select_test_rows(self, seed: int, classes: np.ndarray | None = None) -> np.ndarray:
        """Return a mask of a fifth of the rows, or of about `MAX_TEST_ROWS` if that is fewer.

        With timestamps these are the latest rows, or the groups that start last. Otherwise they
        are random groups, stratified by the class indices in `classes`.
        """
        group_ids, sizes = self.group_ids, np.bincount(self.group_ids)
        test_row_count = min(TEST_FRACTION * len(group_ids), MAX_TEST_ROWS)
        if self.timestamps is not None:
            start_times = _get_start_times(self.timestamps, group_ids)
            return start_times >= _find_cutoff(start_times, test_row_count / len(group_ids))
        # A group is stratified by its rarest class.
        classes = np.zeros_like(group_ids) if classes is None else classes
        strata = classes[pd.Series(np.bincount(classes)[classes]).groupby(group_ids).idxmin()]
        # A group that would fill the test set twice over is always trained on.
        eligible = np.flatnonzero(sizes <= max(2 * test_row_count, *np.sort(sizes)[:2]))
        fraction = min(0.5, test_row_count / sizes[eligible].sum())
        return np.isin(group_ids, eligible[_sample_stratified(strata[eligible], fraction, seed)])


def build_splitter(
    schema: Schema,
    rows: ParsedRows,
    y: np.ndarray,
    groups: ArrayLike | None = None,
    timestamps: ArrayLike | None = None,
) -> Splitter:
    """Return the splitter of a table. `groups` and `timestamps` have one value for each row."""
    duplicate_ids = group_ids = find_duplicate_rows(schema, rows, y)
    ranks, duplicate_count = None, len(rows) - int(duplicate_ids.max()) - 1
    if groups is not None:
        group_ids = _merge_groups(encode_groups(groups, len(rows)), duplicate_ids)
    if timestamps is not None:
        ranks = _get_start_times(rank_timestamps(timestamps, len(rows)), duplicate_ids)
    return Splitter(group_ids, ranks, groups is not None, duplicate_count)


def encode_groups(groups: ArrayLike, row_count: int) -> np.ndarray:
    """Validate `groups`, and return them as ids starting at 0."""
    group_ids = pd.factorize(_as_column(groups, "groups", row_count))[0]
    if group_ids.min() < 0:
        raise ValueError(
            f"groups must have no missing values; got one in row {group_ids.argmin()}."
        )
    if group_ids.max() == 0:
        raise SplitError("groups must have two or more distinct values; got 1.")
    return group_ids


def rank_timestamps(timestamps: ArrayLike, row_count: int) -> np.ndarray:
    """Validate `timestamps`, and return their dense ranks as floats, with NaN where missing."""
    column = _as_column(timestamps, "timestamps", row_count).infer_objects()
    try:
        if pd.api.types.infer_dtype(column) == "string":
            column = pd.to_datetime(column, format="ISO8601", utc=True)
        ranks = column.rank(method="dense").to_numpy(float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "timestamps must be numbers, dates or ISO 8601 strings, all of one type. Convert "
            "other date formats with pandas.to_datetime."
        ) from error
    if (distinct_count := column.nunique()) < 2:
        raise SplitError(f"timestamps must have two or more distinct values; got {distinct_count}.")
    return ranks


def _as_column(values: ArrayLike, name: str, row_count: int) -> pd.Series:
    array = np.asanyarray(values, object if isinstance(values, list | tuple) else None)
    if array.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"{name} must have one value for each of {row_count} rows; got shape {array.shape}."
        )
    return pd.Series(array.ravel())  # This converts masked values to NaN.


def _merge_groups(group_ids: np.ndarray, duplicate_ids: np.ndarray) -> np.ndarray:
    """Merge the groups that share a duplicate row, unless a single group would remain."""
    original_ids = pd.Series(group_ids).groupby(duplicate_ids).transform("first")
    shape = (group_ids.max() + 1,) * 2
    edges = coo_array((np.ones(len(group_ids)), (group_ids, original_ids)), shape)
    component_count, components = csgraph.connected_components(edges, directed=False)
    return components[group_ids] if component_count > 1 else group_ids


def _partition_units(unit_ids: np.ndarray, part_count: int) -> np.ndarray:
    """Return each row's part, where parts are about equally large ranges of `unit_ids`."""
    sizes = np.bincount(unit_ids)
    midpoints = sizes.cumsum() - sizes / 2
    parts = midpoints * part_count // len(unit_ids)
    return np.unique_inverse(parts[unit_ids]).inverse_indices


def _get_start_times(ranks: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return the earliest rank in each row's group, or 0 if the whole group is undated."""
    dated_ranks = pd.Series(ranks).where(ranks > 0)
    start_times = dated_ranks.groupby(group_ids).transform("min")
    if start_times.nunique() < 2:
        raise SplitError(
            "timestamps must differ between groups, and between rows that are not duplicates; all "
            "groups start at one time, or all later rows repeat the first period."
        )
    return start_times.fillna(0).to_numpy(int)


def _find_cutoff(times: np.ndarray, fraction: float) -> int:
    """Return the time at which the latest `fraction` of the rows begins, as nearly as possible."""
    distinct_times, counts = np.unique(times[times > 0], return_counts=True)
    later_counts = counts.sum() - counts.cumsum()[:-1]
    return distinct_times[1 + abs(later_counts - fraction * len(times)).argmin()]


def _sample_stratified(classes: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return the indices of `fraction` of each class. One member of each is never sampled."""
    order = np.random.default_rng(seed).permutation(len(classes))
    order = order[np.argsort(classes[order], kind="stable")]
    candidates = order[1:][np.diff(classes[order]) == 0]
    if not len(candidates):
        raise SplitError("A test set needs a class with two or more rows or groups; got none.")
    sample_size = np.clip(round(fraction * len(classes)), 1, len(candidates))
    positions = (np.arange(sample_size) + 0.5) * len(candidates) / sample_size
    return candidates[positions.astype(int)]
