from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import jaxnn


class FitOutput(NamedTuple):
    model_path: Path
    document: dict
    report_path: Path


@pytest.fixture(scope="session")
def shops_path(tmp_path_factory):
    """Return a file in which the code `shop` determines `grade`, and `size` determines `price`."""
    rng = np.random.default_rng(0)
    shop, size = rng.choice(["007", "7", "012"], 200), rng.uniform(-5, 5, 200).round(2)
    frame = pd.DataFrame(
        {
            "id": [f"{index:04}" for index in range(200)],
            "shop": shop,
            "size": [f"{value:.2f}" for value in size],
            "price": (3 * size + rng.normal(0, 0.1, 200)).round(3),
            "grade": pd.Series(shop).map({"007": "01", "7": "=1+1", "012": "<b>$x$</b>"}),
        }
    )
    path = tmp_path_factory.mktemp("shops") / "shops.csv"
    frame.to_csv(path, index=False)
    return path


@pytest.fixture
def shops(shops_path):
    return pd.read_csv(shops_path, dtype=str)


def _fit_shops(cli, shops_path, target, ignored):
    model_path = shops_path.with_name(f"{target}.safetensors")
    report_path = shops_path.with_name(f"{target}.html")
    options = "--ignore", f"id,{ignored}", "--quick", "--json", "--report", report_path
    result = cli("fit", shops_path, "--target", target, "-o", model_path, *options)
    return FitOutput(model_path, result.json(), report_path)


@pytest.fixture(scope="session")
def classifier(cli, shops_path):
    return _fit_shops(cli, shops_path, "grade", "price")


@pytest.fixture(scope="session")
def regressor(cli, shops_path):
    return _fit_shops(cli, shops_path, "price", "grade")


@pytest.fixture
def write_csv(tmp_path, monkeypatch):
    """Change to a temporary directory, and return a function that writes a frame there."""
    monkeypatch.chdir(tmp_path)

    def write_frame(frame, name="data.csv"):
        frame.to_csv(name, index=False)
        return name

    return write_frame


@pytest.fixture
def fit_calls(monkeypatch):
    """Shorten each fit to a few steps, and return a list of (row index, keyword arguments)."""
    calls = []
    for estimator_class in jaxnn.MLPClassifier, jaxnn.MLPRegressor:

        def fit_briefly(self, X, *args, original_fit=estimator_class.fit, **kwargs):
            calls.append((X.index, kwargs))
            self.set_params(hidden_layer_sizes=8, n_members=1, max_iter=2)
            return original_fit(self, X, *args, **kwargs)

        monkeypatch.setattr(estimator_class, "fit", fit_briefly)
    return calls
