"""The estimators' interface: containers, labels, weights, scikit-learn and invalid input."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxnn
from tests.frames import get_mixed_model, make_classifier, make_mixed_table, make_regressor

IRIS = load_iris(return_X_y=True)


def get_expected_failures(_):
    reason = "a repeated row and a weighted row give different batches and folds"
    name = "check_sample_weight_equivalence_on_{}_data"
    return {name.format(layout): reason for layout in ("dense", "sparse")}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxnn.ColumnWarning")
@parametrize_with_checks(
    [make_classifier(hidden_layer_sizes=(32,)), make_regressor(hidden_layer_sizes=(32,))],
    expected_failed_checks=get_expected_failures,
)
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_predictions_do_not_depend_on_the_container():
    frame, _ = make_mixed_table(100, seed=1)
    model = get_mixed_model("regression")
    expected = model.predict(frame)
    reordered = frame[frame.columns[::-1]].assign(extra="x")
    as_text = frame.assign(when=frame["when"].astype("string"), grade=frame["grade"].astype(float))
    polars = pl.from_pandas(frame.astype({"grade": int})).cast({"grade": pl.Int128})
    cells, dicts = frame.to_numpy(object), frame.to_dict("records")
    for X in reordered, as_text, polars, dicts, frame.convert_dtypes(), model.parse_rows(frame):
        np.testing.assert_allclose(model.predict(X), expected, rtol=0, atol=1e-3)
        np.testing.assert_allclose(model.predict(X[:3]), expected[:3], rtol=0, atol=1e-3)
    np.testing.assert_allclose(model.predict(dicts[0]), expected[:1], rtol=0, atol=1e-3)
    for X in cells, cells.tolist(), cells[:3]:
        with pytest.warns(jaxnn.ColumnWarning, match="was fitted with feature names") as caught:
            actual = model.predict(X)
        assert caught[0].filename == __file__
        np.testing.assert_allclose(actual, expected[: len(X)], rtol=0, atol=1e-3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(frame), expected)


def test_unseen_levels_missing_values_and_outliers_give_bounded_predictions():
    model, (frame, y) = get_mixed_model("regression"), make_mixed_table(50, seed=1)
    X = frame.assign(colour="mauve", shop=None, stamp=np.nan, member=None, size=1e300, when=None)
    with pytest.warns(jaxnn.ColumnWarning):
        assert abs(model.predict(X) - 1e12).max() < 3 * abs(y).max()
    with pytest.raises(ValueError, match=r"lacks columns.*'colour'"):
        model.predict(frame.drop(columns="colour"))
    with pytest.raises(ValueError, match=r"(?i)column 'size'.*'big'"):
        model.predict(frame.assign(size="big"))


@pytest.mark.slow
def test_validation_targets_are_matched_by_column_name():
    x, y = IRIS[0], pd.DataFrame(IRIS[0][:, 1:3], columns=["a", "b"])
    expected = make_regressor().fit(x, y, X_val=x, y_val=y).predict(x)
    for convert in pd.DataFrame, pl.from_pandas, pa.Table.from_pandas:
        model = make_regressor().fit(x, convert(y), X_val=x, y_val=convert(y[["b", "a"]]))
        np.testing.assert_allclose(model.predict(x), expected, rtol=1e-6)


def test_validation_rows_control_early_stopping():
    # The target has no linear trend, which would be fitted without the members.
    x, y = IRIS[0], 2 * (IRIS[1] == 1)
    assert make_regressor().fit(x, y, X_val=x, y_val=y).score(x, y) > 0.9
    assert make_regressor().fit(x, y, X_val=x, y_val=2 - y).score(x, y) < 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "labels",
    [
        np.array(["b", "a", "c"]),
        np.array(["b", "a", "c"], np.dtypes.StringDType()),
        np.array([-5, 10**15, 0]),
        np.array([0.5, 1.5, 2.5]),
        np.array(["a", 1, 2.5], object),
        np.array(["2024-01-01", "2023-01-01", "2025-01-01"], "datetime64[ns]"),
    ],
)
def test_label_types_survive_fit_save_and_load(labels, tmp_path):
    x, y = IRIS[0], labels[IRIS[1]]
    jaxnn.save(make_classifier().fit(x, y), tmp_path / "model")
    model = jaxnn.load(tmp_path / "model")
    assert model.predict(x).dtype == (object if y.dtype.kind == "T" else y.dtype)
    assert model.score(x, y) == np.mean(model.predict(x) == y) > 0.9


def test_labels_that_differ_in_case_or_whitespace_warn():
    y = np.array(["Straße", "STRASSE ", "other"])[IRIS[1]]
    with pytest.warns(jaxnn.ColumnWarning, match="'STRASSE '.*'Straße' differ only in case"):
        assert len(make_classifier().fit(IRIS[0], y).classes_) == 3


def test_singleton_class_gets_a_probability_column():
    x, y = IRIS
    model = make_classifier().fit(x, np.r_[9, y[1:] // 2])
    assert model.classes_.tolist() == [0, 1, 9] and model.predict_proba(x).shape == (150, 3)


@pytest.mark.slow
def test_multilabel_and_multioutput_targets_are_learned():
    x = IRIS[0]
    labels = x > np.median(x, axis=0)
    assert np.mean(make_classifier().fit(x, labels).predict(x) == labels) > 0.95
    targets = np.c_[x[:, 0] * 1e6, x[:, 1] * 1e-6, np.full(150, 0.1)]
    mean, std = make_regressor().fit(x, targets).predict(x, return_std=True)
    assert r2_score(targets[:, :2], mean[:, :2], multioutput="raw_values").min() > 0.95
    np.testing.assert_allclose(mean[:, 2], 0.1)
    assert (std[:, :2] > 0).all() and not std[:, 2].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_weight", "positive_weight", "expected"),
    [(None, 1, 0.25), (None, 9, 0.75), ("balanced", 1, 0.5), ({True: 9}, 1, 0.75)],
)
def test_weights_multiply_the_predicted_odds(class_weight, positive_weight, expected):
    x, y = np.zeros((400, 1)), np.arange(400) % 4 == 0
    model = make_classifier(class_weight=class_weight).fit(x, y, np.where(y, positive_weight, 1))
    assert model.predict_proba(x[:1])[0, 1] == pytest.approx(expected, abs=0.05)


@pytest.mark.slow
def test_balanced_class_weights_include_the_sample_weights():
    x, y = np.zeros((400, 1)), np.arange(400) % 4
    model = make_classifier(class_weight="balanced")
    np.testing.assert_allclose(model.fit(x, y, 1 + y**2).predict_proba(x[:1]), 0.25, atol=0.03)
    labels = np.c_[y < 2, y % 2]
    model.fit(x, labels, 1 + 5 * labels[:, 0])
    np.testing.assert_allclose(model.predict_proba(x[:1]), 0.5, atol=0.03)
    model.set_params(class_weight=[{1: 3}, {}]).fit(x, labels)
    np.testing.assert_allclose(model.predict_proba(x[:1]), [[0.75, 0.5]], atol=0.03)


def test_rows_with_zero_weight_do_not_change_probabilities():
    x, y = IRIS
    model = make_classifier().fit(np.r_[x, x], np.r_[y, y], np.arange(300) < 150)
    np.testing.assert_array_equal(model.predict_proba(x), clone(model).fit(x, y).predict_proba(x))
    with pytest.raises(ValueError, match="weights must be non-negative"):
        model.score(x, y, -np.ones(150))


@pytest.mark.slow
def test_rows_with_zero_weight_are_excluded():
    x, y = IRIS
    groups, weights = np.arange(300) % 50, np.arange(300) < 150
    model = make_regressor(n_members=8)
    actual = model.fit(np.r_[x, x * 1e6], np.r_[y, y + 1e9], weights, groups=groups).predict(x)
    np.testing.assert_allclose(actual, model.fit(x, y, groups=groups[:150]).predict(x), atol=1e-3)


@pytest.mark.slow
def test_default_classifier_learns_digits():
    """Early stopping amplifies rounding, so one fit's accuracy varies between library versions."""
    x, y = load_digits(return_X_y=True)
    models = [jaxnn.MLPClassifier(random_state=seed).fit(x[::2], y[::2]) for seed in range(4)]
    assert np.mean([model.score(x[1::2], y[1::2]) for model in models]) > 0.96


def test_network_attributes_reproduce_predictions_and_pass_the_gradient_check():
    x, y = IRIS
    model = make_classifier().fit(x, y)
    inputs = model.encode(x[::10])
    jaxnn.check_gradients(model.network_, model.params_[0], inputs, y[::10]).assert_ok()
    outputs = [jaxnn.forward(model.network_, params, inputs) for params in model.params_]
    expected = (150 * np.mean(outputs, axis=0) + 1 / 3) / 151  # Smoothing adds one uniform row.
    np.testing.assert_allclose(model.predict_proba(x[::10]), expected, atol=1e-5)
    assert (np.nanmin(model.costs_, axis=1) < model.costs_[:, 0]).all()


def test_fit_depends_on_the_seed_but_not_on_threads_or_x64_mode():
    expected = make_classifier(n_members=3, n_jobs=1).fit(*IRIS).predict_proba(IRIS[0])
    with jax.enable_x64(True):
        model = make_classifier(n_members=3, n_jobs=2).fit(*IRIS)
        np.testing.assert_array_equal(model.predict_proba(IRIS[0]), expected)
    reseeded = make_classifier(n_members=3, random_state=1).fit(*IRIS)
    assert not np.array_equal(reseeded.predict_proba(IRIS[0]), expected)


@pytest.mark.filterwarnings("ignore::jaxnn.ColumnWarning")
def test_new_row_counts_do_not_recompile(compilations, rng):
    x = rng.normal(size=(5000, 1))
    model = make_regressor().fit(x[:600], x[:600, 0])
    for row_count in (1, 100, 5000):
        model.predict(x[:row_count])
    compilations.clear()
    model = clone(model).fit(x[:601], x[:601, 0] ** 2)
    for row_count in (2, 7, 33, 101, 777, 4999):
        model.predict(x[:row_count])
    assert not compilations


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxnn.ColumnWarning")
def test_pipelines_and_parallel_searches():
    pipeline = make_pipeline(StandardScaler(), make_classifier())
    assert cross_val_score(pipeline, *IRIS, cv=3).mean() > 0.9
    search = GridSearchCV(make_classifier(), {"learning_rate_init": [0, 0.01]}, cv=2, n_jobs=2)
    assert search.fit(*IRIS).best_params_ == {"learning_rate_init": 0.01}


@pytest.mark.parametrize(("name", "expected"), [("groups", "groups"), ("timestamps", "periods")])
def test_metadata_routing_passes_groups_and_timestamps(name, expected):
    values = np.arange(150) % 30
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_classifier().set_fit_request(**{"groups": False, name: True})
        params = {"groups": values, name: values}
        result = cross_validate(
            model, *IRIS, cv=GroupKFold(2), params=params, return_estimator=True
        )
    for fitted in result["estimator"]:
        assert ("validation", expected) in [decision[:2] for decision in fitted.fit_decisions_]


@pytest.mark.parametrize(
    ("model", "x", "y", "message"),
    [
        (make_classifier(), pd.DataFrame({"a": [1, np.inf]}), [0, 1], "infinity in column 'a'"),
        (make_classifier(), [[1], [2]], ["a", np.nan], "missing.*first in row 1"),
        (make_regressor(), [[1], [2]], [None, 1.0], "missing.*first in row 0"),
        (make_regressor(), [[1], [2]], np.ma.masked_equal([1, -9], -9), "missing.*first in row 1"),
        (make_regressor(), [[1], [2]], np.array([1, 2], "m8[D]"), "Convert it to seconds"),
        (make_regressor(), [["2020-01-01"], ["2020-02-30"]], [1, 2], "'2020-02-30'"),
        (make_regressor(), [[1], [2]], ["a", "b"], "needs numbers"),
        (make_regressor(), ["a b", "c d"], [1, 2], "Pass {'text': X}"),
        (make_classifier(), [[1], [2]], ["a", "a"], "one class, 'a'"),
        (make_classifier(), [[1], [2]], [0, 1, 1], r"shaped \(2,\)"),
        (make_classifier(), [[1], [2]], [[0, 1], [1, 2]], "0 or 1; got 2"),
        (make_classifier(), pd.DataFrame([[1, 2]] * 2, columns=["a", "a"]), [0, 1], "'a'"),
        (make_classifier(class_weight={"z": 2}), [[1], [2]], [0, 1], "must name classes"),
        (make_classifier(class_weight={0: -1}), [[1], [2]], [0, 1], "class_weight must.*got -1"),
        (make_classifier(class_weight=np.ones(2)), [[1], [2]], [0, 1], "class_weight must be"),
        (make_classifier(class_weight={0: 2}), [[1], [2]], np.eye(2), "a list of 2 dicts"),
        (make_classifier(), IRIS[0], IRIS[0][:, 0].astype(object), "continuous values"),
        (make_regressor(), [[1], [2]], [1, np.inf], "infinity in row 1"),
        (make_regressor(), [[1], [2]], [1, 2j], "must be real"),
        (make_regressor(hidden_layer_sizes=(8, 2.5)), [[1], [2]], [0, 1], "layer_sizes.*got 2.5"),
        (make_classifier(n_members=0), [[1], [2]], [0, 1], "n_members"),
        (make_regressor(dropout=-1), [[1], [2]], [0, 1], "dropout must be .* nonnegative"),
        (make_regressor(loss="poisson"), [[1], [2]], [1, -2], "zero or more; got -2 in row 1"),
        (make_regressor(loss="classes"), [[1], [2]], [0, 1], "loss must be one of"),
        (make_regressor(learning_rate_init=1e12), *IRIS, "diverged"),
    ],
)
def test_invalid_input_raises(model, x, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(x, y)


@pytest.mark.slow
def test_member_that_overfits_immediately_stops_early(rng):
    model = make_regressor(max_iter=90).fit(rng.normal(size=(3000, 10)), rng.normal(size=3000))
    costs = model.validation_costs_
    assert costs.shape[1] < 10 and (costs[:, 0] < np.nanmax(costs, axis=1)).all()
