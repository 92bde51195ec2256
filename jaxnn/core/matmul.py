"""The matrix products of a dense layer, with their precision and CPU optimizations."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# An operand is narrow if it fits in the cache, with the column limit clipped to this range.
CACHE_ELEMENT_COUNT = 2**17
MIN_NARROW_COLUMN_LIMIT, MAX_NARROW_COLUMN_LIMIT = 16, 64


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b` in full precision, unless `jax.default_matmul_precision` sets a lower one.

    By default, recent NVIDIA GPUs round float32 operands to TF32, and CPUs ignore a request for
    bfloat16.
    """
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if precision == "bfloat16" and a.dtype == np.float32:
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
        return jnp.matmul(a, b, preferred_element_type=np.float32)
    return jnp.matmul(a, b, precision=precision or "highest")


def transposed_matmul(x: Array, delta: Array) -> Array:
    """Return `x.T @ delta`.

    On a CPU, XLA's kernel for a transposed left operand is up to ten times slower than its standard
    kernel when either operand is narrow. A narrow operand is therefore transposed as a copy, and an
    optimization barrier prevents XLA from fusing the transpose back into the product.
    """
    fan_in, fan_out = x.shape[1], delta.shape[1]
    narrow_column_limit = np.clip(
        CACHE_ELEMENT_COUNT // len(x), MIN_NARROW_COLUMN_LIMIT, MAX_NARROW_COLUMN_LIMIT
    )
    if len(x) == 1 or min(fan_in, fan_out) > narrow_column_limit:
        return matmul(x.T, delta)
    if fan_in <= fan_out:
        return matmul(lax.optimization_barrier(x.T), delta)
    return lax.optimization_barrier(matmul(lax.optimization_barrier(delta.T), x)).T
