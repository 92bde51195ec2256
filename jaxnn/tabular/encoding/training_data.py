"""The encoded training rows, in the fastest representation that fits in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.runtime.padding import pad_rows, round_up_to_bucket
from jaxnn.tabular.encoding.features import Encoding, FeatureSpec, expand_features
from jaxnn.tabular.inputs import TrainingTable
from jaxnn.tabular.matrices import split_rows

MAX_EXPANDED_BYTES = 2**25  # Up to this size, expanding all rows once beats expanding each batch.
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS = 1024, 8192, 2**21
ALIGNMENT_BYTES = 64  # JAX on a CPU uses an array at an aligned address without copying it.


@dataclass(frozen=True, eq=False)
class EncodedTable(TrainingTable):
    """`extra_slots` has each row's slots of categories and linear scores.

    For training rows they are out-of-fold, so that they do not leak a row's own target.
    """

    encoding: Encoding
    extra_slots: np.ndarray

    @property
    def sample_size(self) -> int:
        """The row limit for a member's validation, the whitening, the trend and the intervals."""
        row_limit = MAX_SAMPLE_CELLS // self.encoding.features.input_size
        return min(max(row_limit, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)

    def select_rows(self, indices: np.ndarray) -> Self:
        return replace(super().select_rows(indices), extra_slots=self.extra_slots[indices])

    def get_slots(self, indices: slice | np.ndarray = slice(None)) -> np.ndarray:
        numbers = self.encoding.pack_numbers(self.rows.values[indices])
        return np.hstack([numbers, self.extra_slots[indices]], dtype=np.float32)

    def get_inputs(self, padded_row_count: int = 0) -> np.ndarray:
        return self.map_slots(partial(expand_features, self.encoding.features), padded_row_count)

    def map_slots(
        self, function: Callable[[np.ndarray], np.ndarray], padded_row_count: int = 0
    ) -> np.ndarray:
        """Return `function(slots)`, computed in blocks, and padded with rows of zeros."""
        shape = padded_row_count or len(self.y), function(self.get_slots(slice(1))).shape[1]
        buffer = np.zeros(np.prod(shape) + ALIGNMENT_BYTES, np.float32)
        start = -buffer.ctypes.data % ALIGNMENT_BYTES // buffer.itemsize
        result = buffer[start : start + np.prod(shape)].reshape(shape)
        for block in split_rows(self.rows.values, self.encoding.features.input_size):
            result[block] = function(self.get_slots(block))
        return result

    def build_array(self) -> tuple[np.ndarray, Callable[[Array], Array]]:
        """Return all rows, and the function that converts a batch of them to network inputs.

        The rows are network inputs if those are small, slots if those are dense, and otherwise
        the nonzero slots followed by their indices.
        """
        spec, slot_count = self.encoding.features, len(self.encoding.slot_columns)
        if 4 * len(self.y) * spec.input_size <= MAX_EXPANDED_BYTES:
            return self.get_inputs(round_up_to_bucket(len(self.y))), jnp.asarray
        if not isinstance(values := self.rows.values, np.ndarray):
            nonzero_counts = np.diff(values[:, self.encoding.numeric.columns].indptr)
            if 4 * (width := nonzero_counts.max() + self.extra_slots.shape[1]) <= slot_count:
                numeric_zeros = self.encoding.pack_numbers(np.zeros((1, values.shape[1])))[0]
                zero_slots = pad_rows(numeric_zeros.astype(np.float32), slot_count)
                x = self.map_slots(partial(_compress_slots, zero_slots, width))
                return x, partial(_expand_compressed_slots, spec, zero_slots)
        if spec.input_size < 1.2 * slot_count:
            return self.get_inputs(), jnp.asarray
        return self.map_slots(np.asarray), partial(expand_features, spec)


def _compress_slots(zero_slots: np.ndarray, width: int, slots: np.ndarray) -> np.ndarray:
    """Return `width` slots of each row, with those of its nonzero cells, and then their indices."""
    indices = np.argsort(slots == zero_slots, axis=1, kind="stable")[:, :width]
    return np.hstack([np.take_along_axis(slots, indices, axis=1), indices])


def _expand_compressed_slots(spec: FeatureSpec, zero_slots: np.ndarray, x: Array) -> Array:
    values, slot_indices = jnp.split(x, 2, axis=1)
    indices = jnp.arange(len(x))[:, None], slot_indices.astype(np.int32)
    return expand_features(spec, jnp.tile(zero_slots, (len(x), 1)).at[indices].set(values))
