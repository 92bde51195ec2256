"""Conversion of PyTorch modules to layers and their parameters."""

import copy
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from jaxnn.core import layers
from jaxnn.core.activations import ACTIVATIONS, Activation
from jaxnn.core.losses import Loss, resolve_loss
from jaxnn.core.mlp import get_default_loss
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.runtime.types import PyTree
from jaxnn.serialization.conversion import torch_modules


def convert_model(model: nn.Module, loss: Loss | str | None) -> tuple[Network, Params]:
    """Return the network for `model`, and its parameters as NumPy arrays."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"module must be a torch.nn.Module; got a {type(model).__name__}.")
    if len([*model.parameters()]) < len([*model.named_parameters(remove_duplicate=False)]):
        raise ValueError("from_torch does not support modules that share a parameter.")
    has_float64 = any(tensor.dtype == torch.float64 for tensor in model.state_dict().values())
    dtype = np.dtype(np.float64 if has_float64 else np.float32)
    converted, params = _convert_sequence("module", model, dtype)
    if not (arrays := jax.tree.leaves(params)):
        raise ValueError(
            "module must contain a Linear or a norm, which gives the number of inputs."
        )
    output = converted[-1].spec.activation
    if loss is None:
        loss = get_default_loss(output or "identity")
    elif (link := resolve_loss(loss).link) and output == ACTIVATIONS["identity"]:
        with_link = nn.Sequential(model, torch_modules.ACTIVATIONS[link]())
        converted, params = _convert_sequence("module", with_link, dtype)
    net = Network(len(arrays[0]), converted, loss)
    return net, jax.tree.map(lambda array: array.astype(dtype), params)


def _flatten_modules(path: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the path and the module of each step of nested `Sequential`s that changes its rows."""
    # PyTorch has no public accessor for hooks, and a hook can change the outputs.
    if module._forward_hooks or module._forward_pre_hooks:
        raise _make_unsupported_error(path, module, "it has a forward hook")
    if "forward" in vars(module):
        raise _make_unsupported_error(path, module, "it has a replaced forward method")
    is_row_flatten = type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1)
    if type(module) is nn.Sequential:
        for index, child in enumerate(module):
            yield from _flatten_modules(f"{path}[{index}]", child)
    elif not (type(module) is nn.Identity or is_row_flatten):
        yield path, module


def _convert_sequence(path: str, sequence: nn.Module, dtype: np.dtype) -> tuple[list[Any], Params]:
    """Return the layers and their parameters. A layer absorbs the next activation and dropout."""
    queue: deque[tuple[str, Any]] = deque([*_flatten_modules(path, sequence), ("end", None)])
    converted, params = [], []
    while len(queue) > 1:
        path, module = queue.popleft()
        layer, layer_params = _convert_module(path, module, dtype)
        is_linear = hasattr(layer, "dropout") and layer.activation == ACTIVATIONS["identity"]
        if is_linear and _convert_activation(queue[0][1]):
            layer = copy.replace(layer, activation=_convert_activation(queue.popleft()[1]))
        if hasattr(layer, "dropout") and type(queue[0][1]) is nn.Dropout:
            layer = copy.replace(layer, dropout=queue.popleft()[1].p)
        own_parameters = module.parameters(recurse=not layer.spec.is_sequential)
        if len({parameter.requires_grad for parameter in own_parameters}) > 1:
            reason = "only some parameters are frozen, and jaxnn freezes a layer as a whole"
            raise _make_unsupported_error(path, module, reason)
        is_frozen = {parameter.requires_grad for parameter in module.parameters()} == {False}
        converted.append(layers.Frozen(layer) if is_frozen else layer)
        params.append(layer_params)
    return converted, params


def _convert_activation(module: nn.Module) -> Activation | None:
    """Return the activation that computes the same function as `module`, if there is one."""
    if type(module) is nn.Softmax and module.dim not in (None, 1, -1):
        return None
    for name, build_module in torch_modules.ACTIVATIONS.items():
        reference = build_module()
        if type(module) is type(reference) and all(
            getattr(module, setting, None) == getattr(reference, setting, None)
            for setting in ("approximate", "negative_slope", "alpha", "beta", "threshold")
        ):
            return ACTIVATIONS[name]
    if type(module) is nn.LeakyReLU:
        slope = module.negative_slope
        return Activation(
            f"leaky_relu({slope:g})",
            partial(jax.nn.leaky_relu, negative_slope=slope),
            lambda z: jnp.where(z >= 0, jnp.ones_like(z), slope),
        )
    return None


def _convert_module(path: str, module: Any, dtype: np.dtype) -> tuple[Any, PyTree]:
    """Return the layer for `module` and its parameters."""
    if activation := _convert_activation(module):
        return layers.ActivationLayer(activation), (None, None)
    match type(module):  # A subclass may compute something else, so the types must be equal.
        case nn.Dropout:
            return layers.Dropout(module.p), (None, None)
        case nn.Linear:  # PyTorch stores W as (outputs, inputs).
            dense = layers.Dense(module.out_features, bias=module.bias is not None)
            return dense, jax.tree.map(_to_numpy, (module.weight.T, module.bias))
        case nn.LayerNorm if len(module.normalized_shape) == 1:
            params = _get_affine_params(module, *module.normalized_shape)
            return layers.LayerNorm(epsilon=module.eps), params
        case nn.RMSNorm if len(module.normalized_shape) == 1:
            gain, _ = _get_affine_params(module, *module.normalized_shape)
            epsilon = float(np.finfo(dtype).eps) if module.eps is None else module.eps
            return layers.RMSNorm(epsilon=epsilon), (gain, None)
        case nn.BatchNorm1d | torch_modules.FrozenBatchNorm:
            if not module.track_running_stats or module.momentum is None:
                raise _make_unsupported_error(
                    path, module, "it needs running statistics and a momentum"
                )
            statistics = _to_numpy(module.running_mean), _to_numpy(module.running_var)
            norm = layers.BatchNorm(momentum=module.momentum, epsilon=module.eps)
            return norm, [_get_affine_params(module, module.num_features), statistics]
        case torch_modules.Scale:
            return layers.Scale(), (_to_numpy(module.weight), None)
        case torch_modules.GatedLinearUnit if gating := _convert_activation(module.activation):
            _, pairs = _convert_sequence(path, nn.Sequential(module.gate, module.value), dtype)
            return layers.GatedLinearUnit(
                module.gate.out_features, gating, module.gate.bias is not None
            ), pairs
        case torch_modules.Residual | torch_modules.Concatenate:
            branch, branch_params = _convert_sequence(path, nn.Sequential(*module), dtype)
            return getattr(layers, type(module).__name__)(branch), branch_params
    raise _make_unsupported_error(path, module, "this module or its settings are not supported")


def _get_affine_params(module: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the gain and the shift of a normalization module, with 1 and 0 for missing ones."""
    weight, bias = module.weight, getattr(module, "bias", None)
    return (
        np.ones(size) if weight is None else _to_numpy(weight),
        np.zeros(size) if bias is None else _to_numpy(bias),
    )


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def _make_unsupported_error(path: str, module: nn.Module, reason: str) -> ValueError:
    description = f"{type(module).__name__}({module.extra_repr()})"
    return ValueError(f"from_torch cannot convert {path}, {description}: {reason}.")
