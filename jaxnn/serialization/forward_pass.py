"""The steps of `forward` as data, which the PyTorch and ONNX exporters translate."""

import jax
from jax.tree_util import DictKey

from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.storage.networks import CUSTOM_KEY, JsonObject, serialize_network


def serialize_forward_pass(
    net: Network, params: Params, function_name: str
) -> tuple[list[JsonObject], Params]:
    """Return the serialized layers and their parameters, ending with the output activation.

    A custom layer or activation raises a ValueError that refers to `function_name`.
    """
    layers = serialize_network(net, include_probes=False)["layers"]
    for path, name in jax.tree.leaves_with_path(layers):
        if path[-1] == DictKey(CUSTOM_KEY):
            kind = "activation" if path[-2] == DictKey("activation") else "layer"
            raise ValueError(
                f"{function_name} supports only built-in {kind}s; got the custom {kind} {name!r}."
            )
    if net.loss.link and not net.parts[-1].spec.activation:  # The last layer returns the logits.
        return [*layers, {"kind": "activation", "activation": net.loss.link}], [*params, None]
    return layers, params
