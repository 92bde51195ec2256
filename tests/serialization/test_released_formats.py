"""Files written by earlier releases still load. The files in version*/ must never change."""

import shutil
from datetime import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import openpyxl
import optax
import pytest

import jaxnn
from tests.frames import make_mixed_table, make_reviews
from tests.serialization.test_network_files import Sine

VERSION_1 = Path(__file__).parent / "version1"
VERSION_2 = VERSION_1.with_name("version2")
VERSION_3 = VERSION_1.with_name("version3")


def train_network(epochs, checkpoint, **overrides):
    x = np.sin(np.arange(60.0)).reshape(20, 3)
    net, y = jaxnn.mlp([3, 4, 2], dropout=0.1), x[:, 0] > 0
    options = {"batch_size": 8, "shuffle": True, "validation": (x, y), "patience": 9}
    params, adam = jaxnn.init(net, jax.random.key(0)), optax.adam(0.01)
    return jaxnn.train(
        net,
        params,
        x,
        y,
        optimizer=adam,
        epochs=epochs,
        checkpoint=checkpoint,
        **options,
        **overrides,
    )


def test_version_1_estimator_predictions_are_unchanged():
    frame, _ = make_mixed_table(4, seed=1)
    classifier = jaxnn.load(VERSION_1 / "classifier.safetensors")
    assert classifier.classes_.tolist() == ["high", "low"] and classifier.class_weight == {"low": 2}
    np.testing.assert_allclose(
        classifier.predict_proba(frame)[:, 0], [0.373631, 0.004328, 0.700909, 0.122823], atol=1e-5
    )
    regressor = jaxnn.load(VERSION_1 / "regressor.safetensors")
    np.testing.assert_allclose(
        regressor.predict(frame), [3.424549, 0.669325, 4.044635, 1.8838], atol=1e-4
    )


def test_version_1_network_loads_and_its_checkpoint_resumes(tmp_path):
    shutil.copytree(VERSION_1 / "checkpoint", tmp_path / "checkpoint")
    net, params = jaxnn.load(VERSION_1 / "network.safetensors")
    assert net == jaxnn.mlp([3, 4, 2], dropout=0.1)
    jax.tree.map(
        np.testing.assert_array_equal, train_network(2, tmp_path / "checkpoint").params, params
    )
    np.testing.assert_allclose(
        train_network(4, tmp_path / "checkpoint").costs,
        [0.684784, 0.718086, 0.606848, 0.631695],
        atol=1e-5,
    )


NEW_ROWS_CSV = """level;rate;member;at;month;code;day
-200;10%;TRUE;06:00;2021-01;007;01/02/2024
1,125;90%;FALSE;18:00;2021-03;7;03/09/2024
"""


def test_version_1_command_line_model_predictions_are_unchanged(cli, tmp_path):
    """These files store booleans, times and months as levels, and percentages unconverted."""
    (tmp_path / "new.csv").write_text(NEW_ROWS_CSV)
    workbook = openpyxl.Workbook()
    for row in ["rate", "member", "at"], [0.1, True, time(6)], [0.9, False, time(18)]:
        workbook.active.append(row)
    workbook.active["A2"].number_format = workbook.active["A3"].number_format = "0%"
    workbook.save(tmp_path / "new.xlsx")
    for name, data, expected in [
        ("from-csv", "new.csv", [9.686022, 12.464165]),
        ("from-workbook", "new.xlsx", [8.221819, 10.970319]),
    ]:
        model = jaxnn.load(VERSION_1 / f"{name}.safetensors")
        jaxnn.save(model, tmp_path / "resaved")
        for path in VERSION_1 / f"{name}.safetensors", tmp_path / "resaved":
            result = cli("predict", path, tmp_path / data)
            np.testing.assert_allclose(
                result.csv()["prediction"].astype(float), expected, atol=1e-5
            )
            assert not result.err
        for like in model.metadata_["reading"], {"decimal": ",", "day_first": True}:
            frame = jaxnn.read_table(tmp_path / data, **{"like": like} if "kinds" in like else like)
            np.testing.assert_allclose(model.predict(frame), expected, atol=1e-5)


RECORD = {"bias": lambda params: params[0][1].sum()}


def test_version_2_estimator_predictions_are_unchanged():
    regressor, frame = (
        jaxnn.load(VERSION_2 / "regressor.safetensors"),
        make_mixed_table(2, seed=1)[0],
    )
    assert regressor.ensemble_.trend and regressor.loss == "absolute_error"
    np.testing.assert_allclose(
        regressor.predict_interval(frame).ravel(),
        [3.426412, 5.039289, 1.470361, 2.527548],
        atol=1e-4,
    )
    assert regressor.fit_decisions_ == [] and not regressor.ensemble_.trend.interactions.any()
    classifier, frame = jaxnn.load(VERSION_2 / "words.safetensors"), make_reviews(600)[0][:3]
    assert classifier.columns_["kind"].tolist() == ["words", "number"]
    assert not classifier.ensemble_.encoding.linear_model.text_encoders[0].keeps_marks
    np.testing.assert_allclose(
        classifier.predict_proba(frame)[:, 1], [0.148463, 0.237865, 0.185199], atol=1e-4
    )


def test_version_2_network_loads_and_its_checkpoint_resumes(tmp_path):
    net, params = jaxnn.load(VERSION_2 / "network.safetensors")
    frozen = jaxnn.Frozen(jaxnn.Residual([jaxnn.BatchNorm("tanh"), jaxnn.Dense(4)]))
    block, output = jaxnn.Residual([frozen, jaxnn.LayerNorm()]), jaxnn.Dense(3, "softmax")
    assert net == jaxnn.Network(4, [block, jaxnn.Dense(4, "tanh"), block, output], "cross_entropy")
    x = np.random.default_rng(0).normal(size=(9, 4))
    np.testing.assert_allclose(
        jaxnn.forward(net, params, x)[0], [0.97267, 0.012512, 0.014818], atol=1e-5
    )
    shutil.copytree(VERSION_2 / "checkpoint", tmp_path / "checkpoint")
    resumed, uninterrupted = (
        train_network(4, path, record=RECORD) for path in (tmp_path / "checkpoint", None)
    )
    np.testing.assert_allclose(resumed.records["bias"], uninterrupted.records["bias"], atol=1e-5)
    np.testing.assert_allclose(resumed.costs, uninterrupted.costs, atol=1e-5)


def test_version_3_estimator_predictions_are_unchanged():
    regressor = jaxnn.load(VERSION_3 / "regressor.safetensors")
    assert regressor.distill and regressor.fit_decisions_
    frame, _ = make_mixed_table(2, seed=1)
    np.testing.assert_allclose(
        regressor.predict_interval(frame).ravel(),
        [3.750466, 4.504591, 1.772904, 2.27224],
        atol=1e-4,
    )


def test_version_3_network_loads_and_its_checkpoint_resumes(tmp_path):
    net, params = jaxnn.load(VERSION_3 / "network.safetensors")
    block = jaxnn.Concatenate([jaxnn.RMSNorm(epsilon=0.01), jaxnn.GatedLinearUnit(5)])
    layers = [jaxnn.Dropout(0.1), block, jaxnn.Dense(4, "gelu_exact"), jaxnn.Dense(3, "softmax")]
    assert net == jaxnn.Network(4, layers, "cross_entropy")
    x = np.random.default_rng(0).normal(size=(9, 4))
    np.testing.assert_allclose(
        jaxnn.forward(net, params, x)[0], [0.492955, 0.17408, 0.332965], atol=1e-5
    )

    directory = shutil.copytree(VERSION_3 / "checkpoint", tmp_path / "checkpoint")
    np.testing.assert_allclose(jaxnn.load_run(directory).costs, [0.684784, 0.718086], atol=1e-5)
    resumed, uninterrupted = (
        train_network(4, path, record=RECORD, ema_decay=0.5) for path in (directory, None)
    )
    np.testing.assert_allclose(resumed.records["bias"], uninterrupted.records["bias"], atol=1e-5)


def test_version_3_probes_accept_only_the_saved_components():
    path = VERSION_3 / "custom.safetensors"
    net, _ = jaxnn.load(path, custom=[Sine(30.0), jnp.arctan])
    assert net == jaxnn.Network(3, [jaxnn.Dense(4, jnp.arctan), Sine(30.0)], "squared_error")
    with pytest.raises(ValueError, match="computes other values"):
        jaxnn.load(path, custom=[Sine(30.0), jaxnn.Activation("arctan", jnp.tanh)])


def test_version_3_classifier_distinguishes_the_spellings_of_a_level():
    classifier = jaxnn.load(VERSION_3 / "versions.safetensors")
    rows = [{"version": spelling} for spelling in ("3.1", "3.10", "3.100")]
    np.testing.assert_allclose(
        classifier.predict_proba(rows)[:, 1], [0.083483, 0.852039, 0.323022], atol=1e-5
    )
