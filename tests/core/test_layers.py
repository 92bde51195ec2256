"""Property tests over every built-in layer, and tests of individual layers."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

import jaxnn
from jaxnn import BatchNorm, Dense, Embedding, Frozen, LayerNorm, Network, Residual
from jaxnn.core.layers import LAYERS
from tests.layers import EXAMPLES, assert_trees_close, build_problem, sample_inputs

KEY = jax.random.key(1)
for_every_layer = pytest.mark.parametrize("name", EXAMPLES)
DOCUMENTED_METHODS = {
    "init", "forward", "backward", "penalised_arrays", "fixed_arrays", "after_batch",
    "shown_in_trace", "row_gradients", "saved_settings", "check_inputs",
}  # fmt: skip


@pytest.mark.parametrize("layer_type", [jaxnn.Layer, *LAYERS.values()])
def test_public_interface_is_ten_methods_sublayers_and_spec(layer_type):
    names = {name for name in dir(layer_type) if not name.startswith("_")}
    fields = getattr(layer_type, "__dataclass_fields__", ())
    assert names - set(fields) == DOCUMENTED_METHODS | {"sublayers", "spec"}


@for_every_layer
def test_backprop_matches_autodiff_without_calling_it(name, x64, monkeypatch):
    net, params, x, y = build_problem(name, l1=0.01, l2=0.1)
    compute_autodiff_gradient = jax.grad(partial(jaxnn.cost, net))
    for function in "grad", "vjp", "value_and_grad":
        monkeypatch.delattr(jax, function)

    @jax.jit
    def compute_gradients(params):
        return [
            [compute(params, x, y, key=key, weights=np.arange(9)) for key in (None, KEY)]
            for compute in (partial(jaxnn.backprop, net), compute_autodiff_gradient)
        ]

    assert_trees_close(*compute_gradients(params), atol=1e-12)


@for_every_layer
def test_trace_and_activations_match_forward_and_backprop(name):
    net, params, x, y = build_problem(name, l2=0.1)

    @jax.jit
    def run_passes(params):
        with_targets = [compute(net, params, x, y) for compute in (jaxnn.trace, jaxnn.backprop)]
        functions = jaxnn.forward, jaxnn.compute_activations
        return with_targets + [compute(net, params, x) for compute in functions]

    traces, grads, outputs, activations = jax.device_get(run_passes(params))
    assert_trees_close([trace.output for trace in traces], activations, atol=1e-6)
    np.testing.assert_allclose(activations[-1], outputs, rtol=1e-6)
    np.testing.assert_array_equal(traces[0].output, traces[1].input)
    for trace, layer_grads in zip(traces, grads, strict=True):
        assert_trees_close(
            jax.tree.leaves(trace.dW)[:1], jax.tree.leaves(layer_grads)[:1], atol=1e-6
        )


@for_every_layer
def test_pickle_round_trip(name):
    net, *_ = build_problem(name)
    restored = pickle.loads(pickle.dumps(net))
    assert restored == net and hash(restored) == hash(net) and restored.is_static


@pytest.mark.slow
@for_every_layer
def test_layer_passes_the_gradient_checker(name):
    jaxnn.check_gradients(*build_problem(name)).assert_ok()
    layer = EXAMPLES[name]
    jaxnn.check_layer(layer, sample_inputs(layer, np.random.default_rng(0))).assert_ok()


@pytest.mark.slow
@for_every_layer
def test_trace_can_be_plotted(name):
    traces = jaxnn.trace(*build_problem(name))
    for plot in jaxnn.plot.activations, jaxnn.plot.gradients:
        axes = plot(traces, Figure().subplots())
        axes.figure.draw_without_rendering()
        assert sum(len(marks.get_offsets()) for marks in axes.collections[1::2]) >= 7


@pytest.mark.slow
@for_every_layer
def test_sweep_matches_train_and_inference_is_row_independent(name):
    net, _, x, y = build_problem(name, row_count=30)
    options = {"optimizer": optax.adamw(0.02, weight_decay=0.1), "epochs": 30, "batch_size": 8}
    run = jaxnn.sweep(net, x, y, seeds=[1, 2], **options)[0]
    initial_params = jaxnn.init(net, KEY)
    single_run = jaxnn.train(net, initial_params, x, y, key=KEY, **options)
    assert_trees_close(run.params, single_run.params, atol=2e-3)
    assert jaxnn.cost(net, run.params, x, y) < jaxnn.cost(net, initial_params, x, y)
    np.testing.assert_allclose(
        jaxnn.forward(net, run.params, x[3:4])[0], jaxnn.forward(net, run.params, x)[3], atol=1e-5
    )


@pytest.mark.slow
def test_running_statistics_are_updated_by_update_and_across_a_checkpoint(tmp_path):
    net = Network(2, [BatchNorm(), Dense(1)], "squared_error")
    x = np.random.default_rng(0).normal([5, -3], [2, 0.5], (200, 2))
    params, adam = jaxnn.init(net, KEY), optax.adamw(0.01, weight_decay=1.0)
    options = {"optimizer": adam, "checkpoint": tmp_path}
    jaxnn.train(net, params, x, x[:, 0], epochs=7, **options)
    resumed_params = jaxnn.train(net, params, x, x[:, 0], epochs=20, **options).params
    updated_params, opt_state = params, adam.init(params)
    update = jax.jit(partial(jaxnn.update, net, adam))
    for _ in range(20):
        updated_params, opt_state, _ = update(updated_params, opt_state, x, x[:, 0])
    decay = 0.9**20
    expected = (1 - decay) * x.mean(axis=0), decay + (1 - decay) * x.var(axis=0, ddof=1)
    for actual_params in resumed_params, updated_params:
        assert_trees_close(actual_params[0][1], expected, rtol=1e-5)
    with pytest.raises(ValueError, match="at least 2 rows"):
        jaxnn.train(net, params, x, x[:, 0], optimizer=adam, epochs=1, batch_size=1)


@pytest.mark.parametrize("index", [5, -1, 0.5])
def test_invalid_embedding_index_raises_or_gives_nan_under_jit(index):
    net = Network(2, [Embedding(5, 3), Dense(1, "relu")], "squared_error")
    params, x = jaxnn.init(net, KEY), np.float32([[1, index]])
    with pytest.raises(ValueError, match=f"indices from 0 to 4.*got {index}"):
        jaxnn.forward(net, params, x)
    with pytest.raises(ValueError, match="indices from 0 to 4"):
        jaxnn.train(net, params, x, [1], optimizer=optax.sgd(0.1), epochs=1)
    assert np.isnan(jax.jit(lambda x: jaxnn.cost(net, params, x, [1]))(x))


def test_dropout_layer_matches_its_rate_and_requires_a_key():
    net, x = Network(400, [jaxnn.Dropout(0.25)], "squared_error"), np.ones((100, 400))
    params = jaxnn.init(net, KEY)
    outputs = np.asarray(jaxnn.forward(net, params, x, key=KEY))
    assert (outputs == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert outputs.mean() == pytest.approx(1, abs=0.01)
    np.testing.assert_array_equal(jaxnn.forward(net, params, x), x)
    assert net.is_random


def test_plain_function_is_an_activation():
    assert Dense(2, jax.nn.relu) == Dense(2, "relu")
    net, params = jaxnn.mlp([1, 1], output=jnp.sin, bias=False), [(np.ones((1, 1), "f"), None)]
    assert "Dense sin (autodiff)" in str(net)
    [(dW, _)] = jaxnn.backprop(net, params, [[2]], [0])
    np.testing.assert_allclose(dW, [[np.sin(2) * np.cos(2) * 2]], rtol=1e-6)


def test_mlp_accepts_a_norm_and_per_layer_settings():
    net = jaxnn.mlp([3, 4, 2], norm="layer", initializer=[None, jax.nn.initializers.zeros])
    assert net.layers == (Dense(4), LayerNorm("relu"), Dense(2, "softmax"))
    (W, _), _, (V, _) = jax.device_get(jaxnn.init(net, KEY))
    assert W.all() and not V.any()
    layers = jaxnn.mlp([3, 4, 4, 2], dropout=[0.1, 0.2], norm="rms").layers
    assert layers[1::2] == (jaxnn.RMSNorm("relu", 0.1), jaxnn.RMSNorm("relu", 0.2))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Network(3, [Residual([Dense(4)])], "huber"), "input size, 3; got 4"),
        (lambda: Residual(Dense(4)), "list of one or more layers"),
        (lambda: jaxnn.Concatenate([]), "list of one or more layers"),
        (lambda: Residual([LayerNorm]), r"layers\[0\] must be a layer instance"),
        (lambda: Frozen(3), "must define init and forward"),
        (lambda: Embedding(0, 3), "count must be an integer"),
        (lambda: jaxnn.Dropout(1), "rate must be.*less than 1; got 1"),
        (lambda: Dense(3, dropout=[0.1]), r"dropout must be a number.*got \[0.1\]"),
        (lambda: jaxnn.RMSNorm(epsilon=-1), "epsilon must be.*got -1"),
        (lambda: jaxnn.GatedLinearUnit(0), "outputs must be an integer"),
        (lambda: Network(3, [Residual([Dense(3, "softmax")])], "huber"), "hidden layer 0.0"),
        (lambda: jaxnn.mlp([3, 4, 2], norm="group"), "'batch' or None"),
        (lambda: jaxnn.mlp([3, 4, 2], initializer=["he"]), "each of the 2 layers; got 1"),
    ],
)
def test_invalid_layer_arguments_are_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()
