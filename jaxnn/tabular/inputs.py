"""Conversion of `X` by scikit-learn's conventions, and warnings about its columns."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import sklearn
from numpy.typing import ArrayLike
from sklearn.utils import check_array

import jaxnn
from jaxnn.schema.errors import ColumnWarning
from jaxnn.schema.fitting import fit_schema
from jaxnn.schema.schema import ParsedRows, Schema
from jaxnn.schema.table import Table, to_named_table
from jaxnn.tabular.splitting import Splitter, build_splitter, encode_groups, rank_timestamps
from jaxnn.tabular.tasks import Task

# Warnings point at the first stack frame outside these directories, which is the user's code.
LIBRARY_PREFIXES = tuple(
    os.path.dirname(path) + os.sep for path in (jaxnn.__file__, sklearn.__file__)
)


@dataclass(frozen=True, eq=False)
class TrainingTable:
    """Parsed rows, with their encoded targets and sample weights."""

    schema: Schema
    task: Task
    rows: ParsedRows
    y: np.ndarray
    weights: np.ndarray  # These have a mean of one.
    splitter: Splitter

    def select_rows(self, indices: np.ndarray) -> Self:
        return replace(
            self,
            rows=self.rows[indices],
            y=self.y[indices],
            weights=self.weights[indices] / self.weights[indices].mean(),
            splitter=self.splitter.select_rows(indices),
        )


def build_training_table(
    cells: Table,
    task: Task,
    targets: np.ndarray,
    weights: np.ndarray,
    groups: ArrayLike | None,
    timestamps: ArrayLike | None,
) -> TrainingTable:
    """Infer the column types, and parse the rows whose weight is not zero."""
    kept = np.flatnonzero(weights)
    groups = None if groups is None else encode_groups(groups, len(cells))[kept]
    timestamps = None if timestamps is None else rank_timestamps(timestamps, len(cells))[kept]
    y, weights = task.encode(targets)[kept], weights[kept] / weights[kept].mean()
    schema, rows = fit_schema(cells if len(kept) == len(cells) else cells.select_rows(kept))
    splitter = build_splitter(schema, rows, y, groups, timestamps)
    return TrainingTable(schema, task, rows, y, weights.astype(np.float32), splitter)


def to_table(X: object) -> Table:
    if (table := to_named_table(X)) is not None:
        return table
    if isinstance(X, list | tuple):  # np.asarray would convert numbers beside strings to strings.
        X = np.array(X, object)
    if isinstance(X, np.ma.MaskedArray):
        X = np.where(X.mask, np.nan, X.data)
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind != "c":
        return Table(X)  # This is valid, and `check_array` would slow down a small prediction.
    is_vector = isinstance(X, np.ndarray | pd.Series) and X.ndim == 1 and len(X) > 0
    if is_vector and isinstance(first_cell := np.asarray(X)[0], str):
        raise ValueError(
            f"X must have two dimensions; got a list of strings that starts with "
            f"{first_cell[:20]!r}. Pass {{'text': X}}."
        )
    return Table(check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False))


def read_rows(X: object, schema: Schema, estimator_name: str) -> ParsedRows:
    """Parse `X` by the schema of a fitted estimator."""
    table = to_table(X).select_columns(schema.names)
    if table.column_count != len(schema.columns):
        raise ValueError(
            f"X has {table.column_count} features, but {estimator_name} is expecting "
            f"{len(schema.columns)} features as input."
        )
    rows = schema.parse_table(table)
    if table.names is None and schema.names and not all(map(str.isdecimal, schema.names)):
        note = (
            f"X does not have valid feature names, but {estimator_name} was fitted with feature "
            "names. Its columns are read in the order of training"
        )
        return replace(rows, notes=[note, *rows.notes])
    return rows


def emit_column_warning(notes: Sequence[str]) -> None:
    """Emit one `ColumnWarning` with all of `notes`, if there are any."""
    if notes:
        warnings.warn(ColumnWarning(*notes), skip_file_prefixes=LIBRARY_PREFIXES, stacklevel=2)
