"""Conversion of serialized layers and their parameters to PyTorch modules."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from jaxnn.core.layers.normalization import DEFAULT_EPSILON
from jaxnn.core.types import Params
from jaxnn.runtime.types import PyTree
from jaxnn.serialization.conversion import torch_modules
from jaxnn.storage.networks import JsonObject


def convert_layers(
    layers: Sequence[JsonObject], params: Params, is_frozen: bool = False
) -> nn.Sequential:
    model = nn.Sequential()
    for layer, layer_params in zip(layers, params, strict=True):
        model.extend(_convert_layer(layer, layer_params, is_frozen))
        is_gated = layer["kind"] == "gated_linear_unit"  # Its activation is inside the gate.
        if layer.get("activation", "identity") != "identity" and not is_gated:
            model.append(torch_modules.ACTIVATIONS[layer["activation"]]())
        if layer.get("dropout"):
            model.append(nn.Dropout(layer["dropout"]))
    return model.requires_grad_(False) if is_frozen else model


def _convert_layer(layer: JsonObject, params: PyTree, is_frozen: bool) -> list[nn.Module]:
    """Return the modules for `layer`, without its final activation and dropout."""
    # The meta device allocates nothing and leaves PyTorch's random number generator untouched.
    norm_options: PyTree = {"eps": layer.get("epsilon", DEFAULT_EPSILON), "device": "meta"}
    match layer["kind"], params:
        case "dense", (W, b):  # PyTorch stores W as (outputs, inputs).
            linear = nn.Linear(len(W), W.shape[1], bias=b is not None, device="meta")
            return [_load_arrays(linear, weight=np.asarray(W).T, bias=b)]
        case "gated_linear_unit", _:
            gate, value = convert_layers([{"kind": "dense"}] * 2, params)
            activation = torch_modules.ACTIVATIONS[layer["activation"]]()
            return [
                torch_modules.GatedLinearUnit(
                    {"gate": gate, "value": value, "activation": activation}
                )
            ]
        case "scale", (gain, _):
            return [torch_modules.Scale(_to_tensor(gain))]
        case "dropout", _:
            return [nn.Dropout(layer["rate"])]
        case "activation", _:
            return []
        case "layer_norm", (gain, shift):
            return [_load_arrays(nn.LayerNorm(len(gain), **norm_options), weight=gain, bias=shift)]
        case "rms_norm", (gain, _):
            return [_load_arrays(nn.RMSNorm(len(gain), **norm_options), weight=gain)]
        case "batch_norm", ((gain, shift), (mean, variance)):
            has_updates = layer["momentum"] and not is_frozen
            norm_type = nn.BatchNorm1d if has_updates else torch_modules.FrozenBatchNorm
            norm = norm_type(len(gain), momentum=layer["momentum"], **norm_options)
            statistics = {"running_mean": mean, "running_var": variance, "num_batches_tracked": 0}
            return [_load_arrays(norm, weight=gain, bias=shift, **statistics)]
        case "embedding", (table, _):
            return [torch_modules.FlatEmbedding.from_pretrained(_to_tensor(table), freeze=False)]
        case "residual", _:
            return [torch_modules.Residual(*convert_layers(layer["layers"], params, is_frozen))]
        case "concatenate", _:
            return [torch_modules.Concatenate(*convert_layers(layer["layers"], params, is_frozen))]
        case "frozen", _:
            return list(convert_layers([layer["layer"]], [params], is_frozen=True))
    raise ValueError(f"to_torch does not support the layer kind {layer['kind']!r}.")


def _load_arrays(module: nn.Module, **arrays: PyTree) -> nn.Module:
    """Return `module` with copies of `arrays` as its parameters and buffers."""
    tensors = {name: _to_tensor(array) for name, array in arrays.items() if array is not None}
    module.load_state_dict(tensors, assign=True)
    return module


def _to_tensor(array: PyTree) -> torch.Tensor:
    return torch.from_numpy(np.array(array, order="C"))
