"""Linear trends, which extrapolate beyond the training range, where a network levels off."""

from typing import NamedTuple

import numpy as np

from jaxnn.runtime.padding import pad_rows
from jaxnn.tabular.encoding.features import Encoding, FeatureSpec, expand_features
from jaxnn.tabular.encoding.training_data import EncodedTable
from jaxnn.tabular.splitting import Splitter

# Both factors are multiples of the width of the training range.
MAX_EXTRAPOLATION_FACTOR = 1.0  # A trend continues this far beyond the range, and is then constant.
OUTLIER_RANGE_FACTOR = 10.0  # A value further out is treated as an error, and is not extrapolated.
MAX_OUTLIER_FRACTION = 0.05  # The fraction of training rows at each end that may be outliers.
MIN_SQUARED_T_STATISTIC = 25.0  # A slope must be five standard errors from zero.
MAX_NONLINEARITY_RATIO = 0.05  # The variance of a column's nonlinear effect over its linear effect.
MIN_ROWS_PER_COLUMN = 8


class Trend(NamedTuple):
    """Linear terms that are added to the networks' expectations.

    Inside the training range all rows share one slope, and the networks learn how each row
    differs from it. Outside the range the networks level off, so the slope itself depends on the
    row: a store whose sales fall does not follow the others upward.

    Attributes:
        slots: The index of each trend's slot.
        lower: The lower end of each slot's training range.
        upper: The upper end of that range.
        slopes: The shared slopes, shaped (trends, outputs).
        interactions: What a row's network inputs, followed by a constant 1, add to the slopes
            outside the range. The shape is (inputs + 1, trends, outputs).
    """

    slots: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    slopes: np.ndarray
    interactions: np.ndarray

    def compute_terms(self, spec: FeatureSpec, slots: np.ndarray) -> np.ndarray:
        """Return each trend's contribution, shaped (trends, rows, outputs)."""
        z, width = np.nan_to_num(slots[:, self.slots]), self.upper - self.lower
        clipped = z.clip(self.lower, self.upper)
        terms = clipped.T[:, :, None] * self.slopes[:, None]
        if len(rows := np.flatnonzero((z != clipped).any(axis=1))):
            excess, limit = z[rows] - clipped[rows], MAX_EXTRAPOLATION_FACTOR * width
            excess = np.where(
                abs(excess) > OUTLIER_RANGE_FACTOR * width, 0, excess.clip(-limit, limit)
            )
            deviations = np.tensordot(expand_features(spec, slots[rows]), self.interactions[:-1], 1)
            row_slopes = self.slopes + self.interactions[-1] + deviations
            terms[:, rows] += np.einsum("rt,rto->tro", excess, row_slopes)
        return terms


def fit_trend(table: EncodedTable, inputs: np.ndarray) -> Trend | None:
    """Fit an additive model, and keep the columns whose effect is significant and linear.

    Each numeric column has an unpenalized linear term and ridge-penalized piecewise-linear terms.
    `inputs` has the network inputs of `table`.
    """
    encoding, spec = table.encoding, table.encoding.features
    effective_row_count = table.weights.sum() ** 2 / (table.weights**2).sum()
    bin_slots = spec.piecewise_linear
    slots = np.unique(bin_slots[encoding.numeric.periods[bin_slots] == 0])
    if (
        table.task.link != "identity"
        or not 0 < len(slots) <= effective_row_count / MIN_ROWS_PER_COLUMN
    ):
        return None
    z = np.nan_to_num(table.get_slots()[:, slots])
    lower, upper = _compute_inlier_range(z)
    weights = np.where(((z < lower) | (z > upper)).any(axis=1), 1e-6, 1) * table.weights
    weights = (weights / weights.sum()).astype(np.float32)
    # After this, the dot product of two columns is their weighted covariance.
    lines, features, y = (
        (values - weights @ values) * np.sqrt(weights)[:, None]
        for values in (z.clip(lower, upper), inputs, table.task.to_matrix(table.y))
    )
    line_stds = np.maximum(np.linalg.norm(lines, axis=0), 1e-6)
    lines /= line_stds
    features[:, np.flatnonzero(np.isin(spec.soft_clipped, slots))] = 0  # `lines` replaces these.
    x = np.hstack([lines, features])
    penalties = np.r_[np.full(len(slots), 1e-4), np.full(inputs.shape[1], 1 / effective_row_count)]
    gram = (x.T @ x).astype(float)
    inverse = np.linalg.inv(gram + np.diag(penalties))
    coefficients = inverse @ (x.T @ y)
    residuals = y - x @ coefficients.astype(np.float32)
    degrees_of_freedom = max(effective_row_count - np.vdot(inverse, gram), 1)
    noise_variances = (residuals**2).sum(axis=0) / degrees_of_freedom  # Of one free coefficient.

    # A column's curve is the sum of its piecewise-linear terms. Its linear part adds to the slope.
    bins = len(slots) + len(spec.soft_clipped) + np.arange(len(bin_slots))
    is_own_bin = slots[:, None] == bin_slots
    curve_slopes = (is_own_bin * gram[: len(slots), bins]) @ coefficients[bins]
    curve_gram = gram[np.ix_(bins, bins)] * np.equal.outer(bin_slots, bin_slots)
    bin_variances = coefficients[bins] * (curve_gram @ coefficients[bins]) - 2 * noise_variances
    nonlinear_variances = is_own_bin @ bin_variances - curve_slopes**2
    slopes = coefficients[: len(slots)] + curve_slopes
    slope_variances = np.maximum(
        noise_variances, _compute_robust_variances(lines, y, table.splitter)
    )
    is_significant = slopes**2 > MIN_SQUARED_T_STATISTIC * slope_variances
    is_trend = is_significant & (nonlinear_variances < MAX_NONLINEARITY_RATIO * slopes**2)

    interactions = np.zeros((inputs.shape[1] + 1, *slopes.shape), np.float32)
    for index, output in np.argwhere(is_trend):
        line, errors, noise = lines[:, index], residuals[:, output], noise_variances[output]
        deviations = _fit_slope_deviations(encoding, slots[index], line, inputs, errors, noise)
        interactions[:, index, output] = deviations / line_stds[index]
    slopes, kept = np.float32(is_trend * slopes / line_stds[:, None]), is_trend.any(axis=1)
    trend = Trend(slots[kept], lower[kept], upper[kept], slopes[kept], interactions[:, kept])
    return trend if kept.any() else None


def _fit_slope_deviations(
    encoding: Encoding,
    slot: int,
    line: np.ndarray,
    inputs: np.ndarray,
    residuals: np.ndarray,
    noise_variance: float,
) -> np.ndarray:
    """Regress `residuals` on `line` times the inputs of each column that interacts with it."""
    columns = pad_rows(encoding.input_columns, inputs.shape[1])
    means = line**2 @ inputs
    variances = np.einsum("r,ri,ri->i", line**2, inputs, inputs) - means**2
    covariances = (line * residuals) @ inputs - means * (line @ residuals)
    is_significant = covariances**2 > MIN_SQUARED_T_STATISTIC * noise_variance * variances
    is_candidate = (columns >= 0) & (columns != encoding.slot_columns[slot]) & (variances > 1e-6)
    selected = is_candidate & np.isin(columns, columns[is_candidate & is_significant])
    x = line[:, None] * (inputs[:, selected] - means[selected])
    # The ridge penalty is a prior of unit variance, which is that of the encoded target.
    gram = (x.T @ x).astype(float) + (noise_variance + 1e-6) * np.eye(x.shape[1])
    deviations = np.zeros(len(means))
    deviations[selected] = np.linalg.solve(gram, covariances[selected])
    return np.r_[deviations, -means @ deviations]


def _compute_robust_variances(lines: np.ndarray, y: np.ndarray, splitter: Splitter) -> np.ndarray:
    """Return the cluster-robust variance of each slope, (trends, outputs), or 0 without groups."""
    if not splitter.has_groups:
        return np.zeros(())
    residuals = y - lines @ np.linalg.lstsq(lines, y)[0]
    group_sums = np.zeros((splitter.group_ids.max() + 1, lines.shape[1], y.shape[1]))
    np.add.at(group_sums, splitter.group_ids, lines[:, :, None] * residuals[:, None])
    return (group_sums**2).sum(axis=0)


def _compute_inlier_range(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's minimum and maximum, excluding extreme outliers."""
    lower = np.quantile(z, MAX_OUTLIER_FRACTION, axis=0, method="higher")
    upper = np.quantile(z, 1 - MAX_OUTLIER_FRACTION, axis=0, method="lower")
    is_inlier = abs(z - z.clip(lower, upper)) <= OUTLIER_RANGE_FACTOR * (upper - lower)
    return np.where(is_inlier, z, lower).min(axis=0), np.where(is_inlier, z, upper).max(axis=0)
