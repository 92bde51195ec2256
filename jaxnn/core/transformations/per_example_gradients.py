"""Per-example gradients from a single backward pass, and per-example gradient clipping."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import backpropagation
from jaxnn.core.backpropagation import Batch, ForwardPass, GradientResult
from jaxnn.core.factors import DensePerExampleGradient, PerExampleGradient
from jaxnn.core.layers import Layer, get_sequential_sublayers
from jaxnn.core.layers.structure import get_branch_pass
from jaxnn.core.network import Network, format_layer_path, iterate_layers
from jaxnn.core.transformations.liveness import find_live_arrays
from jaxnn.core.transformations.probes import combines_rows, has_batch_dependence
from jaxnn.core.types import Params
from jaxnn.runtime.types import PyTree


def compute_per_example_gradients(
    net: Network, params: Params, forward: ForwardPass, dy: Array, key: Array | None
) -> list[PerExampleGradient | None]:
    """Return the per-example gradients of each leaf of `params`, with None for a fixed array.

    Row r of `dy` is the gradient of the loss of example r with respect to its logits.
    """
    gradients = _collect_gradients(net.body, params, forward, dy, key)
    pairs = zip(gradients, net.fixed, strict=True)
    return [None if is_fixed else gradient for gradient, is_fixed in pairs]


def _collect_gradients(
    layers: Sequence[Layer], params: Params, forward: ForwardPass, dy: Array, key: Array | None
) -> list[PerExampleGradient]:
    output_grads = backpropagation.run_backward_pass(layers, params, forward, dy).activation_grads
    gradients = []
    for index, layer in enumerate(layers):
        x, cache, dy = forward.activations[index], forward.caches[index], output_grads[index + 1]
        layer_key = backpropagation.get_layer_key(index, key)
        gradients += collect_layer_gradients(layer, params[index], x, cache, dy, layer_key)
    return gradients


def collect_layer_gradients(
    layer: Layer, params: PyTree, x: Array, cache: PyTree, dy: Array, key: Array | None
) -> list[PerExampleGradient]:
    """Return the per-example gradients of each leaf of one layer's `params`."""
    if sublayers := get_sequential_sublayers(layer):
        return _collect_gradients(sublayers, params, *get_branch_pass(cache, dy), key)
    gradients = layer.row_gradients(params, cache, dy)
    if gradients is None:
        gradients = _materialize_gradients(layer, params, x, cache, dy, key)
    leaves = jax.tree.leaves(gradients, lambda node: isinstance(node, PerExampleGradient))
    return [
        leaf if isinstance(leaf, PerExampleGradient) else DensePerExampleGradient(leaf)
        for leaf in leaves
    ]


def _materialize_gradients(
    layer: Layer, params: PyTree, x: Array, cache: PyTree, dy: Array, key: Array | None
) -> PyTree:
    """Run `backward` once per example, for a layer that does not define `row_gradients`."""

    def backpropagate_single_row(x: Array, dy: Array) -> PyTree:
        return layer.backward(params, layer.forward(params, x[None], key)[1], dy[None])[1]

    def backpropagate_masked_batch(row_index: Array) -> PyTree:
        is_selected = jnp.arange(len(dy)) == row_index
        return layer.backward(params, cache, dy * is_selected[:, None])[1]

    def compute_outputs(key: Array) -> Array:
        return layer.forward(params, x, key)[0]

    is_random = key is not None and find_live_arrays(compute_outputs, key)[0].any()
    # A single row is cheaper, but it would not sample the same random values as in its batch.
    if not is_random:
        return jax.vmap(backpropagate_single_row)(x, dy)
    return jax.lax.map(backpropagate_masked_batch, jnp.arange(len(dy)))


def compute_squared_norms(gradients: Sequence[PerExampleGradient | None], like: Array) -> Array:
    """Return the squared gradient norm of each example, with the length and dtype of `like`."""
    terms = (gradient.compute_squared_norms() for gradient in gradients if gradient)
    return sum(terms, jnp.zeros(len(like), like.dtype))


def compute_clipped_gradient(
    net: Network, params: Params, batch: Batch, clip: Array | float
) -> GradientResult:
    """Like `compute_gradient`, but scale each per-example gradient to a norm of at most `clip`."""
    require_independent_examples(net, training=batch.key is not None)
    forward = backpropagation.run_forward_pass(net.body, params, batch.x, batch.key)
    logits = forward.activations[-1]
    dy = backpropagation.compute_loss_gradient(net, logits, batch.y)
    gradients = compute_per_example_gradients(net, params, forward, dy, batch.key)

    squared_norms = jnp.maximum(compute_squared_norms(gradients, dy), np.finfo(dy.dtype).tiny)
    scales = jnp.minimum(1, jnp.asarray(clip, dy.dtype) * jax.lax.rsqrt(squared_norms))
    # A norm that overflows gives NaN, because a scale of zero would silently drop the example.
    weights = batch.normalized_weights * jnp.where(squared_norms < np.inf, scales, np.nan)
    sums = [
        gradient.compute_weighted_sum(weights) if gradient else array
        for gradient, array in zip(gradients, jax.tree.leaves(params), strict=True)
    ]
    loss = backpropagation.compute_mean_loss(net, logits, batch.y, batch.normalized_weights)
    return GradientResult(
        cost=loss + backpropagation.compute_penalty(net, params),
        grads=backpropagation.add_penalty_gradient(net, params, sums),  # zeroes the fixed arrays
        params=backpropagation.update_statistics(net.body, params, forward),
    )


def describe_batch_dependence(
    net: Network, training: bool, include_loss: bool = True
) -> str | None:
    """Describe the first layer or loss that combines the rows of a batch, or return None."""
    for path, node in iterate_layers(net):
        if not node.children and has_batch_dependence(node, training):
            mode = "" if has_batch_dependence(node, training=False) else " in training"
            name = f"Layer {format_layer_path(path)}, {node.layer.spec.label}"
            return f"{name}, combines the rows of a batch{mode}"

    def evaluate_loss(rows: Array) -> Array:
        logits, y = jnp.split(rows, [net.outputs], axis=1)
        return jnp.hstack([net.loss.forward(logits, y), net.loss.backward(logits, y)])

    input_size = net.outputs + net.loss.target_width(net.outputs)
    if include_loss and not net.loss.is_static and combines_rows(evaluate_loss, input_size):
        return f"The loss {net.loss.name} combines the rows of a batch"
    return None


def require_independent_examples(net: Network, training: bool, include_loss: bool = True) -> None:
    if description := describe_batch_dependence(net, training, include_loss):
        raise ValueError(
            f"{description}, so per-example gradients are undefined. Use layers and a loss that "
            "give each row the same result on its own as at any index of any batch, such as "
            "LayerNorm or Frozen(BatchNorm()). Custom code that fails on sample rows is also "
            "rejected; if such a layer is row-wise, give it the attribute "
            "spec = jaxnn.LayerSpec(batch_dependent=False)."
        )
