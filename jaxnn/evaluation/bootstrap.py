"""Standard errors and confidence intervals by a cluster bootstrap, which resamples whole groups.

Bootstrap percentiles give too narrow an interval when there are few groups, and an interval of zero
width when every prediction is correct. So the bootstrap estimates only the standard error. That
sets the effective sample size of an interval that stays within the range of its metric: the
Clopper-Pearson interval for the accuracy, and the chi-squared interval for the mean squared error.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats

from jaxnn.evaluation.predictions import Predictions

RESAMPLE_COUNT = 2000
# More groups than this are merged at random, which bounds the cost and keeps the expected variance.
MAX_RESAMPLED_GROUPS = 500
LOWER_QUANTILE, UPPER_QUANTILE = 0.025, 0.975
MIN_DEGREES_OF_FREEDOM = 1  # That of a single normal residual.


class MeanEstimate(NamedTuple):
    """The weighted mean of each column of an array, with its uncertainty."""

    mean: np.ndarray
    standard_error: np.ndarray  # NaN if there is only one group.
    effective_group_count: float

    def compute_margin(self) -> np.ndarray:
        """Return the standard error times the upper quantile of Student's t distribution."""
        return self.standard_error * _compute_t_quantile(self.effective_group_count)


def _compute_effective_count(weights: np.ndarray) -> float:
    """Return Kish's effective sample size: the count of equal weights with the same variance."""
    return float(1 / np.square(weights / weights.sum()).sum())


def _compute_t_quantile(sample_size: float) -> float:
    return float(stats.t.ppf(UPPER_QUANTILE, max(sample_size - 1, MIN_DEGREES_OF_FREEDOM)))


def bootstrap_mean(values: np.ndarray, predictions: Predictions) -> MeanEstimate:
    """Estimate the mean of `values` over the rows of `predictions`, resampling their groups.

    `values` is shaped (rows,) or (rows, columns). The result is deterministic.
    """
    rng, weights = np.random.default_rng(0), predictions.weights
    group_indices, distinct_ids = pd.factorize(predictions.group_ids)
    cluster_count = min(len(distinct_ids), MAX_RESAMPLED_GROUPS)
    cluster_indices = rng.permutation(len(distinct_ids))[group_indices] % cluster_count
    # Each cluster's row of this matrix has the weights of its test rows.
    cluster_matrix = sparse.csr_array((weights, (cluster_indices, np.arange(len(weights)))))
    totals, cluster_weights = cluster_matrix @ values, cluster_matrix @ np.ones(len(weights))
    draw_counts = rng.multinomial(
        cluster_count, [1 / cluster_count] * cluster_count, RESAMPLE_COUNT
    )
    resampled_means = (draw_counts @ totals).T / (draw_counts @ cluster_weights)
    bessel_correction = cluster_count / (cluster_count - 1) if cluster_count > 1 else np.nan
    return MeanEstimate(
        mean=totals.sum(axis=0) / cluster_weights.sum(),
        standard_error=np.sqrt(bessel_correction * resampled_means.var(axis=-1)),
        effective_group_count=_compute_effective_count(np.bincount(group_indices, weights)),
    )


def compute_confidence_interval(predictions: Predictions) -> tuple[float, float]:
    """Return the 95% confidence interval of the accuracy or the RMSE, or NaNs for one group."""
    y_true, y_pred, weights, _ = predictions
    is_classification = predictions.is_classification
    values = y_pred.argmax(axis=1) == y_true if is_classification else (y_pred - y_true) ** 2
    estimate = bootstrap_mean(values, predictions)
    if np.isnan(estimate.standard_error):
        return np.nan, np.nan

    # A standard error from few groups is uncertain, so it is inflated by a ratio of t quantiles,
    # and it is never taken to be smaller than that of independent rows.
    mean = float(estimate.mean)
    row_t_quantile = _compute_t_quantile(_compute_effective_count(weights))
    row_standard_error = np.linalg.norm((values - mean) * weights / weights.sum())
    variance = float(max(estimate.compute_margin() / row_t_quantile, row_standard_error)) ** 2
    if not is_classification:
        return _compute_rmse_interval(mean, variance)
    # Without any variation the design effect is unknown, so each group counts as one trial.
    trial_count = mean * (1 - mean) / variance if 0 < mean < 1 else estimate.effective_group_count
    successes, failures = mean * trial_count, (1 - mean) * trial_count
    return (
        float(stats.beta.ppf(LOWER_QUANTILE, successes, failures + 1)) if successes > 0 else 0.0,
        float(stats.beta.ppf(UPPER_QUANTILE, successes + 1, failures)) if failures > 0 else 1.0,
    )


def _compute_rmse_interval(mean_squared_error: float, variance: float) -> tuple[float, float]:
    """Return the interval by Satterthwaite's approximation, given the `variance` of the mean."""
    if not variance:
        return mean_squared_error**0.5, mean_squared_error**0.5
    degrees_of_freedom = max(2 * mean_squared_error**2 / variance, MIN_DEGREES_OF_FREEDOM)
    quantiles = stats.chi2.ppf([UPPER_QUANTILE, LOWER_QUANTILE], degrees_of_freedom)
    return tuple(np.sqrt(mean_squared_error * degrees_of_freedom / quantiles).tolist())
