"""Builds the `Run`s of a group from its history and final state."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnn.runtime.jaxpr import is_prng_key
from jaxnn.runtime.types import PyTree
from jaxnn.training.loop.early_stopping import EarlyStopping
from jaxnn.training.loop.history import History
from jaxnn.training.privacy.accounting import PrivacyAccountant, PrivacyPhase
from jaxnn.training.runs import DataIteratorState, Run, State


def fetch_arrays(tree: PyTree, run_count: int) -> PyTree:
    """Return `tree` on the host with a leading axis of runs, which a single run's arrays lack."""

    def fetch_array(array: Array) -> Array | np.ndarray:
        host_array = array if is_prng_key(array) else np.asarray(array)
        return host_array[None] if run_count == 1 else host_array

    return jax.tree.map(fetch_array, tree)


def build_runs(
    history: History,
    stopping: EarlyStopping,
    final_arrays: tuple[PyTree, PyTree, PyTree],
    run_metadata: Sequence[Mapping[str, Any]],
) -> Iterator[Run]:
    """Yield a `Run` with NumPy arrays for each `RunConfig.metadata` of a group.

    `final_arrays` holds the iterate, the optimizer state and any evaluation parameters.
    """
    config, entries, records = history.config, history.get_entries(), history.get_records()
    final_arrays = fetch_arrays(final_arrays, len(run_metadata))
    epoch_counts = np.where(stopping.is_running, len(entries), stopping.epoch_count).tolist()
    stop_steps = np.where(stopping.is_running, history.step, stopping.stop_step).tolist()
    state_steps = np.where(stopping.uses_latest_state, history.step, stopping.best_step).tolist()
    per_run = zip(run_metadata, epoch_counts, stop_steps, state_steps, strict=True)
    for index, (metadata, epoch_count, stop_step, state_step) in enumerate(per_run):
        best_epoch = int(stopping.best_epoch[index])
        diverged_epoch = int(stopping.diverged_epoch[index])
        params_epoch = best_epoch if config.patience and not diverged_epoch else epoch_count
        costs, validation_costs, scores = entries[:epoch_count, :, index].T.copy()
        scores = scores if metadata["has_validation"] else costs
        has_score = params_epoch > 0 and not diverged_epoch
        record_steps = history.get_record_steps(config.start_step, stop_step)

        # Privacy loss counts every step that ran, including those after the returned parameters.
        executed_steps = (history.step if diverged_epoch else stop_step) - config.start_step
        privacy = _create_accountant(metadata["privacy_phases"], executed_steps)
        iterate, opt_state, eval_params = _index_arrays(final_arrays, index, ...)
        key_data = np.array(metadata["key"], np.uint32)
        yield Run(
            params=iterate if eval_params is None else eval_params,
            costs=costs,
            validation_costs=validation_costs if metadata["has_validation"] else None,
            validation_metrics=scores if metadata["has_metric"] else None,
            epochs=epoch_count,
            score=float(scores[params_epoch - 1]) if has_score else np.nan,
            params_epoch=params_epoch,
            best_epoch=best_epoch or None,
            diverged=diverged_epoch or None,
            records=dict(_index_arrays(records, index, slice(len(record_steps)))),
            record_steps=np.array(record_steps, np.int64) - config.skipped_steps,
            state=State(
                opt_state,
                state_step - config.skipped_steps,
                DataIteratorState(
                    state_step, config.row_count, config.batch_size, bool(config.shuffle), key_data
                ),
                None if eval_params is None else (iterate, eval_params),
                privacy,
            ),
            privacy=privacy,
            **metadata["labels"],
        )


def _index_arrays(tree: PyTree, *index: object) -> PyTree:
    return jax.tree.map(lambda array: array[index], tree)


def _create_accountant(phases: Sequence[PrivacyPhase], step_count: int) -> PrivacyAccountant | None:
    if not phases:
        return None
    *earlier_phases, (noise_multiplier, sampling_rate, _) = map(PrivacyPhase._make, phases)
    return PrivacyAccountant(tuple(earlier_phases)).add_steps(
        noise_multiplier, sampling_rate, step_count
    )
