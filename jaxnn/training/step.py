"""The update step: one gradient, and one update by an optax optimizer."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxnn.core import prng
from jaxnn.core.api import validate_batch
from jaxnn.core.backpropagation import Batch, GradientResult
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.runtime.precision import run_in_dtype
from jaxnn.runtime.sharding import call_with_auto_sharding
from jaxnn.runtime.types import ArrayLike, PyTree
from jaxnn.training import optimizers
from jaxnn.training.config import Optimizer, StepConfig
from jaxnn.training.models.base import Model, NetworkModel, StepInputs


class TrainState(NamedTuple):
    """What one step passes to the next."""

    params: PyTree
    opt_state: PyTree
    ema_params: PyTree = None  # the exponential moving average, with `ema_decay`

    @property
    def has_eval_params(self) -> bool:
        """Whether the parameters to evaluate differ from `params`."""
        return self.ema_params is not None or optimizers.has_eval_params(self.opt_state)


class StepOutput(NamedTuple):
    state: TrainState
    cost: Array  # before the update
    auxiliary: PyTree
    step_values: dict[str, PyTree]  # the `grads` and `updates`, which records can read


def take_step(model: Model, state: TrainState, inputs: StepInputs) -> StepOutput:
    """Compute the gradient on one batch, and apply the optimizer's update."""
    config, params = model.config, state.params

    def compute_gradient(trial_params: PyTree) -> GradientResult:
        return model.compute_gradient(model.replace_frozen(trial_params, params), inputs)[0]

    (cost, grads, statistics), auxiliary = model.compute_gradient(params, inputs)
    # The cost has no noise, so the optimizer of a private run must not read it.
    extra_arguments = optimizers.build_extra_arguments(cost, grads, compute_gradient)
    updates, opt_state = optimizers.compute_updates(
        config.optimizer,
        grads,
        state.opt_state,
        params,
        extra_arguments if config.noise_multiplier is None else {},
    )
    new_params = model.replace_frozen(optax.apply_updates(params, updates), params)
    ema_params = state.ema_params
    if config.ema_decay is not None:
        decay = config.ema_decay(inputs.step) if callable(config.ema_decay) else config.ema_decay
        latest_params = optimizers.get_eval_params(new_params, opt_state)
        ema_params = optax.incremental_update(latest_params, ema_params, 1 - decay)
    state = TrainState(new_params, opt_state, ema_params)

    if model.has_statistics:
        # Running statistics are read only in inference, so they must describe the evaluation
        # parameters. That takes a second forward pass; XLA removes its unused backward pass.
        if state.has_eval_params:
            statistics = compute_gradient(get_eval_params(model, state)).params
        if optimizers.skips_non_finite(opt_state):
            statistics = model.replace_frozen(params, statistics)
            statistics = optax.tree.where(jnp.isfinite(cost), statistics, params)
        state = state._replace(params=model.replace_frozen(new_params, statistics))
    return StepOutput(state, cost, auxiliary, {"grads": grads, "updates": updates})


def get_eval_params(model: Model, state: TrainState) -> PyTree:
    """Return the parameters that are validated, recorded and returned."""
    if state.ema_params is not None:
        return model.replace_frozen(state.ema_params, state.params)
    return model.replace_frozen(
        optimizers.get_eval_params(state.params, state.opt_state), state.params
    )


def update(
    net: Network,
    optimizer: Optimizer,
    params: Params,
    state: PyTree,
    x: ArrayLike,
    y: ArrayLike,
    *,
    key: Array | None = None,
    weights: ArrayLike | None = None,
    clip: float | None = None,
) -> tuple[Params, PyTree, Array]:
    """Take one training step, for use in a custom training loop.

    It is pure. Compile it with `jax.jit(functools.partial(jaxnn.update, net, optimizer))`.

    Args:
        net: The network.
        optimizer: An optax optimizer.
        params: The parameters before the step.
        state: The optimizer state (`opt_state`), initially `optimizer.init(params)`.
        x: The batch's inputs, (rows, inputs).
        y: The batch's targets, as for `cost`.
        key: The PRNG key for dropout. It is required if the network has dropout.
        weights: Sample weights, (rows,).
        clip: The maximum per-example gradient norm, as for `backprop`.

    Returns:
        The new parameters, the new optimizer state, and the cost before the step.

    >>> net, sgd = jaxnn.mlp([1, 1], loss="squared_error", bias=False), optax.sgd(0.5)
    >>> params = [(np.zeros((1, 1)), None)]
    >>> params, _, cost = jaxnn.update(net, sgd, params, sgd.init(params), [[1]], [4])
    >>> print(params[0][0], cost)
    [[2.]] 8.0
    """
    if key is None and net.is_random:
        raise ValueError(
            "key is required because the network has dropout or another random layer; got None. "
            "Pass a new key at each step."
        )
    optimizers.validate_opt_state(state)
    # Any key selects training mode, in which batch norm uses the statistics of the batch.
    training_key = prng.ZERO_KEY_DATA if key is None else key
    dtype, batch = validate_batch(net, params, x, y, weights, training_key)

    def update_network(state: TrainState, batch: Batch) -> tuple[Params, PyTree, Array]:
        output = take_step(
            NetworkModel(StepConfig(net, optimizer, clip=clip)), state, StepInputs(batch)
        )
        return output.state.params, output.state.opt_state, output.cost

    arguments = TrainState(params, state), batch
    return run_in_dtype(dtype, partial(call_with_auto_sharding, update_network, arguments))
