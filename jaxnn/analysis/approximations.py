"""Diagonal and Kronecker-factored approximations of the Gauss-Newton and empirical Fisher matrices.

Both matrices have the form `mean(Aᵀ M A)` over rows, where the K rows of A are per-example
gradients and M is a K × K metric. For Gauss-Newton, A is the Jacobian of the logits and M is the
Hessian of the loss in the logits. For the empirical Fisher, A is the gradient of the loss and
M = 1. Applying M, rather than a square root of it, also covers losses that are not convex.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.analysis import passes
from jaxnn.analysis.arguments import validate_and_compile
from jaxnn.analysis.chunking import average_in_chunks, validate_result_size
from jaxnn.analysis.passes import Examples, Gradients
from jaxnn.core import backpropagation
from jaxnn.core.factors import DensePerExampleGradient, Outer, PerExampleGradient
from jaxnn.core.matmul import matmul, transposed_matmul
from jaxnn.core.network import Network
from jaxnn.core.transformations.per_example_gradients import require_independent_examples
from jaxnn.core.types import Params
from jaxnn.runtime.types import ArrayLike, PyTree

type CurvatureKind = Literal["gauss_newton", "empirical_fisher"]


class KroneckerFactors(NamedTuple):
    """The two matrices whose Kronecker product approximates a dense layer's curvature in K-FAC.

    Attributes:
        inputs: The second moment `x.T @ x / rows` of the layer's inputs.
        deltas: The mean curvature in the layer's pre-activations, of shape (outputs, outputs).

    >>> print(jnp.kron(*jaxnn.analysis.KroneckerFactors(jnp.eye(3), jnp.eye(2))).shape)
    (6, 6)
    """

    inputs: Array
    deltas: Array


@validate_and_compile
def compute_curvature_diagonal(
    net: Network, params: Params, x: ArrayLike, y: ArrayLike, kind: CurvatureKind = "gauss_newton"
) -> Params:
    """Compute the exact diagonal of the mean loss's Gauss-Newton or empirical Fisher matrix.

    The penalties are not included.

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, inputs).
        y: The targets, as for `cost`.
        kind: "gauss_newton", or "empirical_fisher" for the mean squared per-example gradient.

    Returns:
        A pytree shaped like `params`.

    >>> net = jaxnn.mlp([1, 1], loss="squared_error", bias=False)
    >>> params = [(np.zeros((1, 1)), None)]
    >>> print(jaxnn.analysis.compute_curvature_diagonal(net, params, [[1], [3]], [0, 0])[0][0])
    [[5.]]
    """
    diagonals = average_curvature(list, sum_diagonals, net, params, (x, y), kind)
    return passes.pad_frozen(net, diagonals, params)


def sum_diagonals(gradient: PerExampleGradient, metric: Array, _: Array) -> Array:
    """Sum `diag(Aᵀ M A)` over rows for one parameter array. Axis 1 of `gradient` indexes K."""
    if isinstance(gradient, Outer):
        delta_curvature = (gradient.delta * _apply_metric(metric, gradient.delta)).sum(axis=1)
        return transposed_matmul(gradient.x[:, 0] ** 2, delta_curvature)
    if isinstance(gradient, DensePerExampleGradient):
        return (gradient.gradients * _apply_metric(metric, gradient.gradients)).sum(axis=(0, 1))
    # An embedding. If a row repeats an index, its gradient there is the sum over the repeats.
    indices = gradient.index[:, 0]
    is_same_index = indices[:, None, :, None] == indices[:, None, None, :]
    summed_dy = matmul(is_same_index.astype(metric.dtype), gradient.dy)
    lookup_curvature = (summed_dy * _apply_metric(metric, gradient.dy)).sum(axis=1)
    return jnp.zeros_like(gradient.table[:, 0]).at[indices].add(lookup_curvature)


@validate_and_compile
def kronecker_factors(
    net: Network,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    kind: CurvatureKind = "empirical_fisher",
    include_bias: bool = False,
) -> list[KroneckerFactors]:
    """Compute the K-FAC factors of each dense layer, without the penalties.

    `jnp.kron(inputs, deltas)` approximates the curvature in `W.ravel()` or, with `include_bias`, in
    `jnp.vstack([W, b]).ravel()`.

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, inputs).
        y: The targets, as for `cost`.
        kind: "empirical_fisher", for which `deltas` is the second moment of the per-example
            deltas, or "gauss_newton".
        include_bias: Append a column of ones to the inputs of each layer that has a bias.

    Returns:
        `(inputs, deltas)` for each trainable weight matrix of a dense layer or a gated linear unit,
        including those inside containers, in the order of `jax.tree.leaves(params)`.

    >>> net = jaxnn.mlp([3, 5, 2])
    >>> params = jaxnn.init(net, jax.random.key(0))
    >>> factors = jaxnn.analysis.kronecker_factors(net, params, np.eye(3), [0, 1, 1])
    >>> [(inputs.shape, deltas.shape) for inputs, deltas in factors]
    [((3, 3), (5, 5)), ((5, 5), (2, 2))]
    """

    def select_dense_layers(gradients: Gradients) -> list[Outer]:
        outers = [gradient for gradient in gradients if isinstance(gradient, Outer)]
        shapes = [factor.shape[-1:] * 2 for factor in jax.tree.leaves(outers)]
        validate_result_size(shapes, jnp.result_type(x))
        return [_absorb_bias(outer, gradients) for outer in outers] if include_bias else outers

    return average_curvature(select_dense_layers, _sum_factors, net, params, (x, y), kind)


def _absorb_bias(outer: Outer, gradients: Gradients) -> Outer:
    """Append ones to `outer.x` if it has a bias: an array whose gradient is `outer.delta`."""
    has_bias = any(
        isinstance(gradient, DensePerExampleGradient) and gradient.gradients is outer.delta
        for gradient in gradients
    )
    padded_x = jnp.pad(outer.x, ((0, 0), (0, 1)), constant_values=1) if has_bias else outer.x
    return Outer(padded_x, outer.delta)


def _sum_factors(outer: Outer, metric: Array, weights: Array) -> KroneckerFactors:
    """Sum one layer's factors over rows. `metric` includes `weights`, and axis 1 indexes K."""
    x, output_size = outer.x[:, 0], outer.delta.shape[-1]
    weighted_deltas = _apply_metric(metric, outer.delta).reshape(-1, output_size)
    return KroneckerFactors(
        transposed_matmul(x, x * weights[:, None]),
        transposed_matmul(outer.delta.reshape(-1, output_size), weighted_deltas),
    )


def _apply_metric(metric: Array, array: Array) -> Array:
    """Multiply each row's metric, of shape (rows, K, K), with `array`, of shape (rows, K, ...)."""
    return matmul(metric, array.reshape(*array.shape[:2], -1)).reshape(array.shape)


def average_curvature(
    select: Callable[[Gradients], list],
    sum_rows: Callable[[PyTree, Array, Array], PyTree],
    net: Network,
    params: Params,
    examples: Examples,
    kind: CurvatureKind,
) -> list:
    """Sum `sum_rows(A, weights * M, weights)` over chunks, for each A in `select(gradients)`.

    The K gradients of each row are stacked on axis 1 of A.
    """
    if kind not in ("gauss_newton", "empirical_fisher"):
        raise ValueError(f"kind must be 'gauss_newton' or 'empirical_fisher'; got {kind!r}.")
    require_independent_examples(net, training=False)

    def compute_chunk_sums(chunk: Examples, weights: Array) -> list:
        metric = weights[:, None, None]
        if kind == "gauss_newton":
            jacobians = passes.map_over_outputs(select, net, params, chunk[0])
            stacked = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, 1), jacobians)
            metric *= _compute_loss_hessians(net, params, *chunk)
        else:
            gradients = select(passes.compute_loss_gradients(net, params, chunk))
            stacked = jax.tree.map(lambda leaf: leaf[:, None], gradients)
        return [sum_rows(gradient, metric, weights) for gradient in stacked if gradient]

    copy_count = net.outputs if kind == "gauss_newton" else 1
    chunk_size = passes.get_gradient_chunk_size(net, params, examples[0], copy_count)
    return average_in_chunks(compute_chunk_sums, examples, chunk_size)


def _compute_loss_hessians(net: Network, params: Params, x: Array, y: Array) -> Array:
    """Return each row's Hessian of the loss in its logits, of shape (rows, outputs, outputs)."""
    logits, _ = passes.run_forward_pass(net, params, x)

    # Rows are independent, so one shift of all rows' logits gives every row's derivative.
    def compute_shifted_gradient(shift: Array) -> Array:
        return backpropagation.compute_loss_gradient(net, logits + shift[None], y)

    return jax.jacfwd(compute_shifted_gradient)(jnp.zeros_like(logits[0]))
