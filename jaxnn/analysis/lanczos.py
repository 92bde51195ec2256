"""Lanczos iteration for the largest eigenvalue of a symmetric linear operator."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

MAX_ITERATIONS, CONVERGENCE_CHECK_INTERVAL = 160, 10
RTOL = 1e-3  # At convergence, some eigenvalue lies within this relative distance of the result.


class _State(NamedTuple):
    iteration: Array
    vectors: tuple[Array, Array]  # The current vector, and beta times the previous one.
    tridiagonal: Array  # Its eigenvalues approach the operator's. Only the lower triangle is set.
    eigenvalue: Array  # The estimate at the last convergence check.
    should_continue: Array


def find_largest_eigenvalue(matvec: Callable[[Array], Array], start: Array) -> Array:
    """Return the most positive eigenvalue of the symmetric operator `matvec`.

    The vectors are not reorthogonalized. That can duplicate eigenvalues, but not move the largest.
    """

    def run_iteration(_: Array, state: _State) -> _State:
        index, (vector, previous_term) = state.iteration, state.vectors
        residual = matvec(vector) - previous_term
        alpha = (residual * vector).sum()
        residual -= alpha * vector
        beta = jnp.linalg.norm(residual)
        # A beta of zero decouples the matrix, and the iteration restarts from the same vector.
        return state._replace(
            iteration=index + 1,
            vectors=(jnp.where(beta > 0, residual / beta, vector), beta * vector),
            tridiagonal=state.tridiagonal.at[index, index]
            .set(alpha)
            .at[index + 1, index]
            .set(beta),
        )

    def refine_estimate(state: _State) -> _State:
        state = lax.fori_loop(0, CONVERGENCE_CHECK_INTERVAL, run_iteration, state)
        count, scale = state.iteration, abs(state.tridiagonal).max()
        # The eigenvalues lie within 3 * scale of zero, so the unused rows add only smaller ones.
        is_used = jnp.arange(MAX_ITERATIONS + 1)[:, None] < count
        padding = -4 * scale * jnp.eye(MAX_ITERATIONS + 1, dtype=start.dtype)
        values, vectors = jnp.linalg.eigh(
            jnp.where(is_used, state.tridiagonal, padding), UPLO="L", symmetrize_input=False
        )
        error_bound = abs(state.tridiagonal[count, count - 1] * vectors[count - 1, -1])
        tolerance = RTOL * abs(values[-1]) + 10 * jnp.finfo(start.dtype).eps * scale
        should_continue = (error_bound > tolerance) & (count < MAX_ITERATIONS)  # False for NaN
        return state._replace(eigenvalue=values[-1], should_continue=should_continue)

    initial = _State(
        iteration=jnp.int32(0),
        vectors=(start / jnp.linalg.norm(start), jnp.zeros_like(start)),
        tridiagonal=jnp.zeros((MAX_ITERATIONS + 1, MAX_ITERATIONS + 1), start.dtype),
        eigenvalue=jnp.zeros((), start.dtype),
        should_continue=jnp.array(True),
    )
    return lax.while_loop(lambda state: state.should_continue, refine_estimate, initial).eigenvalue
