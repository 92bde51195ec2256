"""Validates the arguments that `train` and `sweep` share, and turns them into runs."""

import os
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real

import jax
import numpy as np
from jax import Array

from jaxnn.core import prng
from jaxnn.core.network import Network
from jaxnn.core.types import validate_integer
from jaxnn.core.validation import validate_clip, validate_inputs
from jaxnn.runtime import sharding
from jaxnn.runtime.padding import ceil_divide
from jaxnn.runtime.precision import run_in_dtype
from jaxnn.runtime.types import PyTree
from jaxnn.training.config import (
    MATMUL_PRECISIONS,
    Dataset,
    Job,
    LoopConfig,
    Metric,
    RunConfig,
    StepConfig,
)
from jaxnn.training.loop.scheduler import train_many
from jaxnn.training.models.params import (
    describe_architecture,
    get_compute_dtype,
    put_params_on_device,
)
from jaxnn.training.privacy.accounting import PrivacyPhase
from jaxnn.training.runs import Epoch, Interrupted, Run, State


def raise_first_violation(*rules: tuple[object, str]) -> None:
    """Raise ValueError with the message of the first `(is_violated, message)` pair that is true."""
    for is_violated, message in rules:
        if is_violated:
            raise ValueError(message)


def _require_function(name: str, value: object) -> tuple[bool, str]:
    is_valid = value is None or callable(value)
    return not is_valid, f"{name} must be a function or None; got {type(value).__name__}."


def _is_none_or_below(value: object, limit: float) -> bool:
    return value is None or (isinstance(value, Real) and 0 <= float(value) < limit)


def validate_step_config(step: StepConfig) -> None:
    """Raise ValueError for an invalid argument or combination."""
    has_objective, is_private = step.objective is not None, step.noise_multiplier is not None
    records = {} if step.record is None else step.record
    validate_clip(step.clip)
    if step.batch_size is not None:
        validate_integer(step.batch_size, "batch_size")
    raise_first_violation(
        (
            not hasattr(step.optimizer, "update") or callable(step.optimizer),
            "optimizer must be an optax.GradientTransformation, such as optax.adam(1e-3); "
            f"got {step.optimizer!r}.",
        ),
        (
            step.gradient not in ("backprop", "autodiff"),
            f"gradient must be one of backprop, autodiff; got {step.gradient!r}.",
        ),
        (
            step.precision not in MATMUL_PRECISIONS,
            f"precision must be one of {', '.join(MATMUL_PRECISIONS)}; got {step.precision!r}.",
        ),
        _require_function("transform", step.transform),
        _require_function("objective", step.objective),
        (
            not callable(step.ema_decay) and not _is_none_or_below(step.ema_decay, 1),
            f"ema_decay must be a number in [0, 1), a schedule or None; got {step.ema_decay!r}.",
        ),
        (
            not _is_none_or_below(step.noise_multiplier, np.inf),
            "noise_multiplier must be a finite number of at least 0, or None; "
            f"got {step.noise_multiplier!r}.",
        ),
        (
            not isinstance(records, Mapping)
            or not all(isinstance(name, str) and callable(records[name]) for name in records),
            f"record must map names to functions; got {step.record!r}.",
        ),
        (
            not has_objective and not isinstance(step.net, Network),
            "objective is required unless net is one Network; got objective=None.",
        ),
        (
            is_private and has_objective,
            "noise_multiplier cannot be used with an objective, whose gradient is not a sum of "
            "clipped per-example gradients.",
        ),
        (
            is_private and step.clip is None,
            "noise_multiplier requires clip, the norm that scales the noise; got clip=None.",
        ),
        (
            step.clip is not None and (has_objective or step.gradient != "backprop"),
            "clip needs per-example gradients from backprop, so it cannot be used with an "
            "objective or autodiff. To clip the whole gradient, use optax.clip_by_global_norm.",
        ),
    )


def validate_record_steps(record_at: Iterable[int] | None) -> list[int] | None:
    """Return the distinct steps of `record_at` in increasing order."""
    if record_at is None:
        return None
    if not np.iterable(record_at):
        raise ValueError(f"record_at must be a sequence of steps; got {record_at!r}.")
    return sorted({validate_integer(step, "Each step in record_at", 0) for step in record_at})


def create_loop_config(
    step: StepConfig,
    row_count: int,
    validation: Dataset | None,
    *,
    epochs: int | None,
    steps: int | None,
    shuffle: bool | None,
    every: int | None,
    record_at: Sequence[int] | None,
    patience: int | None,
    metric: Metric | None,
    callback: Callable[[Epoch], object] | None = None,
    state: State | None = None,
) -> LoopConfig:
    """Validate the keyword arguments, which are those of `train`, and return their schedule."""
    raise_first_violation(
        _require_function("metric", metric),
        _require_function("callback", callback),
        (
            not isinstance(state, State | None),
            f"state must be the .state of an earlier run; got {type(state).__name__}.",
        ),
        (
            (epochs is None) == (steps is None),
            f"Pass one of epochs and steps; got epochs={epochs} and steps={steps}.",
        ),
        (
            every is not None and record_at is not None,
            "Pass at most one of every and record_at; got both.",
        ),
        (
            validation is None and (patience is not None or metric is not None),
            "patience and metric require validation=(x, y); got validation=None.",
        ),
        (
            metric is not None and not isinstance(step.net, Network),
            "metric receives a network's outputs, so net must be one Network. For another model, "
            "return the score from an objective whose `training` parameter is False.",
        ),
        (
            step.noise_multiplier is not None and shuffle is not None and not shuffle,
            "noise_multiplier draws each batch by Poisson sampling; got shuffle=False.",
        ),
    )
    # With an objective, only a metric requires the validation rows to be inputs of the network.
    if metric is not None and validation is not None and isinstance(step.net, Network):
        try:
            validate_inputs(step.net, validation.x, validation.x.dtype)
        except ValueError as error:
            raise ValueError(f"In the validation data, {error}") from None
    batch_size = int(min(step.batch_size or row_count, row_count))
    steps_per_epoch = ceil_divide(row_count, batch_size)
    start_step = skipped_steps = 0
    if state is not None:
        start_step, *previous_sizes, was_shuffled, _ = state.data_iterator
        if previous_sizes != [row_count, batch_size]:  # start a new epoch
            start_step = ceil_divide(start_step, steps_per_epoch) * steps_per_epoch
        skipped_steps = start_step - state.step
        shuffle = was_shuffled if shuffle is None else shuffle
    if epochs is None:
        step_count = validate_integer(steps, "steps", 0)
    else:
        step_count = validate_integer(epochs, "epochs", 0) * steps_per_epoch

    def compute_metric(outputs: np.ndarray, data: Dataset) -> float:
        return float(metric(outputs, jax.device_get(data.y)))  # type: ignore[misc]

    return LoopConfig(
        row_count=row_count,
        batch_size=batch_size,
        stop_step=start_step + step_count,
        steps_per_epoch=steps_per_epoch,
        shuffle=None if shuffle is None else bool(shuffle),
        poisson_sampling=step.noise_multiplier is not None,
        patience=None if patience is None else validate_integer(patience, "patience"),
        metric=None if metric is None else compute_metric,
        callback=callback,
        record_interval=None if every is None else validate_integer(every, "every"),
        record_steps=None if record_at is None else [index + skipped_steps for index in record_at],
        start_step=start_step,
        skipped_steps=skipped_steps,
    )


def create_run(
    step: StepConfig,
    job: Job,
    params: PyTree,
    key: Array | None,
    validation: Dataset | None,
    state: State | None = None,
    **labels: object,
) -> RunConfig:
    """Return a run of `job`. Without `key`, a private run is keyed by the system's entropy."""
    key_data = state.data_iterator.key_data if state else prng.ZERO_KEY_DATA
    phases: tuple[PrivacyPhase, ...] = ()
    if step.noise_multiplier is not None:
        key_data = np.frombuffer(secrets.token_bytes(8), np.uint32)
        sampling_rate = job.loop_config.batch_size / job.loop_config.row_count
        phase = PrivacyPhase(float(step.noise_multiplier), sampling_rate, 0)
        phases = (*state.privacy.phases, phase) if state and state.privacy else (phase,)
    return RunConfig(
        job,
        params,
        key_data if key is None else np.asarray(prng.get_key_data(key)),
        validation=validation,
        state=state,
        privacy_phases=phases,
        labels={"architecture": describe_architecture(step.net, params), **labels},
    )


def run_training(
    create_runs: Callable[[], list[RunConfig]],
    params: PyTree,
    checkpoint: str | os.PathLike[str] | None,
    progress: bool | None,
    n_jobs: int | None = None,
) -> list[Run]:
    """Create and train the runs in the dtype of `params`, and return them as users get them."""

    def train_runs() -> list[Run]:
        return train_many(
            create_runs(), n_jobs=n_jobs, checkpoint_directory=checkpoint, progress=progress
        )

    try:
        with sharding.clear_context_mesh():
            runs = run_in_dtype(get_compute_dtype(params), train_runs)
            return list(map(put_params_on_device, runs))
    except Interrupted as interrupted:
        raise Interrupted(list(map(put_params_on_device, interrupted.runs))) from None
