"""Detecting columns whose values the training distribution is unlikely to have produced.

For each column and kind of anomaly, a one-sided Fisher's exact test compares the count in the
batch with the count in training. Tarone's correction keeps the probability of any false warning
in a call under `SIGNIFICANCE_LEVEL`, whatever the numbers of rows and columns.
"""

import numpy as np
from scipy.stats import hypergeom

from jaxnn.schema.cells import MAX_SMALL_ROW_COUNT
from jaxnn.schema.names import format_column_label
from jaxnn.schema.schema import ParsedRows, Schema
from jaxnn.schema.statistics import (
    MISSING,
    ZERO,
    compute_anomaly_bounds,
    count_anomalies,
    get_sample_size,
    sample_rows,
)

# The level for a single row. It bounds the false warning rate averaged over training sets, and is a
# fifth of the promised 1% to leave a margin for training rows that happen to lack a rare value.
SIGNIFICANCE_LEVEL = 0.002
MIN_ODDS_RATIO = 10  # in a large batch, a smaller change can be significant but is not reported
MAX_NOTE_COUNT = 10


class DriftDetector:
    """Call `count_anomalies` on each block of rows, and pass the sum to `get_notes`."""

    def __init__(self, schema: Schema) -> None:
        self.schema, statistics = schema, schema.statistics
        self.bounds = compute_anomaly_bounds(
            schema.columns, statistics.minimum, statistics.maximum, statistics.min_magnitude
        )
        self.reference_size = int(statistics.reference_row_count.item())
        fractions = np.where(statistics.is_used, statistics.anomaly_fractions, np.nan)
        self.reference_counts = np.rint(fractions * self.reference_size)  # NaN excludes a test

    def count_anomalies(self, rows: ParsedRows) -> np.ndarray:
        """Return counts of shape (4, columns). For many rows, they are estimated from a sample."""
        sample = rows.values if len(rows) <= MAX_SMALL_ROW_COUNT else sample_rows(rows.values)
        return count_anomalies(sample, self.bounds) * (len(rows) / sample.shape[0])

    def get_notes(self, counts: np.ndarray, row_count: int) -> list[str]:
        """Return a note for each column that has drifted."""
        fractions, reference = counts / row_count, self.reference_counts / self.reference_size
        has_drifted = fractions * (1 - reference) > MIN_ODDS_RATIO * reference * (1 - fractions)
        if not has_drifted.any():
            return []
        has_drifted = self._test_significance(fractions, row_count, has_drifted)
        indices = np.flatnonzero(has_drifted.any(axis=0)).tolist()
        notes = [
            self._format_note(index, int(has_drifted[:, index].argmax()), fractions)
            for index in indices[:MAX_NOTE_COUNT]
        ]
        if len(indices) > MAX_NOTE_COUNT:
            notes.append(f"{len(indices) - MAX_NOTE_COUNT:,} more columns have changed too")
        return notes

    def _test_significance(
        self, fractions: np.ndarray, row_count: int, is_candidate: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the candidates whose counts significantly exceed those in training."""
        size = get_sample_size(row_count, len(self.schema.columns))
        counts, total_size = np.rint(fractions * size), self.reference_size + size
        # The larger the batch, the more consistently it exposes what training lacked by chance.
        level = SIGNIFICANCE_LEVEL / size**0.5
        # This lower bound on the p-value spares most small batches the exact calculation.
        lower_bounds = np.minimum((self.reference_counts + 1) / total_size, 1) ** counts
        mask = is_candidate & (lower_bounds <= level)
        if mask.any():
            pooled = self.reference_counts + counts
            p_values = hypergeom.sf(counts[mask] - 1, total_size, pooled[mask], size)
            # Tarone's correction counts only the tests that could reach a given p-value.
            totals, test_counts = np.unique(pooled[pooled > 0], return_counts=True)
            min_p_values = hypergeom.sf(np.minimum(totals, size) - 1, total_size, totals, size)
            multiplicities = (min_p_values <= p_values[:, None]) @ test_counts
            mask[mask] = p_values * multiplicities <= level
        return mask

    def _format_note(self, index: int, anomaly: int, fractions: np.ndarray) -> str:
        column, label = self.schema.columns[index], format_column_label(self.schema.names, index)
        fraction = fractions[anomaly, index]
        extent = f"in {fraction:.{int(fraction < 0.01)}%} of the rows"
        if anomaly in (MISSING, ZERO):
            missing = "neither true nor false" if column.kind == "boolean" else "empty"
            return (
                f"{label} is {'zero' if anomaly == ZERO else missing} {extent}, against "
                f"{self.schema.statistics.anomaly_fractions[anomaly, index]:.0%} in training"
            )
        if column.is_text:
            return f"{label} has levels that training did not have {extent}"
        return (
            f"{label} is outside its range or scale in training, "
            f"{self.schema.format_range(index)}, {extent}"
        )
