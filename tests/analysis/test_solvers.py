"""Lanczos iteration, conjugate gradients, their failure modes, and the meaning of influence."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import jaxnn
from jaxnn import analysis
from jaxnn.analysis.conjugate_gradient import solve_symmetric_system
from jaxnn.analysis.lanczos import find_largest_eigenvalue

pytestmark = pytest.mark.usefixtures("x64", "unoptimized_xla")


@jax.jit
def find_diagonal_eigenvalue(diagonal, start):
    return find_largest_eigenvalue(lambda v: diagonal * v, start)


@jax.jit
def solve_diagonal_system(diagonal, rhs, rtol, max_iterations):
    return solve_symmetric_system(lambda v: diagonal[:, None] * v, rhs, rtol, max_iterations)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "eigenvalues",
    [
        np.r_[-100, np.linspace(-1, 1, 999)],
        -np.linspace(1, 5, 1000),
        np.r_[1, 0.98, np.linspace(-30, 0.9, 998)],
        np.zeros(1000),
        np.array([-2.0]),
    ],
)
def test_lanczos_finds_most_positive_eigenvalue(eigenvalues, dtype, rng):
    start = rng.normal(size=len(eigenvalues)).astype(dtype)
    actual = find_diagonal_eigenvalue(eigenvalues.astype(dtype), start)
    assert actual == pytest.approx(eigenvalues.max(), rel=0.01)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-4), (np.float64, 1e-10)])
@pytest.mark.parametrize(
    "diagonal",
    [
        np.geomspace(1e-2, 1e2, 60),
        np.r_[np.full(57, 0.01), 1, 2, 3],
        np.r_[-2, -0.5, np.linspace(0.1, 3, 58)],
        np.array([3.0, 0.1]),
    ],
    ids=["ill-conditioned", "low-rank", "indefinite", "more columns than rows"],
)
def test_conjugate_gradient_solves_zero_repeated_and_extreme_columns(diagonal, dtype, rtol, rng):
    first, second, third = rng.normal(size=(3, len(diagonal)))
    rhs = np.c_[first, 0 * first, first, 1e-25 * second, 1e25 * third].astype(dtype)
    solution, residuals = solve_diagonal_system(diagonal.astype(dtype), rhs, rtol, 1000)
    errors = diagonal[:, None] * np.asarray(solution, float) - rhs
    rhs_norms = np.linalg.norm(rhs.astype(float), axis=0)
    assert (np.linalg.norm(errors, axis=0) <= 1.01 * rtol * rhs_norms).all()
    assert np.max(residuals) <= rtol


def test_conjugate_gradient_reports_true_residual_at_iteration_limit(rng):
    diagonal, rhs = np.geomspace(1e-2, 1e2, 60), rng.normal(size=(60, 5))
    solution, residuals = jax.device_get(solve_diagonal_system(diagonal, rhs, 1e-10, 2))
    expected = np.linalg.norm(diagonal[:, None] * solution - rhs, axis=0)
    np.testing.assert_allclose(residuals, expected / np.linalg.norm(rhs, axis=0))


LINEAR_NET = jaxnn.mlp([5, 1], loss="binary_cross_entropy", bias=False, l2=0.05)


@pytest.fixture
def linear_problem(rng):
    x = rng.normal(size=(120, 5))
    y = (x[:, 0] - x[:, 1] + rng.logistic(size=120) > 0).astype(int)
    return LINEAR_NET, [(rng.normal(size=(5, 1)), None)], x, y


@pytest.mark.parametrize("options", [{"max_iterations": 1}, {"rtol": 1e-30}])
def test_unconverged_solve_raises(linear_problem, options):
    _, params, x, y = linear_problem
    with pytest.raises(np.linalg.LinAlgError, match="did not converge: the residual is"):
        analysis.solve_gauss_newton(*linear_problem, params, damping=0.0, **options)
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        analysis.compute_influence_scores(*linear_problem, x[:2], y[:2], damping=0.0, **options)


def test_singular_system_is_nan_under_jit_and_vmap():
    net, params = jaxnn.mlp([2, 1], loss="squared_error", bias=False), [(np.ones((2, 1)), None)]

    def solve_system(damping):
        return analysis.solve_gauss_newton(net, params, [[2, 0]], [0], params, damping=damping)

    [(solutions, _)] = jax.device_get(jax.jit(jax.vmap(solve_system))(np.array([0.0, 1.0])))
    assert np.isnan(solutions[0]).all()
    np.testing.assert_allclose(solutions[1], [[0.2], [1.0]])


def test_influence_scores_predict_leave_one_out_retraining(linear_problem):
    net, _, x, y = linear_problem
    x_test, y_test = np.array([[1, 2, 0, -1, 0.5], [0, -1, 1, 1, 2]]), np.array([1, 0])

    def fit_params(is_included):
        """Minimize the cost over the included rows, each with its original weight of 1 / rows."""
        model = LogisticRegression(
            alpha=net.l2 * len(x), fit_intercept=False, solver="newton-cholesky", tol=1e-12
        )
        return [(model.fit(x[is_included], y[is_included]).coef_.T, None)]

    def compute_test_losses(params):
        logits = (x_test @ params[0][0]).ravel()
        return np.logaddexp(0, logits) - y_test * logits

    row_indices = np.arange(len(x))
    params = fit_params(row_indices >= 0)
    retrained_losses = [compute_test_losses(fit_params(row_indices != row)) for row in range(40)]
    actual_changes = retrained_losses - compute_test_losses(params)
    scores = analysis.compute_influence_scores(net, params, x, y, x_test, y_test, damping=0.0)
    errors = np.asarray(scores)[:40] / len(x) - actual_changes
    assert np.linalg.norm(errors) < 0.1 * np.linalg.norm(actual_changes)
