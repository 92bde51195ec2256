"""ONNX export. docs/formats.md describes the inputs and outputs of the exported graphs."""

import os
from importlib.util import find_spec

import jax
import numpy as np

from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.serialization.forward_pass import serialize_forward_pass
from jaxnn.serialization.saving import Model, is_estimator, validate_network
from jaxnn.storage.atomic import open_atomic


def export(model: Model, path: str | os.PathLike[str]) -> None:
    """Export a model to ONNX, for serving with onnxruntime. This requires the `onnx` extra.

    Args:
        model: A fitted estimator, whose graph has one input per column, or a `(net, params)` pair,
            whose graph maps a float32 `x` with shape (rows, inputs) to the result of `forward`.
        path: The file to write. An existing file is replaced atomically.

    >>> net = jaxnn.mlp([4, 8, 3], norm="layer")
    >>> jaxnn.export((net, jaxnn.init(net, jax.random.key(0))), "network.onnx")
    """
    if not find_spec("onnx"):
        raise ImportError(
            "export requires the onnx package: pip install onnx, or install jaxnn's onnx extra."
        )
    if is_estimator(model):
        from jaxnn.serialization.onnx.estimator import export_estimator

        content = export_estimator(model)
    else:
        content = _build_network_graph(*validate_network(model))
    with open_atomic(path) as file:
        file.write(content)


def _build_network_graph(net: Network, params: Params) -> bytes:
    from jaxnn.serialization.onnx.graph import Graph
    from jaxnn.serialization.onnx.layers import add_layer_nodes

    graph = Graph(["x"])
    graph.add_input("x", np.float32, net.inputs)
    arrays = jax.tree.map(lambda array: np.asarray(array, np.float32), params)
    layers, layer_params = serialize_forward_pass(net, arrays, "export")
    outputs = add_layer_nodes(graph, layers, layer_params, "x")
    graph.add_output("outputs", outputs, np.float32, (net.outputs,))
    return graph.serialize({})
