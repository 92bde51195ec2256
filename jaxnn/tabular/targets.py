"""Validation of the targets `y`, and class weights."""

import warnings
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.exceptions import DataConversionWarning

from jaxnn.core.types import validate_float

MAX_CLASS_COUNT = 2000
MAX_FRACTIONAL_CLASS_COUNT = 20  # More distinct non-integer labels indicate a continuous target.
type ClassWeight = (
    Literal["balanced"] | Mapping[object, float] | Sequence[Mapping[object, float]] | None
)


def validate_targets(y: object, row_count: int) -> np.ndarray:
    """Return `y` as a finite array of one or two axes with `row_count` rows."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    targets = sparse.coo_array(y).toarray() if sparse.issparse(y) else np.asarray(y)
    # pandas cannot index variable-width strings or float16.
    targets = targets.astype(
        {"T": object, "e": np.float32}.get(targets.dtype.char, targets.dtype), copy=False
    )
    if targets.ndim not in (1, 2) or len(targets) != row_count or not targets.size:
        raise ValueError(
            f"y must be shaped ({row_count},) or ({row_count}, targets); got {targets.shape}."
        )
    if targets.dtype.kind == "c":
        raise ValueError("Complex data not supported: y must be real.")

    # np.asarray drops a mask, and converts a NaN in a list of strings to the string "nan".
    cells = np.array(y, object) if isinstance(y, list | tuple) else targets
    is_missing = np.ma.getmaskarray(y) if isinstance(y, np.ma.MaskedArray) else pd.isna(cells)
    missing_rows = np.flatnonzero(is_missing.reshape(row_count, -1).any(axis=1))
    if len(missing_rows):
        raise ValueError(
            f"y must have no missing values; got NaN or None in {len(missing_rows)} of "
            f"{row_count} rows, first in row {missing_rows[0]}. Drop or impute those rows."
        )
    if targets.dtype.kind == "f" and np.isinf(targets).any():
        raise ValueError(
            f"y must be finite; got infinity in row {np.isinf(targets).nonzero()[0][0]}."
        )
    return targets


def convert_to_floats(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind in "mM":
        raise ValueError(f"A regressor needs numbers in y; got {y.dtype}. Convert it to seconds.")
    try:
        floats = y.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"A regressor needs numbers in y, but {error}.") from None
    return validate_targets(floats, len(y))


def convert_to_labels(y: np.ndarray) -> np.ndarray:
    """Return one label for each row, or a multilabel indicator matrix."""
    if y.ndim == 2 and y.shape[1] == 1:
        warnings.warn(
            "A column-vector y was passed when a 1d array was expected. It is read as (rows,).",
            DataConversionWarning,
            stacklevel=4,
        )
        y = y[:, 0]
    if y.ndim == 2 and (is_invalid := (y != 0) & (y != 1)).any():
        raise ValueError(
            f"A y with several columns must hold 0 or 1; got {y[is_invalid].tolist()[0]!r}."
        )
    return y


def find_classes(y: np.ndarray) -> np.ndarray:
    """Return the sorted distinct labels."""
    classes = np.asarray(pd.unique(y.astype(object) if y.dtype.kind in "US" else y), y.dtype)
    is_fractional = any(isinstance(c, float | Decimal) and c % 1 for c in classes.tolist())
    if is_fractional and len(classes) > min(MAX_FRACTIONAL_CLASS_COUNT, len(y) / 4):
        raise ValueError(
            f"Unknown label type: y must hold classes; got {len(classes)} continuous values. "
            "Use MLPRegressor."
        )
    if len(classes) < 2:
        raise ValueError(
            f"y must have two or more classes; got one class, {classes.tolist()[0]!r}."
        )
    if len(classes) > MAX_CLASS_COUNT:
        raise ValueError(
            f"y must have at most {MAX_CLASS_COUNT} classes; got {len(classes)}. "
            "Check that y is not an identifier, or use MLPRegressor for a numeric target."
        )
    try:
        return np.sort(classes)
    except TypeError:  # The labels have mixed types.
        return classes[np.argsort(list(map(str, classes)), kind="stable")]


def get_class_indices(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    indices = pd.Index(classes, tupleize_cols=False).get_indexer(pd.Index(y, tupleize_cols=False))
    if indices.min() < 0:
        raise ValueError(f"y_val must hold classes of y; got {y.tolist()[indices.argmin()]!r}.")
    return indices.astype(np.int32)


def compute_class_weights(
    class_weight: ClassWeight, labels: np.ndarray, y: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    """Return a weight for each row of `labels`, given the training targets and sample weights."""
    if class_weight is None:
        return np.ones(len(labels))
    if y.ndim == 1:
        return _compute_column_weights(class_weight, find_classes(y), labels, y, weights)
    settings = class_weight if isinstance(class_weight, list) else [class_weight] * y.shape[1]
    if len(settings) != y.shape[1] or isinstance(class_weight, Mapping):
        raise ValueError(
            f"With {y.shape[1]} labels, class_weight must be 'balanced' or a list of "
            f"{y.shape[1]} dicts; got {class_weight!r}."
        )
    columns = zip(settings, labels.T.astype(int), y.T.astype(int), strict=True)
    factors = [
        _compute_column_weights(setting, np.arange(2), label_column, y_column, weights)
        for setting, label_column, y_column in columns
    ]
    return np.prod(factors, axis=0)


def _compute_column_weights(
    class_weight: object,
    classes: np.ndarray,
    labels: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | None,
) -> np.ndarray:
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(get_class_indices(y, classes), weights, len(classes))
        balanced = totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)
        return balanced[get_class_indices(labels, classes)]
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be 'balanced' or a dict; got {class_weight!r}.")
    # A cross-validation fold may lack a rare class. An unknown key is therefore an error only if
    # some class has no weight.
    names = classes.tolist()
    if (unknown_keys := set(class_weight) - set(names)) and set(names) - set(class_weight):
        raise ValueError(f"class_weight must name classes of y, {names[:20]}; got {unknown_keys}.")
    by_class = [
        validate_float(class_weight.get(name, 1), "class_weight", lambda w: w >= 0, "nonnegative")
        for name in names
    ]
    return np.array(by_class)[get_class_indices(labels, classes)]
