"""One small problem that the training tests share, so that they also share compiled programs."""

from functools import partial

import jax
import numpy as np
import optax

import jaxnn

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(50, 3))
Y = (X[:, 0] * X[:, 1] > 0).astype(int)
NET = jaxnn.mlp([3, 8, 2], "tanh")
DROPOUT_NET = jaxnn.mlp([3, 8, 2], "tanh", dropout=0.2)
LINEAR_NET = jaxnn.mlp([3, 1], loss="squared_error")
ADAM, SGD = optax.adam(0.05), optax.sgd(0.1)


def train_network(net=NET, params=None, x=X, y=Y, **options):
    """Train from the seed-0 parameters, by default with Adam on batches of 16."""
    params = jaxnn.init(net, KEY) if params is None else params
    return jaxnn.train(net, params, x, y, **{"optimizer": ADAM, "batch_size": 16} | options)


def assert_trees_close(actual, expected, atol=1e-11):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=0, atol=atol), actual, expected)


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def compute_network_cost(params, x, y, key, net):
    """An objective that is equivalent to training without one."""
    return jaxnn.cost(net, params, x, y, key=key)
