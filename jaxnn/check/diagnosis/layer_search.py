"""Finds the layer where an error starts, and the component of that layer that is wrong."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxnn.check.backward_pass import (
    PARAMS_PATH,
    X_PATH,
    Autodiff,
    check_backward,
    check_gradient_pair,
    compute_layer_gradients,
    compute_layer_outputs,
)
from jaxnn.check.compilation import call_method, compile_method
from jaxnn.check.diagnosis.error_patterns import describe_activation_error
from jaxnn.check.numerics.comparison import ComparisonOptions
from jaxnn.check.report import Failure, Report
from jaxnn.core import backpropagation, prng
from jaxnn.core.activations import Activation, Softmax
from jaxnn.core.backpropagation import Batch, get_layer_key
from jaxnn.core.layers import Layer, get_sequential_sublayers
from jaxnn.core.network import Network, format_layer_path
from jaxnn.core.types import Params
from jaxnn.runtime.types import HostOrDeviceArray, PyTree

DIAGNOSIS_SAMPLE_COUNT = 4  # finite differences per array, beside the comparison with `jax.grad`


class LayerCall(NamedTuple):
    """The forward pass of one layer. `tree` is a dict with its "params" and its input "x"."""

    layer: Layer
    tree: PyTree
    key: Array | None
    outputs: np.ndarray


def run_layers(
    layers: Sequence[Layer], params: Params, x: np.ndarray, key: Array | None
) -> list[LayerCall]:
    """Run `layers` in order, compiling each one separately."""
    calls = []
    for index, layer in enumerate(layers):
        arguments = layer, {"params": params[index], "x": x}, get_layer_key(index, key)
        x = np.asarray(call_method(compute_layer_outputs, *arguments))
        calls.append(LayerCall(*arguments, x))
    return calls


def get_layer_index(path: str) -> int:
    """Return the index of the layer that owns the array at `path` in a network's `params`."""
    return int(path[1 : path.index("]")])


def move_into_layer(report: Report, index: int) -> Report:
    """Return the report of a layer with the paths that it has as layer `index` of a list."""
    failures = tuple(
        replace(x, path=f"[{index}]" + x.path.removeprefix(PARAMS_PATH).removeprefix(X_PATH))
        for x in report.failures
    )
    return replace(report, failures=failures, place=(index, *(report.place or ())))


def add_layer_path(report: Report, noun: str) -> Report:
    """Return `report` with its layer path, if it has one, at the start of its cause."""
    prefix = f"The error starts in {noun} {format_layer_path(report.place or ())}. "
    return replace(report, cause=f"{prefix}{report.cause}") if report.place else report


def diagnose_network(net: Network, params: Params, batch: Batch, report: Report) -> Report:
    """Return the failed `report` with its cause, checking the loss and then each layer alone."""
    key = None if batch.key is None else prng.wrap_key_data(batch.key)
    calls, last = run_layers(net.body, params, np.asarray(batch.x), key), len(params) - 1
    for index, call in enumerate(calls):
        if not np.isfinite(call.outputs).all():
            cause = f"Layer {index} returns NaN or infinity in the forward pass"
            return replace(report, culprit=index, place=(index,), piece="forward", cause=cause)
    functions = backpropagation.compute_mean_loss, backpropagation.compute_mean_loss_gradient
    arguments = net, calls[-1].outputs, batch.y, batch.normalized_weights
    options = ComparisonOptions(DIAGNOSIS_SAMPLE_COUNT, len(batch.x))
    if failures := check_gradient_pair(*functions, *arguments, options=options).failures:
        cause = f"The error starts after layer {last}. The derivative of the loss {net.loss.name}"
        result = move_into_layer(
            Report(failures, piece="loss", cause=f"{cause}: {failures[0]}"), last
        )
    else:
        dy = call_method(functions[1], *arguments)
        result = add_layer_path(_find_failing_layer(calls, dy, needs_dx=False), "layer")
    if result.place is None:
        return report
    failures = report.failures if report.failures[0].path else result.failures
    return replace(
        result,
        failures=failures,
        culprit=result.place[0],
        coverage=report.coverage,
        notes=report.notes,
    )


def _find_failing_layer(calls: list[LayerCall], dy: HostOrDeviceArray, needs_dx: bool) -> Report:
    """Follow the backward pass, and return the report of the first layer that fails alone."""
    for index, (layer, tree, key, _) in reversed(list(enumerate(calls))):
        report = check_backward(layer, tree, key, dy, DIAGNOSIS_SAMPLE_COUNT)
        if any(index or needs_dx or failure.path != X_PATH for failure in report.failures):
            return move_into_layer(diagnose_layer(layer, tree, key, dy, report), index)
        dy = call_method(compute_layer_gradients, layer, tree, key, dy)["x"]
    return Report()


def diagnose_layer(
    layer: Layer, tree: PyTree, key: Array | None, dy: HostOrDeviceArray, report: Report
) -> Report:
    """Return the failed `report` of `check_backward` with the component that is wrong."""
    params, failure = tree["params"], report.failures[0]
    if calls := run_layers(get_sequential_sublayers(layer), params, tree["x"], key):
        inner = _find_failing_layer(calls, dy[:, -calls[-1].outputs.shape[1] :], needs_dx=True)
        if inner.failures:
            return replace(report, place=inner.place, piece=inner.piece, cause=inner.cause)
    if failure.claimed is None and _has_swapped_results(layer, tree, key, dy):
        cause = "The backward pass returns its results in the wrong order: expected (dx, dparams)"
        return replace(report, piece="backward", cause=cause)
    if activation := layer.spec.activation:
        with suppress(AttributeError):  # the cache of a subclass may have no `z`
            z = np.asarray(call_method(_compute_preactivation, layer, tree, key, dy))
            if activation_failure := _check_activation(activation, z):
                cause = f"The derivative of the activation {activation.name}: {activation_failure}"
                return replace(report, piece="activation", cause=cause)
    names = {"": "backward", X_PATH: "dx"}
    if isinstance(params, tuple | list) and len(params) == 2:
        names |= {f"{PARAMS_PATH}[0]": "dW", f"{PARAMS_PATH}[1]": "db"}
    piece = names.get(failure.path, f"dparams{failure.path.removeprefix(PARAMS_PATH)}")
    label = {"dx": "The input gradient dx", "backward": "The backward pass"}.get(piece, piece)
    return replace(report, piece=piece, cause=f"{label}: {failure}")


def _has_swapped_results(
    layer: Layer, tree: PyTree, key: Array | None, dy: HostOrDeviceArray
) -> bool:
    try:
        results = call_method(compute_layer_gradients, layer, tree, key, dy)
    except Exception:  # the report already has this exception
        return False
    actual, expected = (
        [*map(np.shape, jax.tree.leaves(x))] for x in (results["x"], tree["params"])
    )
    return actual == expected and getattr(results["params"], "shape", None) == tree["x"].shape


def _compute_preactivation(layer: Layer, tree: PyTree, key: Array | None, dy: Array) -> Array:
    y, cache = layer.forward(tree["params"], tree["x"], key)
    return layer.shown_in_trace(cache, y, dy)[0]


def _compute_weighted_activation(activation: Activation, z: Array, da: Array) -> Array:
    return (activation.function(z) * da).sum()


def _check_activation(activation: Activation, z: PyTree) -> Failure | None:
    is_softmax = isinstance(activation, Softmax)  # its outputs sum to 1, so ones would give zero
    da = np.random.default_rng(0).normal(size=z.shape) if is_softmax else np.ones(z.shape)
    value_fn, gradient_fn = _compute_weighted_activation, type(activation).backward
    options = ComparisonOptions(DIAGNOSIS_SAMPLE_COUNT)
    failures = check_gradient_pair(
        value_fn, gradient_fn, activation, z, da, options=options
    ).failures
    if not failures or failures[0].autodiff is None or is_softmax:
        return next(iter(failures), None)
    functions = (compile_method(f, activation, z, da) for f in (gradient_fn, Autodiff(value_fn)))
    problem = describe_activation_error(z, np.asarray(activation.function(z)), *functions)
    return replace(failures[0], problem=problem or failures[0].problem)
