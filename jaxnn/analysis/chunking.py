"""Processing of rows in fixed-size chunks, so that working memory is independent of row count."""

import math
import os
import sys
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxnn.core.network import Network, iterate_layers
from jaxnn.core.transformations.per_example_gradients import describe_batch_dependence
from jaxnn.runtime.padding import ceil_divide
from jaxnn.runtime.types import PyTree

MAX_CHUNK_ELEMENTS = 2**22  # This counts all rows of a chunk in all layers.
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 8, 8192


def get_chunk_size(
    net: Network, copy_count: int = 1, gradient_size: int = 0, max_rows: int = sys.maxsize
) -> int:
    """Return the maximum rows per chunk, which is unlimited if rows depend on each other.

    Each row stores `copy_count` copies of its activations and of `gradient_size` further elements.
    """
    if describe_batch_dependence(net, training=False):
        return sys.maxsize
    activation_size = net.outputs + sum(node.input_size for _, node in iterate_layers(net))
    chunk_size = MAX_CHUNK_ELEMENTS // (copy_count * (activation_size + gradient_size))
    return min(max(chunk_size, MIN_CHUNK_ROWS), MAX_CHUNK_ROWS, max_rows)


def map_in_chunks(function: Callable[[PyTree], PyTree], arrays: PyTree, max_size: int) -> PyTree:
    """Compute `function(arrays)` chunk by chunk. Each result array has one entry per input row."""
    return _fold_chunks(lambda chunk, _: function(chunk), arrays, max_size, is_sum=False)


def average_in_chunks(
    function: Callable[[PyTree, Array], PyTree], arrays: PyTree, max_size: int
) -> PyTree:
    """Sum `function(chunk, weights)` over the chunks, with a total weight of 1 / rows per row."""
    return _fold_chunks(function, arrays, max_size, is_sum=True)


def _fold_chunks(
    function: Callable[[PyTree, Array], PyTree], arrays: PyTree, max_size: int, is_sum: bool
) -> PyTree:
    """Sum or concatenate `function(chunk, weights)` over chunks of equal size.

    The last chunk overlaps the previous one, and the rows that it repeats have a weight of zero.
    """
    first_array = jax.tree.leaves(arrays)[0]
    row_count = len(first_array)
    if row_count <= max_size:  # This avoids copies of the arrays and of the result.
        return function(arrays, jnp.full(row_count, 1 / row_count, first_array.dtype))
    size = ceil_divide(row_count, ceil_divide(row_count, max_size))  # minimizes the overlap

    @jax.jit  # The shape inference and the loop then share one trace.
    def compute_chunk(first_new_row: Array) -> PyTree:
        start = jnp.minimum(first_new_row, row_count - size)
        chunk = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), arrays)
        is_new = start + jnp.arange(size) >= first_new_row
        return function(chunk, is_new.astype(first_array.dtype) / row_count)

    def allocate_result(spec: ShapeDtypeStruct) -> Array:
        return jnp.zeros(spec.shape if is_sum else (row_count, *spec.shape[1:]), spec.dtype)

    def add_chunk(results: PyTree, first_new_row: Array) -> tuple[PyTree, None]:
        # An update that would end beyond the last row is shifted back, as its chunk was.
        write_rows = partial(lax.dynamic_update_slice_in_dim, start_index=first_new_row, axis=0)
        combine = jnp.add if is_sum else write_rows
        return jax.tree.map(combine, results, compute_chunk(first_new_row)), None

    offsets = jnp.arange(0, row_count, size)
    zeros = jax.tree.map(allocate_result, jax.eval_shape(compute_chunk, offsets[0]))
    return lax.scan(add_chunk, zeros, offsets)[0]


def validate_result_size(shapes: list[tuple[int, ...]], dtype: np.dtype) -> None:
    """Raise ValueError if arrays of `shapes` need more than half of the device's memory."""
    result_bytes = sum(map(math.prod, shapes)) * dtype.itemsize
    memory_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if memory_bytes is None and hasattr(os, "sysconf"):
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if memory_bytes and result_bytes > memory_bytes / 2:
        raise ValueError(
            f"The result needs {result_bytes / 1e9:,.1f} GB (largest array: "
            f"{max(shapes, key=math.prod)} in {dtype}), over half of the device's "
            f"{memory_bytes / 1e9:,.1f} GB of memory. Compute it in several smaller calls."
        )
