"""Training of a grid of settings, seeds and models in one call."""

import copy
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jaxnn.core.network import Network, init
from jaxnn.core.types import validate_integer
from jaxnn.runtime.jaxpr import compute_digest
from jaxnn.runtime.process.fork_guard import check_not_forked
from jaxnn.runtime.pytrees import is_array, is_float_array
from jaxnn.runtime.sharding import clear_context_mesh
from jaxnn.runtime.types import ArrayLike, PyTree
from jaxnn.storage.networks import flatten_pytree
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
    LoopConfig,
    Metric,
    Networks,
    Objective,
    Optimizer,
    Record,
    RunConfig,
    StepConfig,
    Transform,
)
from jaxnn.training.data.sources import DataSource
from jaxnn.training.data.validation import load_data
from jaxnn.training.grid import Grid, Settings, call_factory, list_values
from jaxnn.training.loop.programs import trace_programs
from jaxnn.training.models.base import bind_network, select_arguments, select_layout
from jaxnn.training.models.params import get_compute_dtype, prepare_params
from jaxnn.training.runs import Run

# One run before its job is created: the model, its initial parameters, and the labels of its `Run`.
type _Trial = tuple[Networks, PyTree, dict[str, Any]]


def sweep(
    net: Networks | Sequence[Networks] | Callable[..., Networks],
    x: ArrayLike,
    y: PyTree = None,
    *,
    optimizer: Optimizer | Callable[..., Optimizer],
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: Iterable[int] = (0,),
    init_fn: Callable[..., PyTree] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    shuffle: bool | None = None,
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
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    n_jobs: int | None = None,
    gradient: str = "backprop",
    precision: str = "float32",
    progress: bool | None = None,
) -> list[Run]:
    """Train a run for each network, each point of a grid and each seed.

    Each run equals a `train` call from `init(net, jax.random.key(seed))` with that key, except that
    a run that diverges is marked instead of raising. With `noise_multiplier`, the seed determines
    only the initial parameters. The arguments that are not listed here are those of `train`.

    Args:
        net: What `train` accepts, a list of those, or a function from settings to one of those.
            Without an objective, all networks must have the same inputs and kind of target.
        optimizer: An optax optimizer, or a function from settings to one, such as `optax.adam`.
        grid: The values of each setting. A key is passed to each of the network factory, `init_fn`,
            the optimizer factory, the objective and the transform that has a parameter of that
            name. Any other key must be `clip`, `noise_multiplier` or `batch_size`.
        seeds: The seeds for the initial parameters, the shuffling and the dropout.
        init_fn: A function from a key to the initial parameters, in place of `init`. It is required
            with `net=None`.
        objective: As for `train`. A parameter named `net` receives the run's network, here and in
            `record` and `init_fn`.
        mesh: The devices to distribute the runs over.
        n_jobs: The maximum number of CPU threads. The default is the number of cores.

    Returns:
        The `Run`s, ordered by listed network, then by grid point, then by seed.

    >>> net, grid = jaxnn.mlp([1, 1], loss="squared_error"), {"learning_rate": [0.0, 0.3]}
    >>> runs = jaxnn.sweep(net, [[1]], [2], optimizer=optax.sgd, grid=grid, seeds=[0, 1], epochs=9)
    >>> len(runs), jaxnn.best_run(runs).settings
    (4, {'learning_rate': 0.3})
    """
    check_not_forked()
    step = StepConfig(
        None, optimizer, batch_size, transform, objective, clip, noise_multiplier, ema_decay,  # type: ignore[arg-type]
        record, gradient, precision,
    )  # fmt: skip
    is_list = np.iterable(net) and not isinstance(net, Mapping)
    nets = list_values(net if is_list else [net], "net", "networks")
    seeds = list_values(seeds, "seeds", "seeds, such as range(8)")
    settings_grid = Grid(grid or {}, step, [*nets, init_fn])
    with clear_context_mesh():
        trials = list(_create_trials(nets, init_fn, settings_grid.points, seeds))
    load = partial(
        load_data,
        data=Dataset(x, y, weights),
        validation_arrays=validation,
        mesh=mesh,
        shard_batches=False,
    )
    configure_loop = partial(
        create_loop_config, epochs=epochs, steps=steps, shuffle=shuffle, every=every,
        record_at=validate_record_steps(record_at), patience=patience, metric=metric,
    )  # fmt: skip
    create_runs = partial(_create_runs, trials, settings_grid, load, configure_loop)
    return run_training(
        create_runs, [params for _, params, _ in trials], checkpoint, progress, n_jobs
    )


def _get_settings_key(settings: Settings) -> Hashable:
    """Identify grid values by object, because they need not be hashable."""
    return tuple((name, id(value)) for name, value in settings.items())


def _create_trials(
    nets: list[Any], init_fn: Callable[..., PyTree] | None, points: list[Settings], seeds: list[int]
) -> Iterator[_Trial]:
    """Yield the trials in order. Each distinct network and initialisation is created once."""
    networks: dict[Hashable, tuple[int, Networks]] = {}
    initial_params: dict[Hashable, PyTree] = {}
    for (list_index, item), point, seed in product(enumerate(nets), points, seeds):
        network_key = list_index, _get_settings_key(select_arguments([item], point))
        if network_key not in networks:
            net = call_factory(item, "net", point) if callable(item) else item
            networks[network_key] = len(networks), net
        network_index, net = networks[network_key]
        if net is None and init_fn is None:
            raise ValueError("init_fn is required with net=None; got init_fn=None.")
        init_key = network_index, _get_settings_key(select_arguments([init_fn], point)), seed
        if init_key not in initial_params:
            key = jax.random.key(validate_integer(seed, "A seed", 0))
            params = (
                call_factory(bind_network(init_fn, net), "init_fn", point, key)
                if init_fn
                else init(net, key)  # type: ignore[arg-type]
            )
            initial_params[init_key] = prepare_params(net, params)
        labels = {"settings": dict(point), "seed": seed, "network": network_index}
        yield net, initial_params[init_key], labels


def _get_leaf_key(leaf: PyTree) -> Hashable:
    """Identify what is compiled in: the shape of a trained array, and the value of another leaf."""
    if is_float_array(leaf):
        return leaf.shape, leaf.dtype
    if is_array(leaf):
        return compute_digest([flatten_pytree("", leaf)])
    return leaf if isinstance(leaf, Hashable) else id(leaf)


def _check_network_inputs(step: StepConfig, source: DataSource, validation: Dataset | None) -> None:
    """Apply the first layer's own check, because another network may have loaded the data."""
    if not isinstance(step.net, Network) or step.objective is not None:
        return
    first_layer = step.net.parts[0]
    if step.transform is None:
        first_layer.check_inputs(np.asarray(source.host_data.x))
    if validation is not None:
        first_layer.check_inputs(np.asarray(validation.x))


def _create_runs(
    trials: list[_Trial],
    grid: Grid,
    load: Callable[[StepConfig, PyTree], tuple[DataSource, Dataset | None]],
    configure_loop: Callable[[StepConfig, int, Dataset | None], LoopConfig],
) -> list[RunConfig]:
    """Return a run for each trial. Trials that differ only in traceable floats share a job."""
    loaded_data: dict[Hashable, tuple[DataSource, Dataset | None]] = {}
    jobs: dict[Hashable, Job] = {}

    def create_trial_run(trial: _Trial, traced_names: list[str]) -> RunConfig:
        net, params, labels = trial
        point = labels["settings"]
        step, dtype = grid.apply_settings(net, point), get_compute_dtype(params)
        validate_step_config(step)
        # Networks that validate the data in the same way share one copy of it.
        data_format = (
            (net.inputs, net.outputs, net.output, net.loss, type(net.layers[0]))
            if isinstance(net, Network)
            else net is None
        )
        data_key = data_format, dtype, step.batch_size, step.noise_multiplier is None
        if data_key not in loaded_data:
            loaded_data[data_key] = load(step, params)
        source, validation = loaded_data[data_key]

        fixed = {name: value for name, value in point.items() if name not in traced_names}
        leaves, structure = jax.tree.flatten(params)
        job_key = (
            labels["network"],
            _get_settings_key(fixed),
            structure,
            *map(_get_leaf_key, leaves),
        )
        if job_key not in jobs:
            _check_network_inputs(step, source, validation)
            loop_config = configure_loop(step, source.row_count, validation)
            layout = select_layout(step, params, can_stack=False)
            jobs[job_key] = Job(
                partial(grid.apply_settings, net, point), loop_config, source, layout
            )
        key = jax.random.key(labels["seed"]) if step.noise_multiplier is None else None
        run = create_run(step, jobs[job_key], params, key, validation, **labels)
        return copy.replace(run, settings={name: dtype.type(point[name]) for name in traced_names})

    def is_traceable(name: str) -> bool:
        """Return False if the user's code needs the concrete value, for example to branch on it."""
        try:
            trace_programs(create_trial_run(trials[0], [name]))
        except jax.errors.JAXTypeError, jax.errors.JAXIndexError:
            return False
        return True

    traced_names = list(filter(is_traceable, grid.float_names))
    return [create_trial_run(trial, traced_names) for trial in trials]


def best_run(runs: Iterable[Run]) -> Run:
    """Return the run with the lowest `score`: its metric, else its validation cost, else its cost.

    Args:
        runs: The result of `sweep`. Runs that diverged are skipped.

    Returns:
        The best `Run`.

    >>> net, grid = jaxnn.mlp([1, 1], loss="squared_error"), {"learning_rate": [1e30, 0.3]}
    >>> runs = jaxnn.sweep(net, [[1]], [2], optimizer=optax.sgd, grid=grid, epochs=9)
    >>> jaxnn.best_run(runs).settings
    {'learning_rate': 0.3}
    """
    scored_runs = [run for run in runs if not run.diverged and np.isfinite(run.score)]
    if not scored_runs:
        raise ValueError(
            "No run has a score: all diverged, or none took a step. Try lower learning rates."
        )
    return min(scored_runs, key=lambda run: run.score)
