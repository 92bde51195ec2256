"""K-FAC factors, compared with traces and with the cases in which K-FAC is exact."""

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn import Dense, Frozen, Network, Residual, analysis
from jaxnn.analysis import chunking
from tests.analysis.problems import (
    PROBLEM_NAMES,
    ROW_COUNT,
    WIDTH,
    assert_close,
    build_problem,
    compute_explicit_matrices,
)

pytestmark = pytest.mark.usefixtures("x64", "unoptimized_xla")
KEY = jax.random.key(0)


def test_default_factors_are_second_moments_of_trace():
    layers = [Dense(3, "tanh"), Residual([Dense(3), Frozen(Dense(3))]), Dense(2, "softmax")]
    net = Network(WIDTH, layers, "cross_entropy")
    x, y = build_problem("embedding")[2:]
    params = jaxnn.init(net, KEY)
    first, block, last = jax.device_get(jaxnn.trace(net, params, x, y))
    factors = analysis.kronecker_factors(net, params, x, y)
    for trace, (inputs, deltas) in zip([first, block.inside[0], last], factors, strict=True):
        assert_close(inputs, trace.input.T @ trace.input / ROW_COUNT)
        assert_close(deltas, trace.delta.T @ trace.delta * ROW_COUNT)


def test_factors_are_exact_for_linear_network_with_squared_error(monkeypatch, rng):
    monkeypatch.setattr(chunking, "MAX_CHUNK_ROWS", 4)
    net = Network(3, [Dense(4), Dense(2, bias=False)], "squared_error")
    W1, b1, W2 = rng.normal(size=(3, 4)), rng.normal(size=4), rng.normal(size=(4, 2))
    x, y = rng.normal(size=(ROW_COUNT, 3)), rng.normal(size=(ROW_COUNT, 2))
    first, second = analysis.kronecker_factors(
        net, [(W1, b1), (W2, None)], x, y, kind="gauss_newton", include_bias=True
    )
    # The outputs are linear in one layer's parameters, with these Jacobians.
    first_jacobian = np.kron(np.c_[x, np.ones(ROW_COUNT)], W2.T)
    second_jacobian = np.kron(x @ W1 + b1[None], np.eye(2))
    assert_close(np.kron(*first), first_jacobian.T @ first_jacobian / ROW_COUNT)
    assert_close(np.kron(*second), second_jacobian.T @ second_jacobian / ROW_COUNT)


@pytest.mark.parametrize("problem_name", PROBLEM_NAMES)
def test_delta_factor_equals_bias_block_of_gauss_newton_matrix(problem_name):
    problem = build_problem(problem_name)
    factors = analysis.kronecker_factors(*problem, kind="gauss_newton", include_bias=True)
    # Every problem's penultimate layer is a dense layer with a bias.
    bias_end = sum(leaf.size for leaf in jax.tree.leaves(problem.params[:-1]))
    bias_slice = slice(bias_end - WIDTH, bias_end)
    G = compute_explicit_matrices(problem_name).loss_gauss_newton
    inputs, deltas = factors[-2]
    assert_close(deltas, G[bias_slice, bias_slice])
    assert len(inputs) == len(problem.params[-2][0]) + 1
    assert_close(inputs[-1, -1], 1)
