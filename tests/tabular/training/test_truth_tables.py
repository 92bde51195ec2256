"""Parity is learned from all rows, and a noisy factorial experiment is not memorized."""

import itertools

import numpy as np
import pytest

from jaxnn.tabular.inputs import build_training_table, to_table
from jaxnn.tabular.tasks import MulticlassTask
from jaxnn.tabular.training.truth_tables import is_truth_table
from tests.frames import make_classifier, make_regressor

slow = pytest.mark.slow


def make_factorial(level_count, column_count):
    return np.array(list(itertools.product(range(level_count), repeat=column_count)))


def detect_truth_table(x, y):
    weights = np.ones(len(y))
    task = MulticlassTask.fit(y, weights)
    return is_truth_table(build_training_table(to_table(x), task, y, weights, None, None))


def test_only_exact_interactions_are_truth_tables(rng):
    bits, digits = make_factorial(2, 6), make_factorial(3, 3)
    parity = bits.sum(axis=1) % 2
    assert detect_truth_table(bits, parity) and detect_truth_table(bits, bits[:, 1] ^ bits[:, 4])
    assert detect_truth_table(np.tile(bits, (3, 1)), np.tile(parity, 3))
    assert detect_truth_table(digits, digits.sum(axis=1) % 3)
    assert not detect_truth_table(bits, parity ^ (np.arange(64) == 7))
    assert not detect_truth_table(np.tile(bits, (2, 1)), np.r_[parity, parity[1:], 1])
    for _ in range(20):
        assert not detect_truth_table(bits, 4 * bits[:, 0] + rng.logistic(size=64) > 2)


@pytest.mark.slow
@pytest.mark.parametrize("bit_count", [2, 3, 5])
def test_parity_is_learned(bit_count):
    x = make_factorial(2, bit_count)
    y = x.sum(axis=1) % 2
    assert make_classifier().fit(x, y).score(x, y) == 1
    np.testing.assert_allclose(make_regressor().fit(x, y).predict(x), y, atol=0.05)


@slow
def test_majority_is_learned_with_early_stopping():
    x = make_factorial(2, 5)
    y = x.sum(axis=1) > 2
    assert make_classifier(quick=False).fit(x, y).score(x, y) == 1


@slow
def test_noisy_factorial_experiment_is_not_memorized(rng):
    x = make_factorial(4, 3)
    predictions = make_regressor(quick=False).fit(x, x[:, 0] + rng.normal(size=64)).predict(x)
    assert np.sqrt(np.mean((predictions - x[:, 0]) ** 2)) < 0.55  # Memorization gives 1.
    model = make_classifier(quick=False).fit(x, rng.integers(2, size=64))
    assert model.predict_proba(x).max(axis=1).mean() < 0.75
