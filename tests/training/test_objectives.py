"""Objectives on one network, on several networks, and on any pytree."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn.runtime.pytrees import is_float_array
from tests.training.common import (
    DROPOUT_NET,
    KEY,
    LINEAR_NET,
    NET,
    SGD,
    X,
    Y,
    assert_trees_close,
    assert_trees_equal,
    compute_network_cost,
    train_network,
)

pytestmark = pytest.mark.usefixtures("x64")
BATCH_NORM_NET = jaxnn.Network(3, [jaxnn.BatchNorm(), jaxnn.Dense(1)], "squared_error")


@pytest.mark.slow
def test_network_cost_as_objective_equals_plain_training():
    options = {"validation": (X, Y), "patience": 3, "epochs": 30}
    actual = train_network(DROPOUT_NET, objective=compute_network_cost, **options)
    expected = train_network(DROPOUT_NET, **options)
    assert_trees_close(
        *((run.params, run.costs, run.validation_costs) for run in (actual, expected))
    )


def test_objective_receives_an_unpadded_last_batch_and_structured_targets():
    def count_rows(params, x, y, key):
        assert y["pairs"].shape[1:] == (2, 2) and y["labels"].dtype.kind == "i"
        return len(x) + 0 * params.sum()

    targets = {"pairs": np.ones((50, 2, 2)), "labels": Y}
    run = train_network(None, np.ones(1), y=targets, objective=count_rows, optimizer=SGD, epochs=1)
    assert_trees_close(run.costs[0], (3 * 16 * 16 + 2 * 2) / 50)


@pytest.mark.parametrize("row_count", [49, 50])
def test_batch_norm_trains_with_a_small_last_batch(row_count):
    options = {"x": X[:row_count], "y": Y[:row_count], "optimizer": SGD, "epochs": 9}
    run = train_network(BATCH_NORM_NET, objective=compute_network_cost, **options)
    assert run.costs[-1] < run.costs[0]


def test_batch_norm_statistics_follow_the_inputs_of_each_network():
    nets = {"first": BATCH_NORM_NET, "second": BATCH_NORM_NET}

    def compute_objective(params, x, y, key):
        outputs = jaxnn.forward(BATCH_NORM_NET, params["second"], 2 * x + 5, key=key)
        second_cost = ((outputs[:, 0] - y) ** 2).mean() / 2
        return jaxnn.cost(BATCH_NORM_NET, params["first"], x, y, key=key) + second_cost

    params = jaxnn.init(BATCH_NORM_NET, KEY)
    options = {"optimizer": SGD, "batch_size": None, "epochs": 9}
    run = train_network(
        nets, {"first": params, "second": params}, objective=compute_objective, **options
    )
    for name, x in ("first", X), ("second", 2 * X + 5):
        assert_trees_close(run.params[name], train_network(BATCH_NORM_NET, x=x, **options).params)


def test_networks_and_a_free_array_reach_the_maximum_likelihood():
    frozen_net = jaxnn.Network(3, [jaxnn.Frozen(jaxnn.Dense(3))], "squared_error")
    nets = {"features": frozen_net, "head": LINEAR_NET}
    params = {**jaxnn.init(nets, KEY), "log_std": 0.0}
    params["features"] = [(np.eye(3), np.zeros(3))]

    def compute_negative_log_likelihood(params, x, y, key, net):
        features = jaxnn.forward(net["features"], params["features"], x)
        errors = jaxnn.forward(net["head"], params["head"], features)[:, 0] - y
        return params["log_std"] + (errors**2).mean() / (2 * jnp.exp(2 * params["log_std"]))

    optimizer = optax.chain(optax.add_decayed_weights(1e-12), optax.sgd(0.1))
    options = {"optimizer": optimizer, "batch_size": None, "validation": (X, Y), "epochs": 300}
    run = train_network(nets, params, objective=compute_negative_log_likelihood, **options)
    solution, [squared_error], *_ = np.linalg.lstsq(np.c_[X, np.ones(50)], Y)
    assert_trees_close(run.params["head"], [(solution[:3, None], solution[3:])], 1e-8)
    assert_trees_close(run.params["log_std"], np.log(squared_error / 50) / 2, 1e-8)
    assert_trees_equal(run.params["features"], params["features"])
    assert run.architecture == {"parameters": 17}


def test_leaves_other_than_float_arrays_are_passed_through():
    params = {
        "table": np.zeros(3),
        "order": np.array([2, 0, 1]),
        "function": jnp.square,
        "key": KEY,
    }

    def compute_objective(params, x, y, key):
        return params["function"](params["table"][params["order"][x]] - y).sum() / 2

    options = {"optimizer": optax.sgd(1.0), "steps": 1, "record": {"all": lambda params: params}}
    run = train_network(
        None, params, [0, 1, 2], [5.0, 6.0, 7.0], objective=compute_objective, **options
    )
    assert_trees_close(run.params["table"], np.array([6, 7, 5]))
    assert run.params["order"].tolist() == [2, 0, 1]
    assert run.params["function"] is jnp.square and run.params["key"] is KEY
    assert run.records["all"]["function"] is None


def build_equinox_model(key):
    equinox = pytest.importorskip("equinox", reason="Equinox is an optional peer")
    layers = [
        equinox.nn.Linear(3, 1, key=key),
        equinox.nn.Lambda(jnp.positive),
        equinox.nn.Dropout(0.5),
    ]
    return equinox.nn.inference_mode(equinox.nn.Sequential(layers))


def build_flax_model(key):
    nnx = pytest.importorskip("flax.nnx", reason="Flax is an optional peer")
    return nnx.Linear(3, 1, param_dtype=float, rngs=nnx.Rngs(key))


@pytest.mark.slow
@pytest.mark.parametrize("build_model", [build_equinox_model, build_flax_model])
def test_third_party_model_trains_sweeps_and_loads(build_model, tmp_path):
    def compute_objective(model, x, y, key):
        return jnp.mean((jax.vmap(model)(x)[:, 0] - y) ** 2)

    options = {
        "objective": compute_objective,
        "optimizer": SGD,
        "epochs": 200,
        "validation": (X, Y),
    }
    model = build_model(KEY)
    run = jaxnn.train(None, model, X, Y, checkpoint=tmp_path, ema_decay=0.5, **options)
    swept = jaxnn.sweep(None, X, Y, init_fn=build_model, seeds=[1, 2], **options)[1]
    design = np.c_[X, np.ones(50)]
    for trained in run.params, swept.params:
        assert type(trained) is type(model)
        assert_trees_close(jax.vmap(trained)(X)[:, 0], design @ np.linalg.lstsq(design, Y)[0], 1e-8)
    trained_arrays = filter(is_float_array, jax.tree.leaves(run.params))
    loaded_arrays = jax.tree.leaves(jaxnn.load_run(tmp_path).params)
    assert sorted(map(np.sum, loaded_arrays)) == sorted(map(np.sum, trained_arrays))


@dataclass(frozen=True)
class UnreadArrays:
    def init(self, key, inputs):
        return (jnp.ones(1), jnp.ones(1)), inputs

    def forward(self, params, x, key):
        return x, None


def test_array_is_trained_if_and_only_if_the_objective_differentiates_it():
    net = jaxnn.Network(3, [jaxnn.Dense(1), UnreadArrays()], "squared_error")
    optimizer = optax.chain(optax.add_decayed_weights(1.0), SGD)
    options = {"optimizer": optimizer, "batch_size": None, "steps": 1}
    run = train_network(net, objective=lambda params, *_: 2 * params[1][0][0], **options)
    assert_trees_close(run.params[1], (np.array([0.7]), np.array([1.0])))


def test_objective_uses_a_surrogate_derivative_unless_gradient_is_autodiff():
    straight_through = jaxnn.Activation("sign", jnp.sign, jnp.ones_like)
    net = jaxnn.Network(3, [jaxnn.Dense(1, straight_through)], "squared_error")
    take_step = partial(train_network, net, optimizer=SGD, batch_size=None, steps=1)
    assert_trees_close(take_step(objective=compute_network_cost).params, take_step().params)
    unchanged = take_step(objective=compute_network_cost, gradient="autodiff").params
    assert_trees_equal(unchanged, jaxnn.init(net, KEY))


def test_validation_never_runs_with_dropout():
    def split_key(params, x, y, key):
        return jaxnn.cost(DROPOUT_NET, params, x, y, key=jax.random.fold_in(key, 1))

    def use_training_flag(params, x, y, key, training, step):
        dropout_key = jax.random.fold_in(key, 1)
        return jaxnn.cost(DROPOUT_NET, params, x, y, key=dropout_key if training else None) + step

    options = {"optimizer": SGD, "batch_size": None, "epochs": 3, "validation": (X, Y)}
    params = jaxnn.init(DROPOUT_NET, KEY)
    for net in DROPOUT_NET, None:
        with pytest.raises(ValueError, match="parameter named training"):
            train_network(net, params, objective=split_key, **options)
    run = train_network(DROPOUT_NET, objective=use_training_flag, **options)
    assert_trees_close(run.score, jaxnn.cost(NET, run.params, X, Y) + 3)


def test_metric_requires_validation_rows_that_fit_the_network():
    options = {"optimizer": SGD, "epochs": 1, "metric": lambda outputs, y: outputs.mean()}
    with pytest.raises(ValueError, match="In the validation data, x"):
        train_network(
            NET,
            objective=lambda params, *_: params[0][0].sum(),
            validation=(X[:, :2], Y),
            **options,
        )


def test_validation_passes_a_fixed_key_to_an_objective_that_needs_one():
    def add_noise(params, x, y, key):
        return jaxnn.cost(NET, params, x, y) + jax.random.uniform(key)

    run = train_network(NET, objective=add_noise, optimizer=SGD, epochs=2, validation=(X, Y))
    assert_trees_close(run.score, add_noise(run.params, X, Y, jax.random.key(0)))


@pytest.mark.slow
def test_differential_equation_is_solved_in_a_sweep_over_networks():
    def compute_residual(params, t, y, key, net):
        t = t + 0.01 * jax.random.normal(key, t.shape)
        u, du_dt = jax.jvp(
            lambda t: 1 + t * jaxnn.forward(net, params, t), (t,), (jnp.ones_like(t),)
        )
        return ((du_dt + u) ** 2).mean()

    nets = [jaxnn.mlp([1, width, 1], "tanh", loss="squared_error") for width in (5, 9)]
    t = np.linspace(0, 1, 20)[:, None]
    record = {"end": lambda params, net: 1 + jaxnn.forward(net, params, [[1.0]])[0, 0]}
    options = {"objective": compute_residual, "record": record, "every": 250, "validation": (t,)}
    runs = jaxnn.sweep(nets, t, optimizer=optax.adam(0.03), seeds=range(2), steps=500, **options)
    frame = jaxnn.sweep_frame(runs)
    np.testing.assert_allclose(frame["end"], np.exp(-1), atol=5e-3)
    assert frame[["sizes", "parameters"]].values.tolist()[::2] == [["1-5-1", 16], ["1-9-1", 28]]
    assert jaxnn.sweep_frame(runs, by_step=True)["step"].tolist() == [250, 500] * 4


def test_objective_that_diverges_raises():
    options = {"optimizer": optax.sgd(1e9), "batch_size": None, "epochs": 99}
    with pytest.raises(jaxnn.Diverged):
        train_network(None, np.ones(1), objective=lambda params, *_: (params**2).sum(), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": lambda params, x, y, key: x[:, 0]}, r"a scalar.*got shape \(16,\)"),
        ({"objective": lambda params, x, y, key: (x.sum(), x)}, "a dict of auxiliary values"),
        ({"objective": lambda *_, net=LINEAR_NET: 0}, "default is a different network"),
        ({"weights": Y}, "weights cannot be used with an objective"),
        ({"y": Y[:9]}, "the 50 rows of x"),
        ({"clip": 1}, "cannot be used with an objective"),
        ({"net": None, "params": np.ones(1), "objective": None}, "objective is required"),
        ({"net": None, "params": {"count": 3}}, "must contain a floating-point array"),
        ({"net": None, "params": {"a": np.array([np.nan])}}, r"params\['a'\] must be finite"),
        ({"net": [NET], "params": []}, "net must be a Network, a dict"),
        ({"net": {"a": NET}, "params": {"b": 1.0}}, r"keys of net, \['a'\]"),
        ({"net": None, "params": 1.0, "validation": (X, Y), "metric": max}, "must be one Network"),
    ],
)
def test_invalid_models_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        train_network(**{"epochs": 1, "objective": compute_network_cost} | options)


def test_statistics_that_cannot_be_updated_are_rejected():
    params = {"a": jaxnn.init(BATCH_NORM_NET, KEY)}
    with pytest.raises(ValueError, match="running statistics of a cannot be updated"):
        train_network(
            {"a": BATCH_NORM_NET}, params, objective=lambda params, x, *_: x.sum(), epochs=1
        )
