"""Layers that transform each input separately: scaling, dropout and activation."""

from dataclasses import dataclass

import numpy as np
from jax import Array

from jaxnn.core.activations import ActivationLike
from jaxnn.core.layers.activated import ActivatedCache, ActivatedLayer, apply_dropout
from jaxnn.core.layers.base import Layer, LayerSpec
from jaxnn.core.types import ParameterPair, validate_fraction
from jaxnn.runtime.types import PyTree


@dataclass(frozen=True)
class Scale(Layer):
    """Multiplies each input by a learned weight, initially 1. Its parameters are `(w, None)`.

    >>> print(jaxnn.Scale().forward((np.array([2, 3]), None), np.array([[1, 1]]), None)[0])
    [[2 3]]
    """

    def forward(self, params: ParameterPair, x: Array, key: Array | None) -> tuple[Array, Array]:
        return x * params[0][None], x

    def backward(self, params: ParameterPair, x: Array, dy: Array) -> tuple[Array, ParameterPair]:
        return dy * params[0][None], ((x * dy).sum(axis=0), None)

    def row_gradients(self, params: ParameterPair, x: Array, dy: Array) -> PyTree:
        return x * dy, None

    def init(self, key: Array, input_size: int) -> tuple[PyTree, int]:
        return (np.ones(input_size, np.float32), None), input_size

    @property
    def spec(self) -> LayerSpec:
        return LayerSpec(label=type(self).__name__, is_static=True)


@dataclass(frozen=True)
class Dropout(Layer):
    """Inverted dropout, for example on the network's inputs. Its parameters are `(None, None)`.

    In training, each input is set to zero with probability `rate` and otherwise divided by
    `1 - rate`. Outside training the layer returns its inputs.

    Args:
        rate: The fraction of the inputs that is set to zero in training.

    >>> y, _ = jaxnn.Dropout(0.5).forward((None, None), jnp.ones((9, 9)), jax.random.key(0))
    >>> print(np.unique(y))
    [0. 2.]
    """

    rate: float

    def forward(self, params: PyTree, x: Array, key: Array | None) -> tuple[Array, Array | None]:
        return apply_dropout(x, self.rate, key)

    def backward(self, params: PyTree, mask: Array | None, dy: Array) -> tuple[Array, PyTree]:
        return dy if mask is None else dy * mask, (None, None)

    def init(self, key: Array, input_size: int) -> tuple[PyTree, int]:
        return (None, None), input_size

    @property
    def spec(self) -> LayerSpec:
        return LayerSpec(label=f"{type(self).__name__} {self.rate:g}", is_static=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", validate_fraction(self.rate, "rate"))


@dataclass(frozen=True)
class ActivationLayer(ActivatedLayer):
    """An activation without parameters, which `from_torch` uses where it follows no dense layer."""

    activation: ActivationLike
    dropout: float = 0.0

    def forward(self, params: PyTree, x: Array, key: Array | None) -> tuple[Array, ActivatedCache]:
        return self._apply_activation(x, x, key)

    def backward(self, params: PyTree, cache: ActivatedCache, dy: Array) -> tuple[Array, PyTree]:
        return self._compute_delta(cache, dy), (None, None)

    def init(self, key: Array, input_size: int) -> tuple[PyTree, int]:
        return (None, None), input_size

    spec = property(ActivatedLayer._build_spec)
