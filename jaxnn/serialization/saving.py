"""Saving and loading of estimators and networks. docs/formats.md specifies the file format."""

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, TypeGuard, cast

import jax

from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.core.validation import validate_params
from jaxnn.runtime.precision import run_in_dtype
from jaxnn.serialization.migration import migrate_model
from jaxnn.storage import archive
from jaxnn.storage.networks import (
    CustomComponent,
    CustomComponentError,
    deserialize_network,
    flatten_pytree,
    serialize_network,
    unflatten_pytree,
)

if TYPE_CHECKING:
    from jaxnn.tabular.estimators import MLPClassifier, MLPRegressor

type Estimator = MLPClassifier | MLPRegressor
type Model = Estimator | tuple[Network, Params]


def validate_network(model: object) -> tuple[Network, Params]:
    """Return `model`, which is not an estimator, if it is a valid `(net, params)` pair."""
    match model:
        case [Network() as net, entries]:
            params = cast(Params, entries)
            validate_params(net, params)
            return net, params
    raise ValueError(
        "model must be a fitted jaxnn estimator or a (net, params) pair; "
        f"got a {type(model).__name__}."
    )


def is_estimator(model: object) -> TypeGuard[Estimator]:
    """Return whether `model` is a jaxnn estimator, without the slow import of scikit-learn."""
    return hasattr(type(model), "schema_")


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model to one safetensors file, which contains no code.

    Args:
        model: A fitted estimator, or a `(net, params)` pair.
        path: The file to write. An existing file is replaced atomically.

    >>> net = jaxnn.mlp([4, 8, 3])
    >>> jaxnn.save((net, jaxnn.init(net, jax.random.key(0))), "network.safetensors")
    """
    if is_estimator(model):
        from jaxnn.serialization.ensembles import serialize_estimator

        metadata, arrays = serialize_estimator(model)
    else:
        net, params = validate_network(model)
        metadata, arrays = {"network": serialize_network(net)}, flatten_pytree("params", params)
    archive.write_archive(path, "model", metadata, arrays)


def load(path: str | os.PathLike[str], custom: Sequence[CustomComponent] = ()) -> Model:
    """Read a model file that `save` wrote, in this release or an earlier one.

    Args:
        path: The file to read.
        custom: The model's custom activations, losses and layers. Those that share a name must be
            in the order of the network's layers. A layer or activation that differs from the saved
            one is rejected.

    Returns:
        The estimator, or the `(net, params)` pair.

    >>> net = jaxnn.mlp([4, 8, 3])
    >>> jaxnn.save((net, jaxnn.init(net, jax.random.key(0))), "network.safetensors")
    >>> jaxnn.load("network.safetensors")[0] == net
    True
    """
    if not isinstance(custom, Collection):
        raise ValueError(f"custom must be a list of components; got {custom!r}.")
    stored = archive.read_archive(path, "model")
    try:
        metadata, arrays = migrate_model(stored)
        net = deserialize_network(metadata["network"], custom)
        if "estimator" in metadata:
            from jaxnn.serialization.ensembles import deserialize_estimator  # imports scikit-learn

            return deserialize_estimator(metadata, arrays, net, custom)
        params = unflatten_pytree("params", net.shapes, arrays)
        return net, run_in_dtype(validate_params(net, params), lambda: jax.device_put(params))
    except CustomComponentError as error:
        raise ValueError(
            f"{path} requires {error}. Pass the saved component as load(path, custom=[...])."
        ) from None
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not describe a valid model: {error!r}.") from None
