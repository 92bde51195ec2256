"""Separation of a pytree's floating-point arrays from its other leaves."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn.runtime.types import PyTree


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_float_array(leaf: PyTree) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def select_float_arrays(tree: PyTree) -> PyTree:
    """Return `tree` with None in place of each leaf that is not a floating-point array."""
    return jax.tree.map(lambda leaf: leaf if is_float_array(leaf) else None, tree)


def replace_float_arrays(template: PyTree, arrays: PyTree) -> PyTree:
    """Return `template` with its floating-point arrays replaced by the leaves of `arrays`."""
    remaining = iter(jax.tree.leaves(arrays))
    return jax.tree.map(lambda leaf: next(remaining) if is_float_array(leaf) else leaf, template)
