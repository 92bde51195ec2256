"""Activation functions and their derivatives. Both take the pre-activation `z`.

Where a function is not differentiable, its derivative has the value that `jax.grad` returns.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, nn

from jaxnn.core.transformations.custom_derivatives import (
    attach_activation_derivative,
    custom_derivatives_enabled,
)

type ActivationLike = Activation | str | Callable[[Array], Array]

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772  # as in jax.nn.selu
GELU_CUBIC_COEFFICIENT = 0.044715
GELU_SATURATION_THRESHOLD = 40  # beyond this |z|, the derivative of either GELU is exactly 0 or 1


@dataclass(frozen=True)
class Activation:
    """A custom activation function.

    Args:
        name: The name in messages and model files.
        function: An elementwise function of the pre-activation `z`.
        derivative: Its derivative, also a function of `z`. If omitted, autodiff computes it.

    >>> sine = jaxnn.Activation("sine", jnp.sin, jnp.cos)
    >>> print(sine.backward(jnp.zeros(1), jnp.array([3.0])))
    [3.]
    """

    name: str
    function: Callable[[Array], Array]
    derivative: Callable[[Array], Array] | None = None

    def forward(self, z: Array) -> Array:
        if custom_derivatives_enabled.value and self.derivative and not self.is_static:
            return attach_activation_derivative(self.function, self.derivative)(z)
        return self.function(z)

    def backward(self, z: Array, da: Array) -> Array:
        """Return the gradient with respect to `z`, given the gradient `da` of `function(z)`."""
        if self.derivative is None:
            return jax.vjp(self.function, z)[1](da)[0]
        return da * self.derivative(z)

    @property
    def is_static(self) -> bool:
        # A custom activation may have the name of a built-in one, so the functions are compared.
        return ACTIVATIONS.get(self.name) == self

    @staticmethod
    def named(name: str) -> Activation:
        """Return the built-in activation called `name`."""
        return resolve_activation(name)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle a built-in activation by name, so that the unpickled object compares equal."""
        fields = self.name, self.function, self.derivative
        return (Activation.named, (self.name,)) if self.is_static else (type(self), fields)


class Softmax(Activation):
    """The only activation that is not elementwise, so `backward` replaces its `derivative`."""

    def backward(self, z: Array, da: Array) -> Array:
        p = nn.softmax(z)
        return p * (da - (p * da).sum(axis=-1, keepdims=True))


def _differentiate_sigmoid(z: Array) -> Array:
    s = nn.sigmoid(z)
    return s * (1 - s)


def _differentiate_elu(z: Array, alpha: float = 1) -> Array:
    # The inner `where` prevents an overflow that would make the second derivative NaN.
    return jnp.where(z > 0, 1, alpha * jnp.exp(jnp.where(z > 0, 0, z)))


def _differentiate_gelu(z: Array) -> Array:
    """Differentiate the tanh approximation z/2 · (1 + tanh(c·(z + a·z³))), JAX's default GELU."""
    a, c = GELU_CUBIC_COEFFICIENT, math.sqrt(2 / math.pi)
    t = jnp.tanh(c * (z + a * z**3))
    z = jnp.clip(z, -GELU_SATURATION_THRESHOLD, GELU_SATURATION_THRESHOLD)  # z² must be finite
    return 0.5 * (1 + t) + 0.5 * z * (1 - t * t) * c * (1 + 3 * a * z**2)


def _differentiate_exact_gelu(z: Array) -> Array:
    """Differentiate z · Φ(z), where Φ is the standard normal CDF."""
    cdf = 0.5 * jax.lax.erfc(-z / math.sqrt(2))
    density = jnp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    return cdf + z * density


def _differentiate_mish(z: Array) -> Array:
    t = jnp.tanh(nn.softplus(z))
    return t + z * (1 - t * t) * nn.sigmoid(z)


ACTIVATIONS = {
    activation.name: activation
    for activation in (
        Activation("identity", lambda z: z, jnp.ones_like),
        Activation("sigmoid", nn.sigmoid, _differentiate_sigmoid),
        Activation("tanh", jnp.tanh, lambda z: 1 - jnp.tanh(z) ** 2),
        Activation("relu", nn.relu, lambda z: jnp.where(z > 0, jnp.ones_like(z), 0)),
        Activation(
            "leaky_relu", nn.leaky_relu, lambda z: jnp.where(z >= 0, jnp.ones_like(z), 0.01)
        ),
        Activation("elu", nn.elu, _differentiate_elu),
        Activation("selu", nn.selu, lambda z: SELU_SCALE * _differentiate_elu(z, SELU_ALPHA)),
        Activation("gelu", nn.gelu, _differentiate_gelu),
        Activation("gelu_exact", partial(nn.gelu, approximate=False), _differentiate_exact_gelu),
        Activation("silu", nn.silu, lambda z: nn.sigmoid(z) + z * _differentiate_sigmoid(z)),
        Activation("softplus", nn.softplus, nn.sigmoid),
        Activation("mish", nn.mish, _differentiate_mish),
        Softmax("softmax", nn.softmax),
    )
}


def resolve_activation(activation: object) -> Activation:
    """Convert a name or a plain function to an `Activation`.

    A function that a built-in activation uses, such as `jax.nn.relu`, resolves to that activation.
    """
    if isinstance(activation, Activation) and isinstance(activation.name, str):
        return activation
    if isinstance(activation, str) and activation in ACTIVATIONS:
        return ACTIVATIONS[activation]
    if not callable(activation) or isinstance(activation, type):
        raise ValueError(
            "activation must be a function, a jaxnn.Activation(name, function, derivative) or "
            f"one of {', '.join(ACTIVATIONS)}; got {activation!r}."
        )
    name = getattr(activation, "__name__", type(activation).__name__)
    matches = (known for known in ACTIVATIONS.values() if known.function is activation)
    return next(matches, Activation(name, activation))
