"""Small float64 problems that cover every layer and loss, with explicit derivative matrices."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxnn
from jaxnn import Dense, Network, Residual, losses
from tests.layers import COUNT, EXAMPLES, WIDTH

ROW_COUNT, OUTPUT_SIZE = 11, 2


@dataclass(frozen=True)
class NoisyGate:
    """A custom layer with a scalar parameter and noise, but no `backward` or `row_gradients`."""

    def init(self, key, input_size):
        W = np.random.default_rng(0).normal(size=(input_size, input_size))
        return {"W": W, "gain": np.ones(())}, input_size

    def forward(self, params, x, key):
        noise = 1 if key is None else jax.random.uniform(key, x.shape)
        return params["gain"] * x * jnp.tanh(x @ params["W"]) * noise, None


SPECIAL_PROBLEMS = {
    # The Gaussian loss is not convex, so its Gauss-Newton matrix is indefinite.
    "custom": ([Residual([NoisyGate()])], losses.Gaussian()),
    "embedding": ([EXAMPLES["embedding"], Dense(WIDTH, "silu", dropout=0.2)], "cross_entropy"),
}
OTHER_LOSSES = {
    "binary_cross_entropy": "binary_cross_entropy",
    "squared_error": "squared_error",
    "absolute_error": "absolute_error",
    "huber": losses.Huber(0.5),
    "quantile": losses.Quantile(0.8),
    "poisson": losses.Poisson(),
    "smoothed_cross_entropy": losses.CrossEntropy(0.1),
}
OTHER_LAYERS = [layer for name, layer in EXAMPLES.items() if name != "embedding"]
# The other layers are distributed over the other losses.
PROBLEMS = SPECIAL_PROBLEMS | {
    name: (OTHER_LAYERS[index :: len(OTHER_LOSSES)], loss)
    for index, (name, loss) in enumerate(OTHER_LOSSES.items())
}
PROBLEM_NAMES = [
    pytest.param(name, marks=[] if name == "custom" else [pytest.mark.slow]) for name in PROBLEMS
]


class Problem(NamedTuple):
    net: Network
    params: list
    x: np.ndarray
    y: np.ndarray


@cache
def build_problem(name):
    """Return a network with the named layers and loss, nonzero parameters and soft targets."""
    seed = list(PROBLEMS).index(name)
    rng = np.random.default_rng(seed)
    layers, loss = PROBLEMS[name]
    output_layers = jaxnn.mlp([WIDTH, OUTPUT_SIZE], loss=loss, bias=seed % 3 != 2).layers
    layers = [*layers, Dense(WIDTH, "tanh"), *output_layers]
    net = Network(WIDTH, layers, loss, l1=0.01, l2=0.1 * (seed % 2))
    params = jax.tree.map(
        lambda leaf: np.asarray(leaf) + rng.uniform(-0.3, 0.3, leaf.shape),
        jaxnn.init(net, jax.random.key(seed), np.float64),
    )
    shape = (ROW_COUNT, WIDTH)
    takes_indices = isinstance(layers[0], jaxnn.Embedding)
    x = rng.integers(COUNT, size=shape).astype(float) if takes_indices else rng.normal(size=shape)
    y = rng.dirichlet([1, 1], ROW_COUNT)[:, : net.loss.target_width(OUTPUT_SIZE)]
    return Problem(net, params, x, y)


class ExplicitMatrices(NamedTuple):
    losses: np.ndarray  # (rows,)
    gradients: np.ndarray  # (rows, parameters)
    jacobian: np.ndarray  # (rows, outputs, parameters), of the logits
    loss_gauss_newton: np.ndarray  # (parameters, parameters), without the penalties
    gauss_newton: np.ndarray
    hessian: np.ndarray
    is_trainable: np.ndarray  # (parameters,)


@cache
def compute_explicit_matrices(name):
    """Differentiate the forward pass with autodiff, which uses no hand-written derivative."""
    net, params, x, y = build_problem(name)
    flat_params, unravel = ravel_pytree(params)

    def compute_logits(flat):
        return jaxnn.forward(net, unravel(flat), x, logits=True)

    def compute_total_loss(logits):
        return net.loss.function(logits, y).sum()

    @jax.jit
    def compute_derivatives(flat):
        logits = compute_logits(flat)
        return (
            net.loss.function(logits, y).sum(axis=1),
            jax.jacfwd(compute_logits)(flat),
            jax.grad(compute_total_loss)(logits),
            jax.hessian(compute_total_loss)(logits),
            jax.hessian(lambda flat: jaxnn.cost(net, unravel(flat), x, y))(flat),
        )

    row_losses, J, loss_gradient, loss_hessian, hessian = jax.device_get(
        compute_derivatives(flat_params)
    )
    sizes = [leaf.size for leaf in jax.tree.leaves(params)]
    G = np.einsum("rop,rosk,skq->pq", J, loss_hessian, J, optimize=True) / ROW_COUNT
    return ExplicitMatrices(
        losses=row_losses,
        gradients=np.einsum("ro,rop->rp", loss_gradient, J),
        jacobian=J,
        loss_gauss_newton=G,
        gauss_newton=G + net.l2 * np.diag(np.repeat(net.penalised, sizes)),
        hessian=hessian,
        is_trainable=~np.repeat(net.fixed, sizes),
    )


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)
