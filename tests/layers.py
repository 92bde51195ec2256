"""An example of every built-in layer, and small networks that contain them."""

import inspect

import jax
import numpy as np

import jaxnn
from jaxnn import BatchNorm, Dense, Frozen, LayerNorm, Residual
from jaxnn.core.layers import LAYERS

WIDTH, COUNT = 4, 5
# Examples are built from constructor parameter names, so a new layer is tested automatically.
CONSTRUCTOR_ARGUMENTS = {
    "outputs": WIDTH,
    "activation": "gelu",
    "dropout": 0.2,
    "rate": 0.2,
    "epsilon": 0.01,
    "count": COUNT,
    "width": 3,
    "layers": [LayerNorm(), Dense(6, "tanh"), Dense(WIDTH)],
    "layer": Dense(WIDTH, "tanh"),
}


def build_example(layer_type):
    names = inspect.signature(layer_type).parameters.keys() & CONSTRUCTOR_ARGUMENTS.keys()
    return layer_type(**{name: CONSTRUCTOR_ARGUMENTS[name] for name in names})


EXAMPLES = {name: build_example(layer_type) for name, layer_type in LAYERS.items()} | {
    "nested": Residual([BatchNorm(), Residual([Dense(WIDTH, "silu", dropout=0.1)]), jaxnn.Scale()]),
    "frozen block": Residual([Frozen(Residual([BatchNorm("tanh"), Dense(WIDTH)])), LayerNorm()]),
}


def sample_inputs(layer, rng, row_count=9, input_size=WIDTH):
    """Return real-valued inputs, or indices for a layer that rejects those."""
    x = rng.normal(size=(row_count, input_size))
    try:
        layer.check_inputs(x)
    except ValueError:
        return rng.integers(COUNT, size=x.shape).astype(float)
    return x


def build_problem(name, seed=0, row_count=9, dtype=None, **penalties):
    """Return `(net, params, x, y)` for a classifier that contains the example layer `name`.

    A trainable layer precedes it unless it takes indices, so that its input gradient is used.
    """
    layer, rng = EXAMPLES[name], np.random.default_rng(seed)
    x = sample_inputs(layer, rng, row_count)
    preceding_layers = [jaxnn.Scale()] if (x % 1).any() else []
    layers = [*preceding_layers, layer, Dense(3, "softmax")]
    net = jaxnn.Network(WIDTH, layers, "cross_entropy", **penalties)
    params = perturb_params(jaxnn.init(net, jax.random.key(seed), dtype), rng)
    return net, params, x, np.arange(row_count) % 3


def perturb_params(params, rng):
    """Add noise to `params`, because initial zeros and ones can hide an incorrect gradient."""

    def perturb_array(array):
        return (np.asarray(array) + rng.uniform(-0.3, 0.3, array.shape)).astype(array.dtype)

    return jax.tree.map(perturb_array, params)


def assert_trees_close(actual, expected, **tolerances):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **tolerances), actual, expected)
