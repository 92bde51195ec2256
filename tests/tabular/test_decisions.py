"""`fit_decisions_`, and the warning about identifier columns."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxnn
from tests.frames import get_mixed_model, get_wide_model, make_classifier, make_regressor


def get_decisions(model):
    return {setting: value for setting, value, _ in model.fit_decisions_}


def test_decisions_list_the_defaults_and_match_the_model():
    model = get_mixed_model("regression")
    decisions = get_decisions(model)
    assert decisions["n_members"] == len(model.params_) and decisions["max_iter"] == model.n_iter_
    assert decisions["hidden_layer_sizes"] == tuple(len(b) for _, b in model.params_[0][:-1])
    assert decisions["unused_columns"] == ["constant", "empty", "id"]
    assert decisions["trend_columns"] == ["size", "stamp"]
    assert decisions["validation"] == "random" and decisions["interval_bounds"] == [0, None]
    assert json.loads(json.dumps(model.fit_decisions_, allow_nan=False))
    assert 0 < get_decisions(get_wide_model("squared_error")[0])["linear_model_weight"] <= 1


def test_explicit_arguments_are_listed_only_if_overridden(rng):
    x = rng.normal(size=(150, 3))
    x[100:] = x[:50]
    decisions = get_decisions(make_regressor(dropout=0.06, batch_size=999).fit(x, x[:, 0]))
    assert "dropout" not in decisions
    assert decisions["batch_size"] == 150 and decisions["duplicate_rows"] == 50


@pytest.mark.slow
def test_identifier_column_warns_unless_it_is_the_timestamps(rng):
    X = pd.DataFrame({"ticket": 5000 + np.arange(150), "x": rng.normal(size=150)})
    y = X["x"] > 0
    with pytest.warns(jaxnn.ColumnWarning, match="'ticket' has a different integer in every row"):
        assert get_decisions(make_classifier().fit(X, y))["identifier_columns"] == ["ticket"]
    make_classifier().fit(X, y, timestamps=X["ticket"])
    repeated = pd.DataFrame(rng.normal(size=(100, 3))[X.index % 100]).assign(ticket=X["ticket"])
    model = make_classifier().fit(repeated, repeated[0] > 0, timestamps=X["ticket"])
    assert get_decisions(model)["duplicate_rows"] == 50
