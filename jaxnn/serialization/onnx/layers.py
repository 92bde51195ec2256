"""The built-in layers and activations as ONNX operators, in inference mode."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxnn.core.layers.normalization import DEFAULT_EPSILON
from jaxnn.core.types import Params
from jaxnn.runtime.types import PyTree
from jaxnn.serialization.onnx.graph import Graph
from jaxnn.storage.networks import JsonObject


def add_layer_nodes(graph: Graph, layers: Sequence[JsonObject], params: Params, x: str) -> str:
    """Add the nodes of serialized `layers` to `graph`, and return the name of their output.

    The arrays of dense layers may have a leading axis of ensemble members.
    """
    for layer, layer_params in zip(layers, params, strict=True):
        x = _add_layer(graph, layer, layer_params, x)
        if layer["kind"] != "gated_linear_unit":
            x = ACTIVATIONS[layer.get("activation", "identity")](graph, x)
    return x


def _add_layer(graph: Graph, layer: JsonObject, params: PyTree, x: str) -> str:
    """Add the nodes of `layer`, without its final activation."""
    epsilon = layer.get("epsilon", DEFAULT_EPSILON)
    match layer["kind"]:
        case "activation" | "dropout":
            return x
        case "dense":
            z = graph("MatMul", x, params[0])
            return z if params[1] is None else graph("Add", z, params[1][..., None, :])
        case "gated_linear_unit":
            gate, value = (_add_layer(graph, {"kind": "dense"}, pair, x) for pair in params)
            return graph("Mul", ACTIVATIONS[layer["activation"]](graph, gate), value)
        case "scale":
            return graph("Mul", x, params[0][..., None, :])
        case "layer_norm":
            return graph("LayerNormalization", x, *params, axis=-1, epsilon=epsilon)
        case "rms_norm":
            mean_square = graph("ReduceMean", graph("Mul", x, x), np.array([-1], np.int64))
            root = graph("Sqrt", graph("Add", mean_square, epsilon))
            return graph("Mul", graph("Div", x, root), params[0])
        case "batch_norm":
            (gain, shift), (mean, variance) = params
            return graph("BatchNormalization", x, gain, shift, mean, variance, epsilon=epsilon)
        case "embedding":
            # Gather accepts negative indices, so an invalid index is moved out of bounds.
            is_valid = graph("Equal", x, graph("Abs", graph("Floor", x)))
            index = graph.cast(graph("Where", is_valid, x, float(layer["count"])), np.int64)
            return graph("Flatten", graph("Gather", params[0], index))
        case "residual":
            return graph("Add", x, add_layer_nodes(graph, layer["layers"], params, x))
        case "concatenate":
            return graph("Concat", x, add_layer_nodes(graph, layer["layers"], params, x), axis=-1)
        case "frozen":
            return add_layer_nodes(graph, [layer["layer"]], [params], x)
    raise ValueError(f"export does not support the layer kind {layer['kind']!r}.")


ACTIVATIONS: dict[str, Callable[[Graph, str], str]] = {
    "identity": lambda graph, z: z,
    "sigmoid": lambda graph, z: graph("Sigmoid", z),
    "tanh": lambda graph, z: graph("Tanh", z),
    "relu": lambda graph, z: graph("Relu", z),
    "leaky_relu": lambda graph, z: graph("LeakyRelu", z, alpha=0.01),
    "elu": lambda graph, z: graph("Elu", z),
    "selu": lambda graph, z: graph("Selu", z),
    "gelu": lambda graph, z: graph("Gelu", z, approximate="tanh"),
    "gelu_exact": lambda graph, z: graph("Gelu", z),
    "silu": lambda graph, z: graph("Mul", z, graph("Sigmoid", z)),
    "softplus": lambda graph, z: graph("Softplus", z),
    "mish": lambda graph, z: graph("Mul", z, graph("Tanh", graph("Softplus", z))),
    "softmax": lambda graph, z: graph("Softmax", z, axis=-1),
}
