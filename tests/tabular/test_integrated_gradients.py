"""Attributions, against functions whose attributions are known."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn.exceptions import ConvergenceWarning

import jaxnn
from tests.frames import (
    get_mixed_model,
    get_wide_model,
    make_classifier,
    make_mixed_table,
    make_regressor,
    make_reviews,
)

slow = pytest.mark.slow


def predict_explained_output(model, X):
    if not hasattr(model, "classes_"):
        return model.predict(X)
    probabilities = model.predict_proba(X)
    return probabilities[:, 1] if np.ndim(model.baseline_) == 0 else probabilities


def assert_complete(model, X):
    """Check that the attributions sum to the prediction, and return them."""
    attributions, errors = model.explain(X, return_convergence_error=True)
    predictions = predict_explained_output(model, X)
    assert attributions.shape == (*X.shape, *predictions.shape[1:])
    residuals = attributions.sum(axis=1) + model.baseline_ - predictions
    np.testing.assert_allclose(errors, residuals, atol=1e-5)
    np.testing.assert_allclose(residuals, 0, atol=1e-4)
    return attributions


def get_top_columns(attributions, count):
    magnitudes = abs(attributions).reshape(*attributions.shape[:2], -1).mean(axis=(0, 2))
    return sorted(np.argsort(-magnitudes)[:count])


def test_attributions_of_a_single_unit_match_the_closed_form(rng):
    """For g(w @ x), each column gets the change of g in proportion to its term of w @ x."""
    X = pd.DataFrame(rng.choice(["a", "b", "c"], (150, 3), p=[0.5, 0.3, 0.2]))
    model = make_regressor(hidden_layer_sizes=1, activation="tanh", n_members=1)
    model.fit(X, rng.normal(size=150))
    W = rng.normal(size=(model.network_.inputs, 1)).astype(np.float32)
    params = [(W, np.float32([0.3])), (np.float32([[2]]), np.float32([0]))]
    model.ensemble_ = replace(model.ensemble_, members=[params])
    baseline_row = X.mode()
    input_terms = (model.encode(X) - model.encode(baseline_row)) * W.T
    terms = input_terms[:, :9].reshape(-1, 3, 3).sum(axis=2)
    total = terms.sum(axis=1, keepdims=True)
    change = model.predict(X) - model.predict(baseline_row)
    expected = terms / np.where(total == 0, 1, total) * change[:, None]
    assert abs(expected).max() > 0.5
    np.testing.assert_allclose(model.explain(X), expected, atol=1e-4)


@pytest.mark.slow
def test_attributions_of_the_linear_model_match_the_closed_form():
    fitted, frame = get_wide_model("labels")
    encoding = fitted.ensemble_.encoding
    linear_model = replace(encoding.linear_model, blend_weight=np.float32(1))
    model = make_classifier()
    model.ensemble_ = replace(
        fitted.ensemble_, encoding=replace(encoding, linear_model=linear_model)
    )
    deviations = (
        linear_model.compute_features(model.parse_rows(frame[:20])) - linear_model.feature_means
    )
    terms = linear_model.gain * deviations[:, :, None] * linear_model.coefficients
    total = terms.sum(axis=1, keepdims=True)
    change = special.expit(linear_model.bias + total) - special.expit(linear_model.bias)
    np.testing.assert_allclose(model.explain(frame[:20]), terms / total * change, atol=5e-3)


@slow
def test_attributions_of_a_sum_are_its_terms(rng):
    frame = pd.DataFrame(rng.uniform(-1, 1, (3000, 3)), columns=["line", "wave", "noise"])
    frame["colour"] = rng.choice(["red", "blue"], 3000)
    terms = np.c_[
        2 * frame["line"], np.cos(4 * frame["wave"]), 0 * frame["noise"], frame["colour"] == "red"
    ]
    model = make_regressor(quick=False).fit(frame, terms.sum(axis=1))
    assert (model.explain(frame[:500]) - terms[:500]).std(axis=0).max() < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("task", ["targets", "bool", "int", "labels"])
def test_attributions_of_mixed_columns_are_complete(task):
    attributions = assert_complete(get_mixed_model(task), make_mixed_table()[0][:100])
    assert get_top_columns(attributions, 5) == [0, 1, 3, 6, 7]


@pytest.mark.parametrize(
    "task",
    [
        "squared_error",
        "labels",
        *(pytest.param(task, marks=slow) for task in ("poisson", "targets", "binary", "classes")),
    ],
)
@pytest.mark.slow
def test_attributions_of_a_wide_table_are_complete(task):
    model, frame = get_wide_model(task)
    assert get_top_columns(assert_complete(model, frame[:100]), 2) == [0, 1]


@slow
def test_attributions_of_sparse_columns_and_free_text_are_complete():
    x = sparse.random_array((400, 300), density=0.1, format="csr", rng=0)
    model = make_regressor().fit(x, x[:, :4].sum(axis=1))
    assert get_top_columns(assert_complete(model, x[:100]), 4) == [0, 1, 2, 3]
    frame, y = make_reviews(800)
    for model in make_classifier(), make_regressor():
        assert get_top_columns(assert_complete(model.fit(frame, y), frame[:100]), 1) == [0]


def test_wrong_gradient_gives_a_convergence_error_and_a_warning(rng):
    halved_tanh = jaxnn.Activation("halved", jnp.tanh, lambda z: (1 - jnp.tanh(z) ** 2) / 2)
    X = pd.DataFrame({"level": rng.choice(["a", "b"], 150)})
    model = make_regressor(hidden_layer_sizes=8, activation=halved_tanh, n_members=1)
    model.fit(X, 10.0 * (X["level"] == "a"))
    changes = model.predict(X) - model.baseline_
    attributions, errors = model.explain(X, return_convergence_error=True)
    np.testing.assert_allclose(attributions[:, 0], changes / 2, atol=1e-4)
    np.testing.assert_allclose(errors, -changes / 2, atol=1e-4)
    with pytest.warns(ConvergenceWarning, match=f"{np.sum(abs(changes) > 0.1)} of 150 rows"):
        model.explain(X)


@slow
def test_baseline_of_a_date_column_is_the_median_date():
    days = pd.date_range("2024-01-04", periods=405)
    model = make_regressor().fit({"day": days}, 10.0 * (days.day_of_week > 4))
    wednesday, saturday = days[202], days[205]
    assert model.baseline_ == pytest.approx(model.predict({"day": wednesday})[0], abs=1e-4)
    np.testing.assert_allclose(model.explain({"day": [wednesday, saturday]}), [[0], [10]], atol=1)
