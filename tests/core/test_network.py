"""Network construction, initialization, dtypes, metrics and input validation."""

import gc
from dataclasses import dataclass
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxnn
from jaxnn.core import api, prng

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("activation", "variance"), [("relu", 2 / 300), ("tanh", 2 / 500), ("selu", 1 / 300)]
)
def test_default_initializer_variance_depends_on_activation(activation, variance):
    (W, b), _ = jaxnn.init(jaxnn.mlp([300, 200, 1], activation), KEY)
    assert W.shape == (300, 200) and W.dtype == np.float32 and not np.any(b)
    assert np.var(W) == pytest.approx(variance, rel=0.02)


def test_custom_initializer_gets_a_separate_key_per_layer():
    net = jaxnn.mlp([5, 5, 5], initializer=jax.nn.initializers.orthogonal(), bias=False)
    (W, b), (V, _) = jaxnn.init(net, KEY)
    np.testing.assert_allclose(np.asarray(W).T @ np.asarray(W), np.eye(5), atol=1e-5)
    assert b is None and not np.allclose(W, V)


def test_random_bits_are_uniform_and_uncorrelated_across_keys_and_indices():
    keys = [prng.fold_in(jax.random.key(seed), i) for seed in range(6) for i in range(6)]
    samples = np.array([prng.sample_bits(key, (20_000,)) for key in keys]) / 2**32
    assert stats.kstest(samples.ravel(), "uniform").pvalue > 1e-3
    shifted = np.vstack([samples[:, 1:], samples[:, :-1]])
    assert abs(np.corrcoef(shifted) - np.eye(len(shifted))).max() < 5 / 20_000**0.5


def test_random_bits_depend_only_on_the_flat_index():
    expected = prng.sample_bits(KEY, (60,))
    for shape in (6, 10), (3, 4, 5):
        np.testing.assert_array_equal(prng.sample_bits(KEY, shape).ravel(), expected)
        np.testing.assert_array_equal(
            jax.jit(prng.sample_bits, static_argnums=1)(KEY, shape).ravel(), expected
        )


@pytest.mark.parametrize(
    "wrap", [lambda W, b: [(W, b)], lambda W, b: ((W,), b), lambda W, b: {"W": W, "b": b}]
)
def test_dense_params_must_be_a_pair(wrap):
    net = jaxnn.mlp([2, 3])
    with pytest.raises(ValueError, match=r"params\[0\] must be a pair \(W, b\)"):
        jaxnn.forward(net, [wrap(*jaxnn.init(net, KEY)[0])], np.ones((1, 2)))


@pytest.mark.parametrize("scale", [1e-300, 1e-42, 1e-38, 1, 1e38, 1e300])
def test_cost_is_invariant_to_the_scale_of_sample_weights(scale):
    net = jaxnn.mlp([1, 1], loss="absolute_error", bias=False)
    params, weights = [(np.ones((1, 1), np.float32), None)], scale * np.array([1.0, 3.0])
    assert jaxnn.cost(net, params, [[4], [8]], [0, 0], weights=weights) == pytest.approx(7)


def test_trace_shows_the_pre_activation_of_a_gate():
    net = jaxnn.Network(1, [jaxnn.GatedLinearUnit(1, "relu", bias=False)], "squared_error")
    params = [[(np.array([[2.0]]), None), (np.array([[5.0]]), None)]]
    [layer] = jaxnn.trace(net, params, [[1]], [7])
    assert (layer.z.item(), layer.output.item(), layer.delta.item()) == (2, 10, 15)


def test_subclass_of_a_container_lists_its_layers():
    class Block(jaxnn.Residual):
        pass

    net = jaxnn.Network(2, [Block([jaxnn.Dense(2, "tanh")])], "squared_error")
    assert "Dense tanh" in str(net)
    [block] = jaxnn.trace(net, jaxnn.init(net, KEY), np.ones((1, 2)), np.ones((1, 2)))
    np.testing.assert_allclose(block.inside[0].output + 1, block.output, rtol=1e-6)


def test_subclass_with_another_default_is_still_validated():
    @dataclass(frozen=True)
    class RegularizedDense(jaxnn.Dense):
        dropout: float = 0.5

    with pytest.raises(ValueError, match="dropout must be"):
        RegularizedDense(2, dropout=2)


def test_init_requires_a_key():
    with pytest.raises(ValueError, match=r"key must be one JAX key.*got None"):
        jaxnn.init(jaxnn.mlp([2, 3]), None)


def test_init_gives_equal_networks_in_a_dict_different_params():
    net = jaxnn.mlp([2, 3])
    params = jaxnn.init({"actor": net, "critic": net}, KEY)
    assert not np.allclose(params["actor"][0][0], params["critic"][0][0])
    np.testing.assert_array_equal(
        jaxnn.init({"critic": net}, KEY)["critic"][0][0], params["critic"][0][0]
    )


@pytest.mark.parametrize("index", [5, -1, 0.5])
def test_invalid_class_index_gives_nan_under_jit(index):
    net = jaxnn.mlp([2, 5])
    compute_cost = jax.jit(lambda y: jaxnn.cost(net, jaxnn.init(net, KEY), [[1, 2]], y))
    assert np.isnan(compute_cost(np.float32([index])))


def test_compilation_cache_releases_the_executables_of_old_shapes(monkeypatch):
    monkeypatch.setattr(api, "_get_jitted", lru_cache(2)(api._get_jitted.__wrapped__))
    net, executable_counts = jaxnn.mlp([1, 1], loss="squared_error"), []
    params = jaxnn.init(net, KEY)
    for row_counts in (1, 2), (3, 4, 5):
        for row_count in row_counts:
            jaxnn.forward(net, params, np.ones((row_count, 1)))
        gc.collect()
        executable_counts.append(len(jax.devices()[0].client.live_executables()))
    assert executable_counts[1] <= executable_counts[0]


def test_dense_dropout_matches_its_rate_and_requires_a_key():
    net = jaxnn.mlp([1, 400, 1], "identity", loss="squared_error", dropout=0.25)
    params = [(np.ones((1, 400), "f"), np.zeros(400, "f")), jaxnn.init(net, KEY)[1]]
    x = np.ones((100, 1))
    dropped = np.asarray(jaxnn.trace(net, params, x, x, key=KEY)[0].output)
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert np.all(jaxnn.trace(net, params, x, x)[0].output == 1)


def test_float64_params_compute_in_float64_without_changing_the_global_mode():
    net = jaxnn.mlp([1, 1], loss="squared_error", bias=False)
    assert jaxnn.init(net, KEY, np.float64)[0][0].dtype == np.float64
    assert jaxnn.forward(net, [(np.ones((1, 1)), None)], [[1 + 1e-12]])[0, 0] == 1 + 1e-12
    assert jnp.ones(1).dtype == np.float32


def test_equal_networks_share_compiled_code(compilations):
    params, x = jaxnn.init(jaxnn.mlp([2, 9, 1]), KEY), np.ones((3, 2))
    jaxnn.forward(jaxnn.mlp([2, 9, 1]), params, x)
    compilations.clear()
    jaxnn.forward(jaxnn.mlp([2, 9, 1]), params, x)
    jaxnn.init(jaxnn.mlp([7, 11, 3]), KEY)
    assert not compilations


def test_one_dimensional_targets_are_not_broadcast():
    net, params = jaxnn.mlp([1, 1], loss="squared_error", bias=False), [(np.ones((1, 1)), None)]
    assert jaxnn.cost(net, params, [[1], [2], [3]], [1, 2, 5]) == pytest.approx(2 / 3)


def test_validate_and_accuracy_count_rows():
    params, x = [(np.eye(3), None)], np.eye(3)[[0, 1, 2, 2]]
    for net in (jaxnn.mlp([3, 3], bias=False), jaxnn.mlp([3, 3], loss="huber", bias=False)):
        result = jaxnn.validate(net, params, x, list("abca"), lambda row: "abc"[row.argmax()])
        assert result == jaxnn.validate(net, params, x, [0, 1, 2, 0], np.argmax) == (3, 4, 0.75)
        assert jaxnn.accuracy(net, params, x, [0, 1, 2, 0]) == 0.75
        assert jaxnn.accuracy(net, params, x, np.eye(3)[[0, 1, 1, 0]]) == 0.5
    binary_net, params = jaxnn.mlp([1, 1], bias=False), [(np.ones((1, 1)), None)]
    assert jaxnn.predict(binary_net, params, [[-1], [2]]).tolist() == [0, 1]
    assert jaxnn.accuracy(binary_net, params, [[-1], [2]], [1, 1]) == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"activation": "rleu"}, "identity, sigmoid, tanh.*got 'rleu'"),
        ({"loss": "mse"}, "squared_error, absolute_error.*got 'mse'"),
        ({"output": "sigmoid", "loss": "cross_entropy"}, "requires.*'softmax'; got 'sigmoid'"),
        ({"output": "relu", "loss": "binary_cross_entropy"}, "requires.*'sigmoid'; got 'relu'"),
        ({"sizes": [2, 1], "output": "softmax"}, "two or more outputs"),
        ({"activation": "softmax"}, "hidden layer 0"),
        ({"activation": ["relu", "relu"]}, "1 hidden layers; got 2"),
        ({"activation": jaxnn.Activation(jnp.sin, jnp.cos)}, r"Activation\(name, function"),
        ({"loss": jaxnn.Loss(jnp.subtract, jnp.add)}, r"Loss\(name, function"),
        ({"output": lambda z: z[:, :1]}, r"must return 3 outputs per row.*shape \(1,\)"),
        ({"bias": 0.5}, "bias must be True or False; got 0.5"),
        ({"sizes": [2]}, "at least the input and output sizes"),
        ({"sizes": [2, 0, 1]}, "got 0"),
        ({"dropout": 1}, "less than 1; got 1"),
        ({"l2": -1}, "not negative"),
        ({"initializer": "xavier"}, "he, glorot, lecun"),
    ],
)
def test_invalid_network_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxnn.mlp(**{"sizes": [2, 3, 3]} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.ones((2, 5))}, r"\(rows, 2\); got \(2, 5\)"),
        ({"x": np.ones((0, 2)), "y": []}, "at least one row"),
        ({"x": [[0, 1], [np.nan, 1]]}, "nan in row 1, column 0"),
        ({"x": [[0, 1e300], [0, 1]]}, "finite in float32"),
        ({"x": [["a", "b"], ["c", "d"]]}, "real numbers"),
        ({"y": [0, np.inf]}, "inf in row 1"),
        ({"y": np.ma.masked_equal([0, 1], 1)}, "masked"),
        ({"y": [0, 3]}, "from 0 to 2; got 3"),
        ({"y": [0, -1]}, "got -1"),
        ({"y": [0, 0.5]}, "got 0.5"),
        ({"y": [0, 1, 2]}, r"\(2, 3\) or \(2,\).*got \(3,\)"),
        ({"y": np.ones((2, 3))}, "sum to 1; got 3"),
        ({"weights": [1, -1]}, "non-negative"),
        ({"weights": [0, 0]}, "not all zero"),
        ({"weights": [1]}, r"shaped \(2,\)"),
        ({"key": 0}, r"jax.random.key\(0\)"),
        ({"net": {}}, "net must be a Network; got dict"),
        ({"params": []}, "each of the 1 layers; got 0"),
        ({"params": [(np.ones((3, 2)), np.ones(3))]}, r"params\[0\].*\(2, 3\).*got.*\(3, 2\)"),
        ({"params": [(np.ones((2, 3), "f"), np.ones(3))]}, "float32, float64"),
    ],
)
def test_invalid_data_is_rejected(arguments, message):
    net = jaxnn.mlp([2, 3])
    valid_arguments = {"params": jaxnn.init(net, KEY), "x": np.ones((2, 2)), "y": [0, 1]}
    with pytest.raises(ValueError, match=message):
        jaxnn.backprop(**{"net": net} | valid_arguments | arguments)
