"""Weighted classification and regression metrics. A metric that is undefined is NaN."""

from collections.abc import Sequence

import numpy as np
from sklearn import metrics

from jaxnn.evaluation.labels import UNSEEN_CLASS
from jaxnn.evaluation.predictions import Predictions

RARE_CLASS_RATIO = 0.3  # Relative to a uniform frequency, so 15% of the rows for two classes.
MIN_PROBABILITY = 1e-15  # Keeps the log loss finite.


def find_rare_classes(class_frequencies: np.ndarray, y_true: np.ndarray) -> list[int]:
    """Return the indices of the rare classes that occur in `y_true`."""
    rare_indices = np.flatnonzero(class_frequencies < RARE_CLASS_RATIO / len(class_frequencies))
    return np.intersect1d(rare_indices, y_true).tolist()


def compute_metrics(
    predictions: Predictions, rare_class_indices: Sequence[int], loss: str | None
) -> dict[str, float]:
    """Return the metrics of `predictions` in display order, with those of rare classes first."""
    if predictions.is_classification:
        rare_class_metrics = _compute_rare_class_metrics(predictions, rare_class_indices)
        return rare_class_metrics | _compute_classification_metrics(predictions)
    return _compute_regression_metrics(predictions, loss)


def _compute_rare_class_metrics(
    predictions: Predictions, class_indices: Sequence[int]
) -> dict[str, float]:
    """Return the macro averages over `class_indices`."""
    if not class_indices:
        return {}
    y_true, probabilities, weights, _ = predictions
    precision, recall, _, _ = metrics.precision_recall_fscore_support(
        y_true,
        probabilities.argmax(axis=1),
        labels=class_indices,
        average="macro",
        sample_weight=weights,
        zero_division=0,
    )
    return {
        "precision": precision,
        "recall": recall,
        "average_precision": metrics.average_precision_score(
            y_true[:, None] == class_indices, probabilities[:, class_indices], sample_weight=weights
        ),
    }


def _compute_classification_metrics(predictions: Predictions) -> dict[str, float]:
    """Rows of `UNSEEN_CLASS` count as errors, and are excluded from the log loss and ROC AUC."""
    y_true, probabilities, weights, _ = predictions
    y_pred = probabilities.argmax(axis=1)
    values = {
        "accuracy": metrics.accuracy_score(y_true, y_pred, sample_weight=weights),
        "balanced_accuracy": metrics.recall_score(
            y_true, y_pred, labels=np.unique(y_true), average="macro", sample_weight=weights
        ),
    }
    y_true, probabilities, weights, _ = predictions.select_rows(y_true != UNSEEN_CLASS)
    likelihoods = probabilities[np.arange(len(y_true)), y_true].clip(MIN_PROBABILITY)
    values["log_loss"] = (
        float(np.average(-np.log(likelihoods), weights=weights)) if len(y_true) else np.nan
    )
    if probabilities.shape[1] == 2:
        values["roc_auc"] = np.nan
        if len(np.unique(y_true)) == 2:
            scores = probabilities[:, 1]
            values["roc_auc"] = metrics.roc_auc_score(y_true, scores, sample_weight=weights)
    return values


def _compute_regression_metrics(predictions: Predictions, loss: str | None) -> dict[str, float]:
    y_true, y_pred, weights, _ = predictions
    values = {
        "rmse": metrics.root_mean_squared_error(y_true, y_pred, sample_weight=weights),
        "mae": metrics.mean_absolute_error(y_true, y_pred, sample_weight=weights),
        "r2": metrics.r2_score(y_true, y_pred, sample_weight=weights) if np.ptp(y_true) else np.nan,
    }
    if loss == "poisson":
        values["poisson_deviance"] = (
            metrics.mean_poisson_deviance(y_true, y_pred, sample_weight=weights)
            if y_true.min() >= 0 and y_pred.min() > 0
            else np.nan
        )
    return values
