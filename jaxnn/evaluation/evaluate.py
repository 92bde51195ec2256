"""`evaluate_model`: validate a test set, and compute its metrics, interval and diagnostics."""

from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxnn.core.validation import validate_weights
from jaxnn.evaluation import diagnostics
from jaxnn.evaluation.bootstrap import compute_confidence_interval
from jaxnn.evaluation.diagnostics import LabelledRows
from jaxnn.evaluation.formatting import format_count
from jaxnn.evaluation.labels import (
    UNSEEN_CLASS,
    compute_class_frequencies,
    get_class_labels,
    get_fit_metadata,
    match_class_indices,
)
from jaxnn.evaluation.metrics import compute_metrics, find_rare_classes
from jaxnn.evaluation.predictions import Predictions, has_multiple_targets, predict_outputs
from jaxnn.evaluation.result import Evaluation
from jaxnn.schema.parsing import format_cell
from jaxnn.schema.schema import ParsedRows, concatenate_rows
from jaxnn.serialization.saving import Estimator, is_estimator
from jaxnn.tabular.splitting import SplitError, rank_timestamps
from jaxnn.tabular.targets import convert_to_floats

MIN_TIME_BLOCKS, MAX_TIME_BLOCKS = 5, 20


def evaluate_model(
    model: Estimator,
    X: object,
    y: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    timestamps: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    X_train: object = None,
    y_train: ArrayLike | None = None,
    groups_train: ArrayLike | None = None,
) -> Evaluation:
    """Evaluate a fitted estimator on a test set, beside a constant baseline.

    Args:
        model: A fitted `MLPClassifier` or `MLPRegressor` with one target.
        X: The test rows, in any form that `predict` accepts.
        y: Their targets, shaped (rows,). A label that the model lacks counts as an error.
        groups: A value for each row, such as a patient id. The bootstrap resamples whole groups.
        timestamps: A time for each row, as for `fit`. Without `groups`, the bootstrap resamples
            blocks of consecutive times.
        sample_weight: The weight of each row in the metrics. Rows of weight zero are left out.
        X_train: The training rows, to detect test rows that duplicate them.
        y_train: Their targets. It is required with `X_train`.
        groups_train: Their groups, to detect groups that are in both sets.

    Returns:
        The metrics with a 95% confidence interval, the baseline's metrics and diagnostic notes.

    >>> X = np.arange(100.0)[:, None]
    >>> model = jaxnn.MLPRegressor(quick=True, random_state=0).fit(X[::2], 3 * X[::2, 0])
    >>> result = jaxnn.evaluate_model(model, X[1::2], 3 * X[1::2, 0], groups=np.arange(50) % 10)
    >>> result.confidence_interval[1] < result.baseline["rmse"]
    True
    """
    if not is_estimator(model):
        raise ValueError(
            f"model must be a jaxnn MLPClassifier or MLPRegressor; got {type(model).__name__}."
        )
    if has_multiple_targets(model):
        raise ValueError(f"model must predict one target; got {model.task_.output_count}.")
    if (X_train is None) != (y_train is None):
        raise ValueError("X_train and y_train must be passed together; got only one of them.")
    if groups_train is not None and (X_train is None or groups is None):
        raise ValueError("groups_train requires groups, X_train and y_train.")

    rows, columns = _parse_labelled_rows(model, X, y, groups, "")
    weights = np.ones(len(rows)) if sample_weight is None else sample_weight
    columns["weight"] = np.asarray(validate_weights(weights, len(rows), np.dtype(float)))
    if timestamps is not None:
        columns["time"] = 0
        with suppress(SplitError):  # A single period cannot be split, but it is a valid test set.
            columns["time"] = np.nan_to_num(rank_timestamps(timestamps, len(rows)))
    kept_indices = np.flatnonzero(columns["weight"])
    test = known_rows = LabelledRows(rows[kept_indices], columns.iloc[kept_indices])
    y_true, weights = test.columns["y"].to_numpy(), test.columns["weight"].to_numpy()
    y_pred = predict_outputs(model, X)[kept_indices]  # Passing X itself keeps its ColumnWarnings.
    group_ids, resampling_unit, notes = _choose_resampling_units(test.columns)
    predictions = Predictions(y_true, y_pred, weights, group_ids)

    labels, loss = get_class_labels(model), getattr(model, "loss", None)
    baseline, rare_indices, unseen_labels = _get_baseline(model, predictions), [], {}
    if labels:
        rare_indices = find_rare_classes(baseline, y_true)
        unseen_values = test.columns["label"][y_true == UNSEEN_CLASS]
        unseen_labels = unseen_values.map(format_cell).value_counts().to_dict()
        notes += diagnostics.describe_class_coverage(labels, unseen_labels, y_true)
    if y_train is not None:
        training = _parse_labelled_rows(model, X_train, y_train, groups_train, "_train")
        known_rows = LabelledRows(
            concatenate_rows([training.rows, test.rows]),
            pd.concat({"training": training.columns, "test": test.columns}, join="inner"),
        )
        notes += diagnostics.detect_overlap(model, known_rows)
    notes += diagnostics.detect_target_leakage(model, known_rows, test)
    notes += diagnostics.compare_with_baseline(model, predictions, baseline)
    return Evaluation(
        model=model,
        metrics=compute_metrics(predictions, rare_indices, loss),
        baseline=compute_metrics(predictions.replace_with_constant(baseline), rare_indices, loss),
        confidence_interval=compute_confidence_interval(predictions),
        row_count=len(kept_indices),
        resampling_unit=resampling_unit,
        classes=labels,
        rare_classes=[labels[index] for index in rare_indices],
        unseen_labels=unseen_labels,
        notes=notes,
        _rows=test.rows,
        _predictions=predictions,
    )


def _validate_column(values: ArrayLike, name: str, row_count: int) -> np.ndarray:
    """Return `values` as an array with one non-missing value for each row."""
    # np.asarray would convert every item of a list to a string if one of them is a string.
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if array.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"{name} must have shape ({row_count},); got {array.shape}.")
    if (is_missing := pd.isna(array).ravel() | np.ravel(np.ma.getmask(values))).any():
        raise ValueError(
            f"{name} must have no missing values; got one in row {is_missing.argmax()}."
        )
    return array.ravel()


def _parse_labelled_rows(
    model: Estimator, X: object, y: ArrayLike, groups: ArrayLike | None, name_suffix: str
) -> LabelledRows:
    """`name_suffix` completes the argument names in error messages."""
    rows, labels = X if isinstance(X, ParsedRows) else model.parse_rows(X), get_class_labels(model)
    targets = _validate_column(y, f"y{name_suffix}", len(rows))
    encoded = match_class_indices(targets, labels) if labels else convert_to_floats(targets)
    columns = pd.DataFrame({"label": targets, "y": encoded})
    if groups is not None:
        columns["groups"] = _validate_column(groups, f"groups{name_suffix}", len(rows))
    return LabelledRows(rows, columns)


def _choose_resampling_units(columns: pd.DataFrame) -> tuple[np.ndarray, str, list[str]]:
    """Return the id of each row's resampling unit, the name of that unit, and any note on it."""
    if "groups" in columns:
        group_ids = pd.factorize(columns["groups"])[0]
        note = "the test set has only one group, so there is no confidence interval"
        return group_ids, "group", [] if group_ids.any() else [note]
    if "time" not in columns:
        return np.arange(len(columns)), "row", []
    time_indices, times = pd.factorize(columns["time"], sort=True)
    if len(times) >= MIN_TIME_BLOCKS:
        return time_indices * min(len(times), MAX_TIME_BLOCKS) // len(times), "time block", []
    note = (
        f"the test set spans only {format_count(len(times), 'timestamp')}, so the confidence "
        "interval does not include the variation between periods"
    )
    return np.arange(len(columns)), "row", [note]


def _get_baseline(model: Estimator, predictions: Predictions) -> np.ndarray:
    """Return the training mean or median, or class frequencies, which only `jaxnn fit` stores."""
    if not predictions.is_classification:
        return np.ravel(model.task_.constant_prediction)
    y_true, probabilities, weights, _ = predictions
    test_frequencies = compute_class_frequencies(y_true, weights, probabilities.shape[1])
    return np.array(get_fit_metadata(model).get("baseline", test_frequencies))
