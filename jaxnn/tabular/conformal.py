"""Prediction intervals by normalized conformal prediction.

A ridge regression, the scale model, predicts the logarithm of each row's absolute error. A
calibration row's nonconformity score is its error divided by its out-of-fold scale. An interval's
half-width is a quantile of those scores, times the scale of the new row.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from jaxnn.tabular.inputs import TrainingTable
from jaxnn.tabular.splitting import Splitter

MAX_SCALE_INPUTS = 768  # With more network inputs, the scale depends on the prediction alone.
SCALE_FOLD_COUNT = 4
RIDGE_PENALTIES = np.geomspace(10, 1e6, 11)
PREDICTION_OFFSET = 0.02  # Added to an encoded prediction's magnitude before taking its logarithm.
ERROR_OFFSET_RATIO = 0.02  # This fraction of the median error is added to errors for the same use.
PREDICTION_FEATURE_GAIN = 20.0  # Makes the ridge penalize the prediction less than the inputs.
NEGLIGIBLE_WEIGHT = 0.01  # Below this relative sample weight, a row fades out of the calibration.
MIN_POINT_MASS_ROWS, MIN_POINT_MASS_FRACTION = 5, 0.01


class ConformalCalibration(NamedTuple):
    """A row's log scale is `features @ coefficients + intercept`, clipped to the two limits."""

    coefficients: np.ndarray
    intercept: np.ndarray
    min_log_scale: np.ndarray
    max_log_scale: np.ndarray
    encoded_zero: np.ndarray  # The expectation that decodes to a target of zero.
    nonconformity_scores: np.ndarray  # (rows, outputs), in increasing order
    target_bounds: np.ndarray  # (outputs, 2): the range of each decoded target

    def get_quantile(self, coverage: float) -> np.ndarray:
        row_count = len(self.nonconformity_scores)
        rank = math.ceil((row_count + 1) * coverage - 1e-9)
        if rank > row_count:
            max_coverage = math.floor(1e4 * row_count / (row_count + 1)) / 1e4
            raise ValueError(
                f"coverage must be at most {max_coverage} for {row_count} calibration rows; got "
                f"{coverage}. Fit with more rows or a larger n_members."
            )
        return self.nonconformity_scores[max(rank, 1) - 1]

    def compute_scales(self, inputs: np.ndarray, expectations: np.ndarray) -> np.ndarray:
        features = _build_scale_features(inputs, expectations, self.encoded_zero)
        log_scales = features @ self.coefficients + self.intercept
        return np.exp(log_scales.clip(self.min_log_scale, self.max_log_scale))


def fit_calibration(
    table: TrainingTable,
    inputs: np.ndarray,
    expectations: np.ndarray,
    excess_variances: np.ndarray | float,
    target_bounds: np.ndarray,
    rng: np.random.Generator,
) -> ConformalCalibration:
    """Fit the scale model, and compute the nonconformity scores.

    Args:
        table: The calibration rows. Rows of one group have correlated errors.
        inputs: The same rows as network inputs.
        expectations: Their predictions by networks that did not train on them.
        excess_variances: The variance that those predictions have beyond the final ensemble's,
            because they average fewer members.
        target_bounds: The result of `infer_target_bounds`.
        rng: The source of the folds for cross-validating the scale model.
    """
    # Coverage is a fraction of rows, so a row with little exposure counts as much as any other.
    weights = np.minimum(table.weights / table.weights.mean() / NEGLIGIBLE_WEIGHT, 1) ** 2
    errors = abs(table.y - expectations).astype(float)
    log_errors = np.log(errors + ERROR_OFFSET_RATIO * np.median(errors, axis=0) + 1e-9)
    encoded_zero = table.task.encode(np.zeros((1, *table.task.scale.shape)))[0]
    features = _build_scale_features(inputs, expectations, encoded_zero)
    coefficients, intercept, log_scales = _fit_ridge(
        features, log_errors, weights, table.splitter, rng
    )
    lower, upper = np.quantile(log_scales, [0.005, 0.995], axis=0)
    scales = np.exp(log_scales.clip(lower, upper))
    scores = errors / scales
    score_variance = np.maximum((scores**2).mean(axis=0), 1e-30)
    excess_fraction = (excess_variances / scales**2).mean(axis=0) / score_variance
    scores *= np.sqrt(1 - excess_fraction.clip(0, 0.5))

    # `get_quantile` raises the coverage by a factor of 1 + 1/n for n independent scores. Clustered
    # scores hold less information, so they are stored at the levels for their effective count.
    row_count, design_effect = len(scores), _compute_design_effect(scores, table.splitter.group_ids)
    levels = (np.arange(row_count) + 0.5) * (1 + design_effect / row_count) / (row_count + 1)
    quantiles = np.quantile(scores, levels.clip(0, 1), 0, method="inverted_cdf", weights=weights)
    return ConformalCalibration(
        coefficients, intercept, lower, upper, encoded_zero, np.float32(quantiles), target_bounds
    )


def infer_target_bounds(y: np.ndarray, is_time_ordered: bool, has_trend: bool) -> np.ndarray:
    """Return the range that each column of `y` cannot leave, shaped (outputs, 2).

    A target keeps its sign. Unless it may grow, a fraction stays within 1 and a percentage within
    100. A minimum or maximum that many rows share, as a rating's is, is also a bound, except in
    time-ordered data, where it may be only the level of one period.
    """
    extremes = minimum, maximum = np.array([y.min(axis=0), y.max(axis=0)])
    has_unit = (minimum >= 0) & (not is_time_ordered and not has_trend)
    upper_conditions = [maximum <= 0, has_unit & (maximum <= 1), has_unit & (maximum <= 100)]
    bounds = np.where(minimum >= 0, 0, -np.inf), np.select(upper_conditions, [0.0, 1, 100], np.inf)
    min_count = max(MIN_POINT_MASS_ROWS, MIN_POINT_MASS_FRACTION * len(y))
    is_point_mass = (y[:, None] == extremes).sum(axis=0) >= min_count
    return np.where(is_point_mass & (not is_time_ordered), extremes, bounds).reshape(2, -1).T


def _build_scale_features(
    inputs: np.ndarray, expectations: np.ndarray, encoded_zero: np.ndarray
) -> np.ndarray:
    """The prediction's log magnitude lets errors grow in proportion to it, as those of sums do."""
    magnitudes = (abs(expectations - encoded_zero) + PREDICTION_OFFSET) / (abs(encoded_zero) + 1)
    squashed = expectations / np.sqrt(1 + expectations**2)
    features = PREDICTION_FEATURE_GAIN * np.hstack([np.log(magnitudes), squashed, squashed**2])
    blocks = [features, inputs] if inputs.shape[1] <= MAX_SCALE_INPUTS else [features]
    return np.hstack(blocks, dtype=np.float32)


def _compute_design_effect(scores: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the factor by which clustering inflates the variance of the mean rank of `scores`."""
    deviations = stats.rankdata(scores, axis=0).mean(axis=1) - (len(scores) + 1) / 2
    sums = np.bincount(group_ids, deviations)
    clustered_variance = sums @ sums * len(sums) / max(len(sums) - 1, 1)
    return max(1.0, clustered_variance / max(deviations @ deviations, 1e-30))


def _fit_ridge(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, splitter: Splitter, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coefficients, intercept and out-of-fold predictions of a ridge regression.

    The penalty is the largest whose error is within one standard error of the best one's.
    """
    w = (weights / weights.mean()).astype(np.float32)[:, None]
    x_mean, y_mean = (w * x).mean(axis=0), (w * y).mean(axis=0).astype(np.float32)
    x, y = x - x_mean, (y - y_mean).astype(np.float32)
    gram, moments = (x.T @ (w * x)).astype(float), x.T @ (w * y)
    predictions = np.empty((len(RIDGE_PENALTIES), *y.shape), np.float32)
    folds = splitter.assign_folds(SCALE_FOLD_COUNT, rng)
    for rows in folds == np.unique(folds)[:, None]:
        eigenvalues, eigenvectors = np.linalg.eigh(gram - x[rows].T @ (w[rows] * x[rows]))
        rotated_moments = eigenvectors.T @ (moments - x[rows].T @ (w[rows] * y[rows]))
        damped = eigenvalues.clip(0)[:, None] + RIDGE_PENALTIES[:, None, None]
        predictions[:, rows] = x[rows] @ (eigenvectors @ (rotated_moments / damped)).astype(x.dtype)
    row_errors = (w * (predictions - y) ** 2).sum(axis=2)
    errors = np.array([np.bincount(splitter.group_ids, values) for values in row_errors])
    excess_errors = errors - errors[errors.sum(axis=1).argmin()]
    best = np.flatnonzero(excess_errors.sum(axis=1) <= np.linalg.norm(excess_errors, axis=1))[-1]
    regularized_gram = gram + RIDGE_PENALTIES[best] * np.eye(len(gram))
    coefficients = np.linalg.solve(regularized_gram, moments).astype(np.float32)
    return coefficients, y_mean - x_mean @ coefficients, y_mean + predictions[best]
