"""The loop runs the user's code as it is now, and new numbers do not recompile it."""

import gc
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn.runtime.compilation import CompilationCache
from jaxnn.training.loop import compiled
from tests.training.common import KEY, LINEAR_NET, SGD, X, Y, assert_trees_close, train_network

pytestmark = pytest.mark.usefixtures("x64")
VARIABLES = {"factor": 1.0}


@dataclass(frozen=True)
class ScaleByVariable:
    def init(self, key, inputs):
        return (None, None), inputs

    def forward(self, params, x, key):
        return VARIABLES["factor"] * x, None


def scale_by_variable(tree, _=None):
    return optax.tree.scale(VARIABLES["factor"], tree)


def compute_scaled_error(outputs, y):
    return (VARIABLES["factor"] * outputs - y) ** 2 / 2


def compute_scaled_cost(params, x, y, key):
    return compute_scaled_error(x @ params[0][0][:, 0], y).mean()


def build_network(*layers, activation="identity", loss="squared_error"):
    return jaxnn.Network(3, [jaxnn.Dense(1, activation, bias=False), *layers], loss)


# Each of these scales the outputs of a linear model by the variable.
SCALED_OUTPUT_OPTIONS = {
    "objective": {"net": build_network(), "objective": compute_scaled_cost},
    "transform": {"net": build_network(), "transform": lambda x, y, key: (scale_by_variable(x), y)},
    "layer": {"net": build_network(ScaleByVariable())},
    "activation": {"net": build_network(activation=jaxnn.Activation("scale", scale_by_variable))},
    "loss": {"net": build_network(loss=jaxnn.Loss("scaled", compute_scaled_error))},
}


@pytest.mark.parametrize("name", SCALED_OUTPUT_OPTIONS)
def test_changed_variable_takes_effect_without_compiling(name, monkeypatch, compilations):
    options = SCALED_OUTPUT_OPTIONS[name]
    params = jaxnn.init(options["net"], KEY)
    W = np.asarray(params[0][0])[:, 0]
    for factor in 2.0, 3.0:
        monkeypatch.setitem(VARIABLES, "factor", factor)
        compilations.clear()
        run = train_network(params=params, optimizer=SGD, batch_size=None, steps=1, **options)
        gradient = factor * X.T @ (factor * X @ W - Y) / len(X)
        assert_trees_close(np.asarray(run.params[0][0])[:, 0], W - 0.1 * gradient)
    assert not compilations


def test_changed_variable_reaches_optimizer_record_and_metric(monkeypatch, compilations):
    params, optimizer = [(np.zeros((3, 1)), np.zeros(1))], optax.stateless(scale_by_variable)
    record = {"bias": lambda params: scale_by_variable(params[0][1][0])}
    options = {"record": record, "validation": (X, Y), "metric": lambda *_: VARIABLES["factor"]}
    for factor in 2.0, 3.0:
        monkeypatch.setitem(VARIABLES, "factor", factor)
        compilations.clear()
        run = train_network(
            LINEAR_NET, params, optimizer=optimizer, batch_size=None, steps=1, **options
        )
        assert_trees_close(run.records["bias"], np.array([-(factor**2) * Y.mean()]))
        assert run.score == factor
    assert not compilations


def build_scheduled_adamw(trial):
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.01 * trial, 2 * trial, 20 + trial)
    adamw = optax.adamw(schedule, b1=0.9 / trial, weight_decay=0.1 * trial)
    return optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(0.5 * trial), adamw), 3)


def test_new_hyperparameters_do_not_compile(compilations):
    def train_trial(trial):
        options = {"clip": 0.5 * trial, "ema_decay": 0.5 / trial, "epochs": trial}
        return train_network(LINEAR_NET, optimizer=build_scheduled_adamw(trial), **options)

    first_costs = train_trial(1).costs
    compilations.clear()
    assert train_trial(2).costs[0] != first_costs[0]
    assert not compilations


def test_each_pruning_round_uses_its_own_mask(compilations):
    params = [(np.zeros((3, 1)), np.zeros(1))]
    apply_mask = optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, mask))
    optimizer = optax.chain(SGD, apply_mask)
    for pruned_index in range(3):
        mask = [(np.arange(3)[:, None] != pruned_index, np.ones(1, bool))]
        compilations.clear()
        [(W, _)] = train_network(LINEAR_NET, params, optimizer=optimizer, epochs=1).params
        assert np.flatnonzero(np.asarray(W) == 0).tolist() == [pruned_index]
    assert not compilations


def test_executable_count_is_bounded_across_row_counts(monkeypatch):
    monkeypatch.setattr(
        compiled, "_loop_cache", CompilationCache(1, compiled._build_jitted_function)
    )
    executable_counts = []
    for row_count in 20, 21:
        train_network(LINEAR_NET, x=X[:row_count], y=Y[:row_count], optimizer=SGD, epochs=1)
        gc.collect()
        executable_counts.append(len(jax.devices()[0].client.live_executables()))
    assert executable_counts[1] <= executable_counts[0]
