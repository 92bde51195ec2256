"""The bootstrap against closed-form standard errors, and its coverage of known true values."""

import numpy as np
import pytest
from scipy import stats

from jaxnn.evaluation import bootstrap
from jaxnn.evaluation.bootstrap import bootstrap_mean, compute_confidence_interval
from jaxnn.evaluation.predictions import Predictions


def make_regression_predictions(residuals, group_ids, weights=None):
    weights = np.ones(len(residuals)) if weights is None else weights
    return Predictions(residuals, np.zeros(len(residuals)), weights, group_ids)


def make_classification_predictions(is_correct, group_ids):
    probabilities = np.tile([0.0, 1.0], (len(is_correct), 1))
    return Predictions(is_correct.astype(int), probabilities, np.ones(len(is_correct)), group_ids)


@pytest.mark.parametrize("group_count", [30, 5000])
def test_standard_error_matches_the_cluster_robust_formula(rng, group_count):
    group_ids = np.repeat(np.arange(group_count), rng.integers(1, 9, group_count))
    values = rng.normal(size=(group_count, 2))[group_ids] + rng.normal(size=(len(group_ids), 2))
    weights = rng.uniform(1, 3, len(group_ids))
    estimate = bootstrap_mean(values, make_regression_predictions(weights, group_ids, weights))
    for column, actual in zip(values.T, estimate.standard_error, strict=True):
        deviations = weights * (column - np.average(column, weights=weights)) / weights.sum()
        expected = np.linalg.norm(np.bincount(group_ids, deviations))
        assert actual == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("correct_count", [0, 3, 25, 38, 40])
def test_accuracy_interval_of_independent_rows_is_clopper_pearson(correct_count):
    predictions = make_classification_predictions(np.arange(40) < correct_count, np.arange(40))
    expected = tuple(stats.binomtest(correct_count, 40).proportion_ci())
    assert compute_confidence_interval(predictions) == pytest.approx(expected, abs=0.01)


def test_perfect_accuracy_counts_each_group_as_one_trial(rng):
    predictions = make_classification_predictions(np.ones(600, bool), np.arange(600) % 6)
    predictions = predictions._replace(weights=np.tile(rng.uniform(size=100), (6, 1)).T.ravel())
    assert compute_confidence_interval(predictions) == pytest.approx((0.025 ** (1 / 6), 1))


def test_groups_with_equal_errors_do_not_narrow_the_interval(rng):
    residuals = np.tile(rng.normal(size=50), 4)
    by_group, by_row = (
        compute_confidence_interval(make_regression_predictions(residuals, group_ids))
        for group_ids in (np.arange(200) // 50, np.arange(200))
    )
    assert by_group == pytest.approx(by_row, rel=0.01)


def test_rmse_interval_stays_above_the_noise_with_an_outlier(rng):
    residuals = np.r_[rng.normal(size=49), 1000]
    lower, upper = compute_confidence_interval(
        make_regression_predictions(residuals, np.arange(50))
    )
    assert 1 < lower < np.sqrt(np.mean(residuals**2)) < upper < np.inf


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_interval_covers_the_true_value_only_if_groups_are_resampled(rng, monkeypatch, task):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 100)
    group_ids, is_covered = np.repeat(np.arange(12), 15), []
    for _ in range(200):
        residuals = 0.8 * rng.normal(size=12)[group_ids] + 0.6 * rng.normal(size=len(group_ids))
        if task == "regression":
            true_value, predictions = 1, make_regression_predictions(residuals, group_ids)
        else:
            true_value = stats.norm.cdf(0.8)
            predictions = make_classification_predictions(residuals < 0.8, group_ids)
        variants = predictions, predictions._replace(group_ids=np.arange(len(group_ids)))
        intervals = map(compute_confidence_interval, variants)
        is_covered.append([lower <= true_value <= upper for lower, upper in intervals])
    group_coverage, row_coverage = np.mean(is_covered, axis=0)
    assert row_coverage < 0.8 < 0.88 < group_coverage < 0.99
