"""Training of one model."""

import os
from collections.abc import Callable, Iterable, Mapping

import optax
from jax import Array
from jax.sharding import Mesh

from jaxnn.runtime.types import ArrayLike, PyTree
from jaxnn.training.arguments import (
    create_loop_config,
    create_run,
    run_training,
    validate_record_steps,
    validate_step_config,
)
from jaxnn.training.config import (
    Dataset,
    Job,
    Metric,
    Networks,
    Objective,
    Optimizer,
    Record,
    RunConfig,
    StepConfig,
    Transform,
)
from jaxnn.training.data.validation import load_data
from jaxnn.training.models.base import select_layout
from jaxnn.training.models.params import prepare_params
from jaxnn.training.runs import Diverged, Epoch, Run, State


def train(
    net: Networks,
    params: PyTree,
    x: ArrayLike,
    y: PyTree = None,
    *,
    optimizer: Optimizer,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    key: Array | None = None,
    weights: ArrayLike | None = None,
    transform: Transform | None = None,
    objective: Objective | None = None,
    clip: float | None = None,
    noise_multiplier: float | None = None,
    ema_decay: float | optax.Schedule | None = None,
    record: Mapping[str, Record] | None = None,
    every: int | None = None,
    record_at: Iterable[int] | None = None,
    validation: tuple[PyTree, ...] | None = None,
    patience: int | None = None,
    metric: Metric | None = None,
    callback: Callable[[Epoch], object] | None = None,
    state: State | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    gradient: str = "backprop",
    precision: str = "float32",
    progress: bool | None = None,
) -> Run:
    """Train a model in a compiled loop.

    Args:
        net: A network. With an `objective`, also a dict of networks, or None for any other model.
        params: The initial parameters, which are not modified. For a dict of networks, a dict with
            the same keys and any extra arrays. With `net=None`, any pytree.
        x: The inputs, (rows, inputs). A large memory map is streamed.
        y: The targets, as for `cost`. With an `objective`: an array of any shape with the same
            rows, a tuple or dict of such arrays, or None.
        optimizer: An optax optimizer.
        epochs: The number of epochs. When a checkpoint is resumed, it is the total.
        steps: The number of steps, in place of `epochs`.
        batch_size: The rows in a step, or None for all. An epoch's last batch may be smaller.
        shuffle: Whether each epoch has a new row order. The default is True, unless a checkpoint
            or a `state` was created with False.
        key: The PRNG key for shuffling, dropout and the transform. The default is that of `state`,
            or `key(0)`. With `noise_multiplier`, omit it: a known key voids the privacy guarantee.
        weights: Sample weights, (rows,).
        transform: A JAX function `(x, y, key) -> (x, y)` that is applied to each training batch.
        objective: A JAX function `(params, x, y, key)` of one batch that returns the cost, or the
            cost and a dict of auxiliary values to record. It replaces the network's cost and
            penalties. It can also have parameters named `step`, `training` and `net`.
        clip: The maximum norm of each per-example gradient, applied before their mean is taken.
        noise_multiplier: Train with DP-SGD, with noise of this standard deviation times `clip`.
        ema_decay: The decay of an exponential moving average (EMA) of the parameters: a number, or
            a schedule of the step. The average is what is validated, recorded and returned.
        record: JAX functions by name, which run inside the loop and return any pytree. Parameters
            named `grads`, `updates` or `step` receive those of the latest step, and any other first
            parameter receives `params`.
        every: The number of steps between records. The default is one epoch.
        record_at: The steps at which to take records, in place of `every`. It may include 0.
        validation: `(x, y)` or `(x, y, weights)`, which is evaluated after each epoch.
        patience: For early stopping, the number of epochs without a better validation score after
            which training stops. The parameters of the best epoch are returned.
        metric: A NumPy function `(outputs, y) -> number` to use as the score. Lower is better.
        callback: A function that receives an `Epoch` after each epoch, and returns True to stop.
        state: An earlier run's `state`, to continue its moments, row orders and schedules. `epochs`
            and `steps` then count from there.
        checkpoint: A directory to save checkpoints in. Repeating the call resumes from it.
        mesh: The devices to shard each batch over. Each process passes its own rows.
        gradient: "backprop" uses hand-written derivatives, and "autodiff" uses only `jax.grad`.
        precision: The precision of matrix products: "float32", "tf32" or "bfloat16".
        progress: Whether to show a progress bar. By default, long interactive runs show one.

    Returns:
        The `Run`, with the trained `params` and their history.

    Raises:
        Diverged: If the cost or a parameter becomes non-finite.
        Interrupted: On Ctrl-C. Its `run` holds the training so far.

    >>> net, x, y = jaxnn.mlp([2, 16, 2]), [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> params = jaxnn.init(net, jax.random.key(0))
    >>> run = jaxnn.train(net, params, x, y, optimizer=optax.adam(0.05), epochs=200)
    >>> print(jaxnn.predict(net, run.params, x))
    [0 1 1 0]
    """
    step = StepConfig(
        net, optimizer, batch_size, transform, objective, clip, noise_multiplier, ema_decay, record,
        gradient, precision,
    )  # fmt: skip
    params = prepare_params(net, params)
    validate_step_config(step)
    record_at = validate_record_steps(record_at)

    def create_runs() -> list[RunConfig]:
        data = Dataset(x, y, weights)
        source, validation_data = load_data(
            step, params, data, validation, mesh, shard_batches=True
        )
        loop_config = create_loop_config(
            step, source.row_count, validation_data, epochs=epochs, steps=steps, shuffle=shuffle,
            every=every, record_at=record_at, patience=patience, metric=metric, callback=callback,
            state=state,
        )  # fmt: skip
        job = Job(lambda: step, loop_config, source, select_layout(step, params))
        return [create_run(step, job, params, key, validation_data, state)]

    [run] = run_training(create_runs, params, checkpoint, progress)
    if run.diverged:
        raise Diverged(run)
    return run
