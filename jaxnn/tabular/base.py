"""The base class of the two estimators: `fit`, `explain` and the fitted attributes."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import Tags, check_random_state

from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.core.validation import validate_weights
from jaxnn.schema.fitting import describe_columns
from jaxnn.schema.schema import ParsedRows, Schema
from jaxnn.tabular import decisions, inputs
from jaxnn.tabular.encoding.features import expand_features
from jaxnn.tabular.encoding.fitting import fit_encoding
from jaxnn.tabular.ensemble import Ensemble
from jaxnn.tabular.integrated_gradients import build_baseline_slots, compute_attributions
from jaxnn.tabular.splitting import Splitter
from jaxnn.tabular.targets import compute_class_weights
from jaxnn.tabular.tasks import Task
from jaxnn.tabular.training.distillation import distill_ensemble
from jaxnn.tabular.training.hyperparameters import resolve_hyperparameters
from jaxnn.tabular.training.pipeline import fit_ensemble

MAX_SILENT_CONVERGENCE_ERROR = 0.01  # In standard deviations of the target, or in probability.

# The parts of the docstring that both estimators share.
ARGUMENTS = """hidden_layer_sizes (int | Sequence[int] | None): The widths of the hidden layers.
        activation (str | Activation): The activation of the hidden layers.
        n_members (int | None): The number of networks that are trained and averaged.
        learning_rate_init (float | None): The peak learning rate of the schedule.
        batch_size (int | None): The number of rows in a step.
        max_iter (int | None): The number of epochs that the schedule is planned for.
        dropout (float | None): The dropout rate of each hidden layer.
        weight_decay (float | None): The decoupled weight decay, as in AdamW.
        quick (bool): Whether to trade some accuracy for a much shorter fit.
        distill (bool): Whether to replace the members by one network that imitates their mean.
            Fitting takes longer, and prediction is several times faster.
        n_jobs (int | None): The maximum number of threads. The default is one for each core.
        random_state (int | RandomState | None): An int makes the fit reproducible.
        verbose (bool | None): Whether to show a progress bar. By default, long fits show one in a
            terminal or a notebook."""
ATTRIBUTES = """fit_decisions_ (list): `(setting, value, reason)` for each automatic decision.
        costs_ (ndarray): Training costs, (members, validations), with NaN after early stopping.
        validation_costs_ (ndarray): The same costs on each member's validation rows.
        n_iter_ (int): The number of planned epochs. Members may have stopped earlier.
        n_features_in_ (int): The number of columns.
        feature_names_in_ (ndarray): The column names, if `X` had any."""


class BaseMLP(BaseEstimator, ABC):
    metadata_: dict[str, Any]  # JSON data that the command line stores with the model.

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    @abstractmethod
    def _validate_targets(self, y: object, row_count: int) -> tuple[np.ndarray, type[Task]]:
        """Return `y` as an array, and the task that predicts it."""

    def fit(
        self,
        X: object,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        timestamps: ArrayLike | None = None,
        X_val: object = None,
        y_val: ArrayLike | None = None,
    ) -> Self:
        """Train on a table.

        Args:
            X: (rows, columns): an array, a sparse matrix, a pandas or polars frame, or dicts.
            y: (rows,), or (rows, targets).
            sample_weight: (rows,). A row with weight zero is excluded.
            groups: (rows,). Rows with the same value, such as one patient's, are held out
                together, and intervals are calibrated for new groups.
            timestamps: (rows,): dates, years or other numbers. Whole periods are held out, and
                intervals are calibrated for the period after the last timestamp.
            X_val: Rows for early stopping and calibration. By default they are held out of `X`.
            y_val: The targets of `X_val`.

        Returns:
            The estimator itself.
        """
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be passed together; got only one of them.")
        arguments, cells = self.get_params(deep=False), inputs.to_table(X)
        targets, task_class = self._validate_targets(y, len(cells))
        sample_weights = validate_sample_weight(sample_weight, len(cells))
        get_class_weights = partial(
            compute_class_weights, arguments.get("class_weight"), y=targets, weights=sample_weights
        )
        weights = validate_sample_weight(sample_weights * get_class_weights(targets), len(cells))
        task = task_class.fit(targets, weights)
        table = inputs.build_training_table(cells, task, targets, weights, groups, timestamps)
        hyperparameters = resolve_hyperparameters(arguments, table)
        rng = np.random.default_rng(
            check_random_state(arguments["random_state"]).randint(2**31 - 1)
        )
        data, validation = fit_encoding(table, rng), None
        inputs.emit_column_warning(decisions.get_fit_notes(data))

        if X_val is not None:
            rows = inputs.read_rows(X_val, data.schema, type(self).__name__)
            inputs.emit_column_warning(rows.notes)
            labels, _ = self._validate_targets(_align_columns(y_val, y), len(rows))
            if np.size(labels[0]) != np.size(targets[0]):
                raise ValueError(
                    f"y_val must have the columns of y, {targets.shape}; got {labels.shape}."
                )
            validation = replace(
                data,
                rows=rows,
                y=task.encode(labels),
                weights=get_class_weights(labels).astype(np.float32),
                splitter=Splitter(np.arange(len(rows))),
                extra_slots=data.encoding.pack(rows)[:, len(data.encoding.numeric.columns) :],
            )

        used_targets = targets if weights.all() else targets[weights > 0]
        ensemble, runs = fit_ensemble(data, validation, used_targets, hyperparameters, rng)
        if arguments["distill"]:
            ensemble = distill_ensemble(ensemble, data, hyperparameters, rng)
        # The frames pad the curves with NaN after a member has stopped.
        return self._set_fitted_state(
            ensemble,
            costs_=pd.DataFrame(pd.Series(run.costs) for run in runs).to_numpy(float),
            validation_costs_=pd.DataFrame(
                pd.Series(run.validation_costs) for run in runs
            ).to_numpy(float),
            n_iter_=hyperparameters.get_epoch_count(len(table.y)),
            fit_decisions_=decisions.describe_fit(
                table, arguments, hyperparameters, ensemble, has_validation_rows=X_val is not None
            ),
        )

    def _set_fitted_state(self, ensemble: Ensemble, **attributes: object) -> Self:
        """Set all fitted attributes at once, so that a failed fit keeps the previous ones."""
        for name in ("feature_names_in_", "metadata_"):
            self.__dict__.pop(name, None)
        self.__dict__.update(
            attributes, ensemble_=ensemble, n_features_in_=len(ensemble.schema.columns)
        )
        if ensemble.schema.names is not None:
            self.feature_names_in_ = np.array(ensemble.schema.names, object)
        return self

    @cached_property
    def ensemble_(self) -> Ensemble:
        """The fitted state. This runs only until `fit` sets the attribute of the same name."""
        raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    @property
    def schema_(self) -> Schema:
        """The name, type and training statistics of each column."""
        return self.ensemble_.schema

    @property
    def task_(self) -> Task:
        """The task, with its `name`, `is_regression`, `output_count` and `constant_prediction`."""
        return self.ensemble_.task

    @property
    def network_(self) -> Network:
        """The architecture that all members share."""
        return self.ensemble_.net

    @property
    def params_(self) -> list[Params]:
        """Each member's list of `(W, b)`. A distilled model has one member."""
        return self.ensemble_.members

    @property
    def columns_(self) -> pd.DataFrame:
        """Each column's inferred type, whether it is used, and its values in training."""
        return describe_columns(self.schema_)

    @property
    def baseline_(self) -> np.ndarray:
        """The baseline of `explain`: the prediction for medians and the most frequent levels."""
        expectations = self.ensemble_.predict_members(build_baseline_slots(self.ensemble_.encoding))
        baseline = self.task_.decode(expectations.mean(axis=0, dtype=float))
        return baseline.ravel()[self.task_.explained_outputs]

    def parse_rows(self, X: object) -> ParsedRows:
        """Parse a table once, for several calls of the prediction methods.

        Args:
            X: Rows with the columns of training.

        Returns:
            Rows that those methods accept in place of `X`, without warning about them.
        """
        return inputs.read_rows(X, self.schema_, type(self).__name__)

    def _parse_and_warn(self, X: object) -> ParsedRows:
        if isinstance(X, ParsedRows):
            return X
        rows, detector = self.parse_rows(X), self.ensemble_.drift_detector
        drift_notes = detector.get_notes(detector.count_anomalies(rows), len(rows))
        inputs.emit_column_warning([*rows.notes, *drift_notes])
        return rows

    def _predict_mean(self, X: object) -> np.ndarray:
        def average_members(_: np.ndarray, expectations: np.ndarray) -> np.ndarray:
            return self.task_.decode(expectations.mean(axis=0, dtype=float))

        return self.ensemble_.reduce_members(self._parse_and_warn(X), average_members, self.n_jobs)

    def encode(self, X: object) -> np.ndarray:
        """Encode a table as the inputs of `network_`.

        Args:
            X: Rows with the columns of training.

        Returns:
            An array shaped (rows, `network_.inputs`).
        """
        encoding = self.ensemble_.encoding
        return expand_features(encoding.features, encoding.pack(self._parse_and_warn(X)))

    def explain(
        self, X: object, return_convergence_error: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Attribute each prediction to the columns, by integrated gradients.

        `baseline_` plus a row's attributions equals its prediction, up to the convergence error
        of the numerical integration. An error above 1% of the target's standard deviation, or
        above 0.01 in a probability, emits a `ConvergenceWarning`.

        Args:
            X: Rows with the columns of training.
            return_convergence_error: Whether to also return `baseline_` plus the attributions,
                minus the prediction.

        Returns:
            (rows, columns) for one target, or for the probability of the second of two classes.
            Otherwise (rows, columns, outputs), with an output for each target, class or label.
            The convergence error has the same shape without the axis of columns.
        """
        outputs, rows = self.task_.explained_outputs, self._parse_and_warn(X)
        attributions, errors = compute_attributions(
            self.ensemble_, rows, outputs.ravel(), self.n_jobs
        )
        is_inaccurate = (abs(errors) > MAX_SILENT_CONVERGENCE_ERROR).any(axis=1)
        if is_inaccurate.any() and not return_convergence_error:
            warnings.warn(
                f"The attributions of {is_inaccurate.sum()} of {len(errors)} rows did not "
                "converge. Pass return_convergence_error=True to get each row's error.",
                ConvergenceWarning,
                stacklevel=2,
            )
        for array in attributions, errors:
            array *= self.task_.scale.ravel()[outputs]
        attributions, errors = (
            a.reshape(a.shape[:-1] + outputs.shape) for a in (attributions, errors)
        )
        return (attributions, errors) if return_convergence_error else attributions


def validate_sample_weight(weights: ArrayLike | None, row_count: int) -> np.ndarray:
    validated = validate_weights(weights, row_count, np.dtype(float))
    return np.broadcast_to(1.0, row_count) if validated is None else np.asarray(validated)


def _align_columns(y_val: Any, y: Any) -> object:
    """Return `y_val` with its columns in the order of `y`, if both are frames of those columns."""
    frame, reference = (nw.from_native(value, pass_through=True) for value in (y_val, y))
    are_frames = isinstance(frame, nw.DataFrame) and isinstance(reference, nw.DataFrame)
    if are_frames and set(frame.columns) == set(reference.columns):
        return frame[:, list(map(frame.columns.index, reference.columns))].to_native()
    return y_val
