"""Stacking equal layers into a scan changes training only by rounding."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import BatchNorm, Dense, Frozen, Network, Residual
from jaxnn.runtime.signatures import get_signature
from jaxnn.training.config import StepConfig
from jaxnn.training.models import layout, stacking
from jaxnn.training.models.base import select_layout
from tests.layers import assert_trees_close, perturb_params

BLOCK = Residual([BatchNorm(), Dense(4, "tanh"), Frozen(Dense(3))])
NET = Network(3, [*[BLOCK] * 3, Dense(2, "softmax")], "cross_entropy", l2=0.1)
PARAMS = perturb_params(jaxnn.init(NET, jax.random.key(0)), np.random.default_rng(0))
X, Y = np.random.default_rng(1).normal(size=(16, 3)), np.arange(16) % 2


@pytest.fixture(autouse=True)
def stack_short_runs(monkeypatch):
    monkeypatch.setattr(stacking, "MIN_STACKED_LAYER_COUNT", 3)


def test_stacked_gradient_matches_unstacked_gradient():
    packing = stacking.create_stacked_layout(NET, PARAMS)
    assert len(packing.net.layers) == 2
    assert_trees_close(packing.unpack(packing.pack(PARAMS)), PARAMS, rtol=0)
    options = {"key": jax.random.key(0)}
    grads = jaxnn.backprop(packing.net, packing.pack(PARAMS), X, Y, **options)
    assert_trees_close(
        packing.unpack(grads), jaxnn.backprop(NET, PARAMS, X, Y, **options), atol=1e-5
    )


@pytest.mark.slow
def test_stacked_training_and_continuation_match_unstacked_training(monkeypatch):
    options = {"optimizer": optax.adamw(0.01), "validation": (X, Y), "batch_size": 8}
    forward, calls = stacking.StackedLayer.forward, []
    monkeypatch.setattr(
        stacking.StackedLayer, "forward", lambda *values: calls.append(1) or forward(*values)
    )
    first = jaxnn.train(NET, PARAMS, X, Y, epochs=2, **options)
    actual = jaxnn.train(NET, first.params, X, Y, epochs=2, state=first.state, **options)
    assert calls
    monkeypatch.setattr(stacking, "MIN_STACKED_LAYER_COUNT", 99)
    expected = jaxnn.train(NET, PARAMS, X, Y, epochs=4, **options)
    assert actual.architecture == expected.architecture
    assert_trees_close(
        (actual.params, actual.state.optimizer, actual.validation_costs),
        (expected.params, expected.state.optimizer, expected.validation_costs[2:]),
        atol=1e-4,
    )


def scale_by_depth(updates, params):
    return [optax.tree.scale(1 + (index == 2), entry) for index, entry in enumerate(updates)]


def select_matrices(params):
    return jax.tree.map(lambda array: array.ndim > 1, params)


def apply_pruning_mask(updates, params):
    return jax.tree.map(lambda array: array * np.ones(array.shape, np.float32), updates)


def center_columns(updates, params):
    return jax.tree.map(lambda array: array - jnp.flip(array, 0), updates)


def wrap_update(optimizer):
    @functools.wraps(optimizer.update)
    def update_by_depth(updates, state, params=None):
        return optimizer.update(scale_by_depth(updates, params), state, params)

    return optimizer._replace(update=update_by_depth)


class DepthScaledOptimizer(NamedTuple):
    inner: optax.GradientTransformation

    def init(self, params):
        return self.inner.init(params)

    def update(self, updates, state, params=None):
        return self.inner.update(scale_by_depth(updates, params), state, params)


@pytest.mark.parametrize(
    ("optimizer", "is_stacked"),
    [
        (optax.adam(optax.cosine_decay_schedule(0.1, 10)), True),
        (optax.sgd(0.1, momentum=0.9), True),
        (optax.lion(0.1), True),
        (optax.adamw(0.1, mask=select_matrices), False),
        (optax.adamw(0.1, mask=select_matrices(PARAMS)), False),
        (optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1)), True),
        (optax.lars(0.1), False),
        (optax.polyak_sgd(), False),
        (optax.stateless(scale_by_depth), False),
        (optax.stateless(apply_pruning_mask), False),
        (optax.stateless(center_columns), False),
        (optax.chain(optax.adam(0.1), optax.chain(optax.stateless(scale_by_depth))), False),
        (wrap_update(optax.adam(0.1)), False),
        (DepthScaledOptimizer(optax.adam(0.1)), False),
    ],
)
def test_stacking_requires_an_optimizer_that_ignores_array_boundaries(optimizer, is_stacked):
    assert (select_layout(StepConfig(NET, optimizer), PARAMS).net is not None) == is_stacked


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(layout.ELEMENTWISE_TRANSFORMATIONS - {"init_empty_state"}))
@pytest.mark.parametrize(
    "create_layout",
    [stacking.create_stacked_layout, lambda _, params: layout.create_flat_layout(params)],
)
def test_elementwise_transformation_commutes_with_packing(name, create_layout):
    factory = getattr(optax, name)
    parameters = get_signature(factory).parameters.values()
    has_required_argument = any(p.default is p.empty for p in parameters)
    arguments = {"scale_by_schedule": [optax.linear_schedule(1, 2, 3)], "add_decayed_weights": [1]}
    optimizer = factory(*arguments.get(name, [0.5] if has_required_argument else []))
    net = Network(2, [*[Dense(2)] * 3, Dense(1, bias=False)], "squared_error")
    params = perturb_params(jaxnn.init(net, jax.random.key(0)), np.random.default_rng(0))
    packing = create_layout(net, params)

    def take_two_steps(params):
        updates, state = optimizer.update(params, optimizer.init(params), params)
        return optimizer.update(updates, state, params)

    @jax.jit
    def compute_both(stacked_params, params):
        return packing.unpack(take_two_steps(stacked_params)), take_two_steps(params)

    assert_trees_close(*compute_both(packing.pack(params), params), rtol=1e-5)


def test_round_trip_keeps_the_container_types_of_params():
    net = Network(2, [*[Dense(2)] * 7, Dense(1)], "squared_error")
    params = jaxnn.init(net, jax.random.key(0))
    params[3] = list(params[3])
    packing, tree = stacking.create_stacked_layout(net, params), {"step": 3, "mean": params}
    assert len(packing.net.layers) == 4
    assert_trees_close(packing.unpack(packing.pack(tree)), tree, rtol=0)


@pytest.mark.parametrize("block", [Dense(3, dropout=0.1), Dense(3, jnp.sin), jaxnn.Dropout(0)])
def test_random_custom_and_parameterless_layers_are_not_stacked(block):
    net = Network(3, [*[block] * 3, Dense(1)], "squared_error")
    assert stacking.create_stacked_layout(net, jaxnn.init(net, jax.random.key(0))) is None
