"""Comparison of backprop with jax.grad, and of the forward pass with NumPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from sklearn.metrics import log_loss

import jaxnn
from jaxnn.core.activations import ACTIVATIONS
from jaxnn.core.losses import LOSSES

pytestmark = pytest.mark.usefixtures("x64")
HIDDEN_ACTIVATIONS = [name for name in ACTIVATIONS if name != "softmax"]
OUTPUTS_AND_LOSSES = [(loss.link or "identity", name) for name, loss in LOSSES.items()] + [
    (output, "squared_error") for output in ACTIVATIONS
]


def sample_problem(net, rng, row_count=None):
    row_count = row_count or rng.integers(1, 12)
    params = jax.tree.map(lambda a: rng.normal(size=a.shape), jaxnn.init(net, jax.random.key(0)))
    x = rng.normal(size=(row_count, net.inputs))
    if net.output == "softmax":
        return params, x, rng.dirichlet(np.ones(net.outputs), row_count)
    return params, x, rng.uniform(size=(row_count, net.outputs))


def compute_gradient_error(net, params, x, y, **options):
    """Return the maximum absolute difference between `backprop` and `jax.grad`."""

    @jax.jit
    def compute_gradients(params, x, y):
        expected = jax.grad(lambda params: jaxnn.cost(net, params, x, y, **options))(params)
        return jaxnn.backprop(net, params, x, y, **options), expected

    actual, expected = jax.device_get(compute_gradients(params, x, y))
    errors = jax.tree.map(lambda a, b: np.abs(a - b).max(), actual, expected)
    return np.max(jax.tree.leaves(errors))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(max(len(HIDDEN_ACTIVATIONS), len(OUTPUTS_AND_LOSSES))))
def test_backprop_matches_autodiff_for_every_activation_output_and_loss(seed):
    rng = np.random.default_rng(seed)
    depth = rng.integers(1, 4)
    output, loss = OUTPUTS_AND_LOSSES[seed % len(OUTPUTS_AND_LOSSES)]
    net = jaxnn.mlp(
        rng.integers(2, 7, depth + 2),
        [HIDDEN_ACTIVATIONS[(seed + i) % len(HIDDEN_ACTIVATIONS)] for i in range(depth)],
        output,
        loss,
        bias=seed % 3 > 0,
        dropout=0.3 * (seed % 2),
        l1=0.01 * (seed % 4 == 1),
        l2=0.1 * (seed % 4 < 2),
    )
    params, x, y = sample_problem(net, rng)
    weights = rng.uniform(size=len(x)) if seed % 3 == 1 else None
    assert (
        compute_gradient_error(net, params, x, y, key=jax.random.key(seed), weights=weights) < 1e-10
    )


@pytest.mark.parametrize("name", HIDDEN_ACTIVATIONS)
def test_activation_derivative_at_nonsmooth_and_saturated_points(name):
    z = jnp.array([-1000.0, -30, -1, -1e-9, 0, 1e-9, 1, 30, 1000])
    activation = ACTIVATIONS[name]
    compute_expected = jax.vmap(jax.grad(activation.function))
    actual, expected = jax.jit(lambda z: (activation.derivative(z), compute_expected(z)))(z)
    np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("name", HIDDEN_ACTIVATIONS)
def test_first_and_second_derivatives_are_finite_for_large_inputs(name):
    z, derivative = np.float32([-1e30, -1e4, -100, 0, 100, 1e4, 1e30]), ACTIVATIONS[name].derivative
    first, second = jax.device_get(jax.jit(jax.vmap(jax.value_and_grad(derivative)))(z))
    assert np.isfinite(first).all() and np.isfinite(second[1:-1]).all()


@pytest.mark.parametrize("name", LOSSES)
def test_loss_derivative_at_nonsmooth_and_extreme_points(name):
    a = np.outer([-1000.0, -1, 0, 1, 2, 1000], [1, 0.5])
    y, loss = np.tile([1.0, 0], (6, 1)), LOSSES[name]
    compute_expected = jax.grad(lambda a: loss.function(a, y).sum())
    actual, expected = jax.jit(lambda a: (loss.derivative(a, y), compute_expected(a)))(a)
    np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize(
    "sizes",
    [
        [40, 70, 3],
        *(pytest.param(sizes, marks=pytest.mark.slow) for sizes in ([3, 1], [5] * 4, [1] * 3)),
    ],
)
@pytest.mark.parametrize("row_count", [1, 5, 2500])
def test_backprop_matches_autodiff_for_square_unit_and_large_shapes(sizes, row_count):
    net = jaxnn.mlp(sizes, "tanh", loss="huber", dropout=0.2, l2=0.01)
    params, x, y = sample_problem(net, np.random.default_rng(0), row_count)
    assert compute_gradient_error(net, params, x, y, key=jax.random.key(1)) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(HIDDEN_ACTIVATIONS)))
def test_backprop_matches_autodiff_for_a_large_batch(seed):
    rng = np.random.default_rng(seed)
    output, loss = OUTPUTS_AND_LOSSES[seed % 5]  # the Poisson rates would overflow
    sizes = rng.integers(1, 50), *rng.integers(25, 50, 2), 1 if seed < 2 else rng.integers(2, 50)
    net = jaxnn.mlp(
        sizes, HIDDEN_ACTIVATIONS[seed], output, loss, seed % 3 > 0, 0.3 * (seed % 2), l2=0.1
    )
    params, x, y = sample_problem(net, rng, 2100)
    assert (
        compute_gradient_error(
            net, params, x, y, key=jax.random.key(seed), weights=rng.uniform(size=2100)
        )
        < 1e-10
    )


@pytest.mark.slow
def test_batch_axis_is_first_in_a_large_batch():
    gains = np.arange(1.0, 6)[None]
    activation = jaxnn.Activation("relu", lambda z: z * gains, lambda z: 0 * z + gains)
    for net in (
        jaxnn.mlp([3, 5, 5, 2], activation),
        jaxnn.mlp([3, 5, 5, 2], output="softmax", loss="squared_error"),
        jaxnn.Network(3, [jaxnn.Scale(), jaxnn.Dense(5), jaxnn.Dense(2)], "huber"),
    ):
        assert (
            compute_gradient_error(net, *sample_problem(net, np.random.default_rng(0), 2100))
            < 1e-10
        )


def test_incorrect_derivative_affects_backprop_but_not_autodiff():
    incorrect = jaxnn.Activation("tanh", jnp.tanh, lambda z: 1 - z**2)
    net = jaxnn.mlp([3, 4, 1], incorrect)
    assert compute_gradient_error(net, *sample_problem(net, np.random.default_rng(0))) > 1e-3
    incorrect = jaxnn.Loss("square", lambda a, y: (a - y) ** 2, lambda a, y: a - y)
    net = jaxnn.mlp([3, 4, 1], loss=incorrect)
    assert compute_gradient_error(net, *sample_problem(net, np.random.default_rng(0))) > 1e-3


def test_backprop_and_autodiff_are_independent():
    def raise_if_called(*_):
        raise AssertionError("the other gradient was used")

    nondifferentiable_tanh = jax.custom_jvp(jnp.tanh)
    nondifferentiable_tanh.defjvp(raise_if_called)
    reference_net = jaxnn.mlp([3, 4, 1], "tanh")
    params, x, y = sample_problem(reference_net, np.random.default_rng(0))
    backprop_net = jaxnn.mlp(
        [3, 4, 1], jaxnn.Activation("a", nondifferentiable_tanh, ACTIVATIONS["tanh"].derivative)
    )
    autodiff_net = jaxnn.mlp([3, 4, 1], jaxnn.Activation("b", jnp.tanh, raise_if_called))
    np.testing.assert_allclose(
        jaxnn.backprop(backprop_net, params, x, y)[0][0],
        jax.grad(lambda p: jaxnn.cost(autodiff_net, p, x, y))(params)[0][0],
    )


@dataclass(frozen=True)
class BatchCentering:
    """A batch-dependent layer whose parameters are a dict."""

    def init(self, key, input_size):
        return {"shift": jax.random.normal(key, (1, input_size))}, input_size

    def forward(self, params, x, key):
        return x - x.mean(axis=0, keepdims=True) + params["shift"], None

    def backward(self, params, cache, dy):
        return dy - dy.mean(axis=0, keepdims=True), {"shift": dy.sum(axis=0, keepdims=True)}


@pytest.mark.parametrize("row_count", [7, 2500])
def test_custom_layer_as_hidden_and_output_layer(row_count):
    layers = [
        jaxnn.Scale(),
        jaxnn.Dense(4, "gelu"),
        BatchCentering(),
        jaxnn.Dense(3),
        BatchCentering(),
    ]
    net = jaxnn.Network(5, layers, "cross_entropy", l2=0.1)
    params, x, y = sample_problem(net, np.random.default_rng(0), row_count)
    assert compute_gradient_error(net, params, x, y) < 1e-10
    np.testing.assert_allclose(jaxnn.forward(net, params, x).sum(axis=1), 1)


def test_forward_cost_and_trace_match_numpy():
    net = jaxnn.mlp([3, 4, 3], "tanh", l1=0.1, l2=0.2)
    rng = np.random.default_rng(1)
    params, x, _ = sample_problem(net, rng, 9)
    y, weights = np.arange(9) % 3, rng.uniform(size=9)
    (W0, b0), (W1, b1) = params
    hidden = np.tanh(x @ W0 + b0)
    p = special.softmax(hidden @ W1 + b1, axis=1)
    penalty = sum(0.1 * abs(W).sum() + 0.1 * (W**2).sum() for W in (W0, W1))
    np.testing.assert_allclose(jaxnn.forward(net, params, x), p)
    np.testing.assert_array_equal(jaxnn.predict(net, params, x), p.argmax(axis=1))
    np.testing.assert_allclose(
        jaxnn.cost(net, params, x, y, weights=weights),
        log_loss(y, p, sample_weight=weights) + penalty,
    )
    first, last = jaxnn.trace(net, params, x, y)
    delta = (p - np.eye(3)[y]) / 9
    np.testing.assert_allclose(last.output, p)
    np.testing.assert_allclose(last.delta, delta)
    np.testing.assert_allclose(first.z, x @ W0 + b0)
    np.testing.assert_allclose(first.delta, delta @ W1.T * (1 - hidden**2))
    np.testing.assert_allclose(first.dW, jaxnn.backprop(net, params, x, y)[0][0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cross_entropies_are_exact_for_large_logits(dtype):
    x = np.array([[1000.0], [-1000.0]])
    binary, params = jaxnn.mlp([1, 1], bias=False), [(np.ones((1, 1), dtype), None)]
    assert jaxnn.cost(binary, params, x, [1, 0]) == 0
    assert jaxnn.cost(binary, params, x, [0, 1]) == 1000
    assert jaxnn.backprop(binary, params, x, [0, 1])[0][0] == 1000
    softmax, params = jaxnn.mlp([1, 2], bias=False), [(np.array([[1, -1]], dtype), None)]
    assert jaxnn.cost(softmax, params, x, [1, 0]) == 2000
    assert jaxnn.forward(softmax, params, x).tolist() == [[1, 0], [0, 1]]
    gradient = jaxnn.backprop(softmax, params, x, [1, 0])[0][0]
    assert gradient.tolist() == [[1000, -1000]] and gradient.dtype == dtype


def test_backprop_under_jit_and_vmap():
    net = jaxnn.mlp([3, 4, 2], dropout=0.5)
    _, x, y = sample_problem(net, np.random.default_rng(0))
    keys = jax.random.split(jax.random.key(0), 3)

    def compute_gradient(key, x, y):
        return jaxnn.backprop(net, jaxnn.init(net, key), x, y, key=key)[0][0]

    batched = jax.jit(jax.vmap(compute_gradient, (0, None, None)))(keys, x, y)
    np.testing.assert_allclose(batched, [compute_gradient(key, x, y) for key in keys], atol=1e-12)
