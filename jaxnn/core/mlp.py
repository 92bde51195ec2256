"""Construction of a multilayer perceptron from a list of layer sizes."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxnn.core.activations import ActivationLike, resolve_activation
from jaxnn.core.layers import BatchNorm, Dense, Layer, LayerNorm, RMSNorm
from jaxnn.core.layers.initializers import Initializer, get_default_initializer
from jaxnn.core.losses import LOSSES, Loss, resolve_loss
from jaxnn.core.network import Network
from jaxnn.core.types import validate_integer

NORMS = {"layer": LayerNorm, "rms": RMSNorm, "batch": BatchNorm}


def mlp(
    sizes: Sequence[int],
    activation: ActivationLike | Sequence[ActivationLike] = "relu",
    output: ActivationLike | None = None,
    loss: Loss | str | None = None,
    bias: bool = True,
    dropout: float | Sequence[float] = 0.0,
    l1: float = 0.0,
    l2: float = 0.0,
    initializer: Initializer | Sequence[Initializer | None] | None = None,
    norm: Literal["layer", "rms", "batch"] | None = None,
) -> Network:
    """Return a network of dense layers.

    If only one of `output` and `loss` is given, the other is chosen to match it. If neither is
    given, the network is a classifier with a sigmoid for one output or a softmax for several.

    Args:
        sizes: The layer sizes, from the inputs to the outputs.
        activation: One activation for all hidden layers, or one per hidden layer.
        output: The activation of the last layer.
        loss: A name, a loss from `jaxnn.losses`, or a custom `Loss`.
        bias: Whether the layers have a bias. A layer that precedes batch normalization has none.
        dropout: The dropout rate for all hidden layers, or one per hidden layer.
        l1: As in `Network`.
        l2: As in `Network`.
        initializer: As in `Dense`: one for all dense layers, or one per layer including the last.
        norm: The normalization between each hidden layer's matrix product and its activation.

    Returns:
        The `Network`.

    >>> jaxnn.mlp([4, 6, 3], activation="tanh")
    layer  kind           shapes       parameters
    0      Dense tanh     (4, 6) (6,)          30
    1      Dense softmax  (6, 3) (3,)          21
    loss   cross_entropy                       51
    """
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise ValueError(f"sizes must contain at least the input and output sizes; got {sizes!r}.")
    if norm not in (None, *NORMS):
        raise ValueError(f"norm must be 'layer', 'rms', 'batch' or None; got {norm!r}.")
    input_size, *hidden_sizes, output_size = (
        validate_integer(size, f"sizes[{index}]") for index, size in enumerate(sizes)
    )
    hidden_count = len(hidden_sizes)
    if not isinstance(activation, list | tuple):  # validated even if there are no hidden layers
        resolve_activation(activation)
    activations = _broadcast_argument(activation, "activation", hidden_count, "hidden layers")
    rates = _broadcast_argument(dropout, "dropout", hidden_count, "hidden layers")
    initializers = _broadcast_argument(initializer, "initializer", hidden_count + 1, "layers")

    layers: list[Layer] = []
    for index, size in enumerate(hidden_sizes):
        if norm is None:
            layers.append(Dense(size, activations[index], bias, rates[index], initializers[index]))
        else:
            initializer = initializers[index] or get_default_initializer(activations[index])
            layers.append(Dense(size, bias=bias and norm != "batch", initializer=initializer))
            layers.append(NORMS[norm](activations[index], rates[index]))
    if output is None:
        classifier_output = "sigmoid" if output_size == 1 else "softmax"
        output = classifier_output if loss is None else resolve_loss(loss).link or "identity"
    layers.append(Dense(output_size, output, bias, initializer=initializers[-1]))
    return Network(input_size, layers, get_default_loss(output) if loss is None else loss, l1, l2)


def get_default_loss(output: ActivationLike) -> str:
    """Return the cross-entropy whose link is the activation `output`, or else the squared error."""
    output_name = resolve_activation(output).name
    return next((name for name in LOSSES if LOSSES[name].link == output_name), "squared_error")


def _broadcast_argument(value: object, name: str, count: int, layer_kind: str) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(
            f"{name} must be one value, or one for each of the {count} {layer_kind}; "
            f"got {len(values)}."
        )
    return values
