"""The privacy accountant, compared with numerical integration, a closed form and Opacus."""

import itertools
import math

import numpy as np
import pytest
from scipy import optimize, special, stats

from jaxnn.training.privacy import accounting
from jaxnn.training.privacy.accounting import PrivacyAccountant, find_noise_multiplier

DELTA = 1e-5


def compute_epsilon(noise_multiplier, sampling_rate, step_count, delta=DELTA):
    accountant = PrivacyAccountant().add_steps(noise_multiplier, sampling_rate, step_count)
    return accountant.get_epsilon(delta)


def build_opacus_accountant(mechanism, *phases):
    accountant = pytest.importorskip("opacus.accountants").create_accountant(mechanism)
    accountant.history = list(phases)
    return accountant


@pytest.mark.parametrize(("sigma", "q"), [(0.4, 0.003), (1.1, 0.05), (2.0, 0.5), (8.0, 0.95)])
def test_step_rdp_matches_numerical_integration(sigma, q):
    expected = []
    for order in accounting.RENYI_ORDERS:
        z = np.arange(-12 * sigma, order + 12 * sigma, sigma / 8)
        log_ratio = np.logaddexp(math.log1p(-q), math.log(q) + (2 * z - 1) / (2 * sigma**2))
        log_density = -(z**2) / (2 * sigma**2) - math.log(2 * math.pi) / 2
        log_integral = np.logaddexp.reduce(order * log_ratio + log_density) - math.log(8)
        expected.append(log_integral / (order - 1))
    np.testing.assert_allclose(accounting._compute_step_rdp(sigma, q), expected, rtol=1e-6)


@pytest.mark.parametrize(("sigma", "step_count"), [(1.0, 1), (20.0, 100), (300.0, 10)])
def test_full_batch_epsilon_bounds_exact_gaussian_mechanism(sigma, step_count):
    mu = math.sqrt(step_count) / sigma

    def compute_delta_excess(epsilon):
        log_tail = special.log_ndtr(-epsilon / mu - mu / 2)
        return stats.norm.cdf(-epsilon / mu + mu / 2) - math.exp(epsilon + log_tail) - DELTA

    exact_epsilon = optimize.brentq(compute_delta_excess, 0, 100)
    assert exact_epsilon < compute_epsilon(sigma, 1.0, step_count) < 1.2 * exact_epsilon


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Optimal order is the")
@pytest.mark.parametrize("sigma", [0.7, 1.1, 4.0])
def test_epsilon_lies_between_opacus_tight_and_renyi_accountants(sigma):
    for sampling_rate, step_count, delta in itertools.product(
        [0.002, 0.02, 0.2], [10, 500], [1e-5, 1e-7]
    ):
        phase = (sigma, sampling_rate, step_count)
        actual = compute_epsilon(*phase, delta)
        renyi = build_opacus_accountant("rdp", phase)
        assert actual <= 1.000001 * renyi.get_epsilon(delta), phase
        # Opacus's default orders end at 63, and it advises adding higher ones for a small epsilon.
        orders = [*renyi.DEFAULT_ALPHAS, *(np.geomspace(64, 1024, 25).round().tolist())]
        assert actual == pytest.approx(renyi.get_epsilon(delta, alphas=orders), rel=0.05), phase
        # The tight accountant adds its discretization error, eps_error, to its result.
        tight = build_opacus_accountant("prv", phase).get_epsilon(delta, eps_error=actual / 100)
        assert actual >= tight, phase


@pytest.mark.slow
def test_phases_with_different_settings_compose_as_in_opacus():
    phases = (0.9, 0.01, 300), (2.5, 0.2, 40)
    accountant = PrivacyAccountant().add_steps(*phases[0]).add_steps(*phases[1])
    expected = build_opacus_accountant("rdp", *phases).get_epsilon(DELTA)
    assert accountant.get_epsilon(DELTA) == pytest.approx(expected, rel=1e-6)


def test_splitting_steps_into_phases_preserves_epsilon():
    accountant = PrivacyAccountant().add_steps(1.3, 0.02, 70).add_steps(1.3, 0.02, 30)
    assert accountant.step_count == 100
    assert accountant.get_epsilon(DELTA) == pytest.approx(compute_epsilon(1.3, 0.02, 100))


def test_epsilon_is_zero_without_steps_and_infinite_without_noise():
    assert compute_epsilon(0.0, 0.1, 0) == 0
    assert compute_epsilon(0.0, 0.1, 1) == math.inf


@pytest.mark.parametrize(
    ("epsilon", "settings", "sampling_rate", "step_count"),
    [
        (0.05, {"row_count": 1000, "batch_size": 300, "epochs": 5}, 0.3, 20),
        (8.0, {"row_count": 50_000, "batch_size": 50, "steps": 777}, 0.001, 777),
        (1.0, {"row_count": 100, "batch_size": 256, "epochs": 9}, 1.0, 9),
    ],
)
def test_found_noise_multiplier_is_smallest_within_target(
    epsilon, settings, sampling_rate, step_count
):
    sigma = find_noise_multiplier(epsilon, delta=DELTA, **settings)
    assert compute_epsilon(sigma, sampling_rate, step_count) <= epsilon
    assert compute_epsilon(0.9998 * sigma, sampling_rate, step_count) > epsilon


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epsilon": 1e-4}, "epsilon must be between"),
        ({"epsilon": math.nan}, "epsilon must be between"),
        ({"delta": 0}, "delta must be greater than 0"),
        ({"steps": 5}, "exactly one of epochs and steps"),
        ({"epochs": None}, "exactly one of epochs and steps"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_find_noise_multiplier_rejects_invalid_arguments(overrides, message):
    arguments = {"epsilon": 1.0, "delta": DELTA, "row_count": 10, "batch_size": 10, "epochs": 1}
    with pytest.raises(ValueError, match=message):
        find_noise_multiplier(**arguments | overrides)


@pytest.mark.parametrize("phase", [(-1, 0.1, 1), (math.nan, 0.1, 1), (1, 1.5, 1), (1, 0.1, -1)])
def test_add_steps_rejects_invalid_settings(phase):
    with pytest.raises(ValueError, match="noise_multiplier must be finite"):
        PrivacyAccountant().add_steps(*phase)
