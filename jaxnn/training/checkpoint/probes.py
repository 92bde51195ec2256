"""The results of a job's code on fixed inputs, which identify that code in a checkpoint.

Its trace cannot serve for that, because the jaxpr of the same code changes between releases of JAX
and optax. Stored checkpoints depend on every constant and formula here.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.tree_util import KeyPath

from jaxnn.core import backpropagation
from jaxnn.core.backpropagation import Batch
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.runtime.pytrees import replace_float_arrays
from jaxnn.runtime.sharding import all_gather
from jaxnn.runtime.signatures import get_signature
from jaxnn.runtime.types import PyTree
from jaxnn.training import optimizers
from jaxnn.training.config import Dataset, RunConfig
from jaxnn.training.loop.compiled import cast_like
from jaxnn.training.models.base import compute_records
from jaxnn.training.models.objective import ObjectiveModel
from jaxnn.training.models.params import get_compute_dtype, get_network_params, get_networks

PROBE_ROW_COUNT = 8
OBJECTIVE_STEPS = (0, 1, 10, 100, 1_000, 10_000, 100_000, 1_000_000)
# The steps at which schedules are probed, and the gradient scale at each. The scales range from
# below any epsilon to above any clipping norm.
SCHEDULE_STEPS = np.unique(np.r_[0:16, np.geomspace(16, 1e8, 112)].astype(np.int32))
GRADIENT_SCALES = np.r_[np.geomspace(1e-9, 1e3, 16), np.ones(len(SCHEDULE_STEPS) - 16)]


def _create_probe_array(*shape: int) -> Array:
    """Return fixed values from 1 to 2."""
    return 1 + jnp.arange(math.prod(shape)).reshape(shape) % 7 / 7


def gather_probe_rows(run: RunConfig) -> Dataset:
    """Return the first rows of the first process. An objective may require a whole batch."""
    source, has_objective = run.job.source, run.job.build_step(**run.settings).objective is not None
    row_count = run.job.loop_config.batch_size if has_objective else PROBE_ROW_COUNT
    window = next(source.iterate_host_windows())
    return jax.tree.map(lambda array: all_gather(array[:row_count], source.mesh)[0], window)


def compute_probes(
    run: RunConfig, rows: Dataset, settings: dict[str, Array], params: PyTree
) -> dict[str, PyTree]:
    """Return the probes of the JAX functions of `run.job`, for `settings` and `params`."""
    config = run.job.build_step(**settings)
    x, y, _ = jax.tree.map(jnp.asarray, rows)
    key, dtype = jax.random.key(0), get_compute_dtype(run.params)
    x, y = config.transform(x, y, key) if config.transform else (x, y)
    # The zeros and ones of an initialiser could hide a difference.
    shifted = jax.tree.map(
        lambda leaf: leaf + (0.1 * _create_probe_array(*leaf.shape)).astype(leaf.dtype), params
    )
    all_params = replace_float_arrays(run.params, shifted)
    records = compute_records(config, all_params, grads=shifted, updates=shifted, step=jnp.int32(1))
    probes = {
        "optimizer": probe_optimizer(run, settings, params),
        "network": [
            _probe_network(net, get_network_params(params, name), dtype, key)
            for name, net in get_networks(config.net).items()
        ],
        # These summaries depend on the values of an array and on their order.
        "transform": [
            (jnp.exp(jnp.tanh(1.0 * leaf)) * _create_probe_array(*leaf.shape)).mean()
            for leaf in jax.tree.leaves((x, y))
        ],
        "record": [
            (leaf * _create_probe_array(*leaf.shape)).sum() for leaf in jax.tree.leaves(records)
        ],
    }
    if config.objective is not None:
        model, batch = ObjectiveModel(config, run), Batch(x, y, jnp.ones(len(x), dtype), key)
        steps = OBJECTIVE_STEPS if "step" in get_signature(config.objective).parameters else [0]
        probes["objective"] = lax.map(
            lambda step: model.compute_cost(shifted, batch, step)[0], jnp.array(steps)
        )
    if (decay := config.ema_decay) is not None:
        schedule = decay if callable(decay) else optax.constant_schedule(decay)
        probes["ema_decay"] = 1 - jax.vmap(schedule)(SCHEDULE_STEPS)
    return probes


def _probe_network(net: Network, params: Params, dtype: np.dtype, key: Array) -> Array:
    """Return the network's cost on fixed inputs."""
    x = (_create_probe_array(PROBE_ROW_COUNT, net.inputs) - 1.5).astype(dtype)
    y = _create_probe_array(PROBE_ROW_COUNT, net.loss.target_width(net.outputs)) / (2 * net.outputs)
    try:
        net.parts[0].check_inputs(np.full((1, net.inputs), -0.5))
    except ValueError:  # the first layer takes indices
        x = jnp.zeros_like(x)
    batch = Batch(x, y.astype(dtype), backpropagation.normalize_weights(x, None), key)
    return backpropagation.compute_cost(net, params, batch)


def probe_optimizer(run: RunConfig, settings: dict[str, Array], params: PyTree) -> Array:
    """Return the optimizer's mean updates on a quadratic cost, at each of `SCHEDULE_STEPS`."""
    optimizer = run.job.build_step(**settings).optimizer
    point = jax.tree.map(lambda leaf: _create_probe_array(*leaf.shape).astype(leaf.dtype), params)

    def probe_step(opt_state: PyTree, inputs: PyTree) -> tuple[PyTree, Array]:
        step_count, scale = inputs

        def set_count(path: KeyPath, leaf: Array) -> Array:
            is_counter = path and getattr(path[-1], "name", None) == "count"
            return jnp.full_like(leaf, step_count) if is_counter else leaf

        @jax.value_and_grad
        def compute_gradient(trial: PyTree) -> Array:
            return scale / 2 * sum((leaf**2).sum() for leaf in jax.tree.leaves(trial))

        cost, grads = compute_gradient(point)
        opt_state = jax.tree.map_with_path(set_count, opt_state)
        extra = optimizers.build_extra_arguments(cost, grads, compute_gradient)
        updates, new_state = optimizers.compute_updates(optimizer, grads, opt_state, point, extra)
        means = jnp.stack([leaf.mean() for leaf in jax.tree.leaves(updates)])
        return jax.tree.map(cast_like, new_state, opt_state), means

    inputs = SCHEDULE_STEPS, GRADIENT_SCALES.astype(jax.tree.leaves(params)[0].dtype)
    return lax.scan(probe_step, jax.tree.map(jnp.asarray, optimizer.init(point)), inputs)[1]


def probe_metric(run: RunConfig, net: Network) -> float:
    """Return the metric on fixed outputs, whose rows are probabilities."""
    data: PyTree = run.validation
    outputs = (np.arange(len(data.x) * net.outputs).reshape(-1, net.outputs) % 7 + 1) / 8
    outputs /= outputs.sum(axis=1, keepdims=True) if net.outputs > 1 else 1
    return run.job.loop_config.metric(outputs, data)  # type: ignore[misc]
