"""Probes: stored values that distinguish a custom layer from another one with the same name.

A model file cannot contain code. It stores the layer's scalar attributes and its outputs for fixed
inputs instead. Unlike a jaxpr, these do not change between JAX versions.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxnn.core.layers import Frozen, LayerNode
from jaxnn.core.layers.base import make_abstract_array
from jaxnn.core.layers.custom import unwrap_layer
from jaxnn.core.transformations.liveness import try_trace
from jaxnn.runtime.types import Shape

ROW_COUNT = 960  # has many divisors, for layers that split the batch into groups
# The scales cover both the linear and the saturated range of a function.
ROW_SCALES = 2.0 ** np.arange(-10, 6)


def compute_probe(node: LayerNode) -> dict[str, Any]:
    layer = node.layer
    while isinstance(layer, Frozen):
        layer = layer.layer  # type: ignore[assignment]
    attributes = {
        name: value
        for name, value in getattr(unwrap_layer(layer), "__dict__", {}).items()
        if isinstance(value, int | float | str) and not name.startswith("_")
        if value == value  # NaN would never match
    }
    return {"attributes": attributes, "outputs": _compute_output_sums(node)}


def matches_probe(node: LayerNode, expected: dict[str, Any]) -> bool:
    actual = compute_probe(node)
    shared_names = actual["attributes"].keys() & expected["attributes"].keys()
    return (
        all(actual["attributes"][name] == expected["attributes"][name] for name in shared_names)
        and len(actual["outputs"]) == len(expected["outputs"])
        and np.allclose(actual["outputs"], expected["outputs"], rtol=1e-4, atol=1e-9)
    )


def _compute_output_sums(node: LayerNode) -> list[list[float]]:
    """Return weighted sums of each row's positive and negative outputs, or -1 if not finite."""
    compute_outputs = partial(node.compute_outputs, key=None)
    abstract_x = make_abstract_array(ROW_COUNT, node.input_size)
    if try_trace(compute_outputs, node.shapes, abstract_x) is None:
        return []
    random_state = np.random.RandomState(0)  # NumPy guarantees that this stream never changes.

    def sample_array(shape: Shape) -> np.ndarray:
        """Return multiples of 1/64 in (0, 1], whose products and sums are exact."""
        return random_state.randint(1, 65, shape, np.int32) / 64

    x = sample_array((ROW_COUNT, node.input_size)) - 0.5
    x[: len(ROW_SCALES)] *= ROW_SCALES[:, None]
    x[0], x[1] = 0, 1  # A layer that takes indices accepts these rows too.
    params = jax.tree.map(lambda leaf: sample_array(leaf.shape), node.shapes)
    with jax.enable_x64(True):
        outputs = jax.jit(compute_outputs)(params, x)
    y = np.asarray(outputs, float)[: len(ROW_SCALES)]
    sums = np.maximum([y, -y], 0) @ sample_array(y.shape[1:])
    return np.nan_to_num(sums, nan=-1, posinf=-1).tolist()
