"""The size of a jaxpr, the constants that are embedded in it, and digests of arrays."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params, primitives

from jaxnn.runtime.types import PyTree


def is_prng_key(leaf: object) -> bool:
    """Return whether `leaf` is a typed PRNG key array."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


@lru_cache(256)  # the jaxprs of steps are interned, so each is counted once
def count_operations(jaxpr: Jaxpr) -> int:
    """Count one operation for each element that `jaxpr` computes, or each term of a product.

    The body of a while loop is counted once.
    """
    operation_count = 0
    for equation in jaxpr.eqns:
        element_count = sum(getattr(variable.aval, "size", 0) for variable in equation.outvars)
        if equation.primitive is primitives.dot_general_p:
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            left_shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
            element_count *= math.prod(left_shape[axis] for axis in contracted_axes)
        nested_count = sum(map(count_operations, jaxprs_in_params(equation.params)))
        operation_count += nested_count * equation.params.get("length", 1) or element_count
    return operation_count


def iterate_constants(jaxpr: Jaxpr) -> Iterator[np.ndarray]:
    """Yield every constant array and literal in `jaxpr` and in the jaxprs nested in it."""
    for array in jaxpr.consts:
        with jax.ensure_compile_time_eval():  # an enclosing trace would make the key data abstract
            data = jax.random.key_data(array) if is_prng_key(array) else array
        yield np.asarray(data)
    for equation in jaxpr.eqns:
        literals = [operand for operand in equation.invars if isinstance(operand, Literal)]
        yield from (np.asarray(literal.val) for literal in literals)
        for nested_jaxpr in jaxprs_in_params(equation.params):
            yield from iterate_constants(nested_jaxpr)


def compute_digest(trees: Iterable[PyTree]) -> str:
    """Return the SHA-256 digest of the dtype, shape and bytes of every array in `trees`."""
    digest = hashlib.sha256()
    for tree in trees:
        for leaf in jax.tree.leaves(tree):
            digest.update(f"{leaf.dtype} {leaf.shape}".encode())
            digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
