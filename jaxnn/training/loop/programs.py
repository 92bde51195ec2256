"""Traces a job's functions, so that the compiled loop runs the user's code as it is now."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, ShapeDtypeStruct

from jaxnn.runtime.pytrees import replace_float_arrays
from jaxnn.runtime.tracing import TracedFunction, trace_function
from jaxnn.runtime.types import PyTree
from jaxnn.training import optimizers
from jaxnn.training.config import MATMUL_PRECISIONS, Dataset, RunConfig, StepConfig
from jaxnn.training.data.sources import get_batch_shapes
from jaxnn.training.loop.compiled import LoopState
from jaxnn.training.models.base import (
    FlatModel,
    Model,
    NetworkModel,
    StepInputs,
    compute_records,
    select_arguments,
)
from jaxnn.training.models.objective import ObjectiveModel
from jaxnn.training.privacy.dp_sgd import PrivateModel
from jaxnn.training.step import StepOutput, TrainState, get_eval_params, take_step

STEP_SHAPE: PyTree = ShapeDtypeStruct((), np.int32)


class Programs(NamedTuple):
    """A job's traced functions. The first argument of each is a run's settings.

    Attributes:
        initialize_state: `(settings, params) -> TrainState`.
        take_step: `(settings, TrainState, StepInputs) -> StepOutput`. Its `auxiliary` is the term
            to add to the totals, and its `step_values` are only those that a record reads.
        compute_records: `(settings, LoopState, step_values, step) -> dict`, if there are records
            or auxiliary values.
        evaluate_state: `(settings, TrainState, data, step) -> (cost, outputs, eval_params)`,
            unless all three would be None.
    """

    initialize_state: TracedFunction
    take_step: TracedFunction
    compute_records: TracedFunction | None
    evaluate_state: TracedFunction | None


def create_model(config: StepConfig, run: RunConfig) -> Model:
    if config.objective is not None:
        return ObjectiveModel(config, run)
    if config.noise_multiplier is not None:
        return PrivateModel(config, run.job.loop_config.batch_size)
    return FlatModel(config, run.job.layout) if run.job.layout.is_flat else NetworkModel(config)


def trace_programs(run: RunConfig) -> Programs:
    """Trace the functions of `run.job`, with `run` as the example of its runs' shapes."""
    job, example_config = run.job, run.job.build_step(**run.settings)

    def trace_with_model(function: Callable[..., PyTree], *arguments: PyTree) -> TracedFunction:
        def call_with_model(settings: dict[str, Array], *arguments: PyTree) -> PyTree:
            config = job.build_step(**settings)
            config = copy.replace(config, net=job.layout.net or config.net)
            with jax.default_matmul_precision(MATMUL_PRECISIONS[config.precision]):
                return function(create_model(config, run), *arguments)

        return trace_function(call_with_model, run.settings, *arguments)

    def take_records(model: Model, state: LoopState, step_values: PyTree, step: Array) -> PyTree:
        params, step_values = job.layout.unpack((get_eval_params(model, state.train), step_values))
        params = replace_float_arrays(run.params, params)
        records = compute_records(example_config, params, **step_values, step=step)
        sums, step_count = state.auxiliary_totals or ({}, 1)
        if duplicates := set(records) & set(sums):
            raise ValueError(
                "record and the objective's auxiliary values must have different names; both have "
                f"{sorted(duplicates)}."
            )
        return records | jax.tree.map(lambda total: total / step_count, sums)

    def evaluate_state(model: Model, state: TrainState, data: Dataset, step: Array) -> PyTree:
        params = get_eval_params(model, state)
        return (
            None if data is None else model.compute_validation_cost(params, data, step),
            None if job.loop_config.metric is None else model.compute_outputs(params, data.x),
            params if state.has_eval_params else None,
        )

    initialize = trace_with_model(_initialize_state, job.layout.pack(run.float_params))
    state = initialize.output_shapes
    step = trace_with_model(_take_step, state, StepInputs(get_batch_shapes(run), False, STEP_SHAPE))
    _, _, totals, step_values = step.output_shapes
    has_records = bool(example_config.record or totals)
    has_schedule = job.loop_config.record_interval or job.loop_config.record_steps is not None
    if has_schedule and not has_records:
        raise ValueError(
            "every and record_at select the steps at which records are taken; got no record and "
            "no auxiliary values from an objective."
        )
    is_evaluated = run.validation is not None or state.has_eval_params
    return Programs(
        initialize,
        step,
        trace_with_model(take_records, LoopState(state, totals), step_values, STEP_SHAPE)
        if has_records
        else None,
        trace_with_model(evaluate_state, state, run.validation, STEP_SHAPE)
        if is_evaluated
        else None,
    )


def _initialize_state(model: Model, params: PyTree) -> TrainState:
    opt_state = model.config.optimizer.init(params)
    optimizers.validate_opt_state(opt_state)
    return TrainState(params, opt_state, None if model.config.ema_decay is None else params)


def _take_step(model: Model, state: TrainState, inputs: StepInputs) -> StepOutput:
    new_state, cost, auxiliary, step_values = take_step(model, state, inputs)
    read_values = select_arguments((model.config.record or {}).values(), step_values)
    if "updates" in read_values:  # those of frozen arrays are not applied
        read_values["updates"] = model.replace_frozen(
            read_values["updates"], optax.tree.zeros_like(state.params)
        )
    if not auxiliary:
        return StepOutput(new_state, cost, None, read_values)
    # A step that the optimizer skips as non-finite is not counted.
    is_finite = jnp.isfinite(cost)
    terms = jax.tree.map(
        lambda value: jnp.where(is_finite, jnp.asarray(value, cost.dtype), 0), auxiliary
    )
    return StepOutput(new_state, cost, (terms, is_finite.astype(np.int32)), read_values)
