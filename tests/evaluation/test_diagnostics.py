import copy

import numpy as np
import pandas as pd
import pytest

from jaxnn import evaluate_model


def get_notes(*args, **kwargs):
    return "\n".join(evaluate_model(*args, **kwargs).notes)


@pytest.mark.slow
def test_column_that_determines_the_target_is_named(regressor, classifier, sample_rows):
    X, y, labels = sample_rows(300, 1)
    assert not get_notes(regressor, X, y) and not get_notes(classifier, X, labels)
    message = "column 'noise' alone nearly determines the target"
    assert message in get_notes(regressor, X, np.exp(X["noise"]))
    assert message in get_notes(classifier, X, np.where(X["noise"] > 0.5, "<fraud>", "fine"))


def test_training_rows_reveal_leakage_that_a_small_test_set_cannot(regressor, sample_rows):
    X, _, _ = sample_rows(100, 1)
    y = X["noise"] ** 2
    assert "leakage" not in get_notes(regressor, X[80:], y[80:])
    assert "leakage" in get_notes(regressor, X[80:], y[80:], X_train=X[:80], y_train=y[:80])


def test_time_column_of_a_smooth_series_is_not_leakage(regressor, sample_rows):
    X, _, _ = sample_rows(300, 1)
    y = np.sin(X["noise"])
    assert "leakage" in get_notes(regressor, X, y)
    assert "leakage" not in get_notes(regressor, X, y, timestamps=X["noise"])


def test_group_level_column_is_not_leakage(regressor, sample_rows, rng):
    groups = np.arange(1500) % 15
    X, y = sample_rows(15, 1)[0].iloc[groups], rng.normal(size=15)[groups]
    assert "leakage" in get_notes(regressor, X, y)
    assert "leakage" not in get_notes(regressor, X, y, groups=groups)


def test_rows_and_groups_shared_with_the_training_set_are_counted(regressor, sample_rows):
    X, y, _ = sample_rows(300, 1)
    groups = pd.Series(np.arange(300) // 5).map("user {}".format)
    training = {"X_train": X[:200], "y_train": y[:200], "groups_train": groups[:200]}
    assert not get_notes(regressor, X[200:], y[200:], groups=groups[200:], **training)
    notes = get_notes(regressor, X[188:], y[188:], groups=groups[188:], **training)
    assert "shares 3 groups" in notes and "duplicates 12 rows" in notes


def test_comparison_with_the_baseline_counts_groups(regressor, sample_rows):
    X, y, _ = sample_rows(400, 1)
    assert "no better than the baseline" in get_notes(regressor, X, y[::-1])
    # The model is right in three groups of four, and predicts the wrong sign in the other.
    groups = np.arange(400) % 4
    y = np.where(groups == 0, -0.3 * y, y)
    assert "no better" not in get_notes(regressor, X, y)
    assert "no better" in get_notes(regressor, X, y, groups=groups)


def test_accurate_model_beats_a_baseline_whose_loss_varies_between_groups(regressor, sample_rows):
    X, _, _ = sample_rows(400, 1)
    groups = pd.qcut(X["signal"].abs(), 3, labels=False)
    assert "no better" not in get_notes(regressor, X, 3 * X["signal"], groups=groups)


@pytest.mark.parametrize("class_weight", ["balanced", {"fine": 0, "<fraud>": 1}])
def test_class_weights_with_an_untested_class_give_finite_results(
    classifier, sample_rows, class_weight
):
    model = copy.copy(classifier).set_params(class_weight=class_weight)
    result = evaluate_model(model, sample_rows(40, 1)[0], ["fine"] * 40)
    assert "no test row has '<fraud>'" in result.notes[0]
    assert np.isfinite(result.confidence_interval).all()
