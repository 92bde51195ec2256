"""Exported estimators give the same predictions in onnxruntime."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pandas as pd
import pytest

import jaxnn
from jaxnn.core.activations import ACTIVATIONS
from tests.frames import (
    get_mixed_model,
    get_wide_model,
    ignore_column_warnings,
    make_mixed_table,
    make_regressor,
)
from tests.onnx_session import open_onnx_session

pytestmark = ignore_column_warnings


def mark_slow(*tasks):
    """Return parameters for tasks that each need a separate fit."""
    return [pytest.param(task, marks=pytest.mark.slow) for task in tasks]


def run_exported_model(model, frame, path):
    """Return the outputs of the exported `model`, and the dtype of each of its inputs."""
    jaxnn.export(model, path)
    onnx.checker.check_model(path, full_check=True)
    session, feed = open_onnx_session(path), {}
    for graph_input in session.get_inputs():
        cells = frame[graph_input.name]
        if graph_input.type == "tensor(string)":
            cells = np.array(["" if pd.isna(cell) else str(cell) for cell in cells], object)
        else:
            if cells.dtype.kind == "M":
                cells = (cells - pd.Timestamp(0)).dt.total_seconds()
            cells = cells.to_numpy("f8" if "double" in graph_input.type else "f4", na_value=np.nan)
        feed[graph_input.name] = cells[:, None]
    return session.run(None, feed), {name: cells.dtype for name, cells in feed.items()}


@cache
def get_trend_model():
    """Return a model with slopes that depend on a level, and column names that the graph uses."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(size=(150, 2)), columns=["prediction", "constant/0"])
    frame["größe (cm)"], frame["Cast/0"] = rng.choice(["a", "b"], 150), 1.0 * (frame.index % 2)
    slopes = np.where(frame["größe (cm)"] == "a", 4, 1)
    y = slopes * frame["prediction"] + 2 * frame["constant/0"] + rng.uniform(0, 0.2, 150)
    return make_regressor().fit(frame, np.c_[y, -3 * y]), frame


@pytest.mark.parametrize(
    "task",
    ["regression", "text", *mark_slow("distilled", "targets", "int", "bool", "labels")],
)
def test_onnx_matches_predict_on_mixed_columns(task, tmp_path):
    model, (frame, _) = get_mixed_model(task), make_mixed_table(100, seed=1)
    frame.loc[:9, "colour"], frame.loc[5:14, "stamp"], frame.loc[20, "size"] = "new", np.nan, 1e30
    outputs, dtypes = run_exported_model(model, frame, tmp_path / "model.onnx")
    assert (dtypes["stamp"], dtypes["count"], dtypes["shop"]) == ("f8", "f4", object)
    if hasattr(model, "classes_"):
        np.testing.assert_array_equal(outputs[0], model.predict(frame))
        np.testing.assert_allclose(outputs[1], model.predict_proba(frame), rtol=0, atol=1e-4)
    else:  # At 1e12, consecutive float64 values are 1.2e-4 apart.
        atol = max(1e-4, np.spacing(outputs[0].max()))
        np.testing.assert_allclose(outputs[0], model.predict(frame), rtol=0, atol=atol)


@pytest.mark.slow
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "softmax"])
def test_onnx_matches_predict_for_every_activation(activation, tmp_path):
    fitted, frame = get_trend_model()
    model, net = copy.copy(fitted), fitted.network_
    layers = [jaxnn.Dense(128, activation), jaxnn.Dense(128, activation), net.layers[-1]]
    model.ensemble_ = replace(fitted.ensemble_, net=jaxnn.Network(net.inputs, layers, net.loss))
    [actual], _ = run_exported_model(model, frame[:8], tmp_path / "model.onnx")
    np.testing.assert_allclose(actual, model.predict(frame[:8]), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_onnx_recognizes_the_spellings_that_predict_does(tmp_path):
    rng = np.random.default_rng(0)
    levels = ["ab", "AB", "München", "7", "0042", "x y"]
    frame = pd.DataFrame({"level": rng.choice(levels, 90), "flag": rng.choice(["yes", "no"], 90)})
    y = frame["level"].map(levels.index) + 3 * (frame["flag"] == "yes")
    model = make_regressor().fit(frame, y)
    spellings = ["Ab", " AB", "MÜNCHEN", "00007", "7.0", "42", "042", " X Y ", "", "NA", "new", "8"]
    frame = pd.DataFrame({"level": spellings, "flag": ["YES", " no", "", "true", "0", "NA"] * 2})
    [actual], _ = run_exported_model(model, frame, tmp_path / "model.onnx")
    np.testing.assert_allclose(actual, model.predict(frame), rtol=0, atol=1e-4)


def test_onnx_decodes_labels_that_are_bytes(tmp_path):
    fitted, (frame, _) = get_mixed_model("text"), make_mixed_table(20, seed=1)
    encoded_classes = np.array([label.encode() for label in fitted.classes_])
    model, task = copy.copy(fitted), replace(fitted.task_, classes=encoded_classes)
    model.ensemble_ = replace(fitted.ensemble_, task=task)
    outputs, _ = run_exported_model(model, frame, tmp_path / "model.onnx")
    np.testing.assert_array_equal(outputs[0], fitted.predict(frame))


def test_onnx_and_saved_file_extrapolate_trends_like_predict(tmp_path):
    model, frame = get_trend_model()
    trend = model.ensemble_.trend
    assert trend.slots.tolist() == [0, 1] and trend.interactions.any()
    frame = frame[:8].assign(prediction=[1.5, -4, 1e9, np.nan, 1.7, 2, -0.5, 0.5])
    [actual], _ = run_exported_model(model, frame, tmp_path / "model.onnx")
    np.testing.assert_allclose(actual, model.predict(frame), rtol=1e-4, atol=1e-4)
    jaxnn.save(model, tmp_path / "model")
    loaded = jaxnn.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["squared_error", "labels", "poisson", "classes"])
def test_onnx_matches_predict_with_a_linear_model(tmp_path, task):
    model, frame = get_wide_model(task)
    assert model.ensemble_.encoding.linear_model.blend_weight > 0
    frame = frame[:100].copy()
    frame.loc[:3, "0"] = [1.5, -4, 1e9, np.nan]
    outputs, _ = run_exported_model(model, frame, tmp_path / "model.onnx")
    expected = getattr(model, "predict_proba", model.predict)(frame)
    np.testing.assert_allclose(outputs[-1], expected, rtol=1e-4, atol=1e-4)
