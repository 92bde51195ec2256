"""The encoding of parsed rows as network inputs, in two stages.

1. `Encoding.pack` stores each column in one or a few float32 "slots", so the result is about the
   size of the table.
2. `expand_features` turns slots into features, up to fifty for a number. It can run on one batch
   at a time, in NumPy or in JAX.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxnn.runtime.padding import ceil_divide
from jaxnn.schema.column import UNSEEN_CODE
from jaxnn.schema.schema import ParsedRows
from jaxnn.schema.table import Matrix
from jaxnn.tabular.linear.model import LinearModel
from jaxnn.tabular.matrices import to_dense

MAX_SLOT_VALUE = 1e9  # Keeps the square of a slot within the range of float32.
BIN_FEATURE_HEIGHT = 0.6  # A piecewise-linear feature rises from 0 to this value across its bin.
SOFT_CLIP_LIMIT = 3.0  # The asymptote of a soft-clipped feature.
WIDTH_MULTIPLE = 32


class NumericScaler(NamedTuple):
    """Slot i is `(columns[i] mod periods[i] - centers[i]) / scales[i]`, computed in float64.

    A period of 0 means no modulus. `needs_float64` is True where a float32 input would lose
    precision that the features use.
    """

    columns: np.ndarray
    periods: np.ndarray
    centers: np.ndarray
    scales: np.ndarray
    needs_float64: np.ndarray


class FeatureSpec(NamedTuple):
    """The index of the slot that each feature reads, by type of feature.

    Attributes:
        soft_clipped: Features that equal the slot, with outliers softly clipped.
        piecewise_linear: Features that rise across one quantile bin.
        bin_starts: The lower edge of each of those bins.
        inverse_bin_widths: The reciprocal of the width of each of those bins.
        missing_indicator: Features that are 1 where the slot is missing. Others then read it as 0.
        one_hot: Features that are 1 where the slot equals their code.
        one_hot_codes: The code of each one-hot feature.
    """

    soft_clipped: np.ndarray
    piecewise_linear: np.ndarray
    bin_starts: np.ndarray
    inverse_bin_widths: np.ndarray
    missing_indicator: np.ndarray
    one_hot: np.ndarray
    one_hot_codes: np.ndarray

    @property
    def slot_indices(self) -> tuple[np.ndarray, ...]:
        """The slot indices of the four types of feature, in the order of the network inputs."""
        return self.soft_clipped, self.piecewise_linear, self.missing_indicator, self.one_hot

    @property
    def feature_count(self) -> int:
        return sum(map(len, self.slot_indices))

    @property
    def input_size(self) -> int:
        """The feature count, padded so that similar tables share compiled code and run faster."""
        return max(1, ceil_divide(self.feature_count, WIDTH_MULTIPLE)) * WIDTH_MULTIPLE


def expand_features[Slots: (np.ndarray, Array)](spec: FeatureSpec, slots: Slots) -> Slots:
    """Return the network inputs for `slots`, which may be a NumPy array or a JAX array."""
    xp = slots.__array_namespace__()
    is_missing = xp.isnan(slots)
    imputed = xp.where(is_missing, 0, slots)
    z = imputed.take(spec.soft_clipped, axis=1)
    bin_offsets = imputed.take(spec.piecewise_linear, axis=1) - spec.bin_starts[None]
    features: list[np.ndarray | Array] = [
        z / xp.sqrt(1 + (z / SOFT_CLIP_LIMIT) ** 2),
        (bin_offsets * spec.inverse_bin_widths[None]).clip(0, 1) * BIN_FEATURE_HEIGHT,
        is_missing.take(spec.missing_indicator, axis=1),
        imputed.take(spec.one_hot, axis=1) == spec.one_hot_codes[None],
    ]
    padding = xp.zeros((len(slots), spec.input_size - spec.feature_count), bool)
    return xp.concatenate([*features, padding], axis=1, dtype=np.float32)


@dataclass(frozen=True, eq=False)
class Encoding:
    """A row's slots are those of its numbers, then its categories, then its linear scores.

    `categorical` maps the index of each text column to a matrix whose row i has the slots of
    level i. The last row is for an unseen level.
    """

    numeric: NumericScaler
    categorical: dict[int, np.ndarray]
    features: FeatureSpec
    linear_model: LinearModel | None

    @cached_property
    def slot_columns(self) -> np.ndarray:
        """The column index of each slot, or -1 for a score of the linear model."""
        categorical = (np.full(s.shape[1], column) for column, s in self.categorical.items())
        scores = np.full(len(self.linear_model.bias) if self.linear_model else 0, -1)
        return np.concatenate([self.numeric.columns, *categorical, scores])

    @property
    def input_columns(self) -> np.ndarray:
        """The column index of each network input before the padding, or -1 for a linear score."""
        return self.slot_columns[np.concatenate(self.features.slot_indices)]

    @np.errstate(over="ignore")
    def pack_numbers(self, values: Matrix) -> np.ndarray:
        columns, periods, centers, scales, _ = self.numeric
        numbers = to_dense(values[:, columns])
        numbers[:, periods > 0] %= periods[periods > 0]
        return ((numbers - centers) / scales).clip(-MAX_SLOT_VALUE, MAX_SLOT_VALUE)

    def pack(self, rows: ParsedRows) -> np.ndarray:
        """Return the slots of `rows`, shaped (rows, slots)."""
        categories = [
            level_slots[np.maximum(rows.values[:, column], UNSEEN_CODE).astype(int)]
            for column, level_slots in self.categorical.items()
        ]
        scores = [self.linear_model.compute_scores(rows)] if self.linear_model else []
        return np.hstack([self.pack_numbers(rows.values), *categories, *scores], dtype=np.float32)
