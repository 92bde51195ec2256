"""The check of a whole network."""

from dataclasses import replace
from functools import partial
from itertools import compress

import jax
import numpy as np
from jax import Array

from jaxnn.check.arrays import enable_float64, flatten_by_path
from jaxnn.check.backward_pass import check_gradient_pair, promote_tree
from jaxnn.check.compilation import compile_method
from jaxnn.check.diagnosis.layer_search import (
    add_layer_path,
    diagnose_network,
    get_layer_index,
    move_into_layer,
    run_layers,
)
from jaxnn.check.layers import (
    add_autodiff_note,
    check_both_modes,
    check_per_example_gradients,
    has_custom_class,
)
from jaxnn.check.numerics.comparison import DEFAULT_ATOL, ComparisonOptions
from jaxnn.check.report import Report, run_diagnosis
from jaxnn.core import api, backpropagation, prng
from jaxnn.core.backpropagation import Batch
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.runtime.types import ArrayLike

TOTAL_SAMPLE_COUNT = 256  # finite differences over all arrays, within the per-array limits below
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 2, 32
MAX_OPERATIONS_PER_ARRAY = 1e8  # each finite difference takes two passes over the batch
DEAD_UNIT_ATOL = 1e-12


def check_gradients(
    net: Network,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    *,
    key: Array | None = None,
    weights: ArrayLike | None = None,
) -> Report:
    """Check `backprop` against `jax.grad` on every element, and both against finite differences.

    The check covers training mode, evaluation mode, and the `row_gradients` of custom layers.

    Args:
        net: The network.
        params: Its parameters. The check runs in float64 regardless of their dtype.
        x: A few rows of inputs, with shape (rows, inputs).
        y: The targets, as for `cost`.
        key: The key for training mode. Every call receives it, so dropout keeps one mask.
        weights: The sample weights, with shape (rows,).

    Returns:
        A `Report` that names the layer where an error starts, and the component of that layer.

    >>> net = jaxnn.mlp([2, 4, 1], "tanh")
    >>> jaxnn.check_gradients(net, jaxnn.init(net, jax.random.key(0)), [[1, 2], [3, -1]], [0, 1]).ok
    True
    """
    with enable_float64():
        key = prng.wrap_key_data(prng.ZERO_KEY_DATA) if key is None else key
        params = promote_tree(params)
        _, batch = api.validate_batch(net, params, x, y, weights, key)
        if all(net.fixed):
            return Report(inconclusive="all of the network's arrays are fixed")

        def check_mode(key_data: Array | None) -> Report:
            return _check_batch(net, params, batch._replace(key=key_data))

        has_two_modes = any(map(has_custom_class, net.body)) or net.is_random or net.has_statistics
        report = check_both_modes(check_mode, batch.key) if has_two_modes else check_mode(batch.key)
    return add_autodiff_note(report, net.autodiff_parts())


def _compute_backprop(net: Network, params: Params, batch: Batch) -> Params:
    return api.compute_batch_gradient(net, params, batch).grads


def _compute_penalty_gradient(net: Network, params: Params) -> Params:
    return backpropagation.add_penalty_gradient(net, params, jax.tree.map(lambda x: 0 * x, params))


def _check_batch(net: Network, params: Params, batch: Batch) -> Report:
    arrays = flatten_by_path(params)
    fixed_paths = list(compress(arrays, net.fixed))
    sizes = [np.size(array) for path, array in arrays.items() if path not in fixed_paths]
    affordable_count = MAX_OPERATIONS_PER_ARRAY / (len(batch.x) * sum(sizes))
    sample_count = min(affordable_count, TOTAL_SAMPLE_COUNT / len(sizes))
    has_penalty = net.l1 or net.l2
    options = ComparisonOptions(
        int(np.clip(sample_count, MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT)),
        row_count=len(batch.x),
        atol=DEFAULT_ATOL * max(1, np.abs(batch.x).max()),
        baseline_fn=compile_method(_compute_penalty_gradient, net, params) if has_penalty else None,
    )
    functions = backpropagation.compute_cost, _compute_backprop
    report = check_gradient_pair(
        *functions, net, params, batch, options=options, constant_paths=fixed_paths
    )
    if not report.failures:
        return _check_activations(report, net, params, batch)
    failures = sorted(report.failures, key=lambda x: -get_layer_index(x.path) if x.path else 0)
    culprit = get_layer_index(failures[0].path) if failures[0].path else None
    report = replace(report, failures=tuple(failures), culprit=culprit)
    return run_diagnosis(report, partial(diagnose_network, net, params, batch))


def _check_activations(report: Report, net: Network, params: Params, batch: Batch) -> Report:
    """Look for dead layers, behind which only biases have gradients, and check custom layers."""
    informative_indices = [get_layer_index(x.path) for x in report.coverage if x.informative]
    first_index = min(informative_indices, default=None)
    may_be_dead = bool(report.coverage) and first_index != get_layer_index(report.coverage[0].path)
    if not (may_be_dead or any(map(has_custom_class, net.body))):
        return report
    key = None if batch.key is None else prng.wrap_key_data(batch.key)
    calls = run_layers(net.body, params, np.asarray(batch.x), key)
    for index, call in enumerate(calls[:-1][:first_index] if may_be_dead else []):
        if np.abs(call.outputs).max() < DEAD_UNIT_ATOL:
            reason = f"every unit of layer {index} is dead on these rows"
            return replace(report, inconclusive=f"{reason}. Try other rows or parameters")
    for index, (layer, tree, layer_key, _) in enumerate(calls):
        if (layer_report := check_per_example_gradients(report, layer, tree, layer_key)).failures:
            return add_layer_path(
                replace(move_into_layer(layer_report, index), culprit=index), "layer"
            )
    return report
