"""The final steps that dense and normalization layers share: an activation, then dropout."""

from functools import partial
from typing import NamedTuple

from jax import Array

from jaxnn.core import prng
from jaxnn.core.activations import ACTIVATIONS, ActivationLike, resolve_activation
from jaxnn.core.layers.base import Layer, LayerSpec, copy_with_field
from jaxnn.core.types import validate_fraction
from jaxnn.runtime.types import PyTree


class ActivatedCache(NamedTuple):
    x: Array  # the values that the layer's weights multiply
    z: Array  # the pre-activation
    mask: Array | None  # None without dropout
    statistics: PyTree = None  # the mean and the variance, in a normalization layer


class ActivatedLayer(Layer):
    activation: ActivationLike
    dropout: float

    def _apply_activation(
        self, x: Array, z: Array, key: Array | None, statistics: PyTree = None
    ) -> tuple[Array, ActivatedCache]:
        y, mask = apply_dropout(resolve_activation(self.activation).forward(z), self.dropout, key)
        return y, ActivatedCache(x, z, mask, statistics)

    def _compute_delta(self, cache: ActivatedCache, dy: Array) -> Array:
        """Return the gradient with respect to the pre-activation `z`."""
        da = dy if cache.mask is None else dy * cache.mask
        return resolve_activation(self.activation).backward(cache.z, da)

    def shown_in_trace(self, cache: ActivatedCache, y: Array, dy: Array) -> tuple[Array, Array]:
        return cache.z, self._compute_delta(cache, dy)

    def __post_init__(self) -> None:
        object.__setattr__(self, "activation", resolve_activation(self.activation))
        object.__setattr__(self, "dropout", validate_fraction(self.dropout, "dropout"))

    def _build_spec(self, show_identity: bool = False) -> LayerSpec:
        activation, label = resolve_activation(self.activation), type(self).__name__
        if show_identity or activation.name != "identity":
            label += f" {activation.name}"
        return LayerSpec(
            label=f"{label}, dropout {self.dropout:g}" if self.dropout else label,
            activation=activation,
            is_static=True,
            remove_activation=partial(copy_with_field, self, "activation", ACTIVATIONS["identity"]),
        )


def apply_dropout(x: Array, rate: float, key: Array | None) -> tuple[Array, Array | None]:
    """Return `x` after inverted dropout and the mask, or `(x, None)` if no dropout applies."""
    if key is None or not rate:
        return x, None
    mask = prng.sample_dropout_mask(key, x.shape, rate, x.dtype)
    return x * mask, mask
