"""Compiled comparisons of a hand-written backward pass with `jax.grad` and finite differences."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import compress

import jax
import numpy as np
from jax import Array

from jaxnn.check.arrays import (
    enable_float64,
    flatten_by_path,
    has_inexact_dtype,
    promote_to_float64,
)
from jaxnn.check.compilation import TRACING_ERRORS, TreeFunction, call_method, compile_method
from jaxnn.check.functions import check_tree_gradient
from jaxnn.check.numerics.comparison import ComparisonOptions
from jaxnn.check.report import Report, describe_exception
from jaxnn.core.layers import Layer, describe_layer
from jaxnn.core.network import Network
from jaxnn.runtime.process.thread_pool import get_thread_count, open_thread_pool
from jaxnn.runtime.types import HostOrDeviceArray, PyTree

X_PATH, PARAMS_PATH = "['x']", "['params']"


def promote_tree(tree: PyTree) -> PyTree:
    """Return `tree` with its floating-point arrays on the host in float64."""
    return jax.tree.map(lambda x: promote_to_float64(x) if has_inexact_dtype(x) else x, tree)


@dataclass(frozen=True)
class Autodiff:
    """The gradient of `function(component, tree, *data)` in `tree`, as a hashable function."""

    function: TreeFunction

    def __call__(self, component: Hashable, *arguments: PyTree) -> PyTree:
        return jax.grad(partial(self.function, component), allow_int=True)(*arguments)


def check_gradient_pair(
    value_fn: TreeFunction,
    gradient_fn: TreeFunction,
    component: PyTree,
    tree: PyTree,
    *data: PyTree,
    options: ComparisonOptions,
    constant_paths: Collection[str] = (),
) -> Report:
    """Check a scalar function of `(component, tree, *data)` and its gradient in `tree`.

    An exception is a failure unless `value_fn` raises it.
    """

    def compile_and_call(function: TreeFunction) -> TreeFunction | None:
        try:
            with enable_float64():
                compiled = compile_method(function, component, tree, *data)
                compiled(tree)
        except TRACING_ERRORS:
            if isinstance(component, Network):  # training needs a trace, unlike a check of a layer
                raise
            return None
        return compiled

    try:
        # XLA compiles one function while Python traces another.
        with open_thread_pool(min(get_thread_count(None), 3)) as parallel_map:
            functions = Autodiff(value_fn), gradient_fn, value_fn
            autodiff, gradient, value = parallel_map(compile_and_call, functions)
        return check_tree_gradient(
            value or (lambda tree: value_fn(component, tree, *data)),
            gradient or (lambda tree: gradient_fn(component, tree, *data)),
            tree,
            options._replace(autodiff_fn=autodiff),
            constant_paths,
        )
    except Exception as error:
        call_method(value_fn, component, tree, *data)
        return Report(describe_exception("it", error))


def compute_layer_outputs(layer: Layer, tree: PyTree, key: Array | None) -> Array:
    """Return the outputs of `layer` for `tree`, a dict with its "params" and its input "x"."""
    return layer.forward(tree["params"], tree["x"], key)[0]


def compute_weighted_outputs(layer: Layer, tree: PyTree, key: Array | None, dy: Array) -> Array:
    """Return the scalar whose gradient in the outputs of `layer` is `dy`."""
    return (compute_layer_outputs(layer, tree, key) * dy).sum()


def compute_layer_gradients(layer: Layer, tree: PyTree, key: Array | None, dy: Array) -> PyTree:
    """Return the results of `layer.backward` in a dict like `tree`."""
    _, cache = layer.forward(tree["params"], tree["x"], key)
    dx, grads = layer.backward(tree["params"], cache, dy)
    return {"params": grads, "x": dx}


def _takes_indices(layer: Layer, tree: PyTree, key: Array | None, dy: HostOrDeviceArray) -> bool:
    """Return whether the inputs are integers whose gradient is zero in both backward passes."""
    functions = compute_layer_gradients, Autodiff(compute_weighted_outputs)
    gradients = (call_method(function, layer, tree, key, dy)["x"] for function in functions)
    try:
        return not ((tree["x"] % 1).any() or any(map(np.any, gradients)))
    except TypeError, ValueError, IndexError:  # the comparison reports this
        return False


def check_backward(
    layer: Layer,
    tree: PyTree,
    key: Array | None,
    dy: HostOrDeviceArray,
    sample_count: int,
    gradient_fn: TreeFunction = compute_layer_gradients,
) -> Report:
    """Check `layer.backward` under the cotangent `dy`, at the "params" and "x" in `tree`."""
    row_count, input_size = tree["x"].shape
    paths = flatten_by_path(tree["params"], PARAMS_PATH)
    constant_paths = list(compress(paths, describe_layer(layer, input_size).fixed))
    constant_paths += [X_PATH] if _takes_indices(layer, tree, key, dy) else []
    if len(constant_paths) > len(paths):
        return Report(inconclusive="the layer takes indices, and all its arrays are fixed")
    return check_gradient_pair(
        compute_weighted_outputs,
        gradient_fn,
        *(layer, tree, key, dy),
        options=ComparisonOptions(sample_count, row_count),
        constant_paths=constant_paths,
    )
