"""Per-example losses, the norm and variance of per-example gradients, and input gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.analysis import passes
from jaxnn.analysis.approximations import average_curvature, sum_diagonals
from jaxnn.analysis.arguments import validate_and_compile
from jaxnn.analysis.chunking import get_chunk_size, map_in_chunks
from jaxnn.analysis.passes import Examples
from jaxnn.core import backpropagation
from jaxnn.core.activations import ACTIVATIONS
from jaxnn.core.network import Network
from jaxnn.core.transformations import per_example_gradients
from jaxnn.core.types import Params
from jaxnn.runtime.precision import is_traced
from jaxnn.runtime.types import ArrayLike, PyTree


@validate_and_compile
def compute_per_example_losses(net: Network, params: Params, x: ArrayLike, y: ArrayLike) -> Array:
    """Compute the loss of each row. Their mean plus the penalties is `cost`.

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, inputs).
        y: The targets, as for `cost`.

    Returns:
        An array of shape (rows,).

    >>> net = jaxnn.mlp([1, 1], loss="squared_error", bias=False)
    >>> params = [(np.ones((1, 1)), None)]
    >>> print(jaxnn.analysis.compute_per_example_losses(net, params, [[1], [2]], [1, 4]))
    [0. 2.]
    """

    def compute_chunk_losses(chunk: Examples) -> Array:
        logits = backpropagation.compute_logits(net, params, chunk[0])
        return backpropagation.compute_per_example_losses(net, logits, chunk[1])

    return map_in_chunks(compute_chunk_losses, (x, y), get_chunk_size(net))


@validate_and_compile
def row_norms(net: Network, params: Params, x: ArrayLike, y: ArrayLike) -> Array:
    """Compute the per-example gradient norm of each row. Mislabelled rows tend to have large norms.

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, inputs).
        y: The targets, as for `cost`.

    Returns:
        An array of shape (rows,).

    >>> net = jaxnn.mlp([2, 1], loss="squared_error", bias=False)
    >>> print(jaxnn.analysis.row_norms(net, [(np.zeros((2, 1)), None)], [[3, 4], [0, 1]], [1, 2]))
    [5. 2.]
    """

    def compute_norms(chunk: Examples) -> Array:
        gradients = passes.compute_loss_gradients(net, params, chunk)
        return jnp.sqrt(per_example_gradients.compute_squared_norms(gradients, chunk[0]))

    return map_in_chunks(compute_norms, (x, y), passes.get_gradient_chunk_size(net, params, x))


@validate_and_compile
def gradient_variance(net: Network, params: Params, x: ArrayLike, y: ArrayLike) -> Params:
    """Compute the elementwise variance of the per-example gradients, with divisor `rows`.

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, inputs).
        y: The targets, as for `cost`.

    Returns:
        A pytree shaped like `params`.

    >>> net = jaxnn.mlp([1, 1], loss="squared_error", bias=False)
    >>> params = [(np.zeros((1, 1)), None)]
    >>> print(jaxnn.analysis.gradient_variance(net, params, [[1], [1]], [1, 5])[0][0])
    [[4.]]
    """

    def sum_moments(gradient: PyTree, metric: Array, weights: Array) -> tuple[Array, Array]:
        unstacked = jax.tree.map(lambda leaf: leaf[:, 0], gradient)
        return unstacked.compute_weighted_sum(weights), sum_diagonals(gradient, metric, weights)

    # The mean square is the diagonal of the empirical Fisher matrix.
    moments = average_curvature(list, sum_moments, net, params, (x, y), "empirical_fisher")
    variances = [jnp.maximum(mean_square - mean**2, 0) for mean, mean_square in moments]
    return passes.pad_frozen(net, variances, params)


def input_gradient(
    net: Network, params: Params, x: ArrayLike, output: ArrayLike | None = None
) -> Array:
    """Compute the gradient of one output of `forward` with respect to the inputs (a saliency map).

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, inputs).
        output: The output's index, or one index per row. By default, each row's largest output.

    Returns:
        An array of shape (rows, inputs).

    >>> net = jaxnn.mlp([2, 1], loss="squared_error", bias=False)
    >>> print(jaxnn.analysis.input_gradient(net, [(np.array([[3.0], [4.0]]), None)], [[9, 9]]))
    [[3. 4.]]
    """
    if output is None:
        return _compute_input_gradient(net, params, x, None)
    indices = jnp.asarray(output) if is_traced(output) else np.asarray(output)
    is_index_array = indices.shape in ((), np.shape(x)[:1]) and indices.dtype.kind in "iu"
    is_valid = is_index_array and (is_traced(indices) or np.isin(indices, range(net.outputs)).all())
    if not is_valid:
        raise ValueError(
            f"output must be an index from 0 to {net.outputs - 1}, or one such index per row; "
            f"got {output!r}."
        )
    return _compute_input_gradient(net, params, x, indices)


@validate_and_compile
def _compute_input_gradient(net: Network, params: Params, x: PyTree, indices: PyTree) -> Array:
    per_example_gradients.require_independent_examples(net, training=False, include_loss=False)

    def compute_chunk_gradient(chunk: Examples) -> Array:
        logits, forward = passes.run_forward_pass(net, params, chunk[0])
        output_indices = logits.argmax(axis=1) if indices is None else chunk[1]
        one_hot = backpropagation.encode_targets(output_indices, logits)
        dy = ACTIVATIONS[net.loss.link or "identity"].backward(logits, one_hot)
        return backpropagation.run_backward_pass(net.body, params, forward, dy).activation_grads[0]

    row_indices = None if indices is None else jnp.broadcast_to(indices, len(x))
    return map_in_chunks(compute_chunk_gradient, (x, row_indices), get_chunk_size(net))
