"""The inference-mode passes that the analysis functions share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.analysis.chunking import get_chunk_size
from jaxnn.core import backpropagation
from jaxnn.core.backpropagation import ForwardPass
from jaxnn.core.factors import DensePerExampleGradient, Outer, PerExampleGradient
from jaxnn.core.network import Network
from jaxnn.core.transformations.liveness import find_live_arrays
from jaxnn.core.transformations.per_example_gradients import (
    compute_per_example_gradients,
    require_independent_examples,
)
from jaxnn.core.types import Params
from jaxnn.runtime.types import PyTree

type Examples = tuple[PyTree, PyTree]  # The validated arrays x and y.
type Gradients = list[PerExampleGradient | None]  # One per leaf of params; None if it is frozen.


def select_trainable(net: Network, tree: PyTree) -> list:
    """Return the leaves of `tree`, which is shaped like params, that are not frozen."""
    pairs = zip(jax.tree.leaves(tree), net.fixed, strict=True)
    return [leaf for leaf, is_frozen in pairs if not is_frozen]


def merge_trainable(net: Network, trainable: list[Array], defaults: Params) -> Params:
    """Return `defaults` with its trainable leaves replaced by those in `trainable`."""
    is_frozen, replacements = iter(net.fixed), iter(trainable)
    return jax.tree.map(lambda leaf: leaf if next(is_frozen) else next(replacements), defaults)


def pad_frozen(net: Network, trainable: list[Array], params: Params) -> Params:
    """Return a pytree like `params` with the leaves `trainable`, and zeros at frozen leaves."""
    return merge_trainable(net, trainable, jax.tree.map(jnp.zeros_like, params))


def run_forward_pass(net: Network, params: Params, x: Array) -> tuple[Array, ForwardPass]:
    """Run the network in inference mode, and return its logits and the complete forward pass."""
    forward = backpropagation.run_forward_pass(net.body, params, x, None)
    return forward.activations[-1], forward


def compute_loss_gradients(net: Network, params: Params, examples: Examples) -> Gradients:
    """Return the per-example gradients of the loss."""
    require_independent_examples(net, training=False)
    logits, forward = run_forward_pass(net, params, examples[0])
    dy = backpropagation.compute_loss_gradient(net, logits, examples[1])
    return compute_per_example_gradients(net, params, forward, dy, None)


def map_over_outputs(
    function: Callable[[Gradients], PyTree], net: Network, params: Params, x: Array
) -> PyTree:
    """Apply `function` to the per-example gradients of each logit, and stack the results."""
    logits, forward = run_forward_pass(net, params, x)

    def compute_gradients(one_hot: Array) -> Gradients:
        dy = jnp.broadcast_to(one_hot[None], logits.shape)
        return compute_per_example_gradients(net, params, forward, dy, None)

    def get_layer_inputs(one_hot: Array) -> list[Array]:
        return [factors.x for factors in compute_gradients(one_hot) if isinstance(factors, Outer)]

    identity = jnp.eye(net.outputs, dtype=x.dtype)
    # Callers use one `Outer.x` for all outputs, which a custom layer could invalidate.
    if not net.is_static and find_live_arrays(get_layer_inputs, identity[0])[0].any():
        raise ValueError(
            "A layer's row_gradients returned an Outer whose x depends on dy. Only Outer.delta may "
            "depend on dy; return the per-example gradients as a plain array instead."
        )
    return jax.vmap(lambda one_hot: function(compute_gradients(one_hot)))(identity)


def get_gradient_chunk_size(net: Network, params: Params, x: PyTree, copy_count: int = 1) -> int:
    """Return `get_chunk_size`, allowing for the per-example gradients that are stored in full."""

    def compute_unfactored_gradients(row: Array) -> Gradients:
        logits, forward = run_forward_pass(net, params, row)
        gradients = compute_per_example_gradients(net, params, forward, logits, None)
        return [gradient for gradient in gradients if isinstance(gradient, DensePerExampleGradient)]

    specs = jax.tree.leaves(jax.eval_shape(compute_unfactored_gradients, x[:1]))
    return get_chunk_size(net, copy_count, gradient_size=sum(spec.size for spec in specs))


def linearize_logits(
    net: Network, params: Params, x: Array
) -> tuple[Array, Callable[[list[Array]], Array], Callable[[Array], list[Array]]]:
    """Return the logits, `v -> J v` and `dy -> Jᵀ dy`, for their Jacobian in the trainable leaves.

    The JVP is the transpose of the hand-written backward pass, so the two products use the same
    Jacobian even if a layer has a surrogate gradient.
    """
    logits, forward = run_forward_pass(net, params, x)

    def compute_vjp(dy: Array) -> list[Array]:
        backward = backpropagation.run_backward_pass(net.body, params, forward, dy)
        return select_trainable(net, backward.grads)

    def compute_jvp(v: list[Array]) -> Array:
        _, transpose = jax.vjp(compute_vjp, jnp.zeros_like(logits))
        return transpose(v)[0]

    return logits, compute_jvp, compute_vjp
