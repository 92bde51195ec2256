"""Layer, RMS and batch normalization: the same equations along a row or along a column."""

from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxnn.core.activations import ActivationLike
from jaxnn.core.layers.activated import ActivatedCache, ActivatedLayer
from jaxnn.core.layers.base import LayerSpec, copy_with_field
from jaxnn.core.types import ParameterPair, validate_float, validate_non_negative
from jaxnn.runtime.types import PyTree

DEFAULT_EPSILON = 1e-5
BATCH_STATISTIC_TAG = "jaxnn.batch_statistic"  # identifies a BatchNorm in a custom layer's trace


@dataclass(frozen=True)
class NormalizationLayer(ActivatedLayer):
    """The forward pass after the statistics. In its cache, `x` is the normalized input."""

    activation: ActivationLike = "identity"
    dropout: float = 0.0
    epsilon: float = field(default=DEFAULT_EPSILON, kw_only=True)

    def _normalize_inputs(
        self, params: ParameterPair, centered: Array, statistics: PyTree, key: Array | None
    ) -> tuple[Array, ActivatedCache]:
        (gain, shift), (_, variance) = params, statistics
        normalized = centered * lax.rsqrt(variance + self.epsilon)
        z = normalized * gain[None] if shift is None else normalized * gain[None] + shift[None]
        return self._apply_activation(normalized, z, key, statistics)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "epsilon", validate_non_negative(self.epsilon, "epsilon"))


class RowNormalizationLayer(NormalizationLayer):
    """Normalization along each row, after `_center_rows`."""

    def _center_rows(self, array: Array) -> Array:
        return array

    def forward(self, params: PyTree, x: Array, key: Array | None) -> tuple[Array, ActivatedCache]:
        centered = self._center_rows(x)
        variance = (centered**2).mean(axis=1, keepdims=True)
        return self._normalize_inputs(params, centered, (None, variance), key)

    def backward(self, params: PyTree, cache: ActivatedCache, dy: Array) -> tuple[Array, PyTree]:
        (gain, shift), (_, variance) = params, cache.statistics
        delta, normalized = self._compute_delta(cache, dy), cache.x
        dnormalized = delta * gain[None]
        variance_term = normalized * (dnormalized * normalized).mean(axis=1, keepdims=True)
        dx = (self._center_rows(dnormalized) - variance_term) * lax.rsqrt(variance + self.epsilon)
        return dx, ((delta * normalized).sum(axis=0), None if shift is None else delta.sum(axis=0))

    def row_gradients(self, params: PyTree, cache: ActivatedCache, dy: Array) -> PyTree:
        delta = self._compute_delta(cache, dy)
        return delta * cache.x, None if params[1] is None else delta


@dataclass(frozen=True)
class LayerNorm(RowNormalizationLayer):
    """Normalizes each row to mean 0 and variance 1, then applies a gain and a shift per unit.

    Its parameters are `(gain, shift)`, each with shape (units,).

    Args:
        activation: The activation that is applied to the result.
        dropout: The fraction of the outputs that is set to zero in training.
        epsilon: The constant that is added to the variance.

    >>> params = np.ones(2), np.zeros(2)
    >>> print(jaxnn.LayerNorm().forward(params, np.array([[10.0, 30.0]]), None)[0].round(3))
    [[-1.  1.]]
    """

    spec = property(ActivatedLayer._build_spec)

    def _center_rows(self, array: Array) -> Array:
        return array - array.mean(axis=1, keepdims=True)

    def init(self, key: Array, input_size: int) -> tuple[PyTree, int]:
        if input_size < 2:
            raise ValueError(f"LayerNorm requires at least 2 input units; got {input_size}.")
        return (np.ones(input_size, np.float32), np.zeros(input_size, np.float32)), input_size


@dataclass(frozen=True)
class RMSNorm(RowNormalizationLayer):
    """Divides each row by its root mean square, then applies a gain per unit.

    Its parameters are `(gain, None)`, where `gain` has shape (units,).

    Args:
        activation: The activation that is applied to the result.
        dropout: The fraction of the outputs that is set to zero in training.
        epsilon: The constant that is added to the mean square.

    >>> params = np.array([1.0, 2.0]), None
    >>> print(jaxnn.RMSNorm().forward(params, np.array([[30.0, -30.0]]), None)[0].round(3))
    [[ 1. -2.]]
    """

    spec = property(ActivatedLayer._build_spec)

    def init(self, key: Array, input_size: int) -> tuple[PyTree, int]:
        return (np.ones(input_size, np.float32), None), input_size


@dataclass(frozen=True)
class BatchNorm(NormalizationLayer):
    """Normalizes each unit to mean 0 and variance 1 over the rows, then applies a gain and a shift.

    In training, which is when it receives a key, it uses the statistics of the batch. Otherwise it
    uses running statistics, so that the outputs for a row do not depend on the batch. Its
    parameters are `[(gain, shift), (mean, variance)]`, each with shape (units,).

    Args:
        activation: The activation that is applied to the result.
        dropout: The fraction of the outputs that is set to zero in training.
        momentum: The weight of each batch in the running statistics. If it is 0, the statistics
            are constant and are also used in training.
        epsilon: The constant that is added to the variance.

    >>> params = [(np.ones(1), np.zeros(1)), (np.array([5.0]), np.array([4.0]))]
    >>> print(jaxnn.BatchNorm().forward(params, np.array([[9.0]]), None)[0].round(3))
    [[2.]]
    """

    momentum: float = 0.1

    def forward(self, params: PyTree, x: Array, key: Array | None) -> tuple[Array, ActivatedCache]:
        affine, (mean, variance) = params
        if key is None or not self.momentum:  # None in place of the mean marks stored statistics
            return self._normalize_inputs(affine, x - mean[None], (None, variance[None]), key)
        if len(x) < 2:
            raise ValueError(f"BatchNorm requires at least 2 rows per batch; got {len(x)}.")
        mean = checkpoint_name(x.sum(axis=0) / len(x), BATCH_STATISTIC_TAG)
        centered = x - mean[None]
        variance = (centered**2).sum(axis=0) / len(x)
        return self._normalize_inputs(affine, centered, (mean, variance[None]), key)

    def backward(self, params: PyTree, cache: ActivatedCache, dy: Array) -> tuple[Array, PyTree]:
        (gain, _), (batch_mean, variance) = params[0], cache.statistics
        delta, normalized = self._compute_delta(cache, dy), cache.x
        dgain, dshift = (delta * normalized).sum(axis=0), delta.sum(axis=0)
        if batch_mean is not None:  # the statistics depend on x
            delta = delta - (dshift[None] + normalized * dgain[None]) / len(dy)
        dx = delta * (gain[None] * lax.rsqrt(variance + self.epsilon))
        return dx, [(dgain, dshift), (jnp.zeros_like(gain), jnp.zeros_like(gain))]

    def after_batch(self, params: PyTree, cache: ActivatedCache) -> PyTree:
        (affine, (mean, variance)), (batch_mean, batch_variance) = params, cache.statistics
        if batch_mean is not None:
            unbiased_variance = batch_variance[0] * (len(cache.x) / (len(cache.x) - 1))
            mean = mean + self.momentum * (batch_mean - mean)
            variance = variance + self.momentum * (unbiased_variance - variance)
        return [affine, (mean, variance)]

    def init(self, key: Array, input_size: int) -> tuple[PyTree, int]:
        zeros, ones = np.zeros(input_size, np.float32), np.ones(input_size, np.float32)
        return [(ones, zeros), (zeros, ones)], input_size

    def fixed_arrays(self, params: PyTree) -> PyTree:
        return [False, True]

    @property
    def spec(self) -> LayerSpec:
        return replace(
            self._build_spec(),
            split_grads=itemgetter(0),
            freeze_statistics=partial(copy_with_field, self, "momentum", 0.0),
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        momentum = validate_float(self.momentum, "momentum", lambda v: 0 <= v <= 1, "from 0 to 1")
        object.__setattr__(self, "momentum", momentum)
