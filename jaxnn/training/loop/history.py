"""The history of a group of runs on the host: costs and scores by epoch, and records."""

from bisect import bisect_right
from collections.abc import Sequence

import jax
import numpy as np

from jaxnn.runtime.types import PyTree
from jaxnn.training.config import LoopConfig

COST, VALIDATION_COST, SCORE = range(3)  # the rows of an epoch's entry


class History:
    """The costs, scores and records so far.

    Attributes:
        step: The index of the next step.
        open_epoch_sums: (2, runs): in the current epoch, the sums of cost × rows and of rows.
        entries: For each completed epoch, (3, runs): the cost, validation cost and score.
        record_chunks: Dicts of records by name, whose arrays have the shape (runs, records, ...).
    """

    def __init__(
        self, config: LoopConfig, run_count: int, record_shapes: dict[str, PyTree]
    ) -> None:
        self.config, self.step = config, config.start_step
        self.record_chunks = [
            jax.tree.map(
                lambda leaf: np.zeros((run_count, 0, *leaf.shape), leaf.dtype), record_shapes
            )
        ]
        self.open_epoch_sums = np.zeros((2, run_count))
        self.entries: list[np.ndarray] = []

    def get_record_steps(self, start: int, stop: int) -> Sequence[int]:
        """Return the steps in `(start, stop]` with a record. A requested step 0 is included."""
        config = self.config
        if not self.record_chunks[0] or start == stop:
            return ()
        if config.record_steps is not None:
            first_index = bisect_right(config.record_steps, start) if start else 0
            return config.record_steps[first_index : bisect_right(config.record_steps, stop)]
        interval = config.record_interval or config.steps_per_epoch
        phase = config.skipped_steps if config.record_interval else 0
        return range(start + interval - (start - phase) % interval, stop + 1, interval)

    def add_costs(self, costs: np.ndarray) -> None:
        """Add the finite ones of the next (steps, runs) costs, and close the epochs that end."""
        steps, is_finite = self.step + np.arange(len(costs)), np.isfinite(costs)
        row_counts = self.config.count_real_rows(steps)[:, None] * is_finite
        self.step += len(costs)
        ended_count = self.config.count_epochs(self.step) - len(self.entries)
        sums = np.zeros((ended_count + 1, *self.open_epoch_sums.shape))
        sums[0] = self.open_epoch_sums
        with np.errstate(invalid="ignore", over="ignore"):
            terms = np.stack([np.where(is_finite, costs, 0) * row_counts, row_counts], axis=1)
            # `add.at` adds in order, so the sums do not depend on how steps are split into calls.
            np.add.at(sums, self.config.count_epochs(steps) - len(self.entries), terms)
        self.open_epoch_sums = sums[-1]
        self._close_epochs(sums[:-1])

    def close_open_epoch(self) -> bool:
        """Close an epoch that has started and not ended. Return whether there was one."""
        is_open = self.step > self.config.start_step and self.step % self.config.steps_per_epoch > 0
        if is_open:
            self._close_epochs(self.open_epoch_sums[None])
        return is_open

    def _close_epochs(self, sums: np.ndarray) -> None:
        """Append an entry for each of the (epochs, 2, runs) `sums`."""
        entries = np.full((len(sums), 3, sums.shape[-1]), np.nan)
        np.divide(sums[:, 0], sums[:, 1], out=entries[:, COST], where=sums[:, 1] > 0)
        self.entries.extend(entries)

    def get_entries(self) -> np.ndarray:
        """Return all entries as one (epochs, 3, runs) array."""
        return np.array(self.entries).reshape(-1, 3, self.open_epoch_sums.shape[1])

    def get_records(self) -> dict[str, PyTree]:
        """Return all records, and merge their chunks."""
        self.record_chunks = [
            jax.tree.map(lambda *parts: np.concatenate(parts, 1), *self.record_chunks)
        ]
        return self.record_chunks[0]

    def get_latest_records(self) -> dict[str, PyTree]:
        """Return the first run's latest value of each record, or nothing before the first."""
        chunk = self.record_chunks[-1]
        is_empty = not all(leaf.shape[1] for leaf in jax.tree.leaves(chunk))
        return {} if is_empty else dict(jax.tree.map(lambda values: values[0, -1], chunk))
