"""Weight initializers whose variance keeps the scale of `z` constant across layers."""

from collections.abc import Callable

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxnn.core import prng
from jaxnn.core.activations import ActivationLike, resolve_activation
from jaxnn.core.layers.base import make_abstract_array
from jaxnn.runtime.types import PyTree, Shape

type Initializer = str | Callable[..., ArrayLike]

VARIANCES: dict[str, Callable[[int, int], float]] = {
    "he": lambda fan_in, fan_out: 2 / fan_in,
    "glorot": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "lecun": lambda fan_in, fan_out: 1 / fan_in,
}
DEFAULT_INITIALIZERS = {"selu": "lecun"} | dict.fromkeys(
    ("relu", "leaky_relu", "elu", "gelu", "gelu_exact", "silu", "softplus", "mish"), "he"
)


def get_default_initializer(activation: ActivationLike) -> str:
    return DEFAULT_INITIALIZERS.get(resolve_activation(activation).name, "glorot")


def sample_weight_matrix(initializer: Initializer, key: Array | None, shape: Shape) -> PyTree:
    """Return initial weights, or only their shape if `key` is None."""
    if key is None:
        return make_abstract_array(*shape)
    if callable(initializer):
        return initializer(key, shape, np.float32)
    return prng.sample_uniform(key, shape, VARIANCES[initializer](*shape))
