"""Fitting of the encoding: robust scaling, quantile bins, one-hot codes and target encoding."""

import numpy as np
from scipy.sparse import coo_array

from jaxnn.schema.fitting import enable_text_features
from jaxnn.tabular.encoding.features import MAX_SLOT_VALUE, Encoding, FeatureSpec, NumericScaler
from jaxnn.tabular.encoding.training_data import EncodedTable
from jaxnn.tabular.inputs import TrainingTable
from jaxnn.tabular.linear.fitting import fit_linear_model, select_network_columns
from jaxnn.tabular.matrices import iterate_columns, to_dense

# Centers and bins are fitted on a sample of the rows, which is smaller for a wide table.
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS = 5000, 50_000, 20_000_000
MAX_BINS_PER_COLUMN, MAX_TOTAL_BINS = 48, 320
MIN_LEVELS_PER_COLUMN, MAX_LEVELS_PER_COLUMN, MAX_TOTAL_LEVELS = 8, 48, 1024
MAX_ENCODED_TARGETS = 8  # Target encoding covers at most this many outputs.
TARGET_ENCODING_FOLDS = 10
# A date is encoded as itself (period 0), and as its position in the day, the week and the year.
DATE_PERIODS = tuple(86_400.0 * day_count for day_count in (0, 1, 7, 365.2425))

# A numeric slot has the fields of `NumericScaler`, and those that determine its features.
_SLOT_DTYPE = np.dtype([
    ("columns", np.int64), ("periods", float), ("centers", float), ("scales", float),
    ("needs_float64", bool), ("bin_edges", object), ("has_missing", bool),
])  # fmt: skip


def fit_encoding(table: TrainingTable, rng: np.random.Generator) -> EncodedTable:
    """Fit the linear model and the encoding, and mark the free text that they use in the schema."""
    numeric_columns = select_network_columns(table)
    linear_model, scores = fit_linear_model(table, numeric_columns, rng)
    free_text = [int(tfidf.column) for tfidf in linear_model.text_encoders] if linear_model else []
    numeric_slots = _fit_numeric_slots(table, numeric_columns, rng)
    categorical, row_slots = {}, {}
    if text_columns := [i for i, column in enumerate(table.schema.columns) if column.is_text]:
        budget = MAX_TOTAL_LEVELS // len(text_columns)
        max_levels = int(np.clip(budget, MIN_LEVELS_PER_COLUMN, MAX_LEVELS_PER_COLUMN))
        folds = table.splitter.assign_folds(TARGET_ENCODING_FOLDS, rng)
        for i in text_columns:
            categorical[i], row_slots[i] = _fit_categorical_slots(table, i, max_levels, folds)
    encoding = Encoding(
        NumericScaler._make(numeric_slots[name].copy() for name in NumericScaler._fields),
        categorical,
        _build_feature_spec(numeric_slots, list(categorical.values()), scores.shape[1]),
        linear_model,
    )
    schema = enable_text_features(table.schema, free_text)
    extra_slots = np.hstack([*row_slots.values(), scores], dtype=np.float32)
    return EncodedTable(
        schema,
        table.task,
        table.rows,
        table.y,
        table.weights,
        table.splitter,
        encoding,
        extra_slots,
    )


def _build_feature_spec(
    numeric_slots: np.ndarray, level_slots: list[np.ndarray], score_count: int
) -> FeatureSpec:
    """Every slot gets a soft-clipped feature, unless it is constant or holds a one-hot code."""
    *code_slots, end = np.cumsum([len(numeric_slots), *(slots.shape[1] for slots in level_slots)])
    code_counts = [int(slots[:, 0].max()) + 1 for slots in level_slots]
    constant_slots = np.flatnonzero([not len(edges) for edges in numeric_slots["bin_edges"]])
    bins = [
        (slot, start, 1 / width)
        for slot, edges in enumerate(numeric_slots["bin_edges"])
        if len(edges) > 2
        for start, width in zip(edges[:-1], np.diff(edges), strict=True)
    ]
    bin_slots, bin_starts, inverse_bin_widths = np.array(bins, np.float32).reshape(-1, 3).T.copy()
    return FeatureSpec(
        soft_clipped=np.setdiff1d(
            np.arange(end + score_count, dtype=np.int32), [*constant_slots, *code_slots]
        ),
        piecewise_linear=bin_slots.astype(np.int32),
        bin_starts=bin_starts,
        inverse_bin_widths=inverse_bin_widths,
        missing_indicator=np.flatnonzero(numeric_slots["has_missing"]).astype(np.int32),
        one_hot=np.repeat(np.array(code_slots, np.int32), code_counts),
        one_hot_codes=np.array([code for n in code_counts for code in range(n)], np.float32),
    )


def _fit_numeric_slots(
    table: TrainingTable, columns: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a record of `_SLOT_DTYPE` for each number, and for each period that a date spans."""
    schema, values, row_count = table.schema, table.rows.values, len(table.y)
    sample = values = values if isinstance(values, np.ndarray) else values.tocsc()
    sample_size = np.clip(
        MAX_SAMPLE_CELLS // max(1, len(columns)), MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS
    )
    if row_count > sample_size:
        sample = values[np.sort(rng.choice(row_count, sample_size, replace=False))]
    periods = {i: DATE_PERIODS if schema.columns[i].kind == "date" else (0,) for i in columns}
    max_slot_count = max(1, sum(map(len, periods.values())))
    # A wide table may use twice the total, if that gives each column at most four bins.
    budget = max(MAX_TOTAL_BINS // max_slot_count, min(4, 2 * MAX_TOTAL_BINS // max_slot_count))
    bin_count = max(1, min(MAX_BINS_PER_COLUMN, int(row_count**0.5), budget))
    slots = []
    for index, cells in iterate_columns(sample, columns):
        if schema.statistics.is_used[index] and not np.fmin.reduce(cells) < np.fmax.reduce(cells):
            cells = to_dense(values[:, [index]])[:, 0]  # The column varies only outside the sample.
        present = cells[~np.isnan(cells)]
        span = np.ptp(present) if len(present) else 0
        for period in (period for period in periods[index] if period <= span):
            bins = _fit_bins(np.sort(present % period if period else present), bin_count)
            slots.append((index, period, *bins, not period and 0 < len(present) < len(cells)))
    return np.array(slots, _SLOT_DTYPE)


@np.errstate(over="ignore")
def _fit_bins(values: np.ndarray, bin_count: int) -> tuple[float, float, bool, np.ndarray]:
    """Return (center, scale, needs_float64, scaled bin edges) for sorted `values`."""
    cut_points, counts = np.unique(values, return_counts=True)
    if len(cut_points) < 2:
        return 0.0, 1.0, False, np.empty(0)
    if len(cut_points) > bin_count + 1:
        # These are quantiles, with counts capped so that one frequent value cannot use all bins.
        cumulative = np.minimum(counts, max(1, len(values) // (4 * bin_count))).cumsum()
        positions = np.searchsorted(cumulative, np.linspace(0, cumulative[-1], bin_count + 1))
        cut_points = cut_points[positions]
    lower_quartile, center, upper_quartile = values[np.array([1, 2, 3]) * (len(values) - 1) // 4]
    if not (scale := upper_quartile - lower_quartile):
        # Most values are equal, so the scale comes from the others, excluding their outliers.
        deviations = abs(values[values != center] / 2 - center / 2)
        scale = np.quantile(deviations, 0.9, method="lower") or 1.0
    edges = ((cut_points - center) / scale).clip(-MAX_SLOT_VALUE, MAX_SLOT_VALUE).astype(np.float32)
    edges = edges[np.r_[True, np.diff(edges) > 1e-6]]
    rounding_errors = abs(values.astype(np.float32) - values) / scale
    bin_indices = np.searchsorted(edges, (values - center) / scale).clip(1, len(edges)) - 1
    bin_widths = np.r_[np.diff(edges), 1.0][bin_indices]
    return center, scale, bool((rounding_errors > 2e-6 * bin_widths).any()), edges


def _fit_categorical_slots(
    table: TrainingTable, column: int, max_levels: int, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots of each level, and the slots of each training row.

    The first slot is the one-hot code. A column with more than `max_levels` levels also gets a
    frequency encoding, and a target encoding for the first outputs or the commonest classes.
    """
    level_count, y = len(table.schema.columns[column].levels), table.y
    codes = table.rows.values[:, column].astype(int)
    # The schema does not keep a level that occurs once. Here each such level gets a new code.
    codes[codes < 0] = level_count + np.arange(np.sum(codes < 0))
    counts = np.bincount(codes, minlength=level_count)
    one_hot_codes = range(min(max_levels, level_count) if len(counts) > 1 else 0)
    code_slots = np.r_[one_hot_codes, np.full(len(counts) - len(one_hot_codes), -1)]
    slot_pairs = [(code_slots, code_slots[codes])]
    if level_count > max_levels:
        log_frequencies = np.log(counts.clip(1)) / np.log(counts.clip(2).max())
        slot_pairs.append((log_frequencies, log_frequencies[codes]))
        if y.ndim == 1:
            targets = y == np.argsort(-np.bincount(y))[:-1][:MAX_ENCODED_TARGETS, None]
        else:
            targets = table.task.to_matrix(y).T[:MAX_ENCODED_TARGETS]
        slot_pairs += [
            _fit_target_encoding(codes, len(counts), target, table.weights, folds)
            for target in targets
        ]
    by_level, by_row = (np.array(slots, np.float32).T for slots in zip(*slot_pairs, strict=True))
    unseen_slots = [-1] + [0] * (len(slot_pairs) - 1)
    return np.vstack([by_level[:level_count], unseen_slots], dtype=np.float32), by_row


def _fit_target_encoding(
    codes: np.ndarray, code_count: int, target: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return twice each level's mean of the standardized `target`, and each row's out-of-fold one.

    The means are shrunk toward zero by empirical Bayes, from the variance between levels.
    """
    y = target - np.average(target.astype(float), weights=weights)
    y /= np.sqrt(np.average(y**2, weights=weights)) or 1
    fold_counts, fold_sums = (
        coo_array((values, (folds, codes)), (TARGET_ENCODING_FOLDS, code_count), float).toarray()
        for values in (weights, weights * y)
    )
    counts, sums = fold_counts.sum(axis=0), fold_sums.sum(axis=0)
    explained_variance = (sums[counts > 0] ** 2 / counts[counts > 0]).sum() / counts.sum()
    chance_variance = np.count_nonzero(counts) / len(y)
    between_variance = (explained_variance - chance_variance) / max(1 - chance_variance, 1e-3)
    prior_count = 1 / np.clip(between_variance, 0.01, 0.9) - 1
    out_of_fold_means = (sums - fold_sums) / (counts - fold_counts + prior_count)
    return 2 * sums / (counts + prior_count), 2 * out_of_fold_means[folds, codes]
