"""Conversion of scikit-learn's multilayer perceptrons."""

import numpy as np
import pytest
from sklearn.neural_network import MLPClassifier, MLPRegressor

import jaxnn

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(30, 3))
OPTIONS = {"hidden_layer_sizes": (3, 3), "max_iter": 5, "random_state": 0}


@pytest.mark.parametrize(
    ("activation", "y", "columns"),
    [
        ("relu", np.arange(30) % 3, slice(None)),
        ("logistic", X[:, 0] > 0, slice(1, None)),
        ("tanh", X > 0, slice(None)),
    ],
)
def test_classifier_probabilities_match(activation, y, columns):
    model = MLPClassifier(activation=activation, **OPTIONS).fit(X, y)
    expected = model.predict_proba(X)[:, columns]
    np.testing.assert_allclose(jaxnn.forward(*jaxnn.from_sklearn(model), X), expected, atol=1e-12)


@pytest.mark.parametrize(("loss", "y"), [("squared_error", X[:, :2]), ("poisson", X[:, 0] ** 2)])
def test_regressor_predictions_match(loss, y):
    model = MLPRegressor(loss=loss, activation="identity", **OPTIONS).fit(X, y)
    net, params = jaxnn.from_sklearn(model)
    expected = model.predict(X).reshape(len(X), -1)
    np.testing.assert_allclose(jaxnn.forward(net, params, X), expected, atol=1e-12)


def test_unfitted_model_is_rejected():
    with pytest.raises(ValueError, match=r"must be a fitted.*got a MLPRegressor"):
        jaxnn.from_sklearn(MLPRegressor())
