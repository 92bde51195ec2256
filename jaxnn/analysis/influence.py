"""Damped Gauss-Newton solves, and the influence scores that are built on them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxnn.analysis import curvature, passes
from jaxnn.analysis.arguments import validate_and_compile
from jaxnn.analysis.chunking import get_chunk_size, map_in_chunks, validate_result_size
from jaxnn.analysis.conjugate_gradient import solve_symmetric_system
from jaxnn.analysis.passes import Examples
from jaxnn.core.backpropagation import compute_loss_gradient
from jaxnn.core.network import Network
from jaxnn.core.transformations.per_example_gradients import require_independent_examples
from jaxnn.core.types import Params, validate_float, validate_integer, validate_non_negative
from jaxnn.runtime.precision import is_traced
from jaxnn.runtime.types import ArrayLike, PyTree

DEFAULT_RTOLS = {"float32": 1e-4, "float64": 1e-10}
# Test rows are solved in blocks, and the solver stores a few parameter vectors for each row.
MAX_BLOCK_ROWS, MAX_BLOCK_ELEMENTS = 128, 2**25
# A chunk is reused for every vector of a block, which is faster if it stays in the CPU cache.
MAX_SOLVER_CHUNK_ROWS = 512


def solve_gauss_newton(
    net: Network,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    v: Params,
    *,
    damping: float,
    rtol: float | None = None,
    max_iterations: int = 1000,
) -> Params:
    """Compute `(G + damping · I)⁻¹ v` by conjugate gradients, for the cost's Gauss-Newton matrix G.

    G is the matrix of `curvature_product(..., kind="gauss_newton")`, so it includes the penalties.

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, inputs).
        y: The targets, as for `cost`.
        v: The right-hand side, as a pytree shaped like `params`.
        damping: The non-negative number that is added to the diagonal of G.
        rtol: The largest accepted norm of the residual, relative to the norm of `v`. The default is
            1e-4 in float32 and 1e-10 in float64.
        max_iterations: The maximum number of iterations, each of which reads all rows once.

    Returns:
        A pytree shaped like `params`, with zeros at frozen parameters.

    Raises:
        numpy.linalg.LinAlgError: If the solve does not converge. Under `jit` or `vmap`, and in
            `record`, the result is NaN instead.

    >>> net, ones = jaxnn.mlp([1, 1], loss="squared_error", bias=False), [(np.ones((1, 1)), None)]
    >>> print(jaxnn.analysis.solve_gauss_newton(net, ones, [[3]], [0], ones, damping=1)[0][0])
    [[0.1]]
    """
    return _run_solver(partial(_solve_vector, net, params, x, y, v), damping, rtol, max_iterations)


@validate_and_compile
def _solve_vector(
    net: Network, params: Params, x: PyTree, y: PyTree, v: Params, options: PyTree
) -> tuple[Params, Array]:
    rhs = [leaf[None] for leaf in curvature.validate_vector(net, params, v)]
    solutions, errors = _solve_block(net, params, (x, y), rhs, **options)
    return passes.pad_frozen(net, [leaf[0] for leaf in solutions], params), errors


def compute_influence_scores(
    net: Network,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    x_test: ArrayLike,
    y_test: ArrayLike,
    *,
    damping: float,
    rtol: float | None = None,
    max_iterations: int = 1000,
) -> Array:
    """Compute the influence of each training row on the loss of each test row.

    A score is `g (G + damping · I)⁻¹ g_test`, for the two rows' per-example gradients and the
    Gauss-Newton matrix G of the training cost. A positive score means that upweighting the training
    row lowers the test loss. Removing the row and retraining raises it by about `score / rows`.

    Args:
        net: The network.
        params: The trained parameters.
        x: The training inputs, of shape (rows, inputs).
        y: The training targets, as for `cost`.
        x_test: The test inputs, of shape (test_rows, inputs).
        y_test: The test targets.
        damping: The non-negative number that is added to the diagonal of G.
        rtol: The relative tolerance of each test row's solve, as for `solve_gauss_newton`.
        max_iterations: The maximum number of iterations for each block of test rows.

    Returns:
        An array of shape (rows, test_rows).

    Raises:
        numpy.linalg.LinAlgError: If a solve does not converge. Under `jit` or `vmap`, and in
            `record`, that test row's column is NaN instead.

    >>> net = jaxnn.mlp([1, 1], loss="squared_error", bias=False)
    >>> params, x, y = [(np.zeros((1, 1)), None)], [[1], [1]], [2, -2]
    >>> scores = jaxnn.analysis.compute_influence_scores(net, params, x, y, [[1]], [3], damping=1)
    >>> print(scores.ravel())
    [ 3. -3.]
    """
    solve = partial(_compute_scores, net, params, x, y, x_test, y_test)
    return _run_solver(solve, damping, rtol, max_iterations)


@validate_and_compile
def _compute_scores(
    net: Network,
    params: Params,
    x: PyTree,
    y: PyTree,
    x_test: PyTree,
    y_test: PyTree,
    options: PyTree,
) -> tuple[Array, Array]:
    require_independent_examples(net, training=False)
    validate_result_size([(len(x), len(x_test))], x.dtype)

    def compute_row_gradient(row: Examples) -> list[Array]:
        logits, _, vjp = passes.linearize_logits(net, params, row[0][None])
        return vjp(compute_loss_gradient(net, logits, row[1][None]))

    def compute_directional_derivatives(directions: list[Array], chunk: Examples) -> Array:
        """Return the inner product of each row's gradient with each of the stacked directions."""
        logits, jvp, _ = passes.linearize_logits(net, params, chunk[0])
        dy = compute_loss_gradient(net, logits, chunk[1])
        return lax.map(lambda direction: (jvp(direction) * dy).sum(axis=1), directions).T

    def compute_block_scores(block: Examples) -> tuple[Array, Array]:
        test_gradients = lax.map(compute_row_gradient, block)
        solutions, errors = _solve_block(net, params, (x, y), test_gradients, **options)
        compute_chunk_scores = partial(compute_directional_derivatives, solutions)
        return map_in_chunks(compute_chunk_scores, (x, y), get_chunk_size(net)).T, errors

    trainable_size = curvature.ravel_trainable(net, params)[0].size
    block_size = min(max(MAX_BLOCK_ELEMENTS // trainable_size, 1), MAX_BLOCK_ROWS)
    scores, errors = map_in_chunks(compute_block_scores, (x_test, y_test), block_size)
    return scores.T, errors


def _solve_block(
    net: Network,
    params: Params,
    examples: Examples,
    rhs: list[Array],
    damping: Array,
    rtol: Array | None,
    max_iterations: int,
) -> tuple[list[Array], Array]:
    """Solve for the right-hand sides stacked on axis 0 of each leaf, with NaN if unconverged.

    Returns:
        The solutions, stacked in the same way, and their residuals as multiples of the tolerance.
    """
    flat_params, unravel = curvature.ravel_trainable(net, params)
    ravel_to_columns = jax.vmap(lambda leaves: ravel_pytree(leaves)[0], out_axes=1)
    unravel_columns = jax.vmap(unravel, in_axes=1)
    matvec = curvature.build_cost_matvec(
        lambda *arguments: partial(lax.map, curvature.build_gauss_newton_matvec(*arguments)),
        net,
        params,
        examples,
        get_chunk_size(net, max_rows=MAX_SOLVER_CHUNK_ROWS),
    )

    @jax.jit  # The solver calls this at two points, which then share one trace.
    def compute_damped_product(columns: Array) -> Array:
        products = ravel_to_columns(matvec(unravel_columns(columns)))
        return products + jnp.asarray(damping, columns.dtype) * columns

    dtype = flat_params.dtype
    rtol = jnp.asarray(DEFAULT_RTOLS[dtype.name] if rtol is None else rtol, dtype)
    solutions, residuals = solve_symmetric_system(
        compute_damped_product, ravel_to_columns(rhs), rtol, max_iterations
    )
    return unravel_columns(jnp.where(residuals[None] <= rtol, solutions, np.nan)), residuals / rtol


def _run_solver[T](
    solve: Callable[[PyTree], tuple[T, Array]],
    damping: float,
    rtol: float | None,
    max_iterations: int,
) -> T:
    """Validate the options of `_solve_block`, and raise if `solve(options)` does not converge."""
    if not is_traced(damping):
        damping = validate_non_negative(damping, "damping")
    if rtol is not None:
        rtol = validate_float(rtol, "rtol", lambda v: 0 < v < 1, "greater than 0 and less than 1")
    max_iterations = validate_integer(max_iterations, "max_iterations")
    result, errors = solve({"damping": damping, "rtol": rtol, "max_iterations": max_iterations})
    if not (is_traced(errors) or np.max(errors) <= 1):
        raise np.linalg.LinAlgError(
            f"The Gauss-Newton solve did not converge: the residual is {np.max(errors):.3g} times "
            f"the tolerance rtol, with damping={damping:.2g} and max_iterations={max_iterations}. "
            "Increase one of those, or use float64 parameters."
        )
    return result
