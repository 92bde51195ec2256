"""Properties of a layer at a given input size: shapes, trainable arrays and randomness."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

import jax
import numpy as np
from jax import Array

from jaxnn.core import prng
from jaxnn.core.backpropagation import ForwardPass
from jaxnn.core.layers.base import Cache, Layer, make_abstract_array
from jaxnn.core.layers.custom import (
    AdapterCache,
    adapt_layer,
    defines_method,
    list_state_methods,
    record_sublayer_calls,
    unwrap_layer,
)
from jaxnn.core.transformations.liveness import find_differentiable_arrays, find_live_arrays
from jaxnn.runtime.types import PyTree

ABSTRACT_ROW_COUNT = 960  # has many divisors, for layers that split the batch into groups


@dataclass(eq=False)
class LayerNode:
    """A layer with its input size. Each mask has one bool per leaf of `shapes`."""

    layer: Layer
    input_size: int
    output_size: int
    shapes: PyTree  # the parameters, as `ShapeDtypeStruct`s
    children: list[LayerNode]  # those of a sequential container
    declared_fixed: np.ndarray  # selected by the `fixed_arrays` of the layer or of a sublayer
    fixed: np.ndarray  # declared fixed, or unreachable by any gradient
    penalised: np.ndarray

    @property
    def abstract_arguments(self) -> tuple[PyTree, PyTree, Array]:
        """The `params`, `x` and `key` with which the layer is traced."""
        x = make_abstract_array(ABSTRACT_ROW_COUNT, self.input_size)
        return self.shapes, x, prng.wrap_key_data(prng.ZERO_KEY_DATA)

    def compute_outputs(self, params: PyTree, x: Array, key: Array | None) -> Array:
        return self.layer.forward(params, x, key)[0]


def describe_layers(layers: Sequence[Layer], input_size: int) -> list[LayerNode]:
    """Return a node for each of `layers`, which run in order. Repeated layers share one node."""
    describe_once = cache(describe_layer)
    nodes: list[LayerNode] = []
    for layer in layers:
        nodes.append(describe_once(layer, nodes[-1].output_size if nodes else input_size))
    return nodes


def describe_layer(layer: Layer, input_size: int) -> LayerNode:
    placeholders, output_size = layer.init(None, input_size)  # type: ignore[arg-type]
    shapes = jax.tree.map(lambda leaf: make_abstract_array(*np.shape(leaf)), placeholders)
    declared, penalised = (
        np.array(jax.tree.leaves(jax.tree.broadcast(mask, shapes)), bool)
        for mask in (layer.fixed_arrays(shapes), layer.penalised_arrays(shapes))
    )
    children = describe_layers(get_sequential_sublayers(layer), input_size)
    node = LayerNode(
        layer, input_size, output_size, shapes, children, declared, declared.copy(), penalised
    )
    if not (layer.spec.is_static or defines_method(layer, "fixed_arrays")):
        node.fixed |= _find_unreachable_arrays(node)
    for child, indices in _locate_sublayers(node):
        node.fixed[indices] = node.declared_fixed[indices] | child.fixed
        node.declared_fixed[indices] |= child.declared_fixed
        if layer.spec.is_static or not defines_method(layer, "penalised_arrays"):
            node.penalised[indices] = child.penalised
    node.penalised &= ~node.fixed
    return node


def _locate_sublayers(node: LayerNode) -> list[tuple[LayerNode, list[int]]]:
    """Return the node of each sublayer, with the indices of its arrays among those of `node`."""
    indices = iter(range(len(node.fixed)))
    located = [(child, list(islice(indices, len(child.fixed)))) for child in node.children]

    container, spec = unwrap_layer(node.layer), node.layer.spec

    def record_calls(params: PyTree, x: Array, key: Array) -> None:
        for child, leaf_indices, inputs, _ in record_sublayer_calls(container, params, x, key):
            located.append((describe_layer(child, inputs.shape[-1]), jax.tree.leaves(leaf_indices)))

    is_opaque = not (located or spec.is_static or node.declared_fixed.all())
    if node.layer.sublayers and is_opaque:
        jax.eval_shape(record_calls, *node.abstract_arguments)
    return located


def _find_unreachable_arrays(node: LayerNode) -> np.ndarray:
    """Return the mask of the arrays for which neither autodiff nor `backward` has a gradient."""

    def compute_both_modes(params: PyTree, x: Array, key: Array) -> list[Array]:
        return [node.compute_outputs(params, x, mode) for mode in (None, key)]

    arguments = node.abstract_arguments
    is_read, _, _ = find_live_arrays(compute_both_modes, *arguments)
    is_reachable = is_read & find_differentiable_arrays(compute_both_modes, *arguments)
    for index in np.flatnonzero(is_read & ~is_reachable):
        is_reachable[index] = _has_surrogate_gradient(node, int(index))
    return ~is_reachable


def _has_surrogate_gradient(node: LayerNode, index: int) -> bool:
    """Return whether the gradient that `backward` returns for array `index` depends on `dy`."""

    def compute_gradient(dy: Array, params: PyTree, x: Array, key: Array) -> Array:
        _, layer_cache = node.layer.forward(params, x, key)
        _, grads = node.layer.backward(params, layer_cache, dy)
        return jax.tree.leaves(grads)[index]

    dy = make_abstract_array(ABSTRACT_ROW_COUNT, node.output_size)
    is_dy_read, *_ = find_live_arrays(compute_gradient, dy, *node.abstract_arguments)
    return bool(is_dy_read.any())


def is_random(node: LayerNode) -> bool:
    """Return whether the layer's outputs in training may depend on the key."""
    _, _, is_key_read = find_live_arrays(node.compute_outputs, *node.abstract_arguments)
    return bool(is_key_read.any())


def has_statistics(node: LayerNode) -> bool:
    """Return whether a training batch may update running statistics of the layer."""

    def update_statistics(params: PyTree, x: Array, key: Array) -> PyTree:
        return node.layer.after_batch(params, node.layer.forward(params, x, key)[1])

    if "after_batch" not in list_state_methods(node.layer):
        return False
    _, is_input_read, _ = find_live_arrays(update_statistics, *node.abstract_arguments)
    return bool(is_input_read.any())


def get_sequential_sublayers(layer: Layer) -> tuple[Layer, ...]:
    """Return the adapted sublayers of a sequential container, and () for any other layer."""
    return tuple(map(adapt_layer, layer.sublayers)) if layer.spec.is_sequential else ()


def get_branch_pass(cache: Cache, dy: Array) -> tuple[ForwardPass, Array]:
    """Return the forward pass of a sequential container's sublayers, and its output gradient."""
    while isinstance(cache, AdapterCache):
        cache = cache.layer_cache
    return cache, dy[:, -cache.activations[-1].shape[1] :]


def is_static_layer(layer: Layer) -> bool:
    """Return whether `layer` runs no custom code, including in its activation and sublayers."""
    spec, sublayers = layer.spec, map(adapt_layer, layer.sublayers)
    has_static_activation = spec.activation is None or spec.activation.is_static
    return spec.is_static and has_static_activation and all(map(is_static_layer, sublayers))


def list_autodiff_parts(layer: Layer) -> list[str]:
    """Return the names of the components of `layer` that have no hand-written derivative."""
    spec = layer.spec
    names = [f"the layer {spec.label}"] if spec.uses_autodiff else []
    if spec.activation and not (spec.activation.derivative or spec.activation.is_static):
        names.append(f"the activation {spec.activation.name}")
    names += [name for child in layer.sublayers for name in list_autodiff_parts(adapt_layer(child))]
    return list(dict.fromkeys(names))
