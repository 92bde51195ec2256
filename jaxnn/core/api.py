"""The public functions, which add validation, dtypes, sharding and compilation to the passes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jaxnn.core import backpropagation, prng, validation
from jaxnn.core.backpropagation import BackwardPass, Batch, ForwardPass, GradientResult
from jaxnn.core.layers import Layer, get_sequential_sublayers
from jaxnn.core.layers.structure import get_branch_pass
from jaxnn.core.network import Network
from jaxnn.core.transformations.custom_derivatives import custom_derivatives_enabled
from jaxnn.core.transformations.per_example_gradients import compute_clipped_gradient
from jaxnn.core.types import Params
from jaxnn.runtime.compilation import CompilationCache
from jaxnn.runtime.precision import is_traced, run_in_dtype
from jaxnn.runtime.sharding import call_with_auto_sharding
from jaxnn.runtime.types import ArrayLike, PyTree, Shape

MAX_CACHED_PROGRAMS = 64
_TRACE_CACHE = CompilationCache(MAX_CACHED_PROGRAMS)


def forward(
    net: Network, params: Params, x: ArrayLike, *, key: Array | None = None, logits: bool = False
) -> Array:
    """Return the outputs of the network.

    Args:
        net: The network.
        params: Its parameters. Their dtype, float32 or float64, is the dtype of the computation.
        x: The inputs, with shape (rows, inputs).
        key: If given, the network runs in training mode, with dropout and batch statistics.
        logits: If True, omit a final softmax or sigmoid whose logits the loss takes.

    Returns:
        An array with shape (rows, outputs).

    >>> print(jaxnn.forward(jaxnn.mlp([2, 2], bias=False), [(np.eye(2), None)], [[3, 3]]))
    [[0.5 0.5]]
    """
    compute = backpropagation.compute_logits if logits else backpropagation.compute_outputs
    return _call_forward(compute, net, params, x, key)


def _call_forward(
    compute: Callable[..., PyTree], net: Network, params: Params, x: ArrayLike, key: Array | None
) -> PyTree:
    dtype = validation.validate_params(net, params, x, key)
    inputs: PyTree = validation.validate_inputs(net, x, dtype)
    _record_training_call(net, params, inputs, key)
    key_data = None if key is None else prng.get_key_data(key)
    return call_compiled(compute, net, dtype, params, inputs, key_data)


def compute_activations(
    net: Network, params: Params, x: ArrayLike, *, key: Array | None = None
) -> list[Array]:
    """Return the output of every layer, for example to train a linear probe.

    Args:
        net: The network.
        params: Its parameters.
        x: The inputs, with shape (rows, inputs).
        key: As in `forward`.

    Returns:
        One array with shape (rows, units) per entry of `net.layers`. The last is the result of
        `forward`.

    >>> net = jaxnn.mlp([2, 5, 3])
    >>> hidden = jaxnn.compute_activations(net, jaxnn.init(net, jax.random.key(0)), np.ones((4, 2)))
    >>> [activations.shape for activations in hidden]
    [(4, 5), (4, 3)]
    """
    return _call_forward(_compute_activations, net, params, x, key)


def _compute_activations(net: Network, params: Params, x: Array, key: Array | None) -> list[Array]:
    params = backpropagation.stop_frozen_gradients(net, params)
    _, *hidden, logits = backpropagation.run_forward_pass(net.body, params, x, key).activations
    return [*hidden, backpropagation.apply_link(net, logits)]


def predict(net: Network, params: Params, x: ArrayLike) -> Array:
    """Return the predicted class of each row for a classifier, and otherwise the outputs.

    Args:
        net: The network.
        params: Its parameters.
        x: The inputs, with shape (rows, inputs).

    Returns:
        For softmax, class indices with shape (rows,). For binary cross-entropy, 0 or 1, with shape
        (rows,) for one output and (rows, outputs) for several. Otherwise the result of `forward`.

    >>> print(jaxnn.predict(jaxnn.mlp([2, 2], bias=False), [(np.eye(2), None)], [[1, 3], [4, 0]]))
    [1 0]
    """
    return _call_forward(_compute_predictions, net, params, x, None)


def _compute_predictions(net: Network, params: Params, x: Array, key: None) -> Array:
    logits = backpropagation.compute_logits(net, params, x, key)
    if net.output == "softmax":
        return logits.argmax(axis=1)
    if net.loss.link == "sigmoid":
        return ((logits[:, 0] if net.outputs == 1 else logits) > 0).astype(np.int32)
    return logits


def cost(
    net: Network,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    *,
    key: Array | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """Return the loss, summed over each row's outputs and averaged over rows, plus the penalties.

    Args:
        net: The network.
        params: Its parameters.
        x: The inputs, with shape (rows, inputs).
        y: The targets, with shape (rows, outputs) unless the loss specifies another. Shape (rows,)
            means a single target, or class indices for softmax.
        key: If given, the network runs in training mode, with dropout and batch statistics.
        weights: Sample weights with shape (rows,), for a weighted average.

    Returns:
        A scalar.

    >>> net = jaxnn.mlp([1, 1], loss="squared_error", bias=False)
    >>> print(jaxnn.cost(net, [(np.ones((1, 1)), None)], [[1], [2]], [1, 4]))
    1.0
    """
    dtype, batch = validate_batch(net, params, x, y, weights, key)
    _record_training_call(net, params, batch.x, key)
    return call_compiled(backpropagation.compute_cost, net, dtype, params, batch)


def backprop(
    net: Network,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    *,
    key: Array | None = None,
    weights: ArrayLike | None = None,
    clip: float | None = None,
) -> Params:
    """Return the gradient of `cost`, computed by the hand-written backward pass.

    Args:
        net: The network.
        params: Its parameters.
        x: The inputs, with shape (rows, inputs).
        y: The targets, as in `cost`.
        key: As in `cost`.
        weights: As in `cost`.
        clip: If given, each per-example gradient is scaled to at most this norm before averaging.
            The gradient of the penalties is added afterwards.

    Returns:
        A pytree like `params`, with zeros for the non-trainable arrays.

    >>> net = jaxnn.mlp([1, 1], loss="squared_error", bias=False)
    >>> print(jaxnn.backprop(net, [(np.ones((1, 1)), None)], [[1], [2]], [1, 4])[0][0])
    [[-2.]]
    """
    dtype, batch = validate_batch(net, params, x, y, weights, key)
    return call_compiled(_compute_grads, net, dtype, params, batch, validation.validate_clip(clip))


def _compute_grads(net: Network, params: Params, batch: Batch, clip: Array | None) -> Params:
    return compute_batch_gradient(net, params, batch, clip).grads


def compute_batch_gradient(
    net: Network, params: Params, batch: Batch, clip: Array | float | None = None
) -> GradientResult:
    """Return the hand-written gradient for validated arguments, with optional clipping."""
    if clip is not None:
        return compute_clipped_gradient(net, params, batch, clip)
    return backpropagation.compute_gradient(net, params, batch)


class LayerTrace(NamedTuple):
    """The intermediate values of one layer. `delta` is the cost's gradient with respect to `z`.

    For a layer without an activation, `z` is its output. If its trainable arrays are not a pair,
    `dW` contains the gradients of all its parameters. For a `GatedLinearUnit`, `z` is the
    pre-activation of the gate, `dW` is `(dW, dV)` and `db` is `(db, dc)`.
    """

    input: Array
    z: Array
    output: Array
    delta: Array
    dW: PyTree
    db: PyTree


class BlockTrace(NamedTuple):
    """The intermediate values of a container, with the traces of its sublayers in `inside`."""

    input: Array
    z: Array
    output: Array
    delta: Array
    dW: PyTree
    db: None
    inside: list[LayerTrace | BlockTrace]


def trace(
    net: Network,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    *,
    key: Array | None = None,
    weights: ArrayLike | None = None,
) -> list[LayerTrace | BlockTrace]:
    """Return the intermediate values of `backprop` for every layer.

    Args:
        net: The network.
        params: Its parameters.
        x: The inputs, with shape (rows, inputs).
        y: The targets, as in `cost`.
        key: As in `cost`.
        weights: As in `cost`.

    Returns:
        For each layer: its `input`, `z`, `output` and `delta`, each with shape (rows, units), and
        the gradients `dW` and `db`. A container also has the traces of its sublayers in `inside`.

    >>> net = jaxnn.mlp([2, 5, 1])
    >>> params = jaxnn.init(net, jax.random.key(0))
    >>> jaxnn.trace(net, params, np.ones((3, 2)), [0, 1, 1])[0].delta.shape
    (3, 5)
    """
    dtype, batch = validate_batch(net, params, x, y, weights, key)
    return call_compiled(_compute_traces, net, dtype, params, batch)


def _compute_traces(net: Network, params: Params, batch: Batch) -> list[LayerTrace | BlockTrace]:
    forward = backpropagation.run_forward_pass(net.body, params, batch.x, batch.key)
    logits = forward.activations[-1]
    dy = backpropagation.compute_mean_loss_gradient(net, logits, batch.y, batch.normalized_weights)
    backward = backpropagation.run_backward_pass(net.body, params, forward, dy)
    grads = backpropagation.add_penalty_gradient(net, params, backward.grads)
    *hidden, last = _collect_traces(net.body, params, forward, backward._replace(grads=grads))
    return [*hidden, last._replace(output=backpropagation.apply_link(net, logits))]


def _collect_traces(
    layers: Sequence[Layer], params: Params, forward: ForwardPass, backward: BackwardPass
) -> list[LayerTrace | BlockTrace]:
    traces: list[LayerTrace | BlockTrace] = []
    for index, layer in enumerate(layers):
        x, y = forward.activations[index : index + 2]
        dy, grads = backward.activation_grads[index + 1], backward.grads[index]
        z, delta = layer.shown_in_trace(forward.caches[index], y, dy)
        if sublayers := get_sequential_sublayers(layer):
            branch, branch_dy = get_branch_pass(forward.caches[index], dy)
            inner = backpropagation.run_backward_pass(sublayers, params[index], branch, branch_dy)
            inside = _collect_traces(sublayers, params[index], branch, inner._replace(grads=grads))
            traces.append(BlockTrace(x, z, y, delta, grads, None, inside))
        else:
            dW, db = (layer.spec.split_grads or _split_pair)(grads)
            traces.append(LayerTrace(x, z, y, delta, dW, db))
    return traces


def _split_pair(grads: PyTree) -> Sequence[PyTree]:
    return grads if isinstance(grads, tuple | list) and len(grads) == 2 else (grads, None)


def validate_batch(
    net: Network,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    key: PyTree = None,
) -> tuple[np.dtype, Batch]:
    """Return the dtype of the computation and the validated batch, converted to that dtype."""
    dtype = validation.validate_params(net, params, x, y, weights, key)
    inputs: PyTree = validation.validate_inputs(net, x, dtype)
    targets: PyTree = validation.validate_targets(net, y, len(inputs), dtype)
    valid_weights: PyTree = validation.validate_weights(weights, len(inputs), dtype)
    normalized_weights: PyTree = (
        np.full(len(inputs), 1 / len(inputs), dtype)  # unlike `jnp.full`, not a device operation
        if valid_weights is None
        else backpropagation.normalize_weights(inputs, valid_weights)
    )
    key_data: PyTree = None if key is None else prng.get_key_data(key)
    return dtype, Batch(inputs, targets, normalized_weights, key_data)


def call_compiled(
    function: Callable[..., PyTree],
    net: Network,
    dtype: np.dtype,
    *arguments: PyTree,
    **static_options: Hashable,
) -> PyTree:
    """Return `function(net, *arguments, **static_options)`, compiled and computed in `dtype`.

    `function` must be a module-level function whose first array argument is `params`. A network
    with custom components is traced on every call, so that the compiled code reflects the current
    values of the variables that they read.
    """
    if net.is_static:
        shapes = [getattr(leaf, "shape", ()) for leaf in jax.tree_util.tree_leaves(arguments[1:])]
        compiled = _get_jitted(function, net, *shapes, **static_options)
    else:
        compiled = partial(_TRACE_CACHE.retrace_and_call, partial(function, **static_options), net)
    return run_in_dtype(dtype, lambda: call_with_auto_sharding(compiled, arguments))


@lru_cache(MAX_CACHED_PROGRAMS)
def _get_jitted(
    function: Callable[..., PyTree], net: Network, /, *shapes: Shape, **static_options: Hashable
) -> Callable[..., PyTree]:
    """Return one jitted function per set of shapes, so that eviction frees its executable.

    Unlike in `CompilationCache.call`, the key omits `params`, whose shapes `net` determines.
    That saves about an eighth of the time of `forward` on one row of a small network.
    """
    return jax.jit(partial(function, net, **static_options))


class TrainingCall(NamedTuple):
    net: Network
    params: Params
    x: Array
    key: Array


# The trace in which calls are collected, and the calls. Values of an inner trace must not escape.
_active_capture: ContextVar[tuple[object, list[TrainingCall]]] = ContextVar("active_capture")


@contextmanager
def capture_training_calls(use_custom_derivatives: bool) -> Iterator[list[TrainingCall]]:
    """Collect the forward passes that have a key and traced parameters, for running statistics.

    With `use_custom_derivatives`, autodiff uses the hand-written derivatives of custom components
    for the calls in the `with` block.
    """
    calls: list[TrainingCall] = []
    with (
        _active_capture.set((get_opaque_trace_state(), calls)),
        custom_derivatives_enabled(use_custom_derivatives),
    ):
        yield calls


def _record_training_call(net: Network, params: Params, x: Array, key: Array | None) -> None:
    trace_state, calls = _active_capture.get((None, []))
    if key is not None and is_traced(params) and trace_state == get_opaque_trace_state():
        calls.append(TrainingCall(net, params, x, key))
