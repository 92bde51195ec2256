"""Decides when each run stops, by patience, divergence or a callback, and which state it keeps."""

import jax
import numpy as np
import optax
from jax import Array

from jaxnn.runtime.compilation import CompilationCache
from jaxnn.runtime.types import PyTree
from jaxnn.training.config import LoopConfig

RUNNING = -1
# With `stop_on_degradation`, a run whose best epoch was n also stops once it has gone
# n + MIN_DEGRADATION_EPOCHS epochs without improving and its score exceeds its best by this ratio.
MIN_DEGRADATION_EPOCHS = 2
DEGRADATION_RATIO = 1.02

_selection_cache = CompilationCache(16)


def select_runs(mask: np.ndarray, new: PyTree, old: PyTree) -> PyTree:
    """Return `new` for the runs in `mask`, and `old`, unless it is None, for the others."""
    if not mask.any():
        return old
    if old is None or mask.all():
        return new
    return _selection_cache.call(_select_on_device, None, mask, new, old)


def _select_on_device(_: None, mask: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.vmap(optax.tree.where)(mask, new, old)


class EarlyStopping:
    """The stopping state of a group. Each array has one element per run.

    Attributes:
        epoch_count: The number of epochs of a run that has stopped, or `RUNNING`.
        stop_step: The step index at which a run stopped.
        diverged_epoch: The epoch in which a run diverged, or 0.
        best_state: With patience, the loop state of the best epoch. For a run that diverged, it is
            the last finite state.
        best_step: The step index of `best_state`.
    """

    def __init__(self, config: LoopConfig, run_count: int) -> None:
        self.config, self.stopped_by_callback = config, False
        self.best_score = np.full(run_count, np.inf)
        self.best_epoch = np.zeros(run_count, int)
        self.best_step = np.zeros(run_count, int)
        self.epoch_count = np.full(run_count, RUNNING)
        self.stop_step = np.zeros(run_count, int)
        self.diverged_epoch = np.zeros(run_count, int)
        self.best_state: PyTree = None

    @property
    def is_running(self) -> np.ndarray:
        return self.epoch_count == RUNNING

    @property
    def is_finished(self) -> bool:
        return self.stopped_by_callback or not self.is_running.any()

    @property
    def uses_latest_state(self) -> np.ndarray:
        """Whether a run's result is the latest state instead of `best_state`."""
        return self.is_running & ((self.config.patience is None) | (self.best_epoch == 0))

    def add_scores(self, scores: np.ndarray, epoch: int, state: PyTree, step: int) -> None:
        """Take an epoch's validation scores, and stop the runs that have stopped improving."""
        improved = self.is_running & ((scores < self.best_score) | (self.best_epoch == 0))
        self.best_score[improved] = np.nan_to_num(scores[improved], nan=np.inf, posinf=np.inf)
        self.best_epoch[improved] = epoch
        if self.config.patience is None:
            return
        self.best_state = select_runs(improved, state, self.best_state)
        self.best_step[improved] = step
        epochs_since_best = epoch - self.best_epoch
        should_stop = epochs_since_best >= self.config.patience
        if self.config.stop_on_degradation:
            is_degraded = scores > DEGRADATION_RATIO * self.best_score
            min_epoch_count = self.best_epoch + MIN_DEGRADATION_EPOCHS
            should_stop |= is_degraded & (epochs_since_best >= min_epoch_count)
        should_stop &= self.is_running
        self.epoch_count[should_stop], self.stop_step[should_stop] = epoch, step

    def stop_diverged(self, mask: np.ndarray, state: PyTree, step: int) -> None:
        """Stop the runs in `mask`, whose last finite state is `state` at the step index `step`."""
        self.best_state = select_runs(mask, state, self.best_state)
        self.best_step[mask] = self.stop_step[mask] = step
        self.epoch_count[mask] = self.config.count_epochs(step)
        self.diverged_epoch[mask] = self.epoch_count[mask] + 1
