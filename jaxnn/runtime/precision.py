"""Computation in the dtype of the parameters, regardless of `jax_enable_x64`."""

from collections.abc import Callable

import jax
import numpy as np

from jaxnn.runtime.process.fork_guard import check_not_forked


def is_traced(tree: object) -> bool:
    """Return whether any leaf of `tree` is a JAX tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def run_in_dtype[T](dtype: np.dtype, compute: Callable[[], T]) -> T:
    """Return `compute()`, run in 64-bit mode if `dtype` requires it.

    If this function enables that mode, it returns NumPy arrays, because outside the mode JAX would
    round float64 JAX arrays to float32 on first use.
    """
    check_not_forked()
    if jax.dtypes.canonicalize_dtype(dtype) == dtype:
        return compute()
    with jax.enable_x64(True):
        result = compute()
    return jax.tree.map(
        lambda leaf: np.array(leaf) if isinstance(leaf, jax.Array) else leaf, result
    )
