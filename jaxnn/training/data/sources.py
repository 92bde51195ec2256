"""The rows that each step receives. NumPy shuffles them, which is far faster than XLA's sort.

Row indices are drawn for a block of steps at a time. They depend only on the block's index and the
run's key, so a resumed run needs no saved generator state.
"""

import mmap
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.sharding import Mesh

from jaxnn.core import prng
from jaxnn.core.backpropagation import Batch
from jaxnn.runtime import sharding
from jaxnn.runtime.padding import ceil_divide, pad_rows, round_up_to_bucket
from jaxnn.runtime.types import PyTree
from jaxnn.training import constants
from jaxnn.training.config import Dataset, RunConfig
from jaxnn.training.models.params import get_compute_dtype

type DataSource = InMemoryDataSource | MemoryMappedDataSource


class StepBlock(NamedTuple):
    """The data for a range of step indices."""

    steps: range
    data: Dataset
    row_indices: PyTree  # for each run, (steps, batch size) indices, or None to use all of `data`
    row_counts: np.ndarray  # for each step, the number of real rows; the rest are padding


def get_batch_shapes(run: RunConfig) -> Batch:
    """Return the shapes of the batch that the loop passes to a step, with an example key."""
    row_count = run.job.loop_config.rows_per_step
    x, y, _ = jax.tree.map(
        lambda array: ShapeDtypeStruct((row_count, *array.shape[1:]), jnp.result_type(array)),
        next(run.job.source.iterate_host_windows()),
    )
    weights: PyTree = ShapeDtypeStruct((row_count,), get_compute_dtype(run.params))
    return Batch(x, y, weights, prng.wrap_key_data(prng.ZERO_KEY_DATA))


def _create_block(
    runs: Sequence[RunConfig],
    data: Dataset,
    rows: np.ndarray,
    steps: range,
    max_step_count: int,
    seed: int,
) -> StepBlock:
    """Return a block that passes over `rows` of `data`. `max_step_count` determines its shape."""
    config, capacity = runs[0].job.loop_config, round_up_to_bucket(max_step_count)

    def draw_row_indices(run: RunConfig) -> np.ndarray:
        run_rows = rows if run.row_indices is None else run.row_indices
        passes = np.tile(
            run_rows.astype(np.uint32), (ceil_divide(len(steps), config.steps_per_pass), 1)
        )
        if config.shuffle and config.steps_per_pass > 1:
            np.random.default_rng([*run.key_data, seed]).permuted(passes, axis=1, out=passes)
        padding_columns = np.arange(-len(run_rows) % config.rows_per_step) % len(run_rows)
        batches = np.hstack([passes, passes[:, padding_columns]]).reshape(-1, config.rows_per_step)
        return pad_rows(batches, capacity)

    row_counts = config.count_real_rows(steps.start + np.arange(capacity))
    return StepBlock(steps, data, list(map(draw_row_indices, runs)), row_counts)


def _put_on_devices(
    data: Dataset, mean_weight: float, mesh: Mesh | None, shard_batches: bool
) -> tuple[Dataset, np.ndarray | None]:
    """Return `data` on the devices, and the indices of its real rows if it was padded."""
    if data.weights is not None:
        data = data._replace(weights=np.asarray(data.weights) / mean_weight)
    if mesh is not None and shard_batches:
        return sharding.shard_rows(data, mesh)
    return sharding.replicate_tree(sharding.all_gather_rows(data, mesh), mesh), None


class InMemoryDataSource:
    """Rows that stay on the device. With `shard_batches`, they are sharded over `mesh`."""

    def __init__(
        self, data: Dataset, mesh: Mesh | None = None, shard_batches: bool = False
    ) -> None:
        self.host_data, self.mesh, self.shard_batches = data, mesh, shard_batches
        weight_sum = 0 if data.weights is None else np.sum(data.weights, dtype=float)
        totals = sharding.all_gather_rows(np.array([[len(data.x), weight_sum]]), mesh).sum(axis=0)
        self.row_count, mean_weight = int(totals[0]), float(totals[1] / totals[0])
        self.device_data, self.real_rows = _put_on_devices(data, mean_weight, mesh, shard_batches)

    def iterate_host_windows(self) -> Iterator[Dataset]:
        yield self.host_data

    def get_block(self, runs: Sequence[RunConfig], step: int) -> StepBlock:
        """Return the block that contains `step`."""
        config = runs[0].job.loop_config
        uses_all_rows = self.real_rows is None and runs[0].row_indices is None
        if uses_all_rows and config.rows_per_step == self.row_count:
            steps = range(step, step + constants.MAX_FULL_BATCH_STEPS)
            return StepBlock(
                steps,
                self.device_data,
                [None] * len(runs),
                np.full(len(steps), self.row_count, np.int32),
            )
        rows_per_pass = config.steps_per_pass * config.rows_per_step
        step_count = max(1, constants.SHUFFLE_BLOCK_ROWS // rows_per_pass) * config.steps_per_pass
        block_index = step // step_count
        steps = range(block_index * step_count, (block_index + 1) * step_count)
        rows = np.arange(config.row_count) if self.real_rows is None else self.real_rows
        return _create_block(runs, self.device_data, rows, steps, step_count, block_index)


class MemoryMappedDataSource:
    """Rows that are read from memory-mapped arrays and validated one window at a time.

    With shuffling, a window is a random selection of chunks of consecutive rows, and its rows are
    shuffled. The selection depends on the key, so runs that train together must have the same key.
    """

    def __init__(
        self,
        data: Dataset,
        mesh: Mesh | None,
        shard_batches: bool,
        validate_rows: Callable[[Dataset, int], Dataset],
        batch_size: int,
    ) -> None:
        self.host_data, self.mesh, self.shard_batches = data, mesh, shard_batches
        self.validate_rows, self.row_count = validate_rows, len(data.x)
        chunk_bytes = constants.WINDOW_BYTES // constants.CHUNKS_PER_WINDOW
        self.chunk_size = max(1, chunk_bytes // data.x[:1].nbytes)
        # A window holds whole batches, so that only the last batch of an epoch is padded.
        self.step_count = ceil_divide(self.chunk_size * constants.CHUNKS_PER_WINDOW, batch_size)
        self.window_size = self.step_count * batch_size
        self.mean_weight = (
            1.0 if data.weights is None else float(np.mean(data.weights, dtype=float))
        )

    def iterate_host_windows(self) -> Iterator[Dataset]:
        starts = range(0, self.row_count, self.window_size)
        return (self._read_rows(start, start + self.window_size) for start in starts)

    def get_block(self, runs: Sequence[RunConfig], step: int) -> StepBlock:
        """Read the window that contains `step`."""
        config, size = runs[0].job.loop_config, self.chunk_size
        start_step = step - step % config.steps_per_pass % self.step_count
        start = start_step % config.steps_per_pass * config.batch_size
        stop = min(start + self.window_size, self.row_count)
        seed = (*runs[0].key_data, step // config.steps_per_pass, 1) if config.shuffle else None
        chunk_order = _get_chunk_order(self.row_count // size, seed)
        chunks = []
        for index in range(start // size, ceil_divide(stop, size)):
            shift = (chunk_order[index] - index) * size
            lower, upper = max(start, index * size), min(stop, (index + 1) * size)
            chunks.append(self._read_rows(lower + shift, upper + shift))
        # Padding the last window to the common shape avoids a second compilation.
        window = jax.tree.map(
            lambda *parts: pad_rows(np.concatenate(parts), self.window_size), *chunks
        )
        data, _ = _put_on_devices(window, self.mean_weight, self.mesh, self.shard_batches)
        steps = range(start_step, start_step + ceil_divide(stop - start, config.batch_size))
        return _create_block(
            runs, data, np.arange(stop - start), steps, self.step_count, start_step
        )

    def _read_rows(self, start: int, stop: int) -> Dataset:
        rows = jax.tree.map(lambda array: np.array(array[start:stop]), self.host_data)
        for array in jax.tree.leaves(self.host_data):
            # Release the pages that were read, which would count towards the resident memory. A
            # copy-on-write map (mode "c") may hold changes that exist nowhere else.
            mapping = getattr(array, "_mmap", None)
            if mapping is not None and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
                mapping.madvise(mmap.MADV_DONTNEED)
        return self.validate_rows(rows, start)


@lru_cache(8)  # an epoch's windows share the order
def _get_chunk_order(chunk_count: int, seed: tuple[int, ...] | None) -> np.ndarray:
    """Return the order of `chunk_count` complete chunks, followed by any incomplete one."""
    order = np.random.default_rng(seed).permutation(chunk_count) if seed else np.arange(chunk_count)
    return np.append(order, chunk_count)
