import copy

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import metrics
from sklearn.exceptions import NotFittedError

import jaxnn
from jaxnn import evaluate_model
from jaxnn.evaluation.labels import match_class_indices


def test_regression_metrics_match_scikit_learn(regressor, sample_rows, rng):
    X, y, _ = sample_rows(300, 1)
    weights = rng.integers(0, 4, 300)
    result = evaluate_model(regressor, X, y, sample_weight=weights)
    training_mean = np.full(300, sample_rows(400, 0)[1].mean())
    for actual, y_pred in (result.metrics, regressor.predict(X)), (result.baseline, training_mean):
        assert actual == pytest.approx(
            {
                "rmse": metrics.root_mean_squared_error(y, y_pred, sample_weight=weights),
                "mae": metrics.mean_absolute_error(y, y_pred, sample_weight=weights),
                "r2": metrics.r2_score(y, y_pred, sample_weight=weights),
            }
        )
    assert "The metrics are weighted." in repr(result)
    assert result.row_count == np.count_nonzero(weights) and not result.notes


def test_undefined_poisson_deviance_is_nan(regressor, sample_rows):
    X, y, _ = sample_rows(40, 1)
    result = evaluate_model(copy.copy(regressor).set_params(loss="poisson"), X, y)
    assert np.isnan([result.metrics["poisson_deviance"], result.baseline["poisson_deviance"]]).all()


def test_classification_metrics_match_scikit_learn_and_lead_with_the_rare_class(
    classifier, sample_rows, rng
):
    X, _, labels = sample_rows(500, 1)
    weighting = {"sample_weight": rng.uniform(1, 3, 500)}
    result = evaluate_model(classifier, X, labels, **weighting)
    y_true, y_pred = labels == "<fraud>", classifier.predict(X) == "<fraud>"
    scores = classifier.predict_proba(X)[:, 0]
    expected = {
        "precision": metrics.precision_score(y_true, y_pred, **weighting),
        "recall": metrics.recall_score(y_true, y_pred, **weighting),
        "average_precision": metrics.average_precision_score(y_true, scores, **weighting),
        "accuracy": metrics.accuracy_score(y_true, y_pred, **weighting),
        "balanced_accuracy": metrics.balanced_accuracy_score(y_true, y_pred, **weighting),
        "log_loss": metrics.log_loss(y_true, scores, **weighting),
        "roc_auc": metrics.roc_auc_score(y_true, scores, **weighting),
    }
    assert list(result.metrics) == list(expected) and result.metrics == pytest.approx(expected)
    assert result.rare_classes == ["<fraud>"] and result.baseline["recall"] == 0


def test_unseen_labels_are_errors_and_undefined_metrics_are_nan(classifier, sample_rows):
    X, _, _ = sample_rows(40, 1)
    result = evaluate_model(classifier, X, ["other"] * 30 + [7] * 10)
    assert result.unseen_labels == {"other": 30, "7": 10} and result.metrics["accuracy"] == 0
    assert np.isnan([result.metrics["log_loss"], result.metrics["roc_auc"]]).all()


@pytest.mark.parametrize(
    ("values", "class_labels", "expected"),
    [
        ([2.0, "+2", "2.0", "002"], ["1", "2"], [1, 1, 1, -1]),
        ([True, "NO", "0"], ["no", "yes"], [1, 0, 0]),
        (["Cat", "cat", "CAT"], ["Cat", "cat"], [0, 1, 1]),
        (["1", "N"], ["01", "no"], [-1, -1]),
    ],
)
def test_labels_match_the_class_with_the_closest_spelling(values, class_labels, expected):
    assert match_class_indices(np.array(values, object), class_labels).tolist() == expected


def test_result_is_independent_of_the_container_and_index(regressor, sample_rows):
    X, y, _ = sample_rows(60, 1)
    groups = np.arange(60) % 7
    expected = evaluate_model(regressor, X, y, groups=groups)
    group_names = [f"group {group}" for group in groups]
    reindexed_y = pd.DataFrame({"y": y}, index=np.arange(60)[::-1])
    actual = evaluate_model(regressor, X.to_dict("records"), reindexed_y, groups=group_names)
    assert actual.metrics == expected.metrics
    assert actual.confidence_interval == expected.confidence_interval


def test_sparse_rows_give_the_result_of_dense_rows(sample_rows):
    X, y, _ = sample_rows(400, 0)
    X = X.where(X > 0, 0).to_numpy()
    model = jaxnn.MLPRegressor(8, n_members=1, quick=True, random_state=0).fit(X, y)
    options = {"timestamps": np.arange(100), "y_train": y}
    dense_result, sparse_result = (
        evaluate_model(model, convert(X[:100]), y[:100], X_train=convert(X), **options)
        for convert in (np.asarray, sparse.csr_array)
    )
    assert sparse_result.metrics == pytest.approx(dense_result.metrics)
    importance = sparse_result.compute_permutation_importance()
    pd.testing.assert_frame_equal(importance, dense_result.compute_permutation_importance())
    assert importance.index[0] == "0"


@pytest.mark.parametrize(
    ("timestamps", "caption"),
    [
        (pd.date_range("2024-01-01", periods=60), "20 time blocks (60 rows)"),
        (2000 + np.arange(60) % 6, "6 time blocks (60 rows)"),
        (np.full(60, 2024), "60 rows"),
    ],
)
def test_timestamps_are_resampled_in_blocks(regressor, sample_rows, timestamps, caption):
    X, y, _ = sample_rows(60, 1)
    result = evaluate_model(regressor, X, y, timestamps=timestamps)
    assert f"bootstrap over {caption}." in repr(result)
    assert bool(result.notes) == (result.resampling_unit == "row")


def test_single_group_has_no_interval(regressor, sample_rows):
    X, y, _ = sample_rows(60, 1)
    result = evaluate_model(regressor, X, y, groups=["a"] * 60)
    assert np.isnan(result.confidence_interval).all()
    assert result.notes == ["the test set has only one group, so there is no confidence interval"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "model.safetensors"}, "model must be a jaxnn MLPClassifier or MLPRegressor"),
        ({"y": [1.0] * 3}, r"y must have shape \(4,\); got \(3,\)"),
        ({"y": [1, 2, None, 4]}, "y must have no missing values; got one in row 2"),
        ({"y": np.ma.masked_equal([1, 2, 3, 4], 2)}, "missing values; got one in row 1"),
        ({"y": [1, 2, np.inf, 4]}, "finite"),
        ({"y": list("abcd")}, "numbers"),
        ({"groups": ["a", "b", None, "a"]}, "groups must have no missing values"),
        ({"timestamps": list("abcd")}, "timestamps must be"),
        ({"sample_weight": [1, -1, 1, 1]}, "weight"),
        ({"y_train": [1, 2]}, "X_train and y_train must be passed together"),
        ({"groups_train": [1, 2]}, "groups_train requires groups"),
    ],
)
def test_invalid_argument_is_named_in_the_error(regressor, sample_rows, arguments, message):
    X, y, _ = sample_rows(4, 1)
    with pytest.raises(ValueError, match=message):
        evaluate_model(**{"model": regressor, "X": X, "y": y} | arguments)


def test_unfitted_model_raises_not_fitted_error():
    with pytest.raises(NotFittedError):
        evaluate_model(jaxnn.MLPRegressor(), [[1.0]], [1.0])
