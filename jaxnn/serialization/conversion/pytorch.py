"""Conversion from and to PyTorch, which is imported only when one of these functions is called."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax

from jaxnn.core.losses import Loss
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.core.validation import validate_params
from jaxnn.runtime.precision import run_in_dtype
from jaxnn.serialization.forward_pass import serialize_forward_pass

if TYPE_CHECKING:
    import torch


def from_torch(
    module: torch.nn.Module, *, loss: Loss | str | None = None
) -> tuple[Network, Params]:
    """Convert a `torch.nn.Sequential` to a network with the same outputs in evaluation mode.

    The supported modules are `Linear`, `LayerNorm`, `RMSNorm`, `BatchNorm1d`, `Dropout`,
    `Identity`, `Flatten`, the activations that jaxnn has, nested `Sequential`s, and the modules
    that `to_torch` creates for any layer but an embedding. Any other module raises a ValueError
    that names it. A module whose parameters do not require gradients becomes `Frozen`. A norm
    without a gain or a shift gets trainable ones with the values 1 and 0.

    Args:
        module: The model. Its parameters are copied.
        loss: The loss of the network. The default is a cross-entropy after a final softmax or
            sigmoid, and otherwise "squared_error". If a cross-entropy is given for a model that
            returns logits, `forward` returns probabilities unless it is passed `logits=True`.

    Returns:
        `(net, params)`, in float64 if the model is, and otherwise in float32.

    >>> from torch import nn
    >>> net, params = jaxnn.from_torch(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)))
    >>> net == jaxnn.mlp([4, 8, 1], loss="squared_error")
    True
    """
    from jaxnn.serialization.conversion import torch_import

    net, params = torch_import.convert_model(module, loss)
    return net, run_in_dtype(validate_params(net, params), lambda: jax.device_put(params))


def to_torch(net: Network, params: Params) -> torch.nn.Sequential:
    """Convert a network of built-in layers to a PyTorch model with the outputs of `forward`.

    Args:
        net: The network. A custom layer or activation raises a ValueError that names it.
        params: Its parameters, which are copied with their dtype.

    Returns:
        A `torch.nn.Sequential` on the CPU, in evaluation mode. The parameters of a `Frozen` layer
        do not require gradients.

    >>> net = jaxnn.mlp([4, 8, 3], "tanh")
    >>> model = jaxnn.to_torch(net, jaxnn.init(net, jax.random.key(0)))
    >>> [type(module).__name__ for module in model]
    ['Linear', 'Tanh', 'Linear', 'Softmax']
    """
    from jaxnn.serialization.conversion.torch_export import convert_layers

    validate_params(net, params)
    layers, layer_params = serialize_forward_pass(net, params, "to_torch")
    return convert_layers(layers, layer_params).eval()
