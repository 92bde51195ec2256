"""What `fit` tells its caller: the record of its automatic decisions, and its warnings."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from jaxnn.schema.fitting import get_unused_column_notes
from jaxnn.schema.names import format_list
from jaxnn.schema.schema import Schema
from jaxnn.tabular.duplicates import find_identifier_columns
from jaxnn.tabular.ensemble import Ensemble
from jaxnn.tabular.inputs import TrainingTable
from jaxnn.tabular.matrices import iterate_columns
from jaxnn.tabular.training.hyperparameters import Hyperparameters
from jaxnn.tabular.training.members import MIN_FOLD_COUNT

MAX_LISTED_COLUMNS = 100
DEFAULTED_SETTINGS = (
    "hidden_layer_sizes", "n_members", "learning_rate_init", "batch_size", "dropout",
    "weight_decay", "input_dropout", "max_iter",
)  # fmt: skip
REASONS = {
    "batch_size": "batch_size is far above the number of rows",
    "duplicate_rows": "these rows repeat an earlier row, and are held out together with it",
    "unused_columns": "columns_ gives each reason",
    "identifier_columns": "used as numbers, but ignored in finding duplicates",
    "free_text_columns": "their words beat a constant in cross-validation",
    "trend_columns": "their effect is linear, so it is extrapolated",
    "linear_model_weight": "the table is wide or has free text, and this weight has the least "
    "held-out error",
    "interval_bounds": "the training targets keep to this range",
}


class FitDecision(NamedTuple):
    """One automatic decision. `value` is a number, a string, None, or a sequence of those."""

    setting: str
    value: object
    reason: str


def describe_fit(
    table: TrainingTable,
    arguments: Mapping[str, object],
    hyperparameters: Hyperparameters,
    ensemble: Ensemble,
    has_validation_rows: bool,
) -> list[FitDecision]:
    """Return the hyperparameters that `arguments` did not set, and then the other decisions."""
    schema, encoding, calibration = ensemble.schema, ensemble.encoding, ensemble.calibration
    values = hyperparameters._asdict() | {"max_iter": hyperparameters.get_epoch_count(len(table.y))}
    subject = "a truth table" if hyperparameters.is_truth_table else f"{len(table.y):,} rows"
    reason = f"the default for {subject}" + (" with quick=True" if arguments["quick"] else "")
    column_sets: dict[str, Sequence[int] | np.ndarray] = {
        "unused_columns": np.flatnonzero(~schema.statistics.is_used),
        "identifier_columns": find_identifier_columns(table.schema, table.rows),
        "free_text_columns": schema.text_feature_indices,
        "trend_columns": encoding.slot_columns[ensemble.trend.slots] if ensemble.trend else [],
    }
    decisions = [
        FitDecision(name, values[name], reason)
        for name in DEFAULTED_SETTINGS
        if arguments.get(name) is None
    ]
    if not has_validation_rows:
        decisions.append(_describe_validation(table, hyperparameters.is_truth_table))

    taken: dict[str, object] = {}
    if arguments["batch_size"] not in (None, hyperparameters.batch_size):
        taken["batch_size"] = hyperparameters.batch_size
    if table.splitter.duplicate_count:
        taken["duplicate_rows"] = table.splitter.duplicate_count
    taken |= {name: _get_column_names(schema, i) for name, i in column_sets.items() if len(i)}
    if encoding.linear_model:
        taken["linear_model_weight"] = round(float(encoding.linear_model.blend_weight), 2)
    if calibration and np.isfinite(calibration.target_bounds).any():
        taken["interval_bounds"] = np.ma.masked_invalid(
            calibration.target_bounds.squeeze()
        ).tolist()
    return decisions + [FitDecision(name, value, REASONS[name]) for name, value in taken.items()]


def _describe_validation(table: TrainingTable, is_truth_table: bool) -> FitDecision:
    cases = [
        (is_truth_table, None, "each target follows exactly from neighboring rows, as in parity"),
        (len(table.y) < MIN_FOLD_COUNT, None, f"there are fewer than {MIN_FOLD_COUNT} rows"),
        (
            table.splitter.has_groups,
            "groups",
            "groups was passed, so members stop early on whole groups",
        ),
        (
            table.splitter.timestamps is not None,
            "periods",
            "timestamps was passed, so members stop early on whole periods",
        ),
        (True, "random", "neither groups nor timestamps was passed"),
    ]
    return next(
        FitDecision("validation", value, reason) for applies, value, reason in cases if applies
    )


def get_fit_notes(table: TrainingTable) -> list[str]:
    """Return the notes for the `ColumnWarning` of `fit`."""
    schema, rows, times = table.schema, table.rows, table.splitter.timestamps
    identifiers = np.array(find_identifier_columns(schema, rows), int)
    identifier_notes = [
        f"column {_get_column_names(schema, [index])[0]!r} has a different integer in every row, "
        "like an identifier, and is used as a number. Remove it unless its order is meaningful"
        for index, cells in iterate_columns(rows.values, identifiers)
        # The column may be the timestamps. Only a duplicate row then has another rank.
        if times is None or np.sum(stats.rankdata(cells) != times) > table.splitter.duplicate_count
    ]
    labels = pd.Series(
        [c for c in getattr(table.task, "classes", ()) if isinstance(c, str)], dtype=object
    )
    label_notes = [
        f"the labels {format_list(list(map(str, spellings)))} differ only in case or whitespace, "
        "and are separate classes. Use one spelling if they mean the same"
        for _, spellings in labels.groupby(labels.str.strip().str.casefold())
        if len(spellings) > 1
    ]
    return [*rows.notes, *get_unused_column_notes(schema), *identifier_notes, *label_notes]


def _get_column_names(schema: Schema, indices: Sequence[int] | np.ndarray) -> list[str | int]:
    """Return the names of the first columns in `indices`, or their indices if they are unnamed."""
    return [schema.names[i] if schema.names else int(i) for i in indices[:MAX_LISTED_COLUMNS]]
