"""Each analysis function in float64, compared with explicit Jacobians and Hessians."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn import analysis
from jaxnn.analysis import chunking, influence
from tests.analysis.problems import (
    PROBLEM_NAMES,
    PROBLEMS,
    ROW_COUNT,
    assert_close,
    build_problem,
    compute_explicit_matrices,
    flatten_tree,
)

pytestmark = pytest.mark.usefixtures("x64", "unoptimized_xla")
DAMPING = 0.05


@pytest.fixture(params=PROBLEM_NAMES)
def problem_name(request, monkeypatch):
    """Every second problem is processed in overlapping chunks of rows and blocks of test rows."""
    if list(PROBLEMS).index(request.param) % 2:
        monkeypatch.setattr(chunking, "MAX_CHUNK_ROWS", 4)
        monkeypatch.setattr(influence, "MAX_BLOCK_ROWS", 3)
    return request.param


@pytest.fixture
def problem(problem_name):
    return build_problem(problem_name)


@pytest.fixture
def matrices(problem_name):
    return compute_explicit_matrices(problem_name)


@pytest.fixture
def vector(problem, rng):
    return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), problem.params)


def test_per_example_losses_and_gradient_statistics(problem, matrices):
    gradients = matrices.gradients
    assert_close(analysis.compute_per_example_losses(*problem), matrices.losses)
    assert_close(analysis.row_norms(*problem), np.linalg.norm(gradients, axis=1))
    assert_close(flatten_tree(analysis.gradient_variance(*problem)), gradients.var(axis=0))


def test_gradient_products_and_tangent_kernel(problem, matrices):
    net, params, x, y = problem
    gradients, J = matrices.gradients, matrices.jacobian
    assert_close(analysis.row_products(*problem, x[2:7], y[2:7]), gradients @ gradients[2:7].T)
    assert_close(analysis.tangent_kernel(net, params, x), np.einsum("rop,sop->rs", J, J))


def test_input_gradient(problem):
    net, params, x, _ = problem
    forward = partial(jaxnn.forward, net, params)
    outputs, jacobian = jax.jit(lambda x: (forward(x), jax.jacrev(forward)(x)))(x)
    row_jacobians = np.einsum("rori->roi", jacobian)
    expected = row_jacobians[np.arange(ROW_COUNT), np.argmax(np.asarray(outputs), axis=1)]
    assert_close(analysis.input_gradient(net, params, x), expected)
    assert_close(analysis.input_gradient(net, params, x, output=1), row_jacobians[:, 1])


def test_curvature_products(problem, matrices, vector):
    for kind, matrix in ("hessian", matrices.hessian), ("gauss_newton", matrices.gauss_newton):
        product = analysis.curvature_product(*problem, vector, kind)
        assert_close(flatten_tree(product), matrix @ flatten_tree(vector))


def test_sharpness(problem, matrices):
    trainable_hessian = matrices.hessian[np.ix_(matrices.is_trainable, matrices.is_trainable)]
    expected = np.linalg.eigvalsh(trainable_hessian)[-1]
    assert analysis.sharpness(*problem) == pytest.approx(expected, rel=2e-3)


def test_curvature_diagonals(problem, matrices):
    gauss_newton = analysis.compute_curvature_diagonal(*problem, kind="gauss_newton")
    assert_close(flatten_tree(gauss_newton), np.diag(matrices.loss_gauss_newton))
    fisher = analysis.compute_curvature_diagonal(*problem, kind="empirical_fisher")
    assert_close(flatten_tree(fisher), np.mean(matrices.gradients**2, axis=0))


@pytest.mark.slow
def test_gauss_newton_solve_and_influence_scores(problem, matrices, vector):
    inverse = np.linalg.inv(matrices.gauss_newton + DAMPING * np.eye(len(matrices.hessian)))
    solution = analysis.solve_gauss_newton(*problem, vector, damping=DAMPING)
    expected = inverse @ (flatten_tree(vector) * matrices.is_trainable)
    np.testing.assert_allclose(flatten_tree(solution), expected, atol=1e-8 * abs(expected).max())

    test_rows = [2, 3, 3, 5, 8]  # The repeated row makes the right-hand sides linearly dependent.
    x_test, y_test = problem.x[test_rows], problem.y[test_rows]
    scores = analysis.compute_influence_scores(*problem, x_test, y_test, damping=DAMPING)
    expected = matrices.gradients @ inverse @ matrices.gradients[test_rows].T
    np.testing.assert_allclose(scores, expected, atol=1e-8 * abs(expected).max())
