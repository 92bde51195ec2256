"""Serialization of a network as JSON, and of pytrees as named arrays."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import jax
import numpy as np

from jaxnn.core import prng
from jaxnn.core.activations import Activation, resolve_activation
from jaxnn.core.layers import LAYERS, LayerLike, adapt_layer
from jaxnn.core.layers.normalization import DEFAULT_EPSILON
from jaxnn.core.layers.structure import is_static_layer
from jaxnn.core.losses import LOSSES, PARAMETERIZED_LOSSES, Loss
from jaxnn.core.network import Network, format_layer_path, iterate_layers
from jaxnn.runtime.jaxpr import is_prng_key
from jaxnn.runtime.signatures import get_signature
from jaxnn.runtime.types import PyTree
from jaxnn.storage.probes import compute_probe, matches_probe

type JsonObject = dict[str, Any]
type CustomComponent = Activation | Loss | LayerLike | type | Callable[..., object]

CUSTOM_KEY = "own"  # the stored key that contains the name of a custom component
# The stored keys of each kind of layer and loss. Each is a parameter of its public constructor.
STORED_KEYS = {
    "dense": ("outputs", "activation", "bias", "dropout", "initializer"),
    "gated_linear_unit": ("outputs", "activation", "bias", "initializer"),
    "scale": (),
    "dropout": ("rate",),
    "activation": ("activation", "dropout"),
    "layer_norm": ("activation", "dropout", "epsilon"),
    "rms_norm": ("activation", "dropout", "epsilon"),
    "batch_norm": ("activation", "dropout", "momentum", "epsilon"),
    "embedding": ("count", "width"),
    "residual": ("layers",),
    "concatenate": ("layers",),
    "frozen": ("layer",),
    "quantile": ("q",),
    "huber": ("delta",),
    "poisson": (),
    "gaussian": (),
    "cross_entropy": ("smoothing",),
}
_TYPES: dict[str, type] = {**LAYERS, **PARAMETERIZED_LOSSES}


class CustomComponentError(LookupError):
    """`custom` does not contain a component that the stored network requires."""


def serialize_network(net: Network, include_probes: bool = True) -> JsonObject:
    """Return `net` as JSON. A custom component is stored as its name and, optionally, a probe."""
    stored = {
        key: _encode(key, getattr(net, key)) for key in ("inputs", "layers", "loss", "l1", "l2")
    }
    if include_probes:
        stored["probes"] = {
            format_layer_path(path): compute_probe(node)
            for path, node in iterate_layers(net)
            if not (node.layer.spec.is_static if node.children else is_static_layer(node.layer))
        }
    return json.loads(json.dumps(stored))  # converts tuples to lists, as reading a file does


def _encode(key: str, value: Any) -> object:
    """Return the stored form of the constructor argument `key`."""
    kind = next((kind for kind, cls in _TYPES.items() if type(value) is cls), None)
    match key:
        case "layers":
            return [_encode("layer", layer) for layer in value]
        case "activation":
            return value.name if value.is_static else {CUSTOM_KEY: value.name}
        case "loss" if LOSSES.get(value.name) == value:
            return value.name
        case "layer" | "loss" if kind:
            return {"kind": kind} | {
                name: _encode(name, getattr(value, name))
                for name in STORED_KEYS[kind]
                if name != "epsilon" or value.epsilon != DEFAULT_EPSILON  # as in versions 1 and 2
            }
        case "loss":
            return {CUSTOM_KEY: value.name}
        case "layer":
            settings = adapt_layer(value).saved_settings()
            stored = {CUSTOM_KEY: type(value).__name__}
            return stored if settings is None else stored | {"settings": settings}
    return None if callable(value) else value  # An initializer function is not needed again.


def deserialize_network(stored: JsonObject, custom: Sequence[CustomComponent] = ()) -> Network:
    """Return the network that `serialize_network` stored, with custom components from `custom`.

    Components with the same name are taken in order. The last one is reused, unless it is a layer
    in a file that has no probes to verify it.
    """
    classes = {item.__name__: item for item in custom if isinstance(item, type)}
    instances = [item for item in custom if not isinstance(item, type)]

    def decode(key: str, value: Any) -> Any:
        match value:
            case list() if key == "layers":
                return [decode("layer", layer) for layer in value]
            case {"kind": kind}:
                names = value.keys() & STORED_KEYS[kind]
                return _TYPES[kind](**{name: decode(name, value[name]) for name in names})
            case dict():
                return take_custom(key, value[CUSTOM_KEY], value.get("settings"))
        return value

    def take_custom(role: str, name: str, settings: JsonObject | None) -> object:
        matches = [item for item in instances if identify_component(item) == (role, name)]
        cls = classes.get(name) if role == "layer" else None
        can_construct = cls and (settings is not None or not get_signature(cls).parameters)
        if matches:
            if matches[1:] or can_construct or (role == "layer" and "probes" not in stored):
                instances.remove(matches[0])
            return matches[0]
        if cls is None or not can_construct:
            raise CustomComponentError(f"the custom {role} {name!r}")
        return cls(**{k: tuple(v) if type(v) is list else v for k, v in (settings or {}).items()})

    net = Network(*(decode(key, stored[key]) for key in ("inputs", "layers", "loss", "l1", "l2")))
    for path, node in iterate_layers(net):
        probe = stored.get("probes", {}).get(format_layer_path(path))
        if probe and not matches_probe(node, probe):
            raise CustomComponentError(
                f"the custom component of layer {format_layer_path(path)} "
                f"({node.layer.spec.label}), but the one in `custom` has other settings or "
                "computes other values"
            )
    return net


def identify_component(component: object) -> tuple[str, str]:
    """Return the role of a custom component, and its stored name."""
    if hasattr(component, "init"):
        return "layer", type(component).__name__
    if isinstance(component, Loss):
        return "loss", component.name
    return "activation", resolve_activation(component).name


def flatten_pytree(prefix: str, tree: PyTree) -> dict[str, np.ndarray]:
    """Return the leaves of `tree` as NumPy arrays named `prefix.0`, `prefix.1` and so on."""
    return {
        f"{prefix}.{index}": np.asarray(jax.random.key_data(leaf) if is_prng_key(leaf) else leaf)
        for index, leaf in enumerate(jax.tree.leaves(tree))
    }


def unflatten_pytree(prefix: str, like: PyTree, arrays: Mapping[str, np.ndarray]) -> PyTree:
    """Return the pytree that `flatten_pytree` stored, with the structure of `like`."""
    indices = count()

    def load_leaf(leaf: PyTree) -> PyTree:
        array: PyTree = arrays[f"{prefix}.{next(indices)}"]
        return prng.wrap_key_data_like(leaf, array) if is_prng_key(leaf) else array

    return jax.tree.map(load_leaf, like)
