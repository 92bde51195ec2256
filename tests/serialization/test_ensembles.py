"""Saving and loading of fitted estimators."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

import jaxnn
from tests.frames import get_mixed_model, get_wide_model, make_mixed_table

SLOW_TASKS = [
    pytest.param(task, marks=pytest.mark.slow) for task in ("distilled", "targets", "int")
]


@pytest.mark.parametrize("task", ["regression", "text", *SLOW_TASKS, "bool", "labels"])
def test_estimator_save_load_round_trip(task, tmp_path):
    model, (frame, _) = get_mixed_model(task), make_mixed_table(100, seed=1)
    jaxnn.save(model, tmp_path / "model")
    loaded = jaxnn.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params() and set(vars(loaded)) == set(vars(model))
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame), strict=True)
    pd.testing.assert_frame_equal(loaded.columns_, model.columns_)
    np.testing.assert_array_equal(loaded.costs_, model.costs_)
    assert loaded.fit_decisions_ == model.fit_decisions_ and loaded.fit_decisions_[0].reason


@pytest.mark.slow
def test_linear_model_save_load_round_trip(tmp_path):
    model, frame = get_wide_model("squared_error")
    jaxnn.save(model, tmp_path / "model")
    actual = jaxnn.load(tmp_path / "model").predict_interval(frame[:100])
    np.testing.assert_array_equal(actual, model.predict_interval(frame[:100]))


@pytest.mark.slow
@pytest.mark.parametrize("sine", [jaxnn.Activation("sin", jnp.sin, jnp.cos), jnp.sin])
def test_estimator_with_a_custom_activation_saves_but_does_not_export(sine, tmp_path):
    model = jaxnn.MLPRegressor(range(8, 9), sine, n_members=1).fit(*load_iris(return_X_y=True))
    jaxnn.save(model, tmp_path / "model")
    loaded = jaxnn.load(tmp_path / "model", [sine])
    assert (loaded.activation, loaded.hidden_layer_sizes) == (sine, (8,))
    with pytest.raises(ValueError, match=r"built-in.*'sin'"):
        jaxnn.export(model, tmp_path / "model.onnx")
