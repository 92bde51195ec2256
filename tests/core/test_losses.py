"""Parameterized losses, compared with SciPy and scikit-learn."""

import pickle

import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import log_loss, mean_pinball_loss

import jaxnn
from jaxnn.losses import CrossEntropy, Gaussian, Huber, Poisson, Quantile
from tests.layers import assert_trees_close

RNG = np.random.default_rng(0)
OUTPUTS, COUNTS, CLASSES = RNG.normal(size=(9, 2)), RNG.poisson(3, (9, 2)), np.arange(9) % 2
PROBABILITIES = special.softmax(OUTPUTS, axis=1)
# Each case is a loss, its targets, and the cost that another library computes.
CASES = [
    (Quantile(0.9), COUNTS, 2 * mean_pinball_loss(COUNTS, OUTPUTS, alpha=0.9)),
    (
        Quantile([0.1, 0.5]),
        CLASSES,
        mean_pinball_loss(CLASSES, OUTPUTS[:, 0], alpha=0.1)
        + mean_pinball_loss(CLASSES, OUTPUTS[:, 1]),
    ),
    (Huber(2.5), COUNTS, special.huber(2.5, OUTPUTS - COUNTS).sum() / 9),
    (
        Poisson(),
        COUNTS,
        -(stats.poisson.logpmf(COUNTS, np.exp(OUTPUTS)) + special.gammaln(COUNTS + 1)).sum() / 9,
    ),
    (
        Gaussian(),
        CLASSES,
        -stats.norm.logpdf(CLASSES, OUTPUTS[:, 0], np.exp(OUTPUTS[:, 1] / 2)).mean()
        - np.log(2 * np.pi) / 2,
    ),
    (
        CrossEntropy(0.2),
        CLASSES,
        0.9 * log_loss(CLASSES, PROBABILITIES) + 0.1 * log_loss(1 - CLASSES, PROBABILITIES),
    ),
]


@pytest.mark.parametrize(("loss", "y", "expected"), CASES, ids=lambda case: type(case).__name__)
def test_loss_value_gradient_and_serialization(loss, y, expected, tmp_path):
    net, params = jaxnn.mlp([2, 2], loss=loss, bias=False), [(np.eye(2), None)]
    assert jaxnn.cost(net, params, OUTPUTS, y) == pytest.approx(expected)
    with jax.enable_x64(True):
        expected_grads = jax.jit(jax.grad(lambda params: jaxnn.cost(net, params, OUTPUTS, y)))(
            params
        )
    assert_trees_close(jaxnn.backprop(net, params, OUTPUTS, y), expected_grads, atol=1e-12)
    jaxnn.save((net, params), tmp_path / "model")
    for restored in jaxnn.load(tmp_path / "model")[0].loss, pickle.loads(pickle.dumps(loss)):
        assert restored == loss and hash(restored) == hash(loss)


def test_losses_compare_by_type_and_settings():
    assert len({Quantile(0.1), Quantile(0.9), Huber(0.1), Huber(1), jaxnn.Loss.named("huber")}) == 4


@pytest.mark.parametrize(
    ("loss", "output_size", "y", "message"),
    [
        (Gaussian, 3, None, "two outputs per target"),
        (Gaussian, 2, np.ones((9, 2)), r"shaped \(9, 1\) or \(9,\)"),
        (Poisson, 1, -np.ones(9), "of at least 0 for poisson; got -1"),
        (lambda: Quantile([0.1, 0.9]), 3, None, "one output per quantile"),
        (lambda: Quantile(90), 1, None, "less than 1; got 90"),
        (lambda: Huber(0), 1, None, "greater than 0"),
        (lambda: CrossEntropy(1), 2, None, "less than 1"),
    ],
)
def test_invalid_settings_and_targets_are_rejected(loss, output_size, y, message):
    with pytest.raises(ValueError, match=message):
        net = jaxnn.mlp([2, output_size], loss=loss())
        jaxnn.cost(net, jaxnn.init(net, jax.random.key(0)), OUTPUTS, y)
