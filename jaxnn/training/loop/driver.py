"""Calls the compiled loop for one group of runs, and processes the results on the host."""

import copy
import threading
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxnn.runtime import sharding
from jaxnn.runtime.compiler_options import UNOPTIMIZED_OPTIONS, get_compiler_options
from jaxnn.runtime.jaxpr import count_operations
from jaxnn.runtime.process.thread_pool import prefetch_one
from jaxnn.runtime.pytrees import replace_float_arrays
from jaxnn.runtime.types import PyTree
from jaxnn.training import constants, optimizers
from jaxnn.training.config import RunConfig
from jaxnn.training.data.sources import StepBlock
from jaxnn.training.loop import compiled
from jaxnn.training.loop.compiled import LoopOutput, LoopState
from jaxnn.training.loop.early_stopping import EarlyStopping, select_runs
from jaxnn.training.loop.history import COST, SCORE, VALIDATION_COST, History
from jaxnn.training.loop.programs import Programs
from jaxnn.training.loop.run_builder import build_runs, fetch_arrays
from jaxnn.training.runs import Epoch, Run
from jaxnn.training.step import TrainState


def _stack_runs(trees: list[PyTree]) -> PyTree:
    """Give the arrays a leading axis of runs, unless there is only one run."""
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


class Driver:
    """Trains runs of one job together. With several runs, device arrays have an axis of runs."""

    def __init__(self, runs: Sequence[RunConfig], programs: Programs) -> None:
        first_run, run_count = runs[0], len(runs)
        self.runs, self.job, self.config = runs, first_run.job, first_run.job.loop_config
        self.is_interrupted = False  # by a `KeyboardInterrupt` from the callback
        is_shared = all(run.validation is first_run.validation for run in runs)
        run_values = _stack_runs(
            [(run.settings, run.key_data, None if is_shared else run.validation) for run in runs]
        )
        self.settings, self.key_data, self.run_validation = self.put_on_devices(run_values)
        self.shared_validation = self.put_on_devices(first_run.validation if is_shared else None)
        # Constants, such as a teacher's weights, are transferred once instead of at each call.
        self.programs: Programs = self.put_on_devices(programs)

        self.operation_count = count_operations(programs.take_step.jaxpr)  # in one step of one run
        options = get_compiler_options(self.operation_count)
        self.static = compiled.StaticLoopConfig(run_count, self.job.source.mesh, options)

        self.state = self.initialize_state(_stack_runs([run.initial_iterate for run in runs]))
        if first_run.state is not None:
            params, opt_state, ema_params = self.job.layout.unpack(self.state.train)
            restored = TrainState(
                params,
                optimizers.restore_opt_state(first_run.state.optimizer, opt_state),
                None if ema_params is None else first_run.float_params,
            )
            self.state = self.state._replace(
                train=self.put_on_devices(self.job.layout.pack(restored))
            )

        shapes = programs.compute_records.output_shapes if programs.compute_records else {}
        record_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
        # A call must have room for the record at step 0 and for a later one.
        capacity = max(2, constants.RECORD_BUFFER_BYTES // max(1, record_bytes))
        self.record_capacity = min(capacity, constants.MAX_RECORDS_PER_CALL) if shapes else 0
        self.history = History(self.config, run_count, shapes)
        self.stopping = EarlyStopping(self.config, run_count)

    def put_on_devices(self, tree: PyTree) -> PyTree:
        return sharding.replicate_tree(tree, self.job.source.mesh)

    def initialize_state(self, params: PyTree) -> LoopState:
        """Return the state before the first step."""
        shapes = self.programs.take_step.output_shapes.auxiliary
        totals = _stack_runs(
            [jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)] * len(self.runs)
        )
        params, totals = self.put_on_devices((self.job.layout.pack(params), totals))
        static = self.static._replace(options=UNOPTIMIZED_OPTIONS)
        return LoopState(
            compiled.call_program(static, self.programs.initialize_state, (self.settings, params)),
            totals,
        )

    def train_runs(self, stop_event: threading.Event) -> Iterator[None]:
        """Train until every run stops, and yield wherever a checkpoint can be saved."""
        if self.stopping.stopped_by_callback:  # a resumed run asks its callback again
            self._run_callback(self._compute_eval_params(self.state))
        calls = prefetch_one(self._launch_calls())
        while self.history.step < self.config.stop_step and not (
            self.stopping.is_finished or self.is_interrupted or stop_event.is_set()
        ):
            self._process_call(*next(calls))
            yield

    def get_final_arrays(self) -> tuple[PyTree, PyTree, PyTree]:
        """Return the iterate, optimizer state and evaluation parameters if training ended now."""
        state = select_runs(self.stopping.uses_latest_state, self.state, self.stopping.best_state)
        eval_params = self._compute_eval_params(state)
        return self.job.layout.unpack((state.train.params, state.train.opt_state, eval_params))

    def finish_runs(self) -> Iterator[Run]:
        """Close any incomplete epoch and yield the runs. Save the checkpoint before this."""
        if self.history.close_open_epoch():
            self._end_epoch(*self._evaluate_state(self.state, self.history.step))
        metadata = [config.metadata for config in self.runs]
        runs = build_runs(self.history, self.stopping, self.get_final_arrays(), metadata)
        for run, config in zip(runs, self.runs, strict=True):
            yield copy.replace(run, params=replace_float_arrays(config.params, run.params))

    def _launch_calls(self) -> Iterator[tuple[StepBlock, int, LoopOutput, PyTree]]:
        """Launch one call after another, without waiting for their results."""
        config, state, step = self.config, self.state, self.history.step
        speedup = 1 if jax.default_backend() == "cpu" else constants.ACCELERATOR_SPEEDUP
        operations_per_run = constants.OPERATIONS_PER_CALL * speedup / len(self.runs)
        max_step_count = max(1, int(operations_per_run / self.operation_count))
        stops_each_epoch = config.callback is not None or self.runs[0].validation is not None
        while step < config.stop_step:
            block = self.job.source.get_block(self.runs, step)
            block = block._replace(row_indices=self.put_on_devices(_stack_runs(block.row_indices)))
            while step < (block_stop := min(block.steps.stop, config.stop_step)):
                epoch_stop = (step // config.steps_per_epoch + 1) * config.steps_per_epoch
                stop = min(
                    block_stop,
                    step + max_step_count,
                    epoch_stop if stops_each_epoch else block_stop,
                )
                record_steps = self.history.get_record_steps(step, stop)
                if len(record_steps) > self.record_capacity:
                    stop = record_steps[self.record_capacity - 1]
                output = self._run_steps(state, block, step, stop)
                state, step = output.state, stop
                is_evaluated = stops_each_epoch and stop == epoch_stop
                yield (
                    block,
                    stop,
                    output,
                    self._evaluate_state(state, stop) if is_evaluated else None,
                )

    def _run_steps(self, state: LoopState, block: StepBlock, start: int, stop: int) -> LoopOutput:
        step_range = compiled.encode_step_range(
            block.steps.start,
            self.config.skipped_steps,
            [start, *self.history.get_record_steps(start, stop), stop],
            self.record_capacity,
        )
        return compiled.run_steps(
            self.static,
            (self.settings, state, self.key_data, block.row_indices),
            (
                self.programs.take_step,
                self.programs.compute_records,
                block.data,
                block.row_counts,
                step_range,
            ),
        )

    def _evaluate_state(self, state: LoopState, step_index: int) -> tuple[PyTree, PyTree, PyTree]:
        """Return the validation cost, outputs and evaluation parameters. Each may be None."""
        if self.programs.evaluate_state is None:
            return None, None, None
        step = np.array(step_index - self.config.skipped_steps).astype(np.int32)
        run_arguments = self.settings, state.train, self.run_validation
        return compiled.call_program(
            self.static, self.programs.evaluate_state, run_arguments, self.shared_validation, step
        )

    def _compute_eval_params(self, state: LoopState) -> PyTree:
        """Return the evaluation parameters, or None if they are `state.train.params`."""
        if not state.train.has_eval_params:
            return None
        *_, eval_params = self._evaluate_state(state, self.history.step)
        return eval_params

    def _process_call(
        self, block: StepBlock, stop: int, output: LoopOutput, evaluation: PyTree
    ) -> None:
        """Wait for a call, add its results to the history, and stop the runs that diverged."""
        start = self.history.step
        costs, records, is_finite = fetch_arrays(
            (output.costs, output.records, output.is_finite), len(self.runs)
        )
        self._stop_diverged(~is_finite & self.stopping.is_running, block, stop)
        self.state = output.state
        if count := len(self.history.get_record_steps(start, stop)):
            self.history.record_chunks.append(
                jax.tree.map(lambda array: array[:, :count].copy(), records)
            )
        self.history.add_costs(costs[:, start - block.steps.start : stop - block.steps.start].T)
        if evaluation is not None:
            self._end_epoch(*evaluation)

    def _stop_diverged(self, diverged: np.ndarray, block: StepBlock, stop: int) -> None:
        """Repeat a call by bisection, to find the last finite state of the runs that diverged.

        The compiled loop therefore does not have to keep a copy of that state.
        """
        state, step = self.state, self.history.step
        upper_bound = stop  # a run in `diverged` has failed by this step
        while diverged.any():
            midpoint = (step + upper_bound + 1) // 2
            output = self._run_steps(state, block, step, midpoint)
            is_finite = fetch_arrays(output.is_finite, len(self.runs))
            failed = diverged & (~is_finite | (midpoint == stop))
            if failed.any() and midpoint > step + 1:
                upper_bound = midpoint
                continue
            self.stopping.stop_diverged(failed, state, step)
            state, step, diverged = output.state, midpoint, diverged & ~failed
            if step == upper_bound:
                upper_bound = stop

    def _end_epoch(self, validation_costs: PyTree, outputs: PyTree, eval_params: PyTree) -> None:
        history, running_indices = self.history, np.flatnonzero(self.stopping.is_running)
        if validation_costs is not None:
            entry = history.entries[-1]
            validation_costs, outputs = fetch_arrays((validation_costs, outputs), len(self.runs))
            entry[VALIDATION_COST] = entry[SCORE] = validation_costs
            if self.config.metric is not None:
                entry[SCORE, running_indices] = [
                    self.config.metric(outputs[index], self.runs[index].validation)  # type: ignore[arg-type]
                    for index in running_indices.tolist()
                ]
            self.stopping.add_scores(entry[SCORE], len(history.entries), self.state, history.step)
        if running_indices.size:
            self._run_callback(eval_params)

    def _run_callback(self, eval_params: PyTree) -> None:
        self.stopping.stopped_by_callback = False
        if self.config.callback is None:
            return
        history, entry = self.history, self.history.entries[-1][:, 0].tolist()
        params = self.state.train.params if eval_params is None else eval_params
        params = self.put_on_devices(self.job.layout.unpack(params))
        epoch = Epoch(
            epoch=len(history.entries),
            params=replace_float_arrays(self.runs[0].params, params),
            cost=entry[COST],
            validation_cost=None if self.runs[0].validation is None else entry[VALIDATION_COST],
            step=history.step - self.config.skipped_steps,
            metric=None if self.config.metric is None else entry[SCORE],
            records=history.get_latest_records(),
        )
        try:
            result = self.config.callback(epoch)
        except KeyboardInterrupt:  # the state is consistent here, so it can still be returned
            self.is_interrupted, result = True, None
        # Only a boolean stops training, not an arbitrary value that a logging call returns.
        is_boolean = getattr(result, "dtype", type(result)) == np.dtype(bool)
        self.stopping.stopped_by_callback = is_boolean and bool(result)
