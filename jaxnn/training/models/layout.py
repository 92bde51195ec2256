"""Layouts in which the loop holds the parameters in fewer arrays than the user passed.

The optimizer's update is traced, compiled and launched once for each array. The parameters and the
optimizer state are therefore packed for a whole run, which only an elementwise optimizer allows.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from types import FunctionType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import PyTreeDef

from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.runtime.precision import is_traced
from jaxnn.runtime.types import PyTree

# One vector takes up to 30% off a tiny step, and two thirds off the tracing in each call. With more
# parameters than this, tracing matters little and the copies make a step slower.
MAX_FLAT_PARAMETER_COUNT = 10_000

# The optax transformations whose results do not depend on how the elements are grouped in arrays.
ELEMENTWISE_TRANSFORMATIONS = frozenset({
    "add_decayed_weights", "clip", "clip_by_global_norm", "ema", "identity", "init_empty_state",
    "scale", "scale_by_adadelta", "scale_by_adam", "scale_by_adamax", "scale_by_amsgrad",
    "scale_by_belief", "scale_by_lion", "scale_by_radam", "scale_by_rms", "scale_by_rss",
    "scale_by_schedule", "scale_by_sign", "scale_by_stddev", "scale_by_yogi", "trace",
})  # fmt: skip

# Another tuple type may define `update` as a method, which its elements do not show.
TRANSFORMATION_TUPLES = tuple, optax.GradientTransformation, optax.GradientTransformationExtraArgs


class Layout(NamedTuple):
    """The conversion of a network's parameters to the loop's layout and back.

    Both functions convert each subtree that is shaped like the parameters, such as an optimizer's
    moments. They return NumPy arrays unless their argument is traced.
    """

    pack: Callable[[PyTree], PyTree]
    unpack: Callable[[PyTree], PyTree]
    net: Network | None = None  # if it differs from the user's, the network of the packed arrays
    is_flat: bool = False


UNPACKED_LAYOUT = Layout(pack=lambda tree: tree, unpack=lambda tree: tree)


class FlatParams(NamedTuple):
    """All the parameters of a network, in one vector."""

    vector: Array | np.ndarray


def create_flat_layout(params: Params) -> Layout:
    """Return the layout of one vector. It keeps any leading axis of runs."""
    leaves, structure = jax.tree.flatten(params)
    offsets = list(accumulate(leaf.size for leaf in leaves[:-1]))
    shapes = [leaf.shape for leaf in leaves]

    def flatten_params(params: Params) -> FlatParams:
        xp, arrays = jnp if is_traced(params) else np, jax.tree.leaves(params)
        run_shape = arrays[0].shape[: arrays[0].ndim - len(shapes[0])]
        vectors = [xp.asarray(array).reshape(*run_shape, -1) for array in arrays]
        return FlatParams(xp.concatenate(vectors, axis=-1))

    def unflatten_params(flat: FlatParams) -> Params:
        xp = jnp if is_traced(flat) else np
        parts = zip(xp.split(xp.asarray(flat.vector), offsets, axis=-1), shapes, strict=True)
        arrays = [part.reshape(part.shape[:-1] + shape) for part, shape in parts]
        return jax.tree.unflatten(structure, arrays)

    return Layout(
        partial(map_subtrees, flatten_params, structure),
        partial(map_subtrees, unflatten_params, jax.tree.structure(FlatParams(leaves[0]))),
        is_flat=True,
    )


def map_subtrees(function: Callable[..., PyTree], structure: PyTreeDef, tree: PyTree) -> PyTree:
    """Apply `function` to each subtree of `tree` that has `structure`."""

    def is_match(node: PyTree) -> bool:
        return jax.tree.structure(node) == structure

    return jax.tree.map(lambda n: function(n) if is_match(n) else n, tree, is_leaf=is_match)


def is_elementwise(optimizer: PyTree) -> bool:
    """Return whether `optimizer` is a chain of `ELEMENTWISE_TRANSFORMATIONS`.

    Each of its functions is identified by the optax function that created it. Tracing the optimizer
    would show the same, but takes longer than compiling the stacked network.
    """
    if not isinstance(optimizer, FunctionType):
        return type(optimizer) in TRANSFORMATION_TUPLES and all(map(is_elementwise, optimizer))
    package = optimizer.__globals__.get("__name__", "").partition(".")[0]
    factory = optimizer.__code__.co_qualname.partition(".")[0]  # `wraps` does not copy these two
    if package == "optax" and factory in ("chain", "with_extra_args_support"):
        return all(is_elementwise(cell.cell_contents) for cell in optimizer.__closure__ or ())
    return package == "optax" and factory in ELEMENTWISE_TRANSFORMATIONS
