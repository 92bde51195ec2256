"""Validation of caller-supplied arrays. Shapes are always checked, and values unless traced."""

import math
from collections.abc import Hashable
from functools import lru_cache
from textwrap import shorten

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.tree_util import PyTreeDef

from jaxnn.core.layers.base import make_abstract_array
from jaxnn.core.network import Network
from jaxnn.core.types import Params, validate_float
from jaxnn.runtime.precision import is_traced
from jaxnn.runtime.types import ArrayLike, HostOrDeviceArray, PyTree, Shape

PROBABILITY_SUM_TOLERANCE = 1e-3
MAX_WEIGHT_EXPONENT = 32  # sample weights beyond 2^±32 are rescaled to prevent overflow in float32


def validate_params(net: Network, params: Params, *data: PyTree) -> np.dtype:
    """Check `params` against `net`, and return the dtype of a computation on `params` and `data`.

    It is that of `params`, unless an argument is traced: 64-bit mode cannot change inside a trace.
    """
    if not isinstance(net, Network):
        raise ValueError(f"net must be a Network; got {type(net).__name__}.")
    if not isinstance(params, list | tuple) or len(params) != len(net.layers):
        actual = len(params) if isinstance(params, list | tuple) else type(params).__name__
        raise ValueError(
            f"params must be a list with one entry for each of the {len(net.layers)} layers; "
            f"got {actual}."
        )
    leaves, structure = jax.tree_util.tree_flatten(list(params))
    leaf_types: list[Hashable] = [
        (getattr(leaf, "shape", ()), getattr(leaf, "dtype", type(leaf))) for leaf in leaves
    ]
    dtype = _validate_leaf_types(net, structure, *leaf_types)
    is_traced_float64 = dtype == np.float64 and is_traced((params, data))
    return jax.dtypes.canonicalize_dtype(dtype) if is_traced_float64 else dtype


@lru_cache(maxsize=64)  # uncached, this takes as long as the forward pass of a small network
def _validate_leaf_types(
    net: Network, structure: PyTreeDef, *leaf_types: tuple[Shape, np.dtype | type]
) -> np.dtype:
    dtypes = {str(np.dtype(dtype) if isinstance(dtype, type) else dtype) for _, dtype in leaf_types}
    if dtypes not in (set(), {"float32"}, {"float64"}):
        raise ValueError(
            "params must be JAX or NumPy arrays that are all float32 or all float64; got "
            f"{', '.join(sorted(dtypes))}. For a PyTorch model, use jaxnn.from_torch."
        )
    entries = structure.unflatten(make_abstract_array(*shape) for shape, _ in leaf_types)
    for index, (node, entry) in enumerate(zip(net.nodes, entries, strict=True)):
        expected, actual = ([a.shape for a in jax.tree.leaves(t)] for t in (node.shapes, entry))
        if actual != expected:
            raise ValueError(
                f"params[{index}] must contain arrays with shapes {expected}; "
                f"got {shorten(str(actual), width=200)}."
            )
        if node.layer.spec.is_static and _get_nesting(entry) != _get_nesting(node.shapes):
            form = "a list of pairs" if isinstance(node.shapes, list) else "a pair"
            raise ValueError(
                f"params[{index}] must be {form} (W, b), with None for no bias; "
                f"got {jax.tree.structure(entry)}."
            )
    return np.dtype(min(dtypes, default="float32"))


def _get_nesting(tree: PyTree) -> object:
    """Return a comparable form of the structure of `tree`, in which lists and tuples are equal."""
    return list(map(_get_nesting, tree)) if isinstance(tree, list | tuple) else type(tree)


def validate_finite(
    values: ArrayLike, name: str, dtype: np.dtype, first_row: int
) -> HostOrDeviceArray:
    """Return `values` as a finite array. Row indices in error messages start at `first_row`."""
    if isinstance(values, Tracer):
        return values.astype(dtype)
    if hasattr(values, "toarray"):
        raise ValueError(f"{name} must be dense; got a sparse matrix. Pass {name}.toarray().")
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name} must have no missing values; got an array with masked elements.")
    try:
        array = original = np.asarray(values)
        if original.dtype.kind not in "biufOV":
            raise TypeError(f"its dtype is {original.dtype}")
        if original.dtype != dtype:
            with np.errstate(over="ignore"):
                array = original.astype(dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers, but {error}.") from None
    if original.dtype.kind not in "biu" and not np.isfinite(array).all():
        index = tuple(np.argwhere(~np.isfinite(np.atleast_1d(array)))[0])
        column = f", column {index[1]}" if len(index) > 1 else ""
        raise ValueError(
            f"{name} must be finite in {np.dtype(dtype)}, with no NaN or infinity; "
            f"got {np.atleast_1d(original)[index]} in row {index[0] + first_row}{column}."
        )
    return values if isinstance(values, jax.Array) and values.dtype == dtype else array


def validate_matrix(
    x: ArrayLike, input_size: int, dtype: np.dtype, first_row: int = 0
) -> HostOrDeviceArray:
    """Return `x` as a finite array with shape (rows, `input_size`)."""
    matrix = validate_finite(x, "x", dtype, first_row)
    if matrix.ndim != 2 or matrix.shape[1] != input_size:
        raise ValueError(f"x must be shaped (rows, {input_size}); got {matrix.shape}.")
    if not matrix.shape[0]:
        raise ValueError(f"x must have at least one row; got shape {matrix.shape}.")
    return matrix


def validate_inputs(
    net: Network, x: ArrayLike, dtype: np.dtype, first_row: int = 0
) -> HostOrDeviceArray:
    """Return `x` as a matrix that the first layer of `net` accepts."""
    matrix = validate_matrix(x, net.inputs, dtype, first_row)
    if not isinstance(matrix, Tracer):
        net.parts[0].check_inputs(np.asarray(matrix))
    return matrix


def validate_targets(
    net: Network, targets: ArrayLike, row_count: int, dtype: np.dtype, first_row: int = 0
) -> HostOrDeviceArray:
    """Return `targets` as the matrix that the loss takes, or as class indices for softmax."""
    y = validate_finite(targets, "y", dtype, first_row)
    target_count = net.loss.target_width(net.outputs)
    is_softmax = net.output == "softmax" and target_count == net.outputs
    if is_softmax and y.shape in ((row_count,), (row_count, 1)):
        return _validate_class_indices(y, target_count)
    if target_count == 1 and y.shape == (row_count,):
        y = (y if isinstance(y, Tracer) else np.asarray(y))[:, None]
    if y.shape != (row_count, target_count):
        flat_shape = f" or ({row_count},)" if is_softmax or target_count == 1 else ""
        raise ValueError(
            f"y must be shaped ({row_count}, {target_count}){flat_shape}, for {row_count} rows of "
            f"x and {net.outputs} output{'s' if net.outputs > 1 else ''} with the loss "
            f"{net.loss.name}; got {y.shape}."
        )
    if net.loss.target_range and not isinstance(y, Tracer):
        (low, high), values = net.loss.target_range, np.asarray(y)
        bounds = f"values from {low} to {high}" if high < np.inf else f"values of at least {low}"
        _require_targets(
            values, (values >= low) & (values <= high), f"{bounds} for {net.loss.name}"
        )
        if is_softmax:
            sums = values.sum(axis=1)
            _require_targets(sums, abs(sums - 1) < PROBABILITY_SUM_TOLERANCE, "rows that sum to 1")
    return y


def _validate_class_indices(y: HostOrDeviceArray, class_count: int) -> HostOrDeviceArray:
    if isinstance(y, Tracer):  # a fractional index becomes -1, for which the cost is NaN
        return jnp.where(y % 1 == 0, y, -1).ravel().astype(np.int32)
    values = np.asarray(y).ravel()
    indices = np.minimum(np.maximum(values, 0), class_count - 1).astype(np.int32)
    _require_targets(values, indices == values, f"class indices from 0 to {class_count - 1}")
    return indices


def _require_targets(y: np.ndarray, is_valid: np.ndarray, requirement: str) -> None:
    if not is_valid.all():
        raise ValueError(f"y must contain {requirement}; got {y[~is_valid][0]:g}.")


def validate_weights(
    weights: ArrayLike | None, row_count: int, dtype: np.dtype
) -> HostOrDeviceArray | None:
    """Return sample weights as a non-negative array with shape (`row_count`,), or None.

    Only their ratios affect the cost, so extreme weights are rescaled exactly, by a power of two.
    """
    if weights is None:
        return None
    if not isinstance(weights, Tracer):  # in float64, where no weight overflows
        weights = np.asarray(validate_finite(weights, "weights", np.dtype(float), 0))
    if weights.shape != (row_count,):
        raise ValueError(f"weights must be shaped ({row_count},); got {weights.shape}.")
    if isinstance(weights, Tracer):
        return (weights / weights.max()).astype(dtype)
    if weights.min() < 0 or not weights.any():
        raise ValueError(
            "weights must be non-negative and not all zero; "
            f"got {weights.min():g} to {weights.max():g}."
        )
    _, exponent = math.frexp(weights.max())
    return np.ldexp(weights, -exponent if abs(exponent) > MAX_WEIGHT_EXPONENT else 0).astype(dtype)


def validate_clip(clip: float | None) -> float | None:
    if clip is None or isinstance(clip, Tracer):
        return clip
    return validate_float(clip, "clip", lambda norm: norm > 0, "greater than 0")
