"""The compiled loop: many update steps in one call, for one run or for a vectorised group.

It knows nothing about models, epochs, early stopping or checkpoints. The host passes it traced
functions, row indices and a range of steps. The result does not depend on how the steps are
divided between calls.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn.core import prng
from jaxnn.core.backpropagation import Batch
from jaxnn.runtime import compilation
from jaxnn.runtime.compiler_options import CompilerOptions
from jaxnn.runtime.jaxpr import is_prng_key
from jaxnn.runtime.sharding import MESH_AXIS
from jaxnn.runtime.tracing import TracedFunction
from jaxnn.runtime.types import PyTree
from jaxnn.training import optimizers
from jaxnn.training.config import Dataset
from jaxnn.training.models.base import StepInputs
from jaxnn.training.step import TrainState

MAX_CACHED_LOOPS = 16

# On a CPU, XLA compiles a loop to one kernel if it reads only small arrays. The steps therefore
# read their batches from a small chunk. See `SINGLE_KERNEL_OPTIONS` for the effect on speed.
MAX_CHUNK_ELEMENTS = 2**13
MAX_CHUNK_LENGTH = 64  # steps


class StaticLoopConfig(NamedTuple):
    """What compiled code depends on, besides the traced functions and the shapes of arrays."""

    run_count: int
    mesh: Mesh | None
    options: CompilerOptions


class LoopState(NamedTuple):
    """The state that persists between calls, and that a checkpoint stores."""

    train: TrainState
    # Since the last record: the sum of each auxiliary value, and the number of steps in the sums.
    auxiliary_totals: tuple[dict[str, PyTree], Array] | None


class LoopOutput(NamedTuple):
    """The carry of the loop, and the result of a call."""

    state: LoopState
    costs: Array  # for each step of the block; zero for the steps that this call did not take
    records: dict[str, PyTree]  # each array has a leading axis of the record buffer's capacity
    step_values: PyTree = None  # within the loop, what records read from the latest step
    is_finite: Array | None = None  # after the loop, False if the run has diverged


def encode_step_range(
    block_start: int, skipped_steps: int, boundaries: list[int], record_capacity: int
) -> np.ndarray:
    """Pack a call's steps into one array, because each array is a separate transfer.

    `boundaries` holds the start index, each index at which a record is due, and the stop index.
    """
    header = [block_start % 2**32, (block_start - skipped_steps) % 2**32, len(boundaries) - 2]
    offsets = [boundary - block_start for boundary in boundaries]
    return np.array(header + offsets + [0] * (record_capacity + 2 - len(offsets)), np.uint32)


def _run_steps(
    config: StaticLoopConfig,
    # With several runs, each of these four arguments has a leading axis of runs.
    settings: dict[str, Array],
    state: LoopState,
    key_data: Array,
    row_indices: Array | None,  # (steps, batch size), or None if every step takes all rows
    # All runs share the rest.
    take_step: TracedFunction,
    compute_records: TracedFunction | None,
    data: Dataset,
    row_counts: Array,  # for each step of the block, the number of real rows
    step_range: Array,  # see `encode_step_range`
) -> LoopOutput:
    (first_index, first_step, record_count), boundaries = step_range[:3], step_range[3:]
    step_shapes, dtype = take_step.output_shapes, take_step.output_shapes.cost.dtype
    record_shapes = compute_records.output_shapes if compute_records else {}

    batch_size = len(data.x) if row_indices is None else row_indices.shape[1]
    batch_elements = config.run_count * batch_size * optax.tree.size(data) // len(data.x)
    chunk_length = int(np.clip(MAX_CHUNK_ELEMENTS // batch_elements, 1, MAX_CHUNK_LENGTH))

    def gather_inputs(offset: Array) -> StepInputs:
        """Return the inputs of the step at `offset` in the block."""
        rows, row_count = data, jnp.asarray(batch_size)
        if row_indices is not None:
            indices, row_count = row_indices[offset], row_counts[offset]
            rows = jax.tree.map(lambda array: array.at[indices].get(mode="promise_in_bounds"), data)
        weights = (jnp.arange(batch_size) < row_count).astype(dtype) / row_count.astype(dtype)
        # Sample weights have a mean of one over all rows, so they take effect at any batch size.
        batch = Batch(rows.x, rows.y, weights if rows.weights is None else weights * rows.weights)
        if config.mesh is not None and config.run_count == 1:
            batch = lax.with_sharding_constraint(
                batch, NamedSharding(config.mesh, PartitionSpec(MESH_AXIS))
            )
        batch = batch._replace(key=prng.fold_in(key_data, first_index + offset))
        step = (first_step + offset).astype(np.int32)
        return StepInputs(batch, row_count < batch_size, step, key_data)

    def run_step(chunk: StepInputs, index: Array, carry: LoopOutput) -> LoopOutput:
        inputs = jax.tree.map(lambda array: array[index], chunk)
        output = take_step(settings, carry.state.train, inputs)
        state = LoopState(
            jax.tree.map(cast_like, output.state, carry.state.train),
            optax.tree.add(carry.state.auxiliary_totals, output.auxiliary),
        )
        return LoopOutput(state, carry.costs.at[index].set(output.cost), {}, output.step_values)

    def run_range(start: Array, stop: Array, carry: LoopOutput) -> LoopOutput:
        """Take the steps from `start` to `stop`, and gather the inputs of a chunk at a time."""

        def run_chunk(index: Array, carry: LoopOutput) -> LoopOutput:
            offsets = start + index * chunk_length + jnp.arange(chunk_length, dtype=np.uint32)
            # With a constant count of one, XLA removes the inner loop.
            step_count = 1 if chunk_length == 1 else (offsets < stop).sum()
            output = lax.fori_loop(
                0,
                step_count,
                partial(run_step, jax.vmap(gather_inputs)(offsets)),
                carry._replace(costs=jnp.zeros(chunk_length, dtype), records={}),
            )
            # With a scatter here, the kernel's matrix products take about five times as long.
            costs = lax.dynamic_update_slice(carry.costs, output.costs, offsets[:1])
            return output._replace(costs=costs, records=carry.records)

        chunk_count = (stop - start + chunk_length - 1) // chunk_length
        return lax.fori_loop(np.uint32(0), chunk_count, run_chunk, carry)

    def run_segment(index: Array, carry: LoopOutput) -> LoopOutput:
        """Take the steps up to the next boundary, and the records if they are due there."""
        stop, is_due = boundaries[index + 1], index < record_count
        carry = run_range(boundaries[index], stop, carry)
        arguments = settings, carry.state, carry.step_values, (first_step + stop).astype(np.int32)
        values = lax.cond(
            is_due,
            compute_records,  # type: ignore[arg-type]
            lambda *_: optax.tree.zeros_like(record_shapes),
            *arguments,
        )
        records = jax.tree.map(lambda buffer, new: buffer.at[index].set(new), carry.records, values)
        totals = jax.tree.map(lambda sums: jnp.where(is_due, 0, sums), carry.state.auxiliary_totals)
        return carry._replace(state=LoopState(carry.state.train, totals), records=records)

    capacity = len(boundaries) - 2
    carry = LoopOutput(
        state,
        jnp.zeros(len(row_counts) + chunk_length, dtype),  # the last chunk may exceed the block
        jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), record_shapes),
        optax.tree.full_like(step_shapes.step_values, np.nan),  # for a record at step 0
    )
    if compute_records:
        carry = lax.fori_loop(np.uint32(0), record_count + 1, run_segment, carry)
    else:
        carry = run_range(boundaries[0], boundaries[1], carry)
    checked_arrays = [leaf.ravel() for leaf in jax.tree.leaves(carry.state.train.params)]
    if not optimizers.skips_non_finite(state.train.opt_state):
        checked_arrays.append(carry.costs)
    is_finite = jnp.isfinite(jnp.concatenate(checked_arrays)).all()
    return carry._replace(step_values=None, is_finite=is_finite)


def cast_like(leaf: Array, reference: Array) -> Array:
    """Return `leaf` with the dtype of `reference` and no weak type, so that loop states match."""
    return leaf if is_prng_key(leaf) else jnp.asarray(leaf).astype(jnp.result_type(reference))


def _apply_program(
    config: StaticLoopConfig, arguments: tuple, program: TracedFunction, *shared: PyTree
) -> PyTree:
    result = program(*arguments, *shared)
    return jax.tree.map(cast_like, result, result)


def _build_jitted_function(
    function: Callable[..., PyTree], config: StaticLoopConfig
) -> Callable[..., PyTree]:
    """Jit a function of per-run and shared arguments. A mesh shards the runs of a group."""

    def call_for_run(run_arguments: tuple, shared_arguments: tuple) -> PyTree:
        return function(config, *run_arguments, *shared_arguments)

    call = jax.vmap(call_for_run, (0, None)) if config.run_count > 1 else call_for_run
    if config.mesh is None:
        return compilation.jit_with_options(call, config.options)
    sharded, replicated = PartitionSpec(MESH_AXIS), PartitionSpec()
    if config.run_count > 1:
        call = jax.shard_map(
            call,
            mesh=config.mesh,
            in_specs=(sharded, replicated),
            out_specs=sharded,
            check_vma=False,
        )
    output_sharding = NamedSharding(config.mesh, replicated)  # every process reads the results
    return compilation.jit_with_options(call, config.options, out_shardings=output_sharding)


_loop_cache = compilation.CompilationCache(MAX_CACHED_LOOPS, _build_jitted_function)
# Each loop has a program for initialisation and one for evaluation.
_program_cache = compilation.CompilationCache(2 * MAX_CACHED_LOOPS, _build_jitted_function)


def run_steps(
    config: StaticLoopConfig, run_arguments: tuple, shared_arguments: tuple
) -> LoopOutput:
    """Call `_run_steps`, which names the arguments. It returns before the device has finished."""
    return _loop_cache.call(_run_steps, config, run_arguments, shared_arguments)


def call_program(
    config: StaticLoopConfig, program: TracedFunction, run_arguments: tuple, *shared: PyTree
) -> PyTree:
    """Return `program(*run_arguments, *shared)` for each run."""
    return _program_cache.call(_apply_program, config, (run_arguments,), (program, *shared))
