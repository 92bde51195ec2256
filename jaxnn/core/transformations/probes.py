"""Properties of custom code that its trace does not show, found by running it on sampled rows."""

from collections.abc import Callable, Hashable
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import prng
from jaxnn.core.layers.structure import LayerNode, has_statistics, is_random, is_static_layer
from jaxnn.core.transformations.liveness import TRACING_ERRORS, try_trace
from jaxnn.runtime.compilation import CompilationCache
from jaxnn.runtime.jaxpr import compute_digest, iterate_constants
from jaxnn.runtime.precision import is_traced
from jaxnn.runtime.tracing import trace_function
from jaxnn.runtime.types import PyTree

type RowFunction = Callable[[Array], Array]  # maps a matrix to a matrix with as many rows

PROBE_ROW_COUNT = 128
SINGLE_ROW_COUNT = 4  # the last rows of the sample, which are also evaluated on their own
LARGE_INPUT_SCALE = 1e9  # triggers conditional code, such as clipping by the norm of the batch
SINGLE_ROW_RTOL = 1e-2
SINGLE_ROW_ATOL = 1e-3  # as a fraction of the largest result
INPUT_PERTURBATION = 1e-5  # a relative change that exceeds the rounding error of a float32 sum
PROBABILITY_TOLERANCE = 1e-3
_PROBE_CACHE = CompilationCache(max_size=64)


def _evaluate_batches(function: RowFunction, batches: np.ndarray) -> np.ndarray:
    """Return the stacked results of one executable on `batches`, even during another trace."""

    def replace_tracer(constant: Array) -> Array:
        """`function` may read a tracer of the enclosing trace, which has no value."""
        return jnp.ones(constant.shape, constant.dtype) if is_traced(constant) else constant

    with jax.core.eval_context(), jax.default_matmul_precision("highest"):
        traced = jax.tree.map(replace_tracer, trace_function(function, batches[0]))
        return np.array([_PROBE_CACHE.call_traced(traced, batch) for batch in batches])


def _sample_params(node: LayerNode, max_noise: float) -> PyTree:
    """Return initial parameters plus positive noise, because zeros would hide operations."""
    rng = np.random.default_rng(0)
    with jax.core.eval_context():
        params, _ = node.layer.init(prng.wrap_key_data(prng.ZERO_KEY_DATA), node.input_size)
        return jax.tree.map(
            lambda a: jax.device_put(a + rng.uniform(0, max_noise, np.shape(a))),
            jax.device_get(params),
        )


def combines_rows(function: RowFunction, input_size: int, is_sampling: bool = False) -> bool:
    """Return whether the result for a row depends on other rows, its index or the batch size.

    A function that fails on the sampled rows is assumed to do so. Set `is_sampling` if it draws
    random numbers. Those depend on the index and the batch size, so only other rows are tested.
    """
    rng = np.random.default_rng(0)
    x = rng.normal(size=(PROBE_ROW_COUNT, input_size))
    x[-1] = 1  # A function of indices or of positive numbers accepts this row.
    try:
        if _depends_on_other_rows(function, x, rng):
            return True
        return not is_sampling and _differs_on_single_rows(function, x, rng)
    except TRACING_ERRORS:
        return True


def _depends_on_other_rows(function: RowFunction, x: np.ndarray, rng: np.random.Generator) -> bool:
    """Return whether any bit of a row's result changes when about half of the other rows do."""
    is_selected = rng.random((len(x), 1)) < 0.5
    changed_x = -2 * x
    batches = np.array(
        [x, np.where(is_selected, x, changed_x), np.where(is_selected, changed_x, x)]
    )
    for scale in 1, LARGE_INPUT_SCALE:
        expected, selected_kept, others_kept = _evaluate_batches(function, scale * batches)
        actual = np.where(is_selected, selected_kept, others_kept)
        if not np.array_equal(actual, expected, equal_nan=True):
            return True
    return False


def _differs_on_single_rows(function: RowFunction, x: np.ndarray, rng: np.random.Generator) -> bool:
    """Return whether a row's result on its own differs from its result in the batch `x`.

    A single row runs other kernels, so it is equal only up to rounding. A function such as
    `sin(1e4 * x @ W)` amplifies rounding errors, so the tolerance includes the effect of a small
    perturbation of the row.
    """
    perturbed_x = x * (1 + rng.uniform(0, INPUT_PERTURBATION, x.shape))
    results = _evaluate_batches(function, np.array([x, perturbed_x]))
    expected, perturbed = results[:, -SINGLE_ROW_COUNT:].astype(float)
    actual = _evaluate_batches(function, x[-SINGLE_ROW_COUNT:, None])[:, 0]

    with np.errstate(invalid="ignore"):  # Both results may be infinite.
        changes = np.abs(perturbed - expected)
    sensitivity = changes.max(axis=1, keepdims=True, where=np.isfinite(changes), initial=0)
    largest_result = np.abs(expected).max(where=np.isfinite(expected), initial=0)
    atol = SINGLE_ROW_ATOL * largest_result + sensitivity
    return not np.allclose(actual, expected, SINGLE_ROW_RTOL, atol, equal_nan=True)


def has_batch_dependence(node: LayerNode, training: bool) -> bool:
    """Return whether either pass of the layer gives a row a result that depends on its batch."""
    if node.layer.spec.batch_dependent is not None:
        return node.layer.spec.batch_dependent
    if node.children:
        return any(has_batch_dependence(child, training) for child in node.children)
    if is_static_layer(node.layer):
        return training and has_statistics(node)
    params, x, key = node.abstract_arguments
    jaxpr = try_trace(node.compute_outputs, params, x, key if training else None)
    if jaxpr is None or is_traced(jaxpr.consts):  # Nothing identifies the code, so do not cache.
        return _probe_layer.__wrapped__(node, training)
    return _probe_layer(node, training, str(jaxpr), compute_digest(iterate_constants(jaxpr)))


@lru_cache(maxsize=256)
def _probe_layer(node: LayerNode, training: bool, *code_key: Hashable) -> bool:
    """`code_key` invalidates the cached result when a variable that the layer reads changes."""
    params = _sample_params(node, max_noise=0.1)
    is_sampling = training and is_random(node)

    def run_both_passes(rows: Array) -> Array:
        x, dy = jnp.split(rows, [node.input_size], axis=1)
        key = prng.wrap_key_data(prng.ZERO_KEY_DATA) if training else None
        y, cache = node.layer.forward(params, x, key)
        dx, _ = node.layer.backward(params, cache, dy.astype(y.dtype))
        if np.shape(dx) != x.shape:  # A first layer may return a placeholder, such as None or 0.
            return y
        return jnp.hstack([y, dx])

    if combines_rows(run_both_passes, node.input_size + node.output_size, is_sampling):
        return True
    # A random layer's dependence on the index or the batch size is visible only in inference.
    return is_sampling and has_batch_dependence(node, training=False)


def returns_probabilities(node: LayerNode, link: str) -> bool:
    """Return whether the outputs are in the range of `link`, for small and large inputs."""
    params = _sample_params(node, max_noise=3.0)
    x = np.random.default_rng(0).normal(size=(1, PROBE_ROW_COUNT, node.input_size))
    x *= np.geomspace(0.01, 100, PROBE_ROW_COUNT)[:, None]
    try:
        [y] = _evaluate_batches(lambda x: node.compute_outputs(params, x, None), x)
    except TRACING_ERRORS:
        return False
    y = y[np.isfinite(y).all(axis=1)]  # a hand-written softmax may overflow
    if not y.size:
        return False
    is_in_range = 0 <= y.min() < y.max() < 1 + PROBABILITY_TOLERANCE
    has_valid_sums = link == "sigmoid" or np.allclose(y.sum(axis=1), 1, atol=PROBABILITY_TOLERANCE)
    return bool(is_in_range and has_valid_sums)
