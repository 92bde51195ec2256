"""Class labels: matching their spellings to the classes of a model, and counting them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxnn.schema.parsing import BOOLEAN_VALUES, format_cell
from jaxnn.serialization.saving import Estimator

UNSEEN_CLASS = -1  # The class index of a label that the model was not trained on.
_INTEGER_PATTERN = re.compile(r"([-+]?(?:0|[1-9]\d{0,14}))(?:[.,]00?)?", re.ASCII)
# A single letter, such as "N", is more often a code than a boolean.
_BOOLEAN_LABELS = {"0": 0.0, "1": 1.0} | {
    word: value for word, value in BOOLEAN_VALUES.items() if len(word) > 1
}


def get_fit_metadata(model: Estimator) -> dict[str, Any]:
    """Return what `jaxnn fit` stored with `model`, or an empty dict if it was fitted in Python."""
    metadata = getattr(model, "metadata_", None)
    return metadata if isinstance(metadata, dict) and "reading" in metadata else {}


def get_class_labels(model: Estimator) -> list[str]:
    """Return the label of each class as the training data spelled it. A regressor has none."""
    formatted_classes = [format_cell(value) or "" for value in getattr(model, "classes_", ())]
    return get_fit_metadata(model).get("labels") or formatted_classes


def parse_integer_label(label: str) -> int | str:
    """Return 2 for "2", "+2" and "2.0". Any other label, such as "002", is returned unchanged."""
    match = _INTEGER_PATTERN.fullmatch(label)
    return int(match[1]) if match else label


def _fold_label(label: str) -> float | str:
    """Return a key that ignores letter case and is equal for "TRUE", "yes" and "1"."""
    return _BOOLEAN_LABELS.get(label.casefold(), label.casefold())


def match_class_indices(values: np.ndarray, class_labels: Sequence[str]) -> np.ndarray:
    """Return the index in `class_labels` of each of `values`, or `UNSEEN_CLASS` if none matches."""
    value_codes, distinct_values = pd.factorize(values)
    distinct_labels = [format_cell(value) or "" for value in distinct_values]
    indices = [UNSEEN_CLASS] * len(distinct_labels)
    # A stricter match overrides a looser one.
    for get_key in _fold_label, parse_integer_label, str:
        index_by_key = {get_key(label): index for index, label in enumerate(class_labels)}
        indices = list(map(index_by_key.get, map(get_key, distinct_labels), indices, strict=True))
    return np.array(indices)[value_codes]


def compute_class_frequencies(
    class_indices: np.ndarray, weights: np.ndarray | None, class_count: int
) -> np.ndarray:
    """Return the weighted fraction of rows in each class, ignoring rows of `UNSEEN_CLASS`."""
    totals = np.bincount(class_indices - UNSEEN_CLASS, weights, class_count + 1)[1:]
    return totals / (totals.sum() or 1)
