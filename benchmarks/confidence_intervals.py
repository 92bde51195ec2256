"""The coverage of `evaluate_model`'s 95% confidence interval, on simulated errors.

Each group has 20 rows, and a group effect accounts for half of the error variance. The peers treat
rows as independent, or take the percentiles of SciPy's bootstrap over groups.
"""

import numpy as np
from scipy import stats

from benchmarks import common
from jaxnn.evaluation.bootstrap import compute_confidence_interval
from jaxnn.evaluation.predictions import Predictions

TRIAL_COUNT, ROWS_PER_GROUP, TRUE_ACCURACY = 1000, 20, 0.9
GROUP_COUNTS = 5, 10, 30, 100
SCENARIOS = "accuracy", "RMSE, normal errors", "RMSE, Laplace errors"


def simulate_predictions(scenario, group_count, rng):
    """Return predictions, their per-row values of the metric, and the true value of the metric."""
    group_ids = np.repeat(np.arange(group_count), ROWS_PER_GROUP)
    distribution = stats.laplace(scale=0.5) if "Laplace" in scenario else stats.norm(scale=0.5**0.5)
    group_effects = distribution.rvs(group_count, random_state=rng)
    errors = group_effects[group_ids] + distribution.rvs(len(group_ids), random_state=rng)
    weights = np.ones(len(errors))
    if scenario == "accuracy":
        y_true = (errors < stats.norm.ppf(TRUE_ACCURACY)).astype(int)
        probabilities = np.tile([0.0, 1.0], (len(errors), 1))
        return Predictions(y_true, probabilities, weights, group_ids), y_true, TRUE_ACCURACY
    return Predictions(errors, np.zeros(len(errors)), weights, group_ids), errors**2, 1.0


def measure_coverage(scenario, group_count):
    """Return the coverage of jaxnn's interval, a normal interval by rows, and group percentiles."""
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(TRIAL_COUNT):
        predictions, values, true_value = simulate_predictions(scenario, group_count, rng)
        group_means = values.reshape(group_count, -1).mean(axis=1)
        percentiles = stats.bootstrap(
            (group_means,), np.mean, n_resamples=2000, method="percentile", rng=rng
        )
        # The peers' intervals are for the mean squared error, whose true value is also 1.
        intervals = [
            compute_confidence_interval(predictions),
            values.mean() + np.array([-1.96, 1.96]) * stats.sem(values),
            percentiles.confidence_interval,
        ]
        is_covered.append([lower <= true_value <= upper for lower, upper in intervals])
    return [f"{coverage:.0%}" for coverage in np.mean(is_covered, axis=0)]


if __name__ == "__main__":
    common.print_header("Metric", "Groups", "jaxnn", "Independent rows", "Group percentiles")
    for scenario in SCENARIOS:
        for group_count in GROUP_COUNTS:
            common.print_row(scenario, group_count, *measure_coverage(scenario, group_count))
