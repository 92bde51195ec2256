"""Recording, memory use, custom parts and argument validation of the analysis functions."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Dense, Frozen, Network, analysis
from jaxnn.analysis import chunking
from tests.analysis.problems import WIDTH, assert_close, build_problem, flatten_tree

pytestmark = pytest.mark.usefixtures("x64", "unoptimized_xla")
KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(11, WIDTH))
Y = np.random.default_rng(1).dirichlet([1, 1], 11)


def solve_for_params(net, params, x, y):
    return analysis.solve_gauss_newton(net, params, x, y, params, damping=0.1)


def compute_first_row_influence(net, params, x, y):
    return analysis.compute_influence_scores(net, params, x, y, x[:1], y[:1], damping=0.1)


@pytest.mark.slow
def test_functions_are_recorded_in_sweep():
    functions = [
        analysis.row_norms,
        analysis.sharpness,
        analysis.compute_curvature_diagonal,
        compute_first_row_influence,
    ]
    net = jaxnn.mlp([WIDTH, 3, 2], "tanh")
    record = {function.__name__: partial(function, net, x=X, y=Y) for function in functions}
    runs = jaxnn.sweep(net, X, Y, optimizer=optax.sgd(0.1), seeds=[0, 1], epochs=3, record=record)
    for run in runs:
        for name, function in record.items():
            last_value = jax.tree.map(lambda values: values[-1], run.records[name])
            expected = flatten_tree(function(run.params))
            np.testing.assert_allclose(flatten_tree(last_value), expected, rtol=1e-6)
            np.testing.assert_array_equal(flatten_tree(function(run.params)), expected)


@pytest.mark.parametrize(
    "function",
    [
        analysis.row_norms,
        *(
            pytest.param(function, marks=pytest.mark.slow)
            for function in (
                analysis.compute_per_example_losses,
                analysis.gradient_variance,
                analysis.compute_curvature_diagonal,
                analysis.kronecker_factors,
                partial(analysis.kronecker_factors, kind="gauss_newton"),
                solve_for_params,
                compute_first_row_influence,
            )
        ),
    ],
)
def test_working_memory_does_not_grow_with_row_count(function):
    net = jaxnn.mlp([8, 256, 256, 2])
    params = jaxnn.init(net, KEY)

    def measure_working_bytes(row_count):
        x, y = (jax.ShapeDtypeStruct((row_count, size), float) for size in (8, 2))
        compiled = jax.jit(partial(function, net)).lower(params, x, y).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_working_bytes(800_000) < 1.1 * measure_working_bytes(80_000)


def test_overlapping_chunks_count_each_row_once():
    mapped = chunking.map_in_chunks(lambda rows: {"double": 2 * rows}, X, max_size=4)
    assert_close(mapped["double"], 2 * X)
    average = chunking.average_in_chunks(lambda rows, weights: weights @ rows, X, max_size=4)
    assert_close(average, X.mean(axis=0))


class CenteredScale(jaxnn.Scale):
    def forward(self, params, x, key):
        return super().forward(params, x - x.mean(axis=0, keepdims=True), key)


def compute_centered_error(outputs, y):
    return (outputs - outputs.mean(axis=0, keepdims=True) - y) ** 2


BATCH_DEPENDENT_NETS = [
    Network(WIDTH, [CenteredScale(), Dense(2)], "huber"),
    Network(WIDTH, [Dense(2)], jaxnn.Loss("centered_error", compute_centered_error)),
]


@pytest.mark.parametrize("net", BATCH_DEPENDENT_NETS, ids=["layer", "loss"])
@pytest.mark.parametrize(
    "function",
    [analysis.row_norms, analysis.compute_curvature_diagonal, compute_first_row_influence],
)
def test_per_example_gradients_of_batch_dependent_network_are_rejected(net, function):
    with pytest.raises(ValueError, match=r"CenteredScale|centered_error"):
        function(net, jaxnn.init(net, KEY), X, Y)


@pytest.mark.parametrize("net", BATCH_DEPENDENT_NETS, ids=["layer", "loss"])
def test_batch_dependent_network_is_not_chunked(net, monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_ROWS", 4)
    params = jaxnn.init(net, KEY)
    row_losses = analysis.compute_per_example_losses(net, params, X, Y)
    assert_close(np.mean(np.asarray(row_losses)), jaxnn.cost(net, params, X, Y))
    gradient = jax.grad(lambda params: jaxnn.cost(net, params, X, Y))
    _, expected = jax.jit(partial(jax.jvp, gradient))((params,), (params,))
    assert_close(
        flatten_tree(analysis.curvature_product(net, params, X, Y, params)), flatten_tree(expected)
    )


def test_custom_activation_uses_current_value_of_captured_variable():
    settings = {"gain": 1.0}
    activation = jaxnn.Activation("scaled", lambda z: settings["gain"] * z)
    net = Network(1, [Dense(1, activation, bias=False)], "squared_error")
    for gain in 1.0, 3.0:
        settings["gain"] = gain
        diagonal = analysis.compute_curvature_diagonal(net, [(np.ones((1, 1)), None)], [[2]], [0])
        assert_close(flatten_tree(diagonal), [(2 * gain) ** 2])


def test_gauss_newton_matrix_uses_surrogate_gradient_on_both_sides():
    activation = jaxnn.Activation("straight_through", jnp.sign, jnp.ones_like)
    net = Network(1, [Dense(1, activation, bias=False)], "squared_error")
    params = [(np.ones((1, 1)), None)]
    product = analysis.curvature_product(net, params, [[3]], [0], params, "gauss_newton")
    assert_close(flatten_tree(product), [9])


@dataclass(frozen=True)
class TransposedLinear:
    """Stores W as (outputs, inputs), so the first factor of its gradient depends on dy."""

    def init(self, key, input_size):
        return np.ones((2, input_size)), 2

    def forward(self, W, x, key):
        return x @ W.T, x

    def row_gradients(self, W, x, dy):
        return analysis.Outer(dy, x)


def test_outer_factor_that_depends_on_dy_is_rejected():
    net = Network(WIDTH, [TransposedLinear()], "squared_error")
    with pytest.raises(ValueError, match="Outer whose x depends on dy"):
        analysis.tangent_kernel(net, jaxnn.init(net, KEY), X)


def test_curvature_of_frozen_network_is_rejected():
    net = Network(WIDTH, [Frozen(Dense(2))], "squared_error")
    for function in analysis.sharpness, solve_for_params, compute_first_row_influence:
        with pytest.raises(ValueError, match="all are frozen"):
            function(net, jaxnn.init(net, KEY), X, Y)


def test_result_larger_than_memory_is_rejected():
    net = jaxnn.mlp([1, 1])
    with pytest.raises(ValueError, match=r"8,000\.0 GB"):
        analysis.tangent_kernel(net, jaxnn.init(net, KEY), np.ones((10**6, 1)))


def test_invalid_arguments_are_rejected():
    problem = net, params, x, _ = build_problem("custom")
    solve = partial(analysis.solve_gauss_newton, *problem, params)
    calls = {
        "both x2 and y2": partial(analysis.row_products, *problem, x),
        "shaped like params": partial(analysis.curvature_product, *problem, params[1:]),
        "'hessian' or": partial(analysis.curvature_product, *problem, params, "fisher"),
        "or 'empirical_fisher'": partial(analysis.kronecker_factors, *problem, "hessian"),
        "from 0 to 1": partial(analysis.input_gradient, net, params, x, 2),
        "damping must be": partial(solve, damping=-1),
        "rtol must be": partial(solve, damping=1, rtol=0),
        "max_iterations must be": partial(solve, damping=1, max_iterations=0),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_arguments_are_bound_as_in_a_plain_function():
    problem = net, params, x, y = build_problem("custom")
    for arguments, keywords in ((1,), {}), ((), {"x": x}), ((), {"weights": x}):
        with pytest.raises(TypeError, match="argument"):
            analysis.row_norms(*problem, *arguments, **keywords)
    with pytest.raises(ValueError, match="y must be"):
        analysis.row_norms(net, params, x, None)
    by_keyword = analysis.row_norms(net=net, params=params, y=y, x=x)
    assert_close(by_keyword, analysis.row_norms(*problem))
