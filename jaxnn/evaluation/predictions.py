"""A model's predictions for test rows, with the targets, weights and groups of those rows."""

from typing import NamedTuple

import numpy as np

from jaxnn.serialization.saving import Estimator


class Predictions(NamedTuple):
    """Arrays with one entry for each test row."""

    y_true: np.ndarray  # Numbers, or class indices, which may be UNSEEN_CLASS.
    y_pred: np.ndarray  # Numbers, or probabilities shaped (rows, classes).
    weights: np.ndarray  # All are positive.
    group_ids: np.ndarray  # The bootstrap resamples rows with the same id together.

    @property
    def is_classification(self) -> bool:
        return self.y_pred.ndim > 1

    def select_rows(self, row_indices: np.ndarray) -> Predictions:
        return Predictions(*(array[row_indices] for array in self))

    def replace_with_constant(self, constant: np.ndarray) -> Predictions:
        return self._replace(y_pred=np.broadcast_to(constant, self.y_pred.shape))

    def compute_row_losses(self, model: Estimator) -> np.ndarray:
        """Return each row's Brier score, or its absolute or squared error by `model.loss`."""
        if self.is_classification:
            one_hot_targets = self.y_true[:, None] == np.arange(self.y_pred.shape[1])
            return np.square(self.y_pred - one_hot_targets).sum(axis=1)
        residuals = self.y_pred - self.y_true
        return abs(residuals) if model.loss == "absolute_error" else residuals**2


def predict_outputs(model: Estimator, X: object) -> np.ndarray:
    """Return a classifier's probabilities, or a regressor's predictions flattened to one axis."""
    return np.ravel(model.predict(X)) if model.task_.is_regression else model.predict_proba(X)


def has_multiple_targets(model: Estimator) -> bool:
    """Return whether `model` is a multi-output regressor or a multilabel classifier."""
    task = model.task_
    return task.output_count > 1 if task.is_regression else task.name == "labels"
