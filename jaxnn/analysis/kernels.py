"""Pairwise inner products of per-example gradients between two sets of rows."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxnn.analysis import passes
from jaxnn.analysis.arguments import validate_and_compile
from jaxnn.analysis.chunking import map_in_chunks, validate_result_size
from jaxnn.analysis.passes import Examples, Gradients
from jaxnn.core.network import Network
from jaxnn.core.transformations.per_example_gradients import require_independent_examples
from jaxnn.core.types import Params
from jaxnn.runtime.types import ArrayLike

MAX_TILE_SIZE = 1024  # The maximum rows and columns of one tile of the result.
OUTPUTS_PER_COPY = 4  # Each output has separate deltas, so more outputs need smaller chunks.


@validate_and_compile
def row_products(
    net: Network,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    x2: ArrayLike | None = None,
    y2: ArrayLike | None = None,
) -> Array:
    """Compute the pairwise inner products (the Gram matrix) of per-example gradients.

    A positive entry means that a gradient step on one row also lowers the other row's loss.

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, inputs).
        y: The targets of `x`, as for `cost`.
        x2: A second set of inputs, of shape (rows2, inputs). By default, `x`.
        y2: The targets of `x2`.

    Returns:
        An array of shape (rows, rows2).

    >>> net = jaxnn.mlp([1, 1], loss="squared_error", bias=False)
    >>> params = [(np.zeros((1, 1)), None)]
    >>> print(jaxnn.analysis.row_products(net, params, [[1]], [2], [[1], [1]], [3, -1]))
    [[ 6. -2.]]
    """
    if (x2 is None) != (y2 is None):
        raise ValueError(
            f"Pass both x2 and y2, or neither; got only {'y2' if x2 is None else 'x2'}."
        )
    return _compute_gram_matrix(
        partial(passes.compute_loss_gradients, net, params),
        left=(x, y),
        right=(x, y) if x2 is None else (x2, y2),
        chunk_size=passes.get_gradient_chunk_size(net, params, x),
    )


@validate_and_compile
def tangent_kernel(
    net: Network, params: Params, x: ArrayLike, x2: ArrayLike | None = None
) -> Array:
    """Compute the empirical neural tangent kernel (NTK) of the logits.

    Each entry is the inner product of two rows' gradients of one logit, summed over the logits.

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, inputs).
        x2: A second set of inputs, of shape (rows2, inputs). By default, `x`.

    Returns:
        An array of shape (rows, rows2).

    >>> net = jaxnn.mlp([2, 1], bias=False)
    >>> print(jaxnn.analysis.tangent_kernel(net, [(np.zeros((2, 1)), None)], [[1, 2]], [[3, 4]]))
    [[11.]]
    """
    require_independent_examples(net, training=False, include_loss=False)

    def compute_jacobians(chunk: Examples) -> Gradients:
        stacked_gradients = passes.map_over_outputs(list, net, params, chunk[0])
        return [gradient and gradient.merge_outputs() for gradient in stacked_gradients]

    copy_count = max(1, net.outputs // OUTPUTS_PER_COPY)
    return _compute_gram_matrix(
        compute_jacobians,
        left=(x, None),
        right=(x if x2 is None else x2, None),
        chunk_size=passes.get_gradient_chunk_size(net, params, x, copy_count),
    )


def _compute_gram_matrix(
    compute_gradients: Callable[[Examples], Gradients],
    left: Examples,
    right: Examples,
    chunk_size: int,
) -> Array:
    """Compute the inner products of the gradients of `left` and of `right`, tile by tile."""
    tile_size, dtype = min(chunk_size, MAX_TILE_SIZE), left[0].dtype
    validate_result_size([(len(left[0]), len(right[0]))], dtype)

    def compute_tile_row(left_chunk: Examples) -> Array:
        left_gradients = compute_gradients(left_chunk)

        def compute_transposed_tile(right_chunk: Examples) -> Array:
            pairs = zip(compute_gradients(right_chunk), left_gradients, strict=True)
            products = (a.compute_inner_products(b) for a, b in pairs if a and b)  # type: ignore[arg-type]
            return sum(products, jnp.zeros((len(right_chunk[0]), len(left_chunk[0])), dtype))

        return map_in_chunks(compute_transposed_tile, right, tile_size).T

    return map_in_chunks(compute_tile_row, left, tile_size)
