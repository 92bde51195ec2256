"""Runs of equal layers as one `lax.scan`, so that the compile time does not grow with depth."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby, islice
from operator import itemgetter

import jax
import numpy as np
from jax import Array, lax

from jaxnn.core.layers import Layer, LayerSpec
from jaxnn.core.layers.base import Cache, make_abstract_array
from jaxnn.core.layers.custom import LayerWrapper
from jaxnn.core.network import Network, count_parameters
from jaxnn.core.types import Params
from jaxnn.runtime.types import PyTree
from jaxnn.training.models.layout import Layout, map_subtrees

# Fewer layers compile quickly enough, and larger ones run more slowly in a scan.
MIN_STACKED_LAYER_COUNT = 12
MAX_STACKED_LAYER_SIZE = 20_000  # parameters per layer


@dataclass(frozen=True)
class StackedLayer(LayerWrapper):
    """`count` repetitions of a deterministic layer, whose arrays have a leading axis of layers."""

    layer: Layer
    count: int
    spec = LayerSpec(label="Stacked layers", is_static=True)

    def forward(self, params: PyTree, x: Array, key: Array | None) -> tuple[Array, Cache]:
        return lax.scan(lambda x, layer_params: self.layer.forward(layer_params, x, key), x, params)

    def backward(self, params: PyTree, cache: Cache, dy: Array) -> tuple[Array, PyTree]:
        def backpropagate_layer(dy: Array, entry: tuple[PyTree, Cache]) -> tuple[Array, PyTree]:
            return self.layer.backward(*entry, dy)

        return lax.scan(backpropagate_layer, dy, (params, cache), reverse=True)

    def after_batch(self, params: PyTree, cache: Cache) -> PyTree:
        return jax.vmap(self.layer.after_batch)(params, cache)

    def penalised_arrays(self, params: PyTree) -> PyTree:
        return self.layer.penalised_arrays(
            jax.tree.map(lambda a: make_abstract_array(*a.shape[1:]), params)
        )

    def init(self, key: Array, input_size: int) -> tuple[PyTree, int]:
        """Return only shapes, because the values come from `Layout.pack`."""
        params, size = self.layer.init(key, input_size)
        return jax.tree.map(lambda a: make_abstract_array(self.count, *a.shape), params), size


def create_stacked_layout(net: Network, params: Params) -> Layout | None:
    """Return a layout if stacking is beneficial and changes training only by rounding."""
    layers: list[Layer] = []
    counts = []  # for each of `layers`, the number of original layers
    hidden_layers = zip(net.nodes[:-1], map(jax.tree.structure, params[:-1]), strict=True)
    for (node, _), run in groupby(hidden_layers):
        count, size = len(list(run)), count_parameters(node.shapes)
        is_stacked = count >= MIN_STACKED_LAYER_COUNT and 0 < size <= MAX_STACKED_LAYER_SIZE
        layers += [StackedLayer(node.layer, count)] if is_stacked else [node.layer] * count
        counts += [count] if is_stacked else [1] * count
    # A dropout mask depends on the index of its layer, which stacking changes.
    if max(counts, default=1) == 1 or not net.is_static or net.is_random:
        return None
    first_entries = [params[index] for index in accumulate(counts, initial=0)]
    counts.append(1)  # the output layer is never stacked
    structure, stacked_structure = jax.tree.structure(params), jax.tree.structure(first_entries)
    return Layout(
        pack=partial(map_subtrees, partial(_stack_params, counts), structure),
        unpack=partial(map_subtrees, partial(_unstack_params, counts), stacked_structure),
        net=replace(net, layers=(*layers, net.layers[-1])),
    )


def _stack_params(counts: list[int], params: Params) -> Params:
    entries = iter(params)
    return [
        jax.tree.map(lambda *arrays: np.stack(arrays), *islice(entries, count))
        if count > 1
        else next(entries)
        for count in counts
    ]


def _unstack_params(counts: list[int], params: Params) -> Params:
    return [
        jax.tree.map(itemgetter(index), entry) if count > 1 else entry
        for entry, count in zip(jax.device_get(params), counts, strict=True)
        for index in range(count)
    ]
