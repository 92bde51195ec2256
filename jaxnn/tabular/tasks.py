"""The prediction tasks. Each defines a loss, an encoding of `y`, a validation error and a decoding.

To add a task, add a subclass of `Task` and list it in `TASKS`. An "expectation" is a prediction
before decoding: a probability, or a number on the scale of the encoded targets.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy import special

from jaxnn.core.losses import LOSSES
from jaxnn.tabular import targets

EPSILON = 1e-6  # Added to a probability or a rate so that its logarithm is finite.
MAX_LOG_RATE = 60  # Keeps a Poisson rate within the range of float32.
MAX_MEDIAN_RESIDUAL = 5  # Encoded median targets are clipped to this for least-squares fits.
MAD_TO_STD = 1.5  # Converts a median absolute deviation to about a normal standard deviation.

# The functions from logits to expectations.
LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": np.asarray,
    "softmax": partial(special.softmax, axis=-1),
    "sigmoid": special.expit,
    "exp": lambda logits: np.exp(np.minimum(logits, MAX_LOG_RATE)),
}
INVERSE_LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": np.asarray,
    "softmax": lambda probabilities: np.log(probabilities + EPSILON),
    "sigmoid": lambda probabilities: special.logit(probabilities.clip(EPSILON, 1 - EPSILON)),
    "exp": lambda rates: np.log(rates + EPSILON),
}
_compute_median = partial(np.quantile, q=0.5, axis=0, method="inverted_cdf")


@dataclass(frozen=True, eq=False)
class Task:
    """Regression of the conditional mean. The other tasks override what differs from it.

    A prediction is `center + scale * expectation`. Both fields are shaped like one prediction.
    """

    center: np.ndarray
    scale: np.ndarray

    name, loss, link, is_regression = "squared_error", LOSSES["squared_error"], "identity", True

    @classmethod
    def fit(cls, y: np.ndarray, weights: np.ndarray) -> Self:
        center, used_rows = np.average(y, axis=0, weights=weights), y[weights > 0]
        # Dividing by the largest deviation keeps the squares finite.
        max_deviation = np.maximum(abs(used_rows - center).max(axis=0), 1e-300)
        std = ((used_rows - center) / max_deviation).std(axis=0) * max_deviation
        return cls(np.asarray(center), np.where(np.ptp(used_rows, axis=0) > 0, std, 0))

    @property
    def output_count(self) -> int:
        return self.scale.size

    @property
    def constant_prediction(self) -> float | np.ndarray:
        """The prediction for logits of zero. For regression, the training mean or median."""
        return self.decode(LINKS[self.link](np.zeros((1, self.output_count))))[0]

    @property
    def explained_outputs(self) -> np.ndarray:
        """The indices of the outputs that `explain` covers, shaped like `baseline_`."""
        return np.arange(self.output_count).reshape(self.scale.shape)

    def encode(self, y: np.ndarray) -> np.ndarray:
        """Return the targets in the form that the loss takes."""
        scale = np.where(self.scale > 0, self.scale, np.inf)
        return ((y - self.center) / scale).astype(np.float32).reshape(len(y), -1)

    def decode(self, expectations: np.ndarray) -> np.ndarray:
        return expectations.reshape(len(expectations), *self.scale.shape) * self.scale + self.center

    def to_matrix(self, encoded: np.ndarray) -> np.ndarray:
        """Return the encoded targets as a (rows, outputs) matrix for a least-squares fit."""
        return encoded

    def fit_constant_logits(self, encoded: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the logits of the best constant prediction, which initialize the output bias."""
        return INVERSE_LINKS[self.link](np.average(encoded, axis=0, weights=weights))

    def convert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return the expectations for a network's outputs, which include the link of its loss."""
        return outputs if self.loss.link else LINKS[self.link](outputs)

    def compute_errors(self, expectations: np.ndarray, encoded: np.ndarray) -> np.ndarray:
        """Return each row's validation error.

        For classification this is the Brier score. Unlike the log loss, it is not dominated by a
        few confident mistakes.
        """
        return ((expectations - self.to_matrix(encoded)) ** 2).sum(axis=1)


class MedianRegressionTask(Task):
    """Regression of the conditional median, which is robust to outliers in `y`."""

    name, loss = "absolute_error", LOSSES["absolute_error"]

    @classmethod
    def fit(cls, y: np.ndarray, weights: np.ndarray) -> Self:
        center = np.asarray(_compute_median(y, weights=weights))
        robust_std = MAD_TO_STD * _compute_median(abs(y - center), weights=weights)
        mean_deviation = np.average(abs(y - center), axis=0, weights=weights)
        return cls(center, np.where(robust_std > 0, robust_std, mean_deviation))

    def to_matrix(self, encoded: np.ndarray) -> np.ndarray:
        return encoded.clip(-MAX_MEDIAN_RESIDUAL, MAX_MEDIAN_RESIDUAL)

    def fit_constant_logits(self, encoded: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.asarray(_compute_median(encoded, weights=weights))

    def compute_errors(self, expectations: np.ndarray, encoded: np.ndarray) -> np.ndarray:
        return abs(expectations - encoded.astype(float)).sum(axis=1)


class PoissonRegressionTask(Task):
    """Regression of a nonnegative mean. The network outputs its logarithm."""

    name, loss, link = "poisson", LOSSES["poisson"], "exp"

    @classmethod
    def fit(cls, y: np.ndarray, weights: np.ndarray) -> Self:
        return cls(np.zeros(y.shape[1:]), np.asarray(np.average(y, axis=0, weights=weights)))

    def encode(self, y: np.ndarray) -> np.ndarray:
        if (y < 0).any():
            raise ValueError(
                f"loss='poisson' needs targets of zero or more; got {y.min():g} in row "
                f"{np.argwhere(y == y.min())[0, 0]}."
            )
        return super().encode(y)

    def compute_errors(self, expectations: np.ndarray, encoded: np.ndarray) -> np.ndarray:
        """Return half of each row's Poisson deviance."""
        return special.kl_div(encoded, expectations + EPSILON).sum(axis=1)


@dataclass(frozen=True, eq=False)
class ClassificationTask(Task):
    """Decoding mixes in the uniform distribution, because n rows cannot show odds over n to 1."""

    classes: np.ndarray
    smoothing: float  # The weight of the uniform distribution.
    dtype: str | None  # The dtype of a multilabel `y`.

    @classmethod
    def from_classes(cls, classes: np.ndarray, smoothing: float, dtype: str | None = None) -> Self:
        uniform = LINKS[cls.link](np.zeros(len(classes)))
        scale = np.full(len(classes), 1 - smoothing)
        return cls(smoothing * uniform, scale, classes, smoothing, dtype)


def _get_smoothing(weights: np.ndarray) -> float:
    """The uniform distribution counts as one row. Rows of weight zero do not count."""
    return 1 / (int(np.count_nonzero(weights)) + 1)


class MulticlassTask(ClassificationTask):
    """Classification with one class for each row."""

    name, loss, link, is_regression = "classes", LOSSES["cross_entropy"], "softmax", False

    @classmethod
    def fit(cls, y: np.ndarray, weights: np.ndarray) -> Self:
        return cls.from_classes(targets.find_classes(y), _get_smoothing(weights))

    @property
    def explained_outputs(self) -> np.ndarray:
        return np.array(1) if self.output_count == 2 else super().explained_outputs

    def encode(self, y: np.ndarray) -> np.ndarray:
        return targets.get_class_indices(y, self.classes)

    def decode(self, expectations: np.ndarray) -> np.ndarray:
        return super().decode(expectations / expectations.sum(axis=1, keepdims=True))

    def to_matrix(self, encoded: np.ndarray) -> np.ndarray:
        return (encoded[:, None] == np.arange(self.output_count)).astype(np.float32)

    def fit_constant_logits(self, encoded: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return INVERSE_LINKS[self.link](
            np.bincount(encoded, weights, self.output_count) / weights.sum()
        )


class MultilabelTask(ClassificationTask):
    """Classification with several binary labels for each row."""

    name, loss, link, is_regression = "labels", LOSSES["binary_cross_entropy"], "sigmoid", False

    @classmethod
    def fit(cls, y: np.ndarray, weights: np.ndarray) -> Self:
        return cls.from_classes(np.arange(y.shape[1]), _get_smoothing(weights), y.dtype.name)

    def encode(self, y: np.ndarray) -> np.ndarray:
        return y.astype(np.float32)


TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (Task, MedianRegressionTask, PoissonRegressionTask, MulticlassTask, MultilabelTask)
}
