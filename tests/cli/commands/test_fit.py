"""`jaxnn fit` reports the quality that new rows will get, and notes what may distort it."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import jaxnn
from jaxnn.tabular import splitting
from tests.frames import make_reviews


@pytest.fixture
def run_fit(cli, write_csv):
    def run_on_frame(frame, options=""):
        return cli(*f"fit {write_csv(frame)} --target y --quick -o model {options}".split())

    return run_on_frame


@pytest.fixture
def linear_frame(rng):
    """Return 200 rows. Tests that share this shape also share its compiled programs."""
    frame = pd.DataFrame(rng.normal(size=(200, 3)), columns=["a", "b", "c"])
    return frame.assign(y=frame["a"] + frame["b"])


def test_fit_beats_the_baseline(classifier, regressor, shops):
    classification, regression = classifier.document, regressor.document
    assert classification["task"] == "classification"
    assert classification["features"] == ["shop", "size"]
    assert classification["metrics"]["accuracy"] == 1
    assert classification["interval"][0] == pytest.approx(0.025 ** (1 / 40))
    majority_fraction = shops["grade"].value_counts(normalize=True).max()
    assert classification["baseline"]["accuracy"] == pytest.approx(majority_fraction, abs=0.03)
    assert regression["task"] == "regression"
    assert regression["metrics"]["rmse"] < 1.5 < 7 < regression["baseline"]["rmse"]


def test_json_keys_are_the_documented_ones(classifier, regressor):
    shared_keys = {
        *("task", "target", "rows", "metrics", "baseline", "interval", "notes", "features"),
        *("ignored", "unused", "weight", "group", "split", "test_rows", "trained_rows", "seed"),
        "model",
    }
    assert set(classifier.document) == shared_keys | {"classes", "rare_classes"}
    assert set(regressor.document) == shared_keys | {"loss"}


def test_report_is_self_contained_and_ranks_the_columns(classifier, regressor):
    for fit_output, top_column in (classifier, "shop"), (regressor, "size"):
        page = fit_output.report_path.read_text(encoding="utf-8")
        assert re.findall(r'(?:src|href)="(.{14})', page) == ["data:image/png"] * 2
        assert re.search(r'id="importance".*?<td.*?>(\w+)', page, re.DOTALL)[1] == top_column
        assert "<b>" not in page and "Not used:" in page and "drawn at random" in page
        assert f"column &#x27;{top_column}&#x27; alone nearly determines the target" in page
    assert "&lt;b&gt;" in classifier.report_path.read_text(encoding="utf-8")


@pytest.mark.parametrize(("max_test_rows", "fit_sizes"), [(10_000, [160, 200]), (8, [192])])
def test_metrics_come_from_held_out_rows(
    run_fit, linear_frame, fit_calls, monkeypatch, max_test_rows, fit_sizes
):
    monkeypatch.setattr(splitting, "MAX_TEST_ROWS", max_test_rows)
    document = run_fit(linear_frame, "--json").json()
    assert [len(index) for index, _ in fit_calls] == fit_sizes
    assert document["trained_rows"] == fit_sizes[-1]
    y, training_index = linear_frame["y"], fit_calls[0][0]
    baseline_errors = y.drop(training_index) - y[training_index].mean()
    assert document["baseline"]["mae"] == pytest.approx(baseline_errors.abs().mean())


@pytest.mark.parametrize("labels", [("2", "4"), ("+1", "-1"), ("1.0", "0.0"), ("0.50", "1.50")])
def test_labels_keep_their_spelling_and_missing_targets_get_a_note(
    cli, run_fit, linear_frame, fit_calls, labels
):
    result = run_fit(linear_frame.assign(y=[*labels * 99, "", "?"]), "--json")
    assert result.json()["rows"] == 198 and "missing in 2 of 200 rows" in result.err
    output = cli("predict", "model", "data.csv").csv()
    assert len(output) == 200 and set(output["prediction"]) <= set(labels)
    assert set(output.columns[1:]) == {f"probability_{label}" for label in labels}
    assert cli("evaluate", "model", "data.csv", "--json").json()["unseen_labels"] == {}


@pytest.mark.parametrize("options", ["", "--task classification"])
def test_raw_label_that_resembles_a_missing_value_is_a_class(
    cli, run_fit, linear_frame, fit_calls, options
):
    result = run_fit(linear_frame.assign(y=["NA", "EU"] * 100), f"{options} --json --kinds y=raw")
    assert result.json()["classes"] == ["EU", "NA"]
    assert cli("evaluate", "model", "data.csv", "--json").json()["rows"] == 200


def test_seed_determines_the_model(cli, run_fit, linear_frame, fit_calls):
    def predict_with_seed(seed):
        run_fit(linear_frame, f"--seed {seed}")
        return cli("predict", "model", "data.csv").csv()["prediction"].tolist()

    assert predict_with_seed(1) == predict_with_seed(1) != predict_with_seed(2)


@pytest.mark.slow
def test_groups_reach_both_fits_and_the_bootstrap(cli, run_fit, linear_frame, fit_calls):
    result = run_fit(linear_frame.assign(user=np.arange(200) % 25), "--group user")
    assert [len(set(kwargs["groups"])) for _, kwargs in fit_calls] == [20, 25]
    assert "bootstrap over 5 groups (40 rows)" in result.out
    assert "bootstrap over 25 groups (200 rows)" in cli("evaluate", "model", "data.csv").out


@pytest.mark.slow
def test_equal_weights_reach_both_fits(run_fit, linear_frame, fit_calls):
    assert run_fit(linear_frame.assign(w=3), "--weight w").status == 0
    assert [set(kwargs["sample_weight"]) for _, kwargs in fit_calls] == [{3}, {3}]


@pytest.mark.slow
def test_two_groups_give_metrics_without_an_interval(run_fit, linear_frame, fit_calls):
    result = run_fit(linear_frame.assign(site=np.arange(200) % 2), "--group site --json")
    assert result.json()["test_rows"] == 100 and result.json()["interval"] == [None, None]
    assert "only one group" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("year_count", "expected_counts", "expected_text"),
    [(40, [32, 40], "bootstrap over 8 time blocks"), (2, [0, 2], "spans only 1 timestamp")],
)
def test_years_reach_both_fits_and_the_bootstrap(
    run_fit, linear_frame, fit_calls, rng, year_count, expected_counts, expected_text
):
    frame = linear_frame.assign(season=1980 + rng.permutation(200) % year_count)
    result = run_fit(frame, "--time season --ignore season")
    assert [
        pd.Series(kwargs.get("timestamps")).nunique() for _, kwargs in fit_calls
    ] == expected_counts
    assert expected_text in result.out + result.err


def test_unused_columns_and_no_gain_over_the_baseline_are_reported(
    run_fit, linear_frame, fit_calls
):
    result = run_fit(linear_frame.assign(constant=1, y=linear_frame["y"].to_numpy()[::-1]))
    assert "Not used: 'constant'" in result.out and "drawn at random" in result.out
    assert "no better than the baseline" in result.err and "leakage" not in result.err


@pytest.mark.slow
def test_test_file_is_weighted_and_its_overlap_is_noted(
    cli, run_fit, write_csv, linear_frame, fit_calls, rng
):
    frame = linear_frame.assign(w=rng.integers(1, 9, 200), user=np.arange(200) // 4)
    test_frame = frame[150:]
    options = f"--test {write_csv(test_frame, 'test.csv')} --weight w --group user --json"
    document = run_fit(frame[:160], options).json()
    assert (document["trained_rows"], document["test_rows"]) == (160, 50)
    assert document["features"] == ["a", "b", "c"]
    assert (
        "shares 3 groups" in document["notes"][0] and "duplicates 10 rows" in document["notes"][1]
    )
    y_pred = jaxnn.load("model").predict(test_frame)
    expected = metrics.r2_score(test_frame["y"], y_pred, sample_weight=test_frame["w"])
    assert document["metrics"]["r2"] == pytest.approx(expected)
    assert cli("evaluate", "model", "test.csv", "--json").json()["metrics"] == document["metrics"]


def test_class_without_test_rows_gets_a_note(run_fit, linear_frame, fit_calls):
    assert "no test row has 'False'" in run_fit(linear_frame.assign(y=np.arange(200) > 1)).err


@pytest.mark.slow
def test_class_of_only_the_latest_rows_is_an_error_in_the_test_and_is_in_the_saved_model(run_fit):
    days = pd.date_range("2021-01-01", periods=100)
    frame = pd.DataFrame({"day": days, "x": np.arange(100) % 2, "y": ["a", "c"] * 45 + ["b"] * 10})
    document = run_fit(frame, "--json").json()
    assert document["metrics"]["accuracy"] == 0.5
    assert any("not trained on 'b'" in note for note in document["notes"])
    assert jaxnn.load("model").classes_.tolist() == document["classes"] == ["a", "b", "c"]


@pytest.mark.slow
@pytest.mark.parametrize("file_index", range(8))
def test_messy_public_file_goes_from_fit_to_predict(cli, data, tmp_path, fit_calls, file_index):
    entry = json.loads((data / "messy/index.json").read_text())[file_index]
    path, model_path = data / "messy" / entry["file"], tmp_path / "model"
    document = cli("fit", path, "--target", entry["target"], "-o", model_path, "--json").json()
    assert document["task"] == entry["task"].replace("binary", "classification")
    assert (document["rows"], len(document["features"])) == (entry["rows"], entry["columns"] - 1)
    assert len(cli("predict", model_path, path).csv()) == entry["rows"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected_probability"),
    [
        ("--weight w", 0.75),
        ("--class-weight 1=3", 0.5),
        ("--class-weight balanced --weight w", 0.5),
    ],
)
def test_weights_shift_the_probabilities(run_fit, options, expected_probability):
    y = np.arange(400) % 4 == 0
    frame = pd.DataFrame({"x": np.arange(400) // 4 % 2, "w": 1 + 8 * y, "y": y.astype(int)})
    assert "no better than the baseline" in run_fit(frame, f"{options} --ignore w").err
    probability = jaxnn.load("model").predict_proba({"x": 1})[0, 1]
    assert probability == pytest.approx(expected_probability, abs=0.06)


@pytest.mark.slow
def test_counts_use_the_poisson_loss_unless_another_is_requested(run_fit, cli, rng):
    x = rng.uniform(0, 1, 2000)
    frame = pd.DataFrame({"x": x, "y": rng.poisson(2 * x**2)})
    assert run_fit(frame, "--json").json()["loss"] == "poisson"
    y_pred = cli("predict", "model", "data.csv").csv()["prediction"].astype(float)
    assert y_pred.sum() == pytest.approx(frame["y"].sum(), rel=0.05)
    assert "baseline: the median" in run_fit(frame, "--loss absolute_error").out


@pytest.mark.slow
def test_text_features_match_between_a_file_and_a_frame(run_fit, cli):
    frame, y = make_reviews(1000)
    document = run_fit(frame.assign(y=y), "--json --report report.html").json()
    assert document["metrics"]["accuracy"] > 0.68
    page = Path("report.html").read_text(encoding="utf-8")
    assert re.search(r'id="importance".*?<td.*?>(\w+)', page, re.DOTALL)[1] == "review"
    actual = cli("predict", "model", "data.csv").csv()["probability_True"].astype(float)
    np.testing.assert_allclose(actual, jaxnn.load("model").predict_proba(frame)[:, 1], atol=1e-5)
    export_result = cli("export", "model", "-o", "model.onnx")
    assert export_result.status == 1 and "'review'" in export_result.err


@pytest.mark.slow
def test_distill_saves_one_network_and_reports_its_metrics(run_fit, write_csv, linear_frame):
    options = f"--distill --test {write_csv(linear_frame[160:], 'test.csv')} --json --report r.html"
    document = run_fit(linear_frame[:160], options).json()
    model, test_frame = jaxnn.load("model"), linear_frame[160:]
    assert len(model.params_) == 1
    assert document["metrics"]["r2"] == pytest.approx(model.score(test_frame, test_frame["y"]))
    assert document["metrics"]["r2"] > 0.95
