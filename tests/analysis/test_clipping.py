"""Per-example gradient clipping, compared with explicit per-example gradients."""

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import BatchNorm, Dense, Network, Residual
from tests.analysis.problems import (
    PROBLEM_NAMES,
    ROW_COUNT,
    WIDTH,
    assert_close,
    build_problem,
    flatten_tree,
)

pytestmark = pytest.mark.usefixtures("x64", "unoptimized_xla")
KEY = jax.random.key(0)


@pytest.mark.parametrize("problem_name", PROBLEM_NAMES)
def test_clipping_with_dropout_and_row_weights(problem_name):
    problem = net, params, x, y = build_problem(problem_name)
    key = None if net.has_statistics else KEY
    weights = np.arange(ROW_COUNT) / np.arange(ROW_COUNT).sum()

    def compute_row_losses(params):
        logits = jaxnn.forward(net, params, x, key=key, logits=True)
        return net.loss.function(logits, y).sum(axis=1)

    leaves = jax.tree.leaves(jax.jit(jax.jacrev(compute_row_losses))(params))
    gradients = np.hstack([np.asarray(leaf).reshape(ROW_COUNT, -1) for leaf in leaves])
    norms = np.linalg.norm(gradients, axis=1)
    clip = np.median(norms)
    removed_part = (weights * (1 - clip / np.maximum(norms, clip))) @ gradients
    unclipped = flatten_tree(jaxnn.backprop(*problem, key=key, weights=weights))
    clipped = flatten_tree(jaxnn.backprop(*problem, key=key, weights=weights, clip=clip))
    assert_close(clipped, unclipped - removed_part)


@pytest.mark.slow
def test_train_and_sweep_clip_every_batch_including_partial_ones():
    net = jaxnn.mlp([WIDTH, 5, 2])
    x, y = build_problem("embedding")[2:]
    params = expected = jaxnn.init(net, KEY)
    for rows in slice(4), slice(4, 8), slice(8, None):
        gradient = jaxnn.backprop(net, expected, x[rows], y[rows], clip=0.3)
        expected = jax.tree.map(
            lambda p, g: np.asarray(p) - 0.5 * np.asarray(g), expected, gradient
        )
    options = {"optimizer": optax.sgd(0.5), "epochs": 1, "batch_size": 4, "shuffle": False}
    run = jaxnn.train(net, params, x, y, clip=0.3, **options)
    assert_close(flatten_tree(run.params), flatten_tree(expected))
    runs = jaxnn.sweep(net, x, y, clip=0.3, seeds=[0, 1], **options)
    assert_close(flatten_tree(runs[0].params), flatten_tree(expected))
    infinite_clip = jaxnn.backprop(net, params, x[:4], y[:4], clip=np.inf)
    assert_close(
        flatten_tree(infinite_clip), flatten_tree(jaxnn.backprop(net, params, x[:4], y[:4]))
    )


def test_clipping_with_batch_norm_in_training_is_rejected():
    net = Network(WIDTH, [Residual([BatchNorm()]), Dense(2)], "huber")
    x, y = build_problem("embedding")[2:]
    with pytest.raises(ValueError, match=r"Layer 0\.0.*BatchNorm.* in training"):
        jaxnn.train(net, jaxnn.init(net, KEY), x, y, optimizer=optax.sgd(0.1), epochs=1, clip=1)


def test_non_positive_clip_is_rejected():
    with pytest.raises(ValueError, match=r"clip must be.*got 0"):
        jaxnn.backprop(*build_problem("custom"), clip=0)


def test_gradient_norm_overflow_gives_nan_instead_of_dropping_row():
    net = jaxnn.mlp([1, 1], loss="poisson")
    params = [(np.ones((1, 1), np.float32), np.zeros(1, np.float32))]
    clip_gradient = jax.jit(lambda x, clip: jaxnn.backprop(net, params, x, [1], clip=clip)[0][0])
    assert clip_gradient(np.full((1, 1), 30.0), 2.0) == pytest.approx(2 * 30 / 901**0.5)
    assert np.isnan(clip_gradient(np.full((1, 1), 45.0), 2.0))
