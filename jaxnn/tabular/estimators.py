"""`MLPClassifier` and `MLPRegressor`: ensembles of small networks for unprocessed tables."""

from collections.abc import Sequence
from numbers import Real
from typing import Literal, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags

from jaxnn.core.activations import Activation
from jaxnn.tabular import targets
from jaxnn.tabular.base import ARGUMENTS, ATTRIBUTES, BaseMLP, validate_sample_weight
from jaxnn.tabular.encoding.features import expand_features
from jaxnn.tabular.tasks import TASKS, ClassificationTask, MulticlassTask, MultilabelTask, Task


class MLPClassifier(ClassifierMixin, BaseMLP):
    __doc__ = f"""Binary, multiclass or multilabel classification of a table's rows.

    An argument that is None gets a default that depends on the size of the table.

    Args:
        class_weight (str | dict | None): "balanced", or a dict from label to weight.
        {ARGUMENTS}

    Attributes:
        {ATTRIBUTES}

    >>> X = {{"size": [1, 2, 3, 7, 8, 9] * 5, "colour": ["red", "blue"] * 15}}
    >>> model = jaxnn.MLPClassifier(random_state=0).fit(X, (["small"] * 3 + ["large"] * 3) * 5)
    >>> print(model.predict({{"size": 8, "colour": "red"}}))
    ['large']
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] | None = None,
        activation: str | Activation = "gelu",
        *,
        n_members: int | None = None,
        learning_rate_init: float | None = None,
        batch_size: int | None = None,
        max_iter: int | None = None,
        dropout: float | None = None,
        weight_decay: float | None = None,
        class_weight: targets.ClassWeight = None,
        quick: bool = False,
        distill: bool = False,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool | None = None,
    ) -> None:
        # scikit-learn reads the parameters from the signature, so each estimator must list them.
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _validate_targets(self, y: object, row_count: int) -> tuple[np.ndarray, type[Task]]:
        labels = targets.convert_to_labels(targets.validate_targets(y, row_count))
        return labels, MulticlassTask if labels.ndim == 1 else MultilabelTask

    @property
    def classes_(self) -> np.ndarray:
        """The sorted class labels, or the column indices of a multilabel `y`."""
        return cast(ClassificationTask, self.task_).classes

    def predict_proba(self, X: object) -> np.ndarray:
        """Predict the probability of each class, as the mean over the members.

        Args:
            X: Rows with the columns of training.

        Returns:
            An array shaped (rows, classes), in the order of `classes_`.
        """
        return self._predict_mean(X)

    def predict_log_proba(self, X: object) -> np.ndarray:
        """Return the logarithm of `predict_proba(X)`."""
        return np.log(self.predict_proba(X))

    def predict(self, X: object) -> np.ndarray:
        """Predict the most probable class of each row.

        Args:
            X: Rows with the columns of training.

        Returns:
            An array shaped (rows,), or zeros and ones shaped (rows, labels) for a multilabel `y`.
        """
        probabilities, task = self.predict_proba(X), cast(ClassificationTask, self.task_)
        return (
            (probabilities > 0.5).astype(task.dtype)
            if task.dtype
            else task.classes[probabilities.argmax(1)]
        )

    def score(self, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy. A multilabel row is correct only if all of its labels are."""
        predicted = self.predict(X)
        labels, _ = self._validate_targets(y, len(predicted))
        if labels.shape != predicted.shape:
            raise ValueError(f"y must be shaped {predicted.shape}; got {labels.shape}.")
        is_correct = (predicted == labels).reshape(len(labels), -1).all(axis=1)
        weights = validate_sample_weight(sample_weight, len(labels))
        return float(np.average(is_correct, weights=weights))


class MLPRegressor(RegressorMixin, BaseMLP):
    __doc__ = f"""Regression of one or several targets on a table's rows.

    An argument that is None gets a default that depends on the size of the table.

    Args:
        loss (str): "squared_error" predicts the mean, and "absolute_error" the median. "poisson"
            predicts the mean of counts or amounts, which is never negative.
        {ARGUMENTS}

    Attributes:
        {ATTRIBUTES}

    >>> X = np.arange(100.0)[:, None]
    >>> model = jaxnn.MLPRegressor(random_state=0).fit(X, 3 * X[:, 0])
    >>> print(model.predict([[120]]).round(-1))
    [360.]
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] | None = None,
        activation: str | Activation = "gelu",
        *,
        loss: Literal["squared_error", "absolute_error", "poisson"] = "squared_error",
        n_members: int | None = None,
        learning_rate_init: float | None = None,
        batch_size: int | None = None,
        max_iter: int | None = None,
        dropout: float | None = None,
        weight_decay: float | None = None,
        quick: bool = False,
        distill: bool = False,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool | None = None,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def _validate_targets(self, y: object, row_count: int) -> tuple[np.ndarray, type[Task]]:
        losses = [name for name, task_class in TASKS.items() if task_class.is_regression]
        if self.loss not in losses:
            raise ValueError(f"loss must be one of {losses}; got {self.loss!r}.")
        return targets.convert_to_floats(targets.validate_targets(y, row_count)), TASKS[self.loss]

    def predict(
        self, X: object, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Predict the targets, as the mean over the members.

        Args:
            X: Rows with the columns of training.
            return_std: Whether to also return the standard deviation over the members. It shows
                where they disagree, but unlike `predict_interval` it excludes the noise in `y`.

        Returns:
            An array shaped like `y`, or a pair of such arrays.
        """
        if not return_std:
            return self._predict_mean(X)
        if len(self.params_) == 1:
            raise ValueError(
                "return_std=True needs several members, and n_members=1 or distill=True keeps one "
                "network. Use predict_interval."
            )

        def compute_moments(_: np.ndarray, expectations: np.ndarray) -> np.ndarray:
            mean = self.task_.decode(expectations.mean(axis=0, dtype=float))
            std = expectations.std(axis=0, dtype=float).reshape(mean.shape) * self.task_.scale
            return np.stack([mean, std], axis=1)

        moments = self.ensemble_.reduce_members(
            self._parse_and_warn(X), compute_moments, self.n_jobs
        )
        return moments[:, 0], moments[:, 1]

    def predict_interval(self, X: object, coverage: float = 0.9) -> np.ndarray:
        """Predict a conformal interval for each row's target, wider where errors are larger.

        The intervals are calibrated for rows like those of training. If `fit` was given `groups`
        or `timestamps`, they are calibrated for new groups or for the next period.

        Args:
            X: Rows with the columns of training.
            coverage: The fraction of rows whose target should lie in its interval.

        Returns:
            Lower and upper bounds, shaped (rows, 2), or (rows, targets, 2) for several targets.
        """
        ensemble, task = self.ensemble_, self.task_
        if not (isinstance(coverage, Real) and 0 < coverage < 1):
            raise ValueError(f"coverage must be above 0 and below 1; got {coverage!r}.")
        if (calibration := ensemble.calibration) is None:
            raise ValueError(
                "predict_interval needs held-out rows, and this model has none. Its table was a "
                "truth table or too small to split, or its file has format version 1."
            )
        quantile = calibration.get_quantile(coverage)
        lower, upper = calibration.target_bounds.T.reshape(2, *task.scale.shape, 1)

        def compute_bounds(slots: np.ndarray, expectations: np.ndarray) -> np.ndarray:
            mean = expectations.mean(axis=0, dtype=float)
            inputs = expand_features(ensemble.encoding.features, slots)
            half_width = quantile * calibration.compute_scales(inputs, mean)
            bounds = task.decode(mean - half_width), task.decode(mean + half_width)
            return np.stack(bounds, axis=-1).clip(lower, upper)

        return ensemble.reduce_members(self._parse_and_warn(X), compute_bounds, self.n_jobs)
