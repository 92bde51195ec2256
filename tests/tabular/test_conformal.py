"""The coverage, width and bounds of prediction intervals."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxnn
from jaxnn.tabular.conformal import fit_calibration, infer_target_bounds
from jaxnn.tabular.inputs import TrainingTable
from jaxnn.tabular.splitting import Splitter
from jaxnn.tabular.tasks import Task
from tests.frames import ignore_column_warnings, make_regressor

pytestmark = ignore_column_warnings


def compute_coverage(model, X, y):
    lower, upper = model.predict_interval(X, 0.9).T
    return np.mean((lower <= y) & (y <= upper))


@pytest.mark.slow
@pytest.mark.parametrize("has_validation_rows", [False, True])
def test_intervals_have_the_requested_coverage_and_follow_the_noise(rng, has_validation_rows):
    x = rng.uniform(0, 1, (9000, 3))
    noise = 0.1 + x[:, 1]
    y = np.sin(6 * x[:, 0]) + noise * rng.normal(size=9000)
    options = {"X_val": x[3000:4000], "y_val": y[3000:4000]} if has_validation_rows else {}
    model = make_regressor(n_members=8).fit(x[:3000], y[:3000], **options)
    x, y, noise = x[4000:], y[4000:], noise[4000:]
    for coverage in 0.5, 0.9:
        lower, upper = model.predict_interval(x, coverage).T
        is_covered = (lower <= y) & (y <= upper)
        assert is_covered.mean() == pytest.approx(coverage, abs=0.03)
        assert is_covered[noise > 0.8].mean() == pytest.approx(coverage, abs=0.08)
        ideal_widths = 2 * stats.norm.ppf(0.5 + coverage / 2) * noise
        assert np.mean(upper - lower) < 1.12 * ideal_widths.mean()


@pytest.mark.parametrize("group_std", [0, 1, 10])
def test_calibration_on_few_groups_covers_new_groups(rng, group_std):
    """Inputs that are constant in a group must not let the scale model memorize its errors."""

    def sample_groups(group_count):
        ids = np.repeat(np.arange(group_count), 15)
        errors = group_std * rng.normal(size=group_count)[ids] + rng.normal(size=len(ids))
        return rng.normal(size=(group_count, 30))[ids], errors[:, None], ids

    task, bounds = Task(np.zeros(1), np.ones(1)), np.array([[-np.inf, np.inf]])
    coverages, fold_rng = [], np.random.default_rng(0)
    for _ in range(40):
        (inputs, errors, ids), (new_inputs, new_errors, _) = sample_groups(24), sample_groups(200)
        table = TrainingTable(None, task, None, errors, np.ones(len(ids)), Splitter(ids))
        calibration = fit_calibration(table, inputs, 0 * errors, 0, bounds, fold_rng)
        scales = calibration.compute_scales(new_inputs, 0 * new_errors)
        coverages.append(np.mean(abs(new_errors) <= calibration.get_quantile(0.9) * scales))
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.025)


@pytest.mark.slow
def test_intervals_cover_new_groups(rng):
    def sample_table(group_count):
        groups = np.repeat(np.arange(group_count), 10)
        X = np.c_[rng.normal(size=(group_count, 3))[groups], rng.normal(size=len(groups))]
        y = X[:, 3] ** 2 + rng.normal(size=group_count)[groups] + rng.normal(0, 0.3, len(groups))
        return X, y, groups

    X_test, y_test, _ = sample_table(500)
    coverages = []
    for X, y, groups in map(sample_table, [50] * 5):
        model = make_regressor().fit(X, y, groups=groups)
        coverages.append(compute_coverage(model, X_test, y_test))
    assert 0.86 < np.mean(coverages) < 0.94


@pytest.mark.slow
def test_intervals_cover_the_next_period_of_random_walks(rng):
    coverages = []
    for _ in range(3):
        X = pd.DataFrame({"year": np.tile(np.arange(1950, 2005), 40)})
        X["country"] = np.repeat([f"c{index}" for index in range(40)], 55)
        y, is_past = rng.normal(size=(40, 55)).cumsum(axis=1).ravel(), X["year"] < 2000
        model = make_regressor().fit(X[is_past], y[is_past], timestamps=X["year"][is_past])
        coverages.append(compute_coverage(model, X[~is_past], y[~is_past]))
    assert 0.86 < np.mean(coverages) < 0.94


@pytest.mark.parametrize("period_count", [2, 3, 150])
@pytest.mark.slow
def test_backtests_work_with_few_periods_and_columns_that_start_late(rng, period_count):
    times = np.arange(150) * period_count // 150
    X = pd.DataFrame({"x": rng.normal(size=150), "shop": np.where(times < times[-1], "old", "new")})
    X["sensor"] = np.where(times == times[-1], rng.normal(size=150), np.nan)
    y = X["x"] + rng.normal(0, 0.3, 150)
    model = make_regressor().fit(X, y, timestamps=times)
    assert compute_coverage(model, X, y) > 0.8 and np.diff(model.predict_interval(X)).mean() < 2


@pytest.mark.slow
def test_intervals_cover_rows_of_any_exposure(rng):
    x, exposure = rng.uniform(size=(9000, 1)), rng.choice([1, 5, 50], 9000)
    y = 2 * x[:, 0] + rng.normal(size=9000) / np.sqrt(exposure)
    model = make_regressor().fit(x[:3000], y[:3000], exposure[:3000])
    assert 0.86 < compute_coverage(model, x[3000:], y[3000:]) < 0.94


@pytest.mark.slow
def test_interval_width_is_proportional_to_a_multiplicative_target(rng):
    x = rng.normal(size=(6000, 1))
    y = np.exp(x[:, 0]) * rng.gamma(25, 1 / 25, 6000)
    bounds = make_regressor(loss="poisson").fit(x, y).predict_interval([[-1.5], [0], [1.5]])
    np.testing.assert_allclose(np.diff(bounds).ravel() / np.exp([-1.5, 0, 1.5]), 0.66, rtol=0.25)


@pytest.mark.slow
def test_saved_multioutput_intervals_ignore_rows_of_negligible_weight(rng, tmp_path):
    x, is_precise = rng.normal(size=(2000, 2)), np.arange(2000) % 2
    y = rng.normal(size=(2000, 2)) * [1, 100] * np.where(is_precise, 1, 10)[:, None]
    jaxnn.save(make_regressor().fit(x, y, np.where(is_precise, 1, 1e-4)), tmp_path / "model")
    bounds = jaxnn.load(tmp_path / "model").predict_interval(x)
    np.testing.assert_allclose(np.diff(bounds).mean(axis=0).ravel(), [3.29, 329], rtol=0.15)


def test_intervals_of_ratings_stay_on_the_scale(rng, tmp_path):
    x = rng.normal(size=(600, 1))
    ratings = (3 + x[:, 0] + rng.normal(size=600)).round().clip(1, 5)
    jaxnn.save(make_regressor().fit(x, ratings), tmp_path / "model")
    bounds = jaxnn.load(tmp_path / "model").predict_interval(x)
    assert (bounds.min(), bounds.max()) == (1, 5)


@pytest.mark.parametrize(
    ("y", "is_time_ordered", "has_trend", "expected"),
    [
        (np.linspace(-1, 1), False, False, (-np.inf, np.inf)),
        (np.linspace(3, 500), False, False, (0, np.inf)),
        (np.linspace(-9, -2), True, False, (-np.inf, 0)),
        (np.linspace(0.1, 0.9), False, False, (0, 1)),
        (np.linspace(0.1, 0.9), False, True, (0, np.inf)),
        (np.linspace(5, 95), False, False, (0, 100)),
        (np.linspace(-9, 9).clip(-3, 7), False, True, (-3, 7)),
        (np.linspace(1, 9).clip(3, 7), True, False, (0, np.inf)),
    ],
)
def test_target_bounds_follow_sign_unit_and_point_masses(y, is_time_ordered, has_trend, expected):
    np.testing.assert_array_equal(infer_target_bounds(y, is_time_ordered, has_trend), [expected])


@pytest.mark.slow
def test_unsupported_coverage_raises(rng):
    x = rng.normal(size=(40, 1))
    model = make_regressor().fit(x, x[:, 0])
    for coverage, message in (90, "below 1"), ("0.9", "below 1"), (0.99, "at most 0.909"):
        with pytest.raises(ValueError, match=message):
            model.predict_interval(x, coverage)
    with pytest.raises(ValueError, match="too small"):
        make_regressor().fit(x[:5], x[:5, 0]).predict_interval(x[:5])
