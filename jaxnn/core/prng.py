"""A counter-based pseudorandom number generator that is seeded by a JAX key.

`jax.random` compiles once per shape, which would dominate a small fit, and its generator is slow on
a CPU. This hash takes a few integer operations. It runs in NumPy for a concrete key, so `init`
compiles nothing, and under `jit` it fuses into its consumer, such as a dropout mask. Both paths
return the same bits, with or without 64-bit mode. It is not cryptographically secure.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxnn.runtime.jaxpr import is_prng_key
from jaxnn.runtime.types import HostOrDeviceArray, Shape

ZERO_KEY_DATA = np.zeros(2, np.uint32)  # the data of jax.random.key(0)
GOLDEN_RATIO_MULTIPLIER = np.uint32(0x9E3779B9)  # 2³² / φ, which distributes a counter uniformly


def wrap_key_data_like(key: Array, data: HostOrDeviceArray) -> Array:
    """Return a key that contains `data` and uses the PRNG implementation of `key`."""
    return jax.random.wrap_key_data(jnp.asarray(data), impl=jax.random.key_impl(key))


def get_key_data(key: HostOrDeviceArray) -> HostOrDeviceArray:
    """Return two 32-bit words of `key`, as a NumPy array unless `key` is a tracer."""
    if is_prng_key(key):
        key = jax.random.key_data(key)
    if getattr(key, "dtype", None) != np.uint32 or key.ndim != 1:
        raise ValueError(f"key must be one JAX key, such as jax.random.key(0); got {key!r}.")
    data = key if isinstance(key, jax.core.Tracer) else np.asarray(key)
    return data[np.zeros(2, int)] if len(data) == 1 else data[-2:]  # philox2x32 has one word


def wrap_key_data(data: HostOrDeviceArray) -> Array:
    """Return the Threefry key that contains the two words in `data`."""
    return jax.random.wrap_key_data(data, impl="threefry2x32")  # type: ignore[arg-type]


def _hash_counter(
    counter: HostOrDeviceArray, first_word: HostOrDeviceArray, second_word: HostOrDeviceArray
) -> HostOrDeviceArray:
    """Apply two xorshift-multiply rounds to `counter`, each keyed by one word."""
    state = counter * GOLDEN_RATIO_MULTIPLIER + first_word
    state = (state ^ (state >> 16)) * np.uint32(0x7FEB352D) + second_word
    state = (state ^ (state >> 15)) * np.uint32(0x846CA68B)
    return state ^ (state >> 16)


def fold_in(key: Array, index: int | Array) -> Array:
    """Derive a key from `key` and `index` (an int or a uint32), like `jax.random.fold_in`."""
    data = get_key_data(key)
    counter = np.array([1, 2], np.uint32) + 2 * index
    first_round = _hash_counter(counter, data[:1], data[1:])
    return wrap_key_data(_hash_counter(first_round, data[1:], data[:1]))


def sample_bits(key: Array, shape: Shape) -> HostOrDeviceArray:
    """Return uniformly distributed uint32 values."""
    data = get_key_data(key)
    xp = jnp if isinstance(data, jax.core.Tracer) else np
    # Each element hashes its flat index. The key is added to the row offset; otherwise XLA would
    # constant-fold a table of all indices and read it from memory at every step.
    row_indices = xp.arange(math.prod(shape[:-1]), dtype=np.uint32)
    column_indices = xp.arange(shape[-1], dtype=np.uint32)
    row_offsets = row_indices * np.uint32(shape[-1]) * GOLDEN_RATIO_MULTIPLIER + data[0]
    return _hash_counter(column_indices[None], row_offsets[:, None], data[1]).reshape(shape)


def sample_uniform(key: Array, shape: Shape, variance: float) -> HostOrDeviceArray:
    """Return uniformly distributed float32 values with mean zero and the given `variance`."""
    # float32 represents the top 23 bits exactly, including the offset of 0.5 that centers them.
    centered = (sample_bits(key, shape) >> 9).astype(np.float32) - np.float32(2**22 - 0.5)
    return centered * np.float32(math.sqrt(3 * variance) / 2**22)


def sample_dropout_mask(
    key: Array, shape: Shape, rate: float | np.float32 | Array, dtype: DTypeLike
) -> Array:
    """Return a mask that is 0 with probability `rate` and otherwise 1 / (1 - rate)."""
    is_kept = sample_bits(key, shape) >= (jnp.float32(rate) * 2.0**32).astype(np.uint32)
    return jnp.where(is_kept, jnp.asarray(1 / (1 - rate), dtype), 0)
