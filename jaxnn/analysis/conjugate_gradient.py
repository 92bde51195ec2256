"""Block conjugate gradients for a symmetric linear system with several right-hand sides.

All right-hand sides share one Krylov subspace, so each needs far fewer iterations than it would
alone. The residuals are stored as a QR decomposition (Dubrulle, 2001), which keeps the iteration
stable when they become linearly dependent. With one right-hand side this is ordinary CG.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnn.core.matmul import matmul


class _State(NamedTuple):
    iteration: Array
    solution: Array
    directions: Array
    basis: Array  # The residuals are `basis @ coefficients`, and `basis` has orthonormal columns.
    coefficients: Array
    previous_error: Array  # The largest residual norm at the previous restart.


def solve_symmetric_system(
    matvec: Callable[[Array], Array], rhs: Array, rtol: Array, max_iterations: int
) -> tuple[Array, Array]:
    """Solve `matvec(solution) = rhs`, in which each column of `rhs` is one right-hand side.

    Returns:
        The solution, and each column's relative residual, recomputed from the solution. A column
        has converged only if that residual is at most `rtol`.
    """
    # Dividing by the largest element first keeps the norm from underflowing or overflowing.
    max_magnitudes = jnp.where(rhs.any(axis=0), abs(rhs).max(axis=0), 1)[None]
    norms = jnp.linalg.norm(rhs / max_magnitudes, axis=0, keepdims=True).clip(min=1)
    unit_rhs = rhs / max_magnitudes / norms

    def compute_errors(state: _State) -> Array:
        return jnp.linalg.norm(state.coefficients, axis=0)

    def should_iterate(state: _State) -> Array:
        return (compute_errors(state).max() > rtol) & (state.iteration < max_iterations)

    def run_iteration(state: _State) -> _State:
        products = matvec(state.directions)
        step = jnp.linalg.inv(matmul(state.directions.T, products))
        basis, triangle = jnp.linalg.qr(state.basis - matmul(products, step))
        return state._replace(
            iteration=state.iteration + 1,
            solution=state.solution + matmul(state.directions, matmul(step, state.coefficients)),
            directions=basis + matmul(state.directions, triangle.T),
            basis=basis,
            coefficients=matmul(triangle, state.coefficients),
        )

    # Rounding makes the updated residual drift from the true one. Restarting from the true residual
    # corrects that, and stops making progress at the accuracy that the dtype allows.
    def should_restart(state: _State) -> Array:
        return should_iterate(state) & (compute_errors(state).max() < state.previous_error)

    def iterate_and_restart(state: _State) -> _State:
        final = lax.while_loop(should_iterate, run_iteration, state)
        basis, coefficients = jnp.linalg.qr(unit_rhs - matvec(final.solution))
        error = compute_errors(state).max()
        return _State(final.iteration, final.solution, basis, basis, coefficients, error)

    basis, coefficients = jnp.linalg.qr(unit_rhs)
    start = _State(
        jnp.int32(0), jnp.zeros_like(rhs), basis, basis, coefficients, jnp.array(jnp.inf, rhs.dtype)
    )
    result = lax.while_loop(should_restart, iterate_and_restart, start)
    return result.solution * norms * max_magnitudes, compute_errors(result)
