"""Each task estimates the quantity that it names."""

import numpy as np
import pytest
from scipy import special

from tests.frames import ignore_column_warnings, make_classifier, make_regressor

pytestmark = ignore_column_warnings


@pytest.mark.slow
def test_probabilities_are_close_to_the_true_probabilities(rng):
    x = rng.normal(size=(6000, 5))
    p = special.expit(2 * x[:, 0] * x[:, 1] + x[:, 2])
    model = make_classifier().fit(x[:4000], rng.random(4000) < p[:4000])
    assert abs(model.predict_proba(x[4000:])[:, 1] - p[4000:]).mean() < 0.06


@pytest.mark.slow
def test_poisson_loss_estimates_a_positive_rate(rng):
    x = rng.uniform(-2, 2, (6000, 2))
    rate = np.exp(1.5 * x[:, 0] - 1)
    model = make_regressor(loss="poisson").fit(x[:4000], 250 * rng.poisson(rate[:4000]))
    predicted = model.predict(x[4000:]) / 250
    assert predicted.min() > 0 and np.median(abs(predicted / rate[4000:] - 1)) < 0.15
    assert predicted.mean() == pytest.approx(rate[4000:].mean(), rel=0.05)
    assert model.predict_interval(x).min() == 0


@pytest.mark.slow
def test_absolute_error_estimates_the_median_despite_outliers(rng):
    x = rng.uniform(-2, 2, (3000, 1))
    y = x[:, 0] ** 2 + rng.exponential(size=3000)
    y[::50] = 1e9
    predicted = make_regressor(loss="absolute_error").fit(x, y).predict(x)
    assert abs(predicted - x[:, 0] ** 2 - np.log(2)).mean() < 0.12  # The mean is 0.3 higher.
