"""The steps of a fit after its table is encoded: the trend, the members and the calibration."""

from dataclasses import replace

import numpy as np

from jaxnn.tabular import conformal
from jaxnn.tabular.encoding.fitting import fit_encoding
from jaxnn.tabular.encoding.training_data import EncodedTable
from jaxnn.tabular.ensemble import Ensemble
from jaxnn.tabular.inputs import TrainingTable
from jaxnn.tabular.linear.fitting import fit_blend_weight
from jaxnn.tabular.linear.trend import Trend, fit_trend
from jaxnn.tabular.splitting import Splitter
from jaxnn.tabular.training.hyperparameters import Hyperparameters
from jaxnn.tabular.training.members import MIN_FOLD_COUNT, select_validation_rows, train_members
from jaxnn.tabular.training.optimizer import MAX_WHITENED_INPUTS, compute_whitening
from jaxnn.training.runs import Run

# The first four arguments of `fit_calibration`.
type HoldoutPredictions = tuple[TrainingTable, np.ndarray, np.ndarray, np.ndarray | float]


def fit_ensemble(
    data: EncodedTable,
    validation: EncodedTable | None,
    targets: np.ndarray,
    hyperparameters: Hyperparameters,
    rng: np.random.Generator,
) -> tuple[Ensemble, list[Run]]:
    """Train the ensemble, and calibrate a regressor's intervals. `targets` is `y` unencoded."""
    ensemble, runs, predictions = _train_ensemble(data, validation, hyperparameters, rng)
    is_time_ordered = data.splitter.timestamps is not None
    if data.task.is_regression and (is_time_ordered or data.splitter.has_groups) and not validation:
        predictions = _predict_by_refitting(data, hyperparameters._replace(n_members=1), rng)
    if not predictions:
        return ensemble, runs
    bounds = conformal.infer_target_bounds(targets, is_time_ordered, bool(ensemble.trend))
    return replace(ensemble, calibration=conformal.fit_calibration(*predictions, bounds, rng)), runs


def _train_ensemble(
    data: EncodedTable,
    validation: EncodedTable | None,
    hyperparameters: Hyperparameters,
    rng: np.random.Generator,
) -> tuple[Ensemble, list[Run], HoldoutPredictions | None]:
    """Fit the trend, train the members on its residuals, and blend in the linear model."""
    encoding, row_count = data.encoding, len(data.y)
    whitening, trend = _fit_whitening_and_trend(data, rng)
    is_held_out = np.zeros((hyperparameters.n_members, row_count), bool)
    holdout, is_unseen = validation, np.array(True)
    if not (validation or hyperparameters.is_truth_table or row_count < MIN_FOLD_COUNT):
        is_held_out = select_validation_rows(data, hyperparameters.n_members, rng)
    if is_held_out.any():
        indices = rng.permutation(np.flatnonzero(is_held_out.any(axis=0)))[: data.sample_size]
        holdout, is_unseen = data.select_rows(indices), is_held_out[:, indices, None]
    if trend:
        data = _subtract_trend(data, trend)
        validation = validation and _subtract_trend(validation, trend)
    runs = train_members(data, validation, is_held_out, whitening, hyperparameters, rng)
    net = hyperparameters.build_network(encoding.features.input_size, data.task)
    ensemble = Ensemble(data.schema, encoding, data.task, net, [run.params for run in runs], trend)

    if holdout and encoding.linear_model:
        slots = holdout.get_slots()
        expectations = ensemble.predict_members(slots).mean(axis=0, where=is_unseen)
        linear_model = fit_blend_weight(encoding.linear_model, holdout, slots, expectations)
        ensemble = replace(ensemble, encoding=replace(encoding, linear_model=linear_model))
    if holdout and data.task.is_regression:
        return ensemble, runs, _predict_holdout(ensemble, holdout, is_unseen)
    return ensemble, runs, None


def _fit_whitening_and_trend(
    data: EncodedTable, rng: np.random.Generator
) -> tuple[np.ndarray | None, Trend | None]:
    indices = rng.choice(len(data.y), min(len(data.y), data.sample_size), replace=False)
    if data.encoding.features.input_size > MAX_WHITENED_INPUTS:
        return None, None
    sample = data.select_rows(np.sort(indices))
    inputs = sample.get_inputs()
    return compute_whitening(inputs), fit_trend(sample, inputs)


def _subtract_trend(data: EncodedTable, trend: Trend) -> EncodedTable:
    terms = data.map_slots(lambda slots: trend.compute_terms(data.encoding.features, slots).sum(0))
    return replace(data, y=data.y - terms)


def _predict_holdout(
    ensemble: Ensemble, holdout: EncodedTable, is_unseen: np.ndarray
) -> HoldoutPredictions:
    """Predict each row by the members that did not train on it, which `is_unseen` marks."""
    expectations = ensemble.predict_members(holdout.get_slots())
    # The members that trained on a row give an estimate of the variance between members.
    seen = np.ma.array(expectations, float, mask=np.broadcast_to(is_unseen, expectations.shape))
    variance_factors = 1 / seen.mask.sum(axis=0) - 1 / len(expectations)
    excess_variances = seen.var(axis=0, ddof=1).filled(0) * variance_factors
    means = expectations.mean(axis=0, dtype=float, where=is_unseen)
    return holdout, holdout.get_inputs(), means, excess_variances


def _predict_by_refitting(
    data: EncodedTable, hyperparameters: Hyperparameters, rng: np.random.Generator
) -> HoldoutPredictions | None:
    """Predict held-out groups or later periods by models that are fitted without those rows.

    The ensemble's own validation errors would be too small here. Its trend has seen the future,
    and early stopping on a few groups selects the parameters that happen to suit those groups.
    """
    splits = [pair for pair in data.splitter.get_calibration_splits(rng) if pair[0].sum() > 1]
    if not splits:
        return None
    test_indices, expectations = [], []
    for is_training, is_test in splits:
        subset = fit_encoding(data.select_rows(is_training), rng)
        ensemble, _, _ = _train_ensemble(subset, None, hyperparameters, rng)
        indices = rng.permutation(np.flatnonzero(is_test))[: data.sample_size // len(splits)]
        test_indices.append(indices)
        expectations.append(ensemble.predict_members(subset.encoding.pack(data.rows[indices]))[0])
    holdout = data.select_rows(np.concatenate(test_indices))
    if data.splitter.timestamps is None:
        return holdout, holdout.get_inputs(), np.concatenate(expectations), 0.0
    # Errors within one period are correlated. Inputs that drift would extrapolate the chance
    # differences between periods, so the error scale depends on the prediction alone.
    periods = Splitter(np.repeat(np.arange(len(splits)), list(map(len, test_indices))))
    return (
        replace(holdout, splitter=periods),
        0 * holdout.get_inputs(),
        np.concatenate(expectations),
        0.0,
    )
