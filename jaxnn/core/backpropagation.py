"""The cost of a network and its gradient, as folds over the layers. See docs/backprop.md.

`params` has one entry per layer, such as `(W, b)`. The arguments are already validated.
`compute_gradient` calls no autodiff for built-in components, and `compute_cost` calls no
hand-written derivative, so `jax.grad` is an independent check of the backward pass.
"""

from __future__ import annotations  # jax.jit evaluates annotations, and Network is not imported

from collections.abc import Sequence
from functools import reduce
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnn.core import prng
from jaxnn.core.activations import ACTIVATIONS
from jaxnn.core.types import Params
from jaxnn.runtime.types import PyTree

if TYPE_CHECKING:
    from jaxnn.core.layers import Layer
    from jaxnn.core.network import Network


class Batch(NamedTuple):
    x: Array
    y: Array
    normalized_weights: Array  # the weight of each row in the mean; 1 / row_count by default
    key: Array | None = None  # None outside training


class ForwardPass(NamedTuple):
    activations: list[Array]  # x, followed by the output of each layer
    caches: list[PyTree]  # the values that each layer saved for its backward pass


class BackwardPass(NamedTuple):
    activation_grads: list[Array]  # the gradient with respect to each of the activations
    grads: Params


class GradientResult(NamedTuple):
    cost: Array
    grads: Params
    params: Params  # the input parameters with updated running statistics


def run_forward_pass(
    layers: Sequence[Layer], params: Params, x: Array, key: Array | None
) -> ForwardPass:
    def apply_layer(state: ForwardPass, index: int) -> ForwardPass:
        x = state.activations[-1]
        y, cache = layers[index].forward(params[index], x, get_layer_key(index, key))
        return ForwardPass([*state.activations, y], [*state.caches, cache])

    return reduce(apply_layer, range(len(layers)), ForwardPass([x], []))


def run_backward_pass(
    layers: Sequence[Layer], params: Params, forward: ForwardPass, dy: Array
) -> BackwardPass:
    def backpropagate_layer(state: BackwardPass, index: int) -> BackwardPass:
        dy = state.activation_grads[0]
        dx, grads = layers[index].backward(params[index], forward.caches[index], dy)
        return BackwardPass([dx, *state.activation_grads], [grads, *state.grads])

    return reduce(backpropagate_layer, reversed(range(len(layers))), BackwardPass([dy], []))


def compute_cost(net: Network, params: Params, batch: Batch) -> Array:
    logits = compute_logits(net, params, batch.x, batch.key)
    loss = compute_mean_loss(net, logits, batch.y, batch.normalized_weights)
    return loss + compute_penalty(net, params)


def compute_gradient(net: Network, params: Params, batch: Batch) -> GradientResult:
    forward = run_forward_pass(net.body, params, batch.x, batch.key)
    logits = forward.activations[-1]
    loss = compute_mean_loss(net, logits, batch.y, batch.normalized_weights)
    dy = compute_mean_loss_gradient(net, logits, batch.y, batch.normalized_weights)
    backward = run_backward_pass(net.body, params, forward, dy)
    return GradientResult(
        cost=loss + compute_penalty(net, params),
        grads=add_penalty_gradient(net, params, backward.grads),
        params=update_statistics(net.body, params, forward),
    )


def compute_mean_loss(net: Network, logits: Array, y: Array, weights: Array) -> Array:
    return (net.loss.forward(logits, encode_targets(y, logits)) * weights[:, None]).sum()


def compute_mean_loss_gradient(net: Network, logits: Array, y: Array, weights: Array) -> Array:
    return compute_loss_gradient(net, logits, y) * weights[:, None]


def compute_per_example_losses(net: Network, logits: Array, y: Array) -> Array:
    return net.loss.forward(logits, encode_targets(y, logits)).sum(axis=1)


def compute_loss_gradient(net: Network, logits: Array, y: Array) -> Array:
    return net.loss.backward(logits, encode_targets(y, logits))


def compute_penalty(net: Network, params: Params) -> Array | float:
    def add_penalty(total: PyTree, W: Array) -> PyTree:
        # W · sign(W) is |W| with a derivative of 0 at 0.
        l1 = net.l1 * (W * jnp.sign(W)).sum() if net.l1 else 0.0
        l2 = net.l2 / 2 * (W * W).sum() if net.l2 else 0.0
        return total + l1 + l2

    return reduce(add_penalty, compress(jax.tree.leaves(params), net.penalised), 0.0)


def add_penalty_gradient(net: Network, params: Params, grads: Params) -> Params:
    """Add the gradient of the penalties to `grads`, and set it to zero for fixed arrays."""

    def add_to_array(W: Array, dW: Array, is_penalised: bool, is_fixed: bool) -> Array:
        if is_fixed:
            return jnp.zeros_like(W)
        if is_penalised and (net.l1 or net.l2):
            return dW + net.l1 * jnp.sign(W) + net.l2 * W
        return dW

    # Matching by leaves gives the result the container types of params, whether lists or tuples.
    arrays, structure = jax.tree.flatten(params)
    gradients = jax.tree.leaves(grads)
    if list(map(jnp.shape, arrays)) != list(map(jnp.shape, gradients)):
        raise ValueError(
            "The gradients that backward returns must have the shapes of params, "
            f"{jax.tree.map(jnp.shape, params)}; got {jax.tree.map(jnp.shape, grads)}."
        )
    totals = map(add_to_array, arrays, gradients, net.penalised, net.fixed, strict=True)
    return jax.tree.unflatten(structure, totals)


def compute_logits(net: Network, params: Params, x: Array, key: Array | None = None) -> Array:
    """Return the input of the loss: the outputs before the loss's link function, if it has one."""
    return run_forward_pass(net.body, stop_frozen_gradients(net, params), x, key).activations[-1]


def compute_outputs(net: Network, params: Params, x: Array, key: Array | None = None) -> Array:
    return apply_link(net, compute_logits(net, params, x, key))


def apply_link(net: Network, logits: Array) -> Array:
    return ACTIVATIONS[net.loss.link or "identity"].function(logits)


def compute_autodiff_gradient(net: Network, params: Params, batch: Batch) -> GradientResult:
    """Return the same result as `compute_gradient`, computed with `jax.grad`."""
    cost, grads = jax.value_and_grad(compute_cost, argnums=1)(net, params, batch)
    # XLA merges this forward pass with the first, or removes it if there are no statistics.
    forward = run_forward_pass(net.body, params, batch.x, batch.key)
    return GradientResult(cost, grads, update_statistics(net.body, params, forward))


def stop_frozen_gradients(net: Network, params: Params) -> Params:
    """Return `params` with `stop_gradient` applied to the fixed arrays."""
    arrays, structure = jax.tree.flatten(params)
    pairs = zip(arrays, net.fixed, strict=True)
    stopped = [lax.stop_gradient(array) if is_fixed else array for array, is_fixed in pairs]
    return jax.tree.unflatten(structure, stopped)


def update_statistics(layers: Sequence[Layer], params: Params, forward: ForwardPass) -> Params:
    """Return `params` with the running statistics updated from the batch in `forward`."""
    entries = zip(layers, params, forward.caches, strict=True)
    return [layer.after_batch(layer_params, cache) for layer, layer_params, cache in entries]


def get_layer_key(index: int, key: Array | None) -> Array | None:
    return None if key is None else prng.fold_in(key, index)


def normalize_weights(x: Array, weights: Array | None) -> Array:
    """Return one weight per row of `x`, scaled so that the weights sum to 1."""
    if weights is None:
        return jnp.full(len(x), 1 / len(x), x.dtype)
    relative_weights = weights / weights.max()  # prevents overflow in the sum
    return relative_weights / relative_weights.sum()


def encode_targets(y: Array, logits: Array) -> Array:
    """One-hot encode `y` if it contains class indices. An out-of-range index gives a NaN row."""
    if y.ndim > 1:
        return y
    one_hot = jax.nn.one_hot(y, logits.shape[1], dtype=logits.dtype)
    is_in_range = (y >= 0) & (y < logits.shape[1])
    return jnp.where(is_in_range[:, None], one_hot, jnp.nan)
