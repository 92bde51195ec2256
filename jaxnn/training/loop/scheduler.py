"""Trains any number of runs, in vectorised groups that share a pool of threads.

`train` schedules one run, `sweep` a grid of runs, and an estimator its ensemble members.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import batched

import jax
import optax

from jaxnn.runtime.padding import ceil_divide
from jaxnn.runtime.process.fork_guard import check_not_forked
from jaxnn.runtime.process.signals import defer_signals
from jaxnn.runtime.process.thread_pool import get_thread_count, open_thread_pool
from jaxnn.training import constants
from jaxnn.training.checkpoint.directory import CheckpointDirectory
from jaxnn.training.config import RunConfig
from jaxnn.training.data.sources import MemoryMappedDataSource
from jaxnn.training.loop.driver import Driver
from jaxnn.training.loop.programs import trace_programs
from jaxnn.training.loop.progress import show_progress
from jaxnn.training.runs import Interrupted, Run


def train_many(
    runs: Sequence[RunConfig],
    *,
    n_jobs: int | None = None,
    checkpoint_directory: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> list[Run]:
    """Train each of `runs`, and return the results with their parameters in NumPy."""
    check_not_forked()
    mesh, stop_event = runs[0].job.source.mesh, threading.Event()
    example_runs = {run.job: run for run in runs}
    programs = {job: trace_programs(run) for job, run in example_runs.items()}
    results: dict[int, Run] = {}
    # Both settings are thread-local, so each group applies them again.
    x64_enabled, device = jax.config.jax_enable_x64, jax.config.jax_default_device  # type: ignore[attr-defined]

    def train_group(group_index: int) -> None:
        if stop_event.is_set():
            return
        members = [runs[index] for index in groups[group_index]]
        with jax.enable_x64(x64_enabled), jax.default_device(device):
            driver = Driver(members, programs[members[0].job])
            calls = driver.train_runs(stop_event)
            if checkpoint:
                calls = checkpoint.track_group(group_index, driver, calls)
            for _ in calls:
                report_progress(group_index, driver)
            results.update(zip(groups[group_index], driver.finish_runs(), strict=True))
        if driver.is_interrupted:
            raise KeyboardInterrupt

    try:
        with defer_signals(stop_event, checkpoint_directory is not None), ExitStack() as stack:
            checkpoint = None
            if checkpoint_directory is not None:
                checkpoint = CheckpointDirectory(checkpoint_directory, mesh, stack)
            for job in programs:
                if job.loop_config.shuffle is None:
                    job.loop_config.shuffle = checkpoint.was_shuffled if checkpoint else True
            groups = _form_groups(runs)
            if checkpoint:
                groups = checkpoint.bind_runs(runs, groups)
            configs = [runs[group[0]].job.loop_config for group in groups]
            report_progress = stack.enter_context(show_progress(configs, progress))
            max_thread_count = len(groups) if mesh is None and jax.default_backend() == "cpu" else 1
            map_groups = stack.enter_context(
                open_thread_pool(min(get_thread_count(n_jobs), max_thread_count))
            )
            stack.callback(stop_event.set)  # after an error, the pool waits for the other groups
            list(map_groups(train_group, range(len(groups))))
    except KeyboardInterrupt:
        if not results:
            raise
        raise Interrupted([results[index] for index in sorted(results)]) from None
    return [results[index] for index in range(len(runs))]


def _form_groups(runs: Sequence[RunConfig]) -> list[list[int]]:
    """Return the indices of the runs that train together. The core count does not affect them."""
    compatible_runs = defaultdict(list)
    for index, run in enumerate(runs):
        # A group shares the windows of a memory map, and their order depends on the key.
        is_streamed = isinstance(run.job.source, MemoryMappedDataSource)
        order = run.key_data.tobytes() if is_streamed and run.job.loop_config.shuffle else None
        compatible_runs[run.job, order].append(index)
    groups: list[list[int]] = []
    for indices in compatible_runs.values():
        run = runs[indices[0]]
        mesh = None if run.job.source.shard_batches else run.job.source.mesh
        device_count = 1 if mesh is None else mesh.size
        group_count = ceil_divide(len(indices), max(1, _get_max_group_size(run)) * device_count)
        group_size = ceil_divide(len(indices), group_count * device_count) * device_count
        # Repeating a run is cheaper than compiling for a smaller group.
        padding = [indices[-1]] * (-len(indices) % group_size)
        groups.extend(map(list, batched(indices + padding, group_size, strict=True)))
    return groups


def _get_max_group_size(run: RunConfig) -> int:
    """Return enough runs to hide a CPU's step overhead, or as many as fit on an accelerator."""
    config, parameter_count = run.job.loop_config, optax.tree.size(run.float_params)
    if jax.default_backend() == "cpu":
        work = parameter_count * config.batch_size
        return min(constants.MAX_CPU_GROUP_SIZE, constants.MAX_CPU_GROUP_WORK // work)
    row_count = config.batch_size + (len(run.validation.x) if run.validation else 0)
    matrices = [leaf for leaf in jax.tree.leaves(run.float_params) if leaf.ndim > 1]
    unit_count = run.job.source.host_data.x[:1].size + sum(matrix.shape[-1] for matrix in matrices)
    element_count = (
        16 * parameter_count  # gradients and moments, in pending calls and as the best
        + 4 * row_count * unit_count  # z, the output, and the gradient of each
        + (config.row_count + constants.SHUFFLE_BLOCK_ROWS)  # row indices
    )
    return constants.MAX_ACCELERATOR_GROUP_BYTES // (8 * element_count)
