"""Extrapolation of linear trends."""

import numpy as np
import pandas as pd
import pytest

from tests.frames import ignore_column_warnings, make_regressor

pytestmark = ignore_column_warnings


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_trend_under_seasonality_is_extrapolated_and_an_outlier_is_not(rng, loss):
    t, days = np.arange(1460), pd.date_range("2020", periods=1460)
    frame = pd.DataFrame({"day": days, "price": rng.uniform(1, 2, 1460)})
    expected = 500 - 0.2 * t + 20 * np.sin(t * 2 * np.pi / 365.25) + 30 * frame["price"]
    frame.loc[0, "price"] = 1e6
    model = make_regressor(loss=loss).fit(frame[:1095], (expected + rng.normal(0, 3, 1460))[:1095])
    assert np.sqrt(np.mean((model.predict(frame[1095:]) - expected[1095:]) ** 2)) < 5
    predictions = model.predict(frame[500:510].assign(price=9999.0))
    assert abs(predictions - expected[500:510]).max() < 45  # The price counts as about 2.


@pytest.mark.slow
def test_trend_uses_sample_weights_and_ignores_missing_value_codes(rng):
    x, is_stale = rng.uniform(0, 10, 600), np.arange(600) % 2 == 0
    y = np.where(is_stale, -10, 3) * x + rng.normal(0, 0.1, 600)
    x[:18] = -999
    model = make_regressor().fit(x[:, None], y, np.where(is_stale, 1e-6, 1))
    assert model.predict([[18.0]])[0] == pytest.approx(54, abs=3)


@pytest.mark.slow
def test_saturating_curve_is_not_extrapolated(rng):
    x = rng.uniform(0, 5, (600, 1))
    model = make_regressor().fit(x, np.tanh(x[:, 0]) + rng.normal(0, 0.02, 600))
    assert model.predict([[9.0]])[0] == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("levels", [["a", "b", "c", "d"], [10, 20, 30, 40]])
def test_each_level_is_extrapolated_with_its_own_slope(rng, levels):
    slopes, indices = np.array([3, -2, 4, 3]), rng.integers(4, size=600)
    X = pd.DataFrame({"machine": np.array(levels)[indices], "age": rng.uniform(0, 10, 600)})
    model = make_regressor().fit(X, slopes[indices] * X["age"] + rng.normal(0, 0.5, 600))
    near, far = (model.predict({"machine": levels, "age": [age] * 4}) for age in (10, 18))
    # The shared slope is 2. The networks also extend some of each deviation from it.
    np.testing.assert_allclose((far - near) / 8 - 2, slopes - 2, rtol=0.3, atol=0.2)


@pytest.mark.slow
def test_group_effects_are_not_mistaken_for_trends(rng):
    groups = np.repeat(np.arange(30), 20)
    X = np.c_[rng.normal(size=(30, 3))[groups], rng.normal(size=600)]
    y = X[:, 3] + rng.normal(size=30)[groups] + rng.normal(0, 0.1, 600)
    assert make_regressor().fit(X, y, groups=groups).ensemble_.trend.slots.tolist() == [3]
