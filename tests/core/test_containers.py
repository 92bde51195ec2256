"""A custom container that declares `sublayers` trains like a built-in container."""

import pickle
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import BatchNorm, Dense, Frozen, Network, Residual
from tests.core.test_custom_layers import FeedbackAlignment, RandomFeatures
from tests.layers import assert_trees_close

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(3, 2, size=(8, 3)).astype(np.float32)
CHILDREN = (BatchNorm(), Frozen(Dense(3, "tanh")), RandomFeatures(), FeedbackAlignment())


def init_residual(self, key, input_size):
    params, _ = Residual(self.get_children()).init(key, input_size)
    return {"branch": params}, input_size


def forward_residual(self, params, x, key):
    y = x
    for layer, layer_params in zip(self.get_children(), params["branch"], strict=True):
        y, _ = layer.forward(layer_params, y, key)
    return x + y, None


@dataclass(frozen=True)
class UndeclaredContainer:
    children: tuple
    init, forward = init_residual, forward_residual

    def get_children(self):
        return self.children


class FieldContainer(UndeclaredContainer):
    sublayers = property(lambda self: self.children)


@dataclass(frozen=True, slots=True)
class SlotsContainer(jaxnn.Layer):
    sublayers: tuple
    init, forward = init_residual, forward_residual

    def get_children(self):
        return self.sublayers


class TupleContainer(NamedTuple):
    children: tuple
    sublayers = property(lambda self: self.children)
    init, forward = init_residual, forward_residual

    def get_children(self):
        return self.children


class PropertyContainer(jaxnn.Layer):
    """Creates new child objects on every access."""

    init, forward = init_residual, forward_residual

    def __init__(self, children):
        self.serialized_children = pickle.dumps(children)

    @property
    def sublayers(self):
        return pickle.loads(self.serialized_children)

    def get_children(self):
        return self.sublayers


class ResidualSubclass(Residual):
    def forward(self, params, x, key):
        return super().forward(params, x, key)


CONTAINER_TYPES = [
    FieldContainer, SlotsContainer, TupleContainer, PropertyContainer, ResidualSubclass
]  # fmt: skip


def build_network(layer):
    return Network(3, [layer], "squared_error", l2=0.1)


def compute_updated_statistics(net):
    [layer] = net.parts

    @jax.jit
    def run_batch(params):
        y, cache = layer.forward(params, X, KEY)
        return y, jax.tree.leaves(layer.after_batch(params, cache))

    return run_batch(jaxnn.init(net, KEY)[0])


@pytest.mark.parametrize("container_type", CONTAINER_TYPES)
@pytest.mark.parametrize("wrap", [lambda layer: layer, Frozen, lambda layer: Residual([layer])])
def test_masks_and_statistics_match_residual(container_type, wrap):
    net, reference = (build_network(wrap(cls(CHILDREN))) for cls in (container_type, Residual))
    for attribute in "fixed", "declared_fixed", "penalised", "has_statistics":
        assert getattr(net, attribute) == getattr(reference, attribute)
    assert_trees_close(*map(compute_updated_statistics, (net, reference)), atol=1e-5)


@pytest.mark.slow
def test_nested_custom_containers_train_like_residual():
    runs = []
    for container_type in FieldContainer, Residual:
        net = build_network(container_type((container_type(CHILDREN[:3]), Dense(3))))
        optimizer = optax.adamw(0.01, weight_decay=0.5)
        runs.append(jaxnn.train(net, jaxnn.init(net, KEY), X, X, optimizer=optimizer, steps=50))
    actual, expected = (jax.tree.leaves(run.params) for run in runs)
    assert_trees_close(actual, expected, atol=1e-4)
    np.testing.assert_allclose(actual[2], X.mean(axis=0), rtol=0.01)


@pytest.mark.parametrize("child", [*CHILDREN[:3], Residual([BatchNorm()])])
def test_undeclared_stateful_child_is_rejected(child):
    with pytest.raises(ValueError, match=r"attribute 'children', whose .*fixed_arrays.*sublayers"):
        build_network(UndeclaredContainer((Dense(3), child)))


def test_undeclared_child_is_accepted_if_it_is_stateless_or_handled():
    class HandlingContainer(UndeclaredContainer):
        def fixed_arrays(self, params):
            return True

    stateless = UndeclaredContainer((Dense(3), Residual([jaxnn.LayerNorm()])))
    assert not any(build_network(stateless).fixed)
    assert all(build_network(HandlingContainer((Frozen(Dense(3)),))).fixed)


def test_frozen_layer_that_is_created_inside_forward_is_fixed():
    class InlineContainer(UndeclaredContainer):
        def get_children(self):
            return [Frozen(Dense(3)), Dense(3)]

    assert build_network(InlineContainer(())).fixed == [True, True, False, False]


def test_batch_norm_that_is_created_inside_forward_is_rejected():
    class InlineContainer(UndeclaredContainer):
        def get_children(self):
            return [Dense(3), BatchNorm()]

    with pytest.raises(ValueError, match=r"Layer 0.0 \(InlineContainer\) calls a BatchNorm"):
        build_network(Residual([InlineContainer(())]))


def test_container_that_transforms_the_arrays_of_a_stateful_child_is_rejected():
    class ScalingContainer(FieldContainer):
        def forward(self, params, x, key):
            return super().forward(jax.tree.map(lambda array: 2 * array, params), x, key)

    with pytest.raises(ValueError, match="unmodified arrays from params"):
        build_network(ScalingContainer((BatchNorm(),)))
