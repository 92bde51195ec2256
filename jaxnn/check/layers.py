"""The check of one layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.check.arrays import compute_max_norm, enable_float64, has_inexact_dtype
from jaxnn.check.backward_pass import check_backward, compute_layer_outputs, promote_tree
from jaxnn.check.compilation import call_method
from jaxnn.check.diagnosis.layer_search import (
    DIAGNOSIS_SAMPLE_COUNT,
    add_layer_path,
    diagnose_layer,
)
from jaxnn.check.numerics.finite_differences import RTOL
from jaxnn.check.report import Failure, Report, add_notes, format_exception, run_diagnosis
from jaxnn.core import prng
from jaxnn.core.layers import (
    Layer,
    LayerLike,
    adapt_layer,
    describe_layer,
    list_autodiff_parts,
)
from jaxnn.core.layers.custom import defines_current_method, unwrap_layer
from jaxnn.core.transformations.per_example_gradients import collect_layer_gradients
from jaxnn.core.transformations.probes import has_batch_dependence
from jaxnn.core.validation import validate_finite
from jaxnn.runtime.types import ArrayLike, HostOrDeviceArray, PyTree

SAMPLE_COUNT = 200  # finite differences per array
COTANGENT_SEED = 0x5EED  # a common seed such as 0 could draw a cotangent equal to the caller's x


def check_layer(
    layer: LayerLike, x: ArrayLike, *, params: PyTree = None, key: Array | None = None
) -> Report:
    """Check one layer's `backward` against `jax.grad` and finite differences.

    The check uses a random upstream gradient, and runs in training mode and in evaluation mode.
    A custom layer's per-example gradients, `row_gradients`, are compared with its `backward`.

    Args:
        layer: A built-in or custom layer.
        x: The inputs, with shape (rows, inputs).
        params: The layer's parameters. The default is a perturbed initialization, because ones
            and zeros hide errors.
        key: The key for training mode. Every call receives it, so dropout keeps one mask.

    Returns:
        A `Report`. Its paths are `['x']` for the input gradient and `['params']…` for the others.

    >>> jaxnn.check_layer(jaxnn.Dense(3, "tanh"), [[0.5, -1.0], [2.0, 0.1]]).ok
    True
    """
    x = np.asarray(validate_finite(x, "x", np.dtype(float), 0))
    if x.ndim != 2 or not x.size:
        raise ValueError(f"x must be non-empty with shape (rows, inputs); got shape {x.shape}.")
    adapted = adapt_layer(layer)
    adapted.check_inputs(x)
    rng, input_scale = np.random.default_rng(COTANGENT_SEED), min(np.abs(x).mean() or 1, 1)

    def perturb_array(leaf: Array) -> HostOrDeviceArray:
        """Zeros become positive and small relative to `x`, so that a bias deactivates no unit."""
        if not has_inexact_dtype(leaf):
            return leaf
        factors = rng.uniform(0.8, 1.2, np.shape(leaf))
        return np.where(np.asarray(leaf) == 0, 0.1 * input_scale, leaf) * factors

    def check_mode(key: Array | None) -> Report:
        outputs, _ = adapted.forward(jax.device_put(tree["params"]), jax.device_put(x), key)
        dy = rng.normal(size=np.shape(outputs))
        report = check_backward(adapted, tree, key, dy, SAMPLE_COUNT)
        if not report.failures:
            return check_per_example_gradients(report, adapted, tree, key)
        report = run_diagnosis(report, partial(diagnose_layer, adapted, tree, key, dy))
        return add_layer_path(report, "its layer")

    with enable_float64():
        key = prng.wrap_key_data(prng.ZERO_KEY_DATA if key is None else prng.get_key_data(key))
        if params is None:
            params = jax.tree.map(perturb_array, adapted.init(key, x.shape[1])[0])
        tree = {"params": promote_tree(params), "x": x}
        report = check_both_modes(check_mode, key)
    return add_autodiff_note(report, list_autodiff_parts(adapted))


def check_both_modes(check_mode: Callable[[Array | None], Report], key: Array | None) -> Report:
    """Return the report for training mode, unless only evaluation mode, without a key, fails."""
    report = check_mode(key)
    if report.failures:
        return report
    try:
        evaluation = check_mode(None)
    except Exception as error:  # only the forward pass raises
        note = f"Not checked: evaluation mode, where forward raises {format_exception(error)}."
        return add_notes(report, note)
    if report.ok and evaluation.inconclusive:
        return add_notes(report, f"Not checked: evaluation mode, where {evaluation.inconclusive}.")
    if not evaluation.failures:
        return report
    cause = evaluation.cause or str(evaluation.failures[0])
    return replace(evaluation, cause=f"Only in evaluation mode, where key is None. {cause}")


def add_autodiff_note(report: Report, names: list[str]) -> Report:
    """Return `report` with a note on the components `names`, which have no custom derivative."""
    note = f"The derivative of {' and '.join(names)} comes from autodiff"
    return add_notes(report, f"{note}, so only finite differences check it.") if names else report


def has_custom_class(layer: Layer, method: str = "forward") -> bool:
    """Return whether `layer` or a sublayer is of a user-defined class that defines `method`."""
    is_custom = not layer.spec.is_static and defines_current_method(unwrap_layer(layer), method)
    return is_custom or any(has_custom_class(adapt_layer(x), method) for x in layer.sublayers)


def _sum_per_example_gradients(layer: Layer, tree: PyTree, key: Array | None, dy: Array) -> PyTree:
    """Return the results of `backward`, with the parameters' gradients from `row_gradients`.

    The rows get unequal weights, so that a gradient that is assigned to the wrong row shows.
    """
    params, x, weights = tree["params"], tree["x"], np.linspace(0.5, 1.5, len(dy))
    _, cache = layer.forward(params, x, key)
    gradients = collect_layer_gradients(layer, params, x, cache, dy / weights[:, None], key)
    sums = [gradient.compute_weighted_sum(jnp.asarray(weights)) for gradient in gradients]
    return {
        "params": jax.tree.unflatten(jax.tree.structure(params), sums),
        "x": layer.backward(params, cache, dy)[0],
    }


def check_per_example_gradients(
    report: Report, layer: Layer, tree: PyTree, key: Array | None
) -> Report:
    """Return `report`, or a failed one if the per-example gradients of a custom layer are wrong."""
    x, node = tree["x"], describe_layer(layer, tree["x"].shape[1])
    if not has_custom_class(layer) or has_batch_dependence(node, training=key is not None):
        return report
    outputs, repeated_outputs = (
        np.asarray(call_method(compute_layer_outputs, layer, tree | {"x": rows}, key))
        for rows in (x, np.repeat(x[:1], len(x), axis=0))
    )
    if compute_max_norm(repeated_outputs[0] - outputs[0]) > RTOL * compute_max_norm(outputs):
        text = (
            "a row's output depends on other rows: set spec = jaxnn.LayerSpec(batch_dependent=True)"
        )
        failures, cause = (Failure("", None, text),), f"The forward pass: {text}"
        return replace(report, failures=failures, piece="forward", cause=cause)
    if has_custom_class(layer, "row_gradients"):
        dy = np.random.default_rng(COTANGENT_SEED).normal(size=outputs.shape)
        arguments = layer, tree, key, dy, DIAGNOSIS_SAMPLE_COUNT, _sum_per_example_gradients
        if errors := check_backward(*arguments).failures:
            cause = (
                f"The per-example gradients from row_gradients disagree with backward: {errors[0]}"
            )
            return replace(report, failures=errors, piece="row_gradients", cause=cause)
    return report
