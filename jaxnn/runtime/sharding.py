"""Placement of arrays on meshes of devices, within one process or across several."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import jax
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxnn.runtime.jaxpr import is_prng_key
from jaxnn.runtime.padding import ceil_divide, pad_rows
from jaxnn.runtime.types import PyTree

MESH_AXIS = "all"


def call_with_auto_sharding(
    function: Callable[..., PyTree], arguments: tuple[PyTree, ...]
) -> PyTree:
    """Return `function(*arguments)`, replicated if any argument is sharded over explicit axes.

    With explicit axes, JAX requires an output sharding for every reduction over rows. Switching to
    automatic axes leaves that to XLA, so that the layers need no sharding annotations.
    """
    sharded = next(filter(_is_explicitly_sharded, jax.tree.leaves(arguments)), None)
    if sharded is None:
        return function(*arguments)
    replicated = NamedSharding(jax.typeof(sharded).sharding.mesh, PartitionSpec())
    auto_sharded_function = jax.sharding.auto_axes(function, out_sharding=replicated)
    if isinstance(sharded, Tracer) or not jax.sharding.get_abstract_mesh().empty:
        return auto_sharded_function(*arguments)
    with jax.set_mesh(sharded.sharding.mesh):
        return auto_sharded_function(*arguments)


def _is_explicitly_sharded(leaf: Array) -> bool:
    # `jax.typeof` is slow, so it is skipped for a concrete array that is not on a mesh.
    if isinstance(leaf, Tracer) or isinstance(getattr(leaf, "sharding", None), NamedSharding):
        return any(jax.typeof(leaf).sharding.spec)
    return False


def clear_context_mesh() -> AbstractContextManager[object]:
    """Return a context in which an enclosing `jax.set_mesh` has no effect."""
    return nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)


def fetch_if_on_mesh(array: PyTree) -> PyTree:
    """Return a NumPy copy of an array that is on a mesh, and any other value unchanged."""
    is_on_mesh = isinstance(getattr(array, "sharding", None), NamedSharding)
    return np.asarray(array) if is_on_mesh else array


def flatten_mesh(mesh: Mesh | None) -> Mesh | None:
    """Return a mesh of the same devices on one automatic axis, ordered by process."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh; got {type(mesh).__name__}.")
    devices = sorted(mesh.devices.flat, key=lambda device: device.process_index)
    return Mesh(np.array(devices), (MESH_AXIS,), axis_types=(AxisType.Auto,))


def is_multi_process(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def replicate_tree(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Put `tree` on every device of `mesh`, or on the default device if `mesh` is None."""
    replicated = None if mesh is None else NamedSharding(mesh, PartitionSpec())
    if replicated is None or not is_multi_process(mesh):
        return jax.device_put(tree, replicated)

    def replicate_leaf(leaf: PyTree) -> Array:
        if is_prng_key(leaf):
            key_data = replicate_leaf(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(leaf))
        return jax.make_array_from_process_local_data(replicated, np.asarray(leaf))

    return jax.tree.map(replicate_leaf, tree)


def all_gather(array: PyTree, mesh: Mesh | None) -> list[np.ndarray]:
    """Return the `array` of every process, in order. The arrays may differ in length."""
    if not is_multi_process(mesh):
        return [array]
    from jax.experimental.multihost_utils import process_allgather

    with jax.enable_x64(True):
        lengths = process_allgather(np.array(len(array)))
        parts = process_allgather(pad_rows(np.asarray(array), lengths.max()))
    return [part[:length] for part, length in zip(parts, lengths, strict=True)]


def all_gather_rows(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Return `tree` with each array replaced by the concatenated rows of all processes."""
    if not is_multi_process(mesh):
        return tree
    return jax.tree.map(lambda array: np.concatenate(all_gather(array, mesh)), tree)


def shard_rows(tree: PyTree, mesh: Mesh) -> tuple[PyTree, np.ndarray | None]:
    """Shard each process's rows over its devices.

    Returns:
        The sharded arrays, and the indices of the real rows, or None if no padding was needed.
    """
    row_counts = all_gather_rows(np.array([len(jax.tree.leaves(tree)[0])]), mesh)
    device_count = len(mesh.local_devices)
    padded_count = ceil_divide(row_counts.max(), device_count) * device_count
    sharding = NamedSharding(mesh, PartitionSpec(MESH_AXIS))

    def shard_array(array: PyTree) -> Array:
        padded = pad_rows(np.asarray(array), padded_count)
        return jax.make_array_from_process_local_data(sharding, padded)

    is_real = np.arange(padded_count) < row_counts[:, None]
    return jax.tree.map(shard_array, tree), None if is_real.all() else np.flatnonzero(is_real)
