"""Small fitted models whose only useful feature is `signal`, and a sampler of their data."""

import numpy as np
import pandas as pd
import pytest

import jaxnn

SMALL_MODEL = {"hidden_layer_sizes": 8, "n_members": 1, "quick": True, "random_state": 0}


def _sample_rows(row_count, seed):
    """Return features, a numeric target with noise of variance 1, and imbalanced labels."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["signal", "noise", "other"])
    y = 3 * X["signal"].to_numpy() + rng.normal(size=row_count)
    return X, y, np.where(y > 4, "<fraud>", "fine")


@pytest.fixture(scope="session")
def sample_rows():
    return _sample_rows


@pytest.fixture(scope="session")
def regressor():
    X, y, _ = _sample_rows(400, 0)
    return jaxnn.MLPRegressor(**SMALL_MODEL).fit(X, y)


@pytest.fixture(scope="session")
def classifier():
    X, _, labels = _sample_rows(400, 0)
    return jaxnn.MLPClassifier(**SMALL_MODEL).fit(X, labels)
