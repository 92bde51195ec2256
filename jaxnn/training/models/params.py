"""The forms that the `net` and `params` arguments can take."""

import copy
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import GetAttrKey, KeyPath

from jaxnn.core.network import Network, iterate_layers
from jaxnn.core.validation import validate_params
from jaxnn.runtime.pytrees import is_float_array, replace_float_arrays, select_float_arrays
from jaxnn.runtime.types import PyTree
from jaxnn.training.config import Networks
from jaxnn.training.runs import Run


def get_networks(net: Networks) -> Mapping[str | None, Network]:
    """Return the networks by their keys in `params`. A single network has the key None."""
    if isinstance(net, Network):
        return {None: net}
    if not isinstance(net, Mapping | None) or not all(
        isinstance(network, Network) for network in (net or {}).values()
    ):
        raise ValueError(
            "net must be a Network, a dict of Networks, or None for any other model; "
            f"got {type(net).__name__}. Pass an Equinox or Flax model as params, with net=None."
        )
    return dict((net or {}).items())


def get_network_params(params: PyTree, name: str | None) -> PyTree:
    return params if name is None else params[name]


def get_compute_dtype(params: PyTree) -> np.dtype:
    """Return float64 if any parameter is float64, and otherwise float32."""
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(params) if is_float_array(leaf)]
    return np.dtype(np.float64 if np.float64 in dtypes else np.float32)


def prepare_params(net: Networks, params: PyTree) -> PyTree:
    """Validate `params`, and return it with its floating-point values as NumPy arrays."""
    networks = get_networks(net)
    if isinstance(net, Mapping) and not (isinstance(params, Mapping) and set(net) <= set(params)):
        actual = list(params) if isinstance(params, Mapping) else type(params).__name__
        raise ValueError(f"params must be a dict with the keys of net, {list(net)}; got {actual}.")
    dtypes = {
        validate_params(networks[name], get_network_params(params, name)) for name in networks
    }
    if len(dtypes) > 1:
        raise ValueError("The params of all networks must have one dtype; got float32 and float64.")
    dtype = dtypes.pop() if networks else get_compute_dtype(params)

    def convert_leaf(path: KeyPath, leaf: PyTree) -> PyTree:
        # A Python float that is an attribute, such as an Equinox dropout rate, is a setting.
        if type(leaf) is float and not (path and isinstance(path[-1], GetAttrKey)):
            leaf = np.array(leaf, dtype)
        if not is_float_array(leaf):  # a NumPy array could not be indexed with a traced value
            return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf
        array = np.asarray(leaf, dtype if networks else None)
        if not np.isfinite(array).all():
            raise ValueError(f"params{jax.tree_util.keystr(path)} must be finite; got NaN or inf.")
        return array

    params = jax.tree.map_with_path(convert_leaf, list(params) if None in networks else params)
    if not any(map(is_float_array, jax.tree.leaves(params))):
        raise ValueError("params must contain a floating-point array to train; got none.")
    return params


def put_params_on_device(run: Run) -> Run:
    """Return `run` with JAX arrays as `params`, unless JAX would round them to float32."""
    dtype = get_compute_dtype(run.params)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        return run
    arrays = jax.device_put(select_float_arrays(run.params))
    return copy.replace(run, params=replace_float_arrays(run.params, arrays))


def describe_architecture(net: Networks, params: PyTree) -> dict[str, object]:
    """Return the properties that can distinguish the models of a sweep, for tables and legends."""
    if not isinstance(net, Network):
        return {"parameters": optax.tree.size(select_float_arrays(params))}
    sizes = [  # as in `mlp`, a layer without a matrix or a new width adds no size
        node.output_size
        for node in net.nodes
        if node.output_size != node.input_size
        or any(leaf.ndim > 1 for leaf in jax.tree.leaves(node.shapes))
    ]
    layers = [node.layer for _, node in iterate_layers(net)]
    activations = [layer.spec.activation.name for layer in layers[:-1] if layer.spec.activation]
    nonlinearities = dict.fromkeys(name for name in activations if name != "identity")
    return {
        "sizes": "-".join(map(str, [net.inputs, *sizes])),
        "parameters": net.size,
        "layers": "+".join(dict.fromkeys(layer.spec.label.split()[0] for layer in layers)),
        "activation": "+".join(nonlinearities) or "identity",
        "dropout": max(getattr(layer, "dropout", 0) for layer in layers),
        "loss": net.loss.label(),
        "l1": net.l1,
        "l2": net.l2,
    }
