"""Wrappers that make autodiff use the hand-written derivatives of custom components.

They are disabled by default, so that `jax.grad(cost)` is an independent check of those derivatives.
Training enables them inside an objective, so that surrogate gradients apply there too.
"""

from collections.abc import Callable

import jax
from jax import Array

from jaxnn.runtime.types import PyTree

# A JAX user context is part of the cache key of `jax.jit`, so each value has a separate trace.
custom_derivatives_enabled = jax.make_user_context(default_value=False)


def attach_activation_derivative(
    function: Callable[[Array], Array], derivative: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """Return the elementwise `function` with `derivative` as its JVP rule."""
    wrapped = jax.custom_jvp(lambda z: function(z))
    wrapped.defjvps(lambda tangent, _, z: tangent * derivative(z))
    return wrapped


def attach_loss_derivative(
    compute_terms: Callable[[Array, Array], Array], derivative: Callable[[Array, Array], Array]
) -> Callable[[Array, Array], Array]:
    """Return the row sums of `compute_terms`, with `derivative` as their JVP in the outputs."""

    def compute_losses(outputs: Array, y: Array) -> Array:
        return compute_terms(outputs, y).sum(axis=1, keepdims=True)

    wrapped = jax.custom_jvp(compute_losses)
    wrapped.defjvps(
        lambda tangent, _, outputs, y: (tangent * derivative(outputs, y)).sum(1, keepdims=True),
        lambda tangent, _, outputs, y: jax.jvp(
            lambda targets: compute_losses(outputs, targets), (y,), (tangent,)
        )[1],
    )
    return wrapped


def attach_layer_backward(
    forward: Callable[..., tuple[Array, PyTree]], backward: Callable[..., tuple[Array, PyTree]]
) -> Callable[..., Array]:
    """Return a map from `(params, x, key)` to a layer's outputs, with `backward` as its VJP."""

    def compute_vjp(arguments: tuple[PyTree, Array, Array | None], dy: Array) -> PyTree:
        # The cache is recomputed because it may contain values that are not valid residuals.
        params, x, key = arguments
        dx, grads = backward(params, forward(params, x, key)[1], dy)
        return jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(grads)), dx, None

    wrapped = jax.custom_vjp(lambda params, x, key: forward(params, x, key)[0])
    wrapped.defvjp(lambda *arguments: (wrapped(*arguments), arguments), compute_vjp)
    return wrapped
