"""Products with the cost's Hessian or Gauss-Newton matrix, and the Hessian's largest eigenvalue."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxnn.analysis import passes
from jaxnn.analysis.arguments import validate_and_compile
from jaxnn.analysis.chunking import average_in_chunks, get_chunk_size
from jaxnn.analysis.lanczos import find_largest_eigenvalue
from jaxnn.analysis.passes import Examples
from jaxnn.core import backpropagation, prng
from jaxnn.core.backpropagation import compute_mean_loss_gradient
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.runtime.types import ArrayLike

type Matvec = Callable[[list[Array]], list[Array]]  # A linear map of the trainable leaves.


@validate_and_compile
def curvature_product(
    net: Network,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    v: Params,
    kind: Literal["hessian", "gauss_newton"] = "hessian",
) -> Params:
    """Compute a Hessian-vector product (HVP) or Gauss-Newton-vector product of the cost.

    The penalties are included, and the matrix is never formed.

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, inputs).
        y: The targets, as for `cost`.
        v: The vector, as a pytree shaped like `params`.
        kind: "hessian", or "gauss_newton" for the Hessian of the cost with the logits linearized
            in the parameters.

    Returns:
        A pytree shaped like `params`.

    >>> net, ones = jaxnn.mlp([1, 1], loss="squared_error", bias=False), [(np.ones((1, 1)), None)]
    >>> print(jaxnn.analysis.curvature_product(net, ones, [[3]], [0], ones)[0][0])
    [[9.]]
    """
    if kind not in ("hessian", "gauss_newton"):
        raise ValueError(f"kind must be 'hessian' or 'gauss_newton'; got {kind!r}.")
    builder = build_hessian_matvec if kind == "hessian" else build_gauss_newton_matvec
    matvec = build_cost_matvec(builder, net, params, (x, y), get_chunk_size(net))
    return passes.pad_frozen(net, matvec(validate_vector(net, params, v)), params)


def validate_vector(net: Network, params: Params, v: Params) -> list[Array]:
    """Check that `v` is shaped like `params`, and return its trainable leaves in their dtype."""
    expected, actual = ([jnp.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (params, v))
    if expected != actual:
        raise ValueError(f"v must be shaped like params, with leaves {expected}; got {actual}.")
    pairs = zip(passes.select_trainable(net, v), passes.select_trainable(net, params), strict=True)
    return [leaf.astype(parameter.dtype) for leaf, parameter in pairs]


def build_hessian_matvec(
    net: Network, params: Params, examples: Examples, weights: Array
) -> Matvec:
    """Return the weighted loss's HVP: the forward-mode derivative of the hand-written gradient."""

    def compute_gradient(trainable: list[Array]) -> list[Array]:
        merged_params = passes.merge_trainable(net, trainable, params)
        logits, _, vjp = passes.linearize_logits(net, merged_params, examples[0])
        return vjp(compute_mean_loss_gradient(net, logits, examples[1], weights))

    return jax.linearize(compute_gradient, passes.select_trainable(net, params))[1]


def build_gauss_newton_matvec(
    net: Network, params: Params, examples: Examples, weights: Array
) -> Matvec:
    """Return `v -> Jᵀ H J v`, for the logits' Jacobian J and the weighted loss's Hessian H."""
    logits, jvp, vjp = passes.linearize_logits(net, params, examples[0])
    _, loss_hvp = jax.linearize(
        lambda z: compute_mean_loss_gradient(net, z, examples[1], weights), logits
    )
    return lambda v: vjp(loss_hvp(jvp(v)))


def build_cost_matvec(
    builder: Callable[[Network, Params, Examples, Array], Matvec],
    net: Network,
    params: Params,
    examples: Examples,
    chunk_size: int,
) -> Matvec:
    """Average the matvec of `builder` over all rows, and add the curvature of the penalties."""
    if len(examples[0]) <= chunk_size:  # Then all products can share one forward pass.
        uniform_weights = backpropagation.normalize_weights(examples[0], None)
        compute_loss_product = builder(net, params, examples, uniform_weights)
    else:

        def compute_loss_product(v: list[Array], /) -> list[Array]:
            return average_in_chunks(
                lambda chunk, weights: builder(net, params, chunk, weights)(v), examples, chunk_size
            )

    def compute_product(v: list[Array]) -> list[Array]:
        is_penalised = passes.select_trainable(net, net.penalised)
        return [
            term + net.l2 * leaf if has_penalty and net.l2 else term
            for term, leaf, has_penalty in zip(
                compute_loss_product(v), v, is_penalised, strict=True
            )
        ]

    return compute_product


@validate_and_compile
def sharpness(net: Network, params: Params, x: ArrayLike, y: ArrayLike) -> Array:
    """Compute the largest (most positive) eigenvalue of the cost's Hessian.

    Lanczos iteration from a fixed start vector finds it to about 0.1%. Gradient descent is stable
    while this value is below 2 divided by the learning rate.

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, inputs).
        y: The targets, as for `cost`.

    Returns:
        A scalar.

    >>> net = jaxnn.mlp([2, 1], loss="squared_error", bias=False)
    >>> print(jaxnn.analysis.sharpness(net, [(np.zeros((2, 1)), None)], [[3, 4]], [0]).round(3))
    25.0
    """
    flat_params, unravel = ravel_trainable(net, params)
    matvec = build_cost_matvec(build_hessian_matvec, net, params, (x, y), get_chunk_size(net))
    noise = prng.sample_uniform(jnp.asarray(prng.ZERO_KEY_DATA), flat_params.shape, 1.0)
    # No element is near zero, so the start vector overlaps every axis-aligned eigenvector.
    start = jnp.asarray(noise + jnp.sign(noise), flat_params.dtype)
    return find_largest_eigenvalue(lambda v: ravel_pytree(matvec(unravel(v)))[0], start)


def ravel_trainable(net: Network, params: Params) -> tuple[Array, Callable[[Array], list[Array]]]:
    """Return the trainable parameters as one vector, and the function that restores the leaves."""
    if all(net.fixed):
        raise ValueError("net must have a trainable parameter to have curvature; all are frozen.")
    return ravel_pytree(passes.select_trainable(net, params))
