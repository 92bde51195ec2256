"""Data-flow analysis of a trace: which arrays a result depends on."""

from collections.abc import Callable

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxnn.runtime.types import PyTree

# Custom code that uses NumPy or requires a specific batch size rejects a trace with one of these.
TRACING_ERRORS = AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError


def try_trace(function: Callable[..., PyTree], *arguments: PyTree) -> Jaxpr | None:
    """Return the jaxpr of `function`, or None if it rejects the abstract `arguments`."""
    try:
        # The lambda is a new object, so that JAX does not reuse an earlier trace of `function`.
        return jax.make_jaxpr(lambda *values: function(*values))(*arguments)
    except TRACING_ERRORS:
        return None


def find_live_arrays(function: Callable[..., PyTree], *arguments: PyTree) -> list[np.ndarray]:
    """Return for each argument a mask of the leaves that the result of `function` depends on.

    If `function` cannot be traced, every leaf is assumed to be live.
    """
    jaxpr = try_trace(function, *arguments)
    if jaxpr is None:
        is_live = [True] * len(jax.tree.leaves(arguments))
    else:
        _, is_live = dce_jaxpr(jaxpr, used_outputs=True)
    masks = jax.tree.unflatten(jax.tree.structure(arguments), is_live)
    return [np.array(jax.tree.leaves(mask), bool) for mask in masks]


def find_differentiable_arrays(
    function: Callable[..., PyTree], params: PyTree, *others: PyTree
) -> np.ndarray:
    """Return a mask of the leaves of `params` in which `function(params, *others)` has a gradient.

    This excludes a leaf that is read only through `stop_gradient`, rounding or a comparison.
    """

    def compute_jvp(tangents: PyTree, params: PyTree, *others: PyTree) -> PyTree:
        return jax.jvp(lambda params: function(params, *others), (params,), (tangents,))[1]

    return find_live_arrays(compute_jvp, params, params, *others)[0]


def has_tag(jaxpr: Jaxpr, tag: str) -> bool:
    """Return whether `checkpoint_name` marks a value in `jaxpr` or a nested jaxpr with `tag`."""
    return any(
        equation.params.get("name") == tag
        or any(has_tag(nested, tag) for nested in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )
