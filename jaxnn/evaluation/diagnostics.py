"""Notes on data leakage, which makes metrics optimistic, and on a model that adds nothing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxnn.evaluation.bootstrap import bootstrap_mean
from jaxnn.evaluation.formatting import format_count
from jaxnn.evaluation.predictions import Predictions
from jaxnn.schema.names import format_list
from jaxnn.schema.schema import ParsedRows
from jaxnn.serialization.saving import Estimator
from jaxnn.tabular.duplicates import find_duplicate_rows
from jaxnn.tabular.matrices import to_dense
from jaxnn.tabular.targets import compute_class_weights

MIN_LEAKAGE_ROWS, MAX_LEAKAGE_ROWS, MAX_LEAKAGE_CELLS = 30, 10_000, 2**25
# A column leaks if sorting by it leaves under this fraction of the variation between targets.
MAX_VARIATION_RATIO = 0.03


class LabelledRows(NamedTuple):
    """Parsed rows, and a frame with their encoded `y` and, if known, their `groups` and `time`."""

    rows: ParsedRows
    columns: pd.DataFrame


def detect_overlap(model: Estimator, data: LabelledRows) -> Iterator[str]:
    """Yield notes on the groups and rows that the "training" and "test" parts of `data` share."""
    duplicate_ids = find_duplicate_rows(model.schema_, data.rows, data.columns["y"].to_numpy())
    columns = data.columns.assign(duplicate_id=duplicate_ids)
    training, test = columns.loc["training"], columns.loc["test"]
    if "groups" in test and (shared_groups := set(training["groups"]) & set(test["groups"])):
        yield (
            f"the test set shares {format_count(len(shared_groups), 'group')} with the training "
            "set, so the metrics are optimistic for new groups"
        )
    if duplicate_count := test["duplicate_id"].isin(training["duplicate_id"]).sum():
        yield (
            f"the test set duplicates {format_count(duplicate_count, 'row')} of the training "
            "set, so the metrics are optimistic"
        )


def detect_target_leakage(
    model: Estimator, data: LabelledRows, test: LabelledRows
) -> Iterator[str]:
    """Name the columns whose sort order puts rows of `data` with nearly equal targets together."""
    is_candidate = model.columns_["used"].to_numpy() & (len(data.rows) >= MIN_LEAKAGE_ROWS)
    if "time" in test.columns:
        # A time series is close to itself at consecutive times, so its time column is no leak.
        ordered_values = test.rows.values[np.argsort(test.columns["time"].to_numpy(), stable=True)]
        is_candidate &= (ordered_values[1:] < ordered_values[:-1]).sum(axis=0) > 0
    sample_size = min(MAX_LEAKAGE_ROWS, MAX_LEAKAGE_CELLS // len(is_candidate))
    sample_indices = np.random.default_rng(0).permutation(len(data.rows))[:sample_size]
    values, sample = to_dense(data.rows.values[sample_indices]), data.columns.iloc[sample_indices]
    is_regression = model.task_.is_regression
    y = (sample["y"].rank() if is_regression else sample["y"]).to_numpy()
    group_ids = pd.factorize(sample.get("groups", sample_indices))[0]

    def measure_variation(order: np.ndarray) -> float:
        """Neighbours from one group are skipped, since they are similar without any leakage."""
        steps = np.diff(y[order])[np.diff(group_ids[order]) != 0]
        return float(np.mean(steps**2 if is_regression else steps != 0)) if len(steps) else np.nan

    threshold = MAX_VARIATION_RATIO * measure_variation(np.arange(len(y)))
    leaking_names = [
        name
        for index, name in enumerate(model.columns_.index)
        if is_candidate[index]
        and measure_variation(np.argsort(values[:, index], stable=True)) < threshold
    ]
    if leaking_names:
        subject = "column" if len(leaking_names) == 1 else "each of the columns"
        yield (
            f"{subject} {format_list(leaking_names)} alone nearly determines the target; if it is "
            "not available at prediction time, that is target leakage, and it should be ignored"
        )


def describe_class_coverage(
    labels: list[str], unseen_labels: dict[str, int], y_true: np.ndarray
) -> Iterator[str]:
    """Yield notes on the classes that only the model, or only the test set, has."""
    if unseen_labels:
        yield (
            f"the model was not trained on {format_list(list(unseen_labels), 20)}, which counts as "
            f"an error in {format_count(sum(unseen_labels.values()), 'test row')}; its classes are "
            f"{format_list(labels)}"
        )
    if untested_labels := [labels[index] for index in np.setdiff1d(range(len(labels)), y_true)]:
        yield f"no test row has {format_list(untested_labels)}, so no metric covers it"


def compare_with_baseline(
    model: Estimator, predictions: Predictions, baseline: np.ndarray
) -> Iterator[str]:
    """Yield a note unless the model's loss is significantly lower than that of `baseline`."""
    if class_weight := getattr(model, "class_weight", None):
        # Class weights shift the model's probabilities, so the baseline is reweighted to match.
        class_weights = compute_class_weights(
            class_weight, model.classes_, model.classes_, baseline
        )
        if (weighted_total := baseline @ class_weights) > 0:
            baseline = baseline * class_weights / weighted_total
            row_weights = np.where(class_weights > 0, class_weights, 1)[predictions.y_true]
            predictions = predictions._replace(weights=predictions.weights * row_weights)
    losses = predictions.compute_row_losses(model)
    baseline_losses = predictions.replace_with_constant(baseline).compute_row_losses(model)
    means = np.average([losses, baseline_losses], axis=1, weights=predictions.weights)
    mean, baseline_mean = means.clip(np.finfo(float).tiny)
    # This gives the margin of the log of the losses' ratio, by the delta method. That of their
    # difference would grow with the variation of the baseline's loss, even for a perfect model.
    log_ratio = bootstrap_mean(baseline_losses / baseline_mean - losses / mean, predictions)
    if np.log(baseline_mean) - np.log(mean) <= np.nan_to_num(log_ratio.compute_margin()):
        yield (
            "the model is no better than the baseline at the 5% significance level, on "
            + format_count(len(baseline_losses), "test row")
        )
