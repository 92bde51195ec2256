import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import jaxnn
from jaxnn.cli.commands import predict
from jaxnn.files import limits


def test_features_keep_their_kinds_and_kept_columns_their_spelling(cli, classifier, tmp_path):
    path = tmp_path / "new.csv"
    path.write_text("extra;size;@id;shop;grade\n1;1,50;NA;7;\nx;;-5;7;?\n2;0;-a;7;1\n")
    output = cli("predict", classifier.model_path, path, "--keep", "@id", "size").csv()
    assert output.iloc[:, :3].to_dict("list") == {
        "'@id": ["NA", "-5", "'-a"],
        "size": ["1,50", "", "0"],
        "prediction": ["'=1+1"] * 3,
    }
    assert output.iloc[:, 3:].astype(float).sum(axis=1).tolist() == pytest.approx([1] * 3)


@pytest.mark.parametrize(
    ("ids", "is_escaped"),
    [(["a-1", "-7", "x,y", '"q"', " b "], False), (["a", "b", "c", "d", "+44 20"], True)],
)
def test_kept_column_is_unchanged_or_named_in_a_note(
    cli, regressor, shops, write_csv, monkeypatch, ids, is_escaped
):
    monkeypatch.setattr(predict, "MAX_OUTPUT_CELLS", 16)  # Two rows in each block.
    path = write_csv(shops[:5].assign(id=ids))
    result = cli("predict", regressor.model_path, path, "--keep", "id", "shop")
    assert (result.csv()["id"].tolist() != ids) == is_escaped
    assert ("in 'id', text that a spreadsheet" in result.err) == is_escaped


def test_predict_processes_one_block_at_a_time(cli, regressor, shops, write_csv, monkeypatch):
    frame = pd.concat([shops] * 10)
    expected = jaxnn.load(regressor.model_path).predict(frame.astype({"size": float}))
    monkeypatch.setattr(limits, "BLOCK_SIZE", 4000)
    monkeypatch.setattr(predict, "MAX_OUTPUT_CELLS", 800)
    block_sizes, original_predict = [], jaxnn.MLPRegressor.predict

    def record_block_size(model, X):
        block_sizes.append(len(X))
        return original_predict(model, X)

    monkeypatch.setattr(jaxnn.MLPRegressor, "predict", record_block_size)
    output = cli("predict", regressor.model_path, write_csv(frame), "--keep", "id", "size").csv()
    assert max(block_sizes) <= 100 and output["id"].tolist() == frame["id"].tolist()
    np.testing.assert_allclose(output["prediction"].astype(float), expected, atol=1e-4)


def test_interval_columns_match_predict_interval(cli, regressor, shops_path, shops):
    output = cli("predict", regressor.model_path, shops_path, "--interval", "0.8").csv()
    model = jaxnn.load(regressor.model_path)
    expected = model.predict_interval(shops.astype({"size": float}), 0.8)
    np.testing.assert_allclose(output[["lower", "upper"]].astype(float), expected, atol=1e-6)


@pytest.mark.parametrize("coverage", ["0", "90", "nan"])
def test_invalid_coverage_is_rejected_before_any_output(cli, regressor, shops_path, coverage):
    result = cli("predict", regressor.model_path, shops_path, "--interval", coverage)
    assert result.status and not result.out and "above 0 and below 1" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("has_names", [True, False])
def test_model_saved_from_python_predicts_and_evaluates(cli, shops, write_csv, has_names):
    frame = shops[["size", "price"]].astype(float).assign(large=lambda frame: frame["size"] > 2)
    X, y = frame if has_names else frame.to_numpy(float), 1.0 * (frame["size"] > 0)
    model = jaxnn.MLPClassifier(8, n_members=1, max_iter=3, random_state=0).fit(X, y)
    jaxnn.save(model, "model")
    output, probabilities = cli("predict", "model", write_csv(frame)).csv(), model.predict_proba(X)
    np.testing.assert_allclose(
        output["probability_1"].astype(float), probabilities[:, 1], atol=1e-6
    )
    path = write_csv(frame.assign(y=y))
    actual = cli("evaluate", "model", path, "--target", "y", "--json").json()["metrics"]
    assert actual["accuracy"] == pytest.approx(model.score(X, y))
    assert actual["log_loss"] == pytest.approx(metrics.log_loss(y, probabilities))
    assert "--target" in cli("evaluate", "model", path).err


@pytest.mark.slow
def test_levels_that_resemble_missing_values_or_padding_are_matched(cli, write_csv):
    regions = ["NA", "EU", " US", "e\u0301", None] * 20
    X = pd.DataFrame({"region": regions, "size": np.arange(100) / 3})
    model = jaxnn.MLPRegressor(8, quick=True, random_state=0).fit(X, np.tile([9.0, 1, 5, 7, 3], 20))
    jaxnn.save(model, "model")
    output = cli("predict", "model", write_csv(X.fillna("n/a")), "--keep", "region").csv()
    np.testing.assert_allclose(output["prediction"].astype(float), model.predict(X), atol=1e-4)
    assert output["region"][:2].tolist() == ["NA", "EU"]


@pytest.mark.slow
def test_multiple_targets_are_predicted_but_not_evaluated(cli, shops, write_csv):
    X = shops[["size", "price"]].astype(float)
    model = jaxnn.MLPRegressor(8, n_members=1, max_iter=3, random_state=0).fit(X, X.to_numpy())
    jaxnn.save(model, "model")
    output = cli("predict", "model", write_csv(X.assign(y=1)), "--interval").csv().astype(float)
    np.testing.assert_allclose(
        output[["prediction_0", "prediction_1"]], model.predict(X), atol=1e-5
    )
    np.testing.assert_allclose(output["upper_1"], model.predict_interval(X)[:, 1, 1], atol=1e-5)
    assert "one target; got 2" in cli("evaluate", "model", "data.csv", "--target", "y").err
