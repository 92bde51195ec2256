"""The first layer computed by table lookups, which halves the time of a large prediction.

A number's piecewise-linear features are saturated below its bin, fractional in its bin, and zero
above it. Their product with `W` is therefore a prefix sum of rows of `W`, plus a fraction of one
more row. The product of a one-hot encoding with `W` is a single row.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import backpropagation
from jaxnn.core.activations import ACTIVATIONS
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.runtime.compilation import jit_with_options
from jaxnn.runtime.compiler_options import SINGLE_THREAD_OPTIONS
from jaxnn.runtime.types import PyTree
from jaxnn.tabular.encoding.features import BIN_FEATURE_HEIGHT, FeatureSpec, expand_features

# One lookup takes as long as a matrix product with six inputs, and a number needs two lookups.
MIN_LOOKUP_LEVELS, MIN_LOOKUP_BINS = 7, 13
MAX_LOOKUP_COLUMNS = 32  # The limit for each type of column, because each one adds compile time.
BATCH_SIZE = 512  # The activations of this many rows stay in the cache.

type SlotFunction = Callable[[np.ndarray], Array | np.ndarray]


def compile_lookup_prediction(net: Network, spec: FeatureSpec, members: Params) -> SlotFunction:
    """Return a function from slots to outputs, which are shaped (members, rows, outputs).

    Its row count must be a multiple of `BATCH_SIZE`. `members` has a leading axis of members.
    """
    numeric_slots, first_bins, last_bins = select_slots(spec.piecewise_linear, MIN_LOOKUP_BINS)
    categorical_slots, first_levels, _ = select_slots(spec.one_hot, MIN_LOOKUP_LEVELS)
    # The other features are left for a matrix product.
    is_dense_bin = ~np.isin(spec.piecewise_linear, numeric_slots)
    is_dense_level = ~np.isin(spec.one_hot, categorical_slots)
    dense_spec = spec._replace(
        piecewise_linear=spec.piecewise_linear[is_dense_bin],
        bin_starts=spec.bin_starts[is_dense_bin],
        inverse_bin_widths=spec.inverse_bin_widths[is_dense_bin],
        one_hot=spec.one_hot[is_dense_level],
        one_hot_codes=spec.one_hot_codes[is_dense_level],
    )
    (W, b), *later_params = members
    type_ends = np.cumsum([len(indices) for indices in spec.slot_indices])
    W_clipped, W_bins, W_missing, W_levels, _ = np.split(np.asarray(W), type_ends, axis=1)
    is_lower_bin = np.tril(spec.piecewise_linear[:, None] == spec.piecewise_linear, -1)
    tables = (
        np.hstack([W_clipped, W_bins[:, is_dense_bin], W_missing, W_levels[:, is_dense_level]]),
        is_lower_bin @ (BIN_FEATURE_HEIGHT * W_bins),
        BIN_FEATURE_HEIGHT * W_bins,
        np.pad(W_levels, [(0, 0), (1, 0), (0, 0)]),  # Row 0 is for a level without a feature.
    )
    # A number with fewer bins than the others repeats its last one.
    max_offset = int((last_bins - first_bins).max(initial=0))
    later_bins: np.ndarray = first_bins[:, None] + np.arange(1, 1 + max_offset)
    padded_bins: np.ndarray = later_bins.clip(max=last_bins[:, None])
    inner_edges = spec.bin_starts[padded_bins]

    def compute_batch_logits(params: PyTree, slots: Array) -> Array:
        dense_inputs = expand_features(dense_spec, slots)[:, : dense_spec.feature_count]
        numbers, codes = jnp.nan_to_num(slots[:, numeric_slots]), slots[:, categorical_slots]
        edge_counts = (numbers[:, :, None] >= inner_edges[None]).sum(axis=2)
        bins = jnp.minimum(first_bins[None] + edge_counts, last_bins[None])
        offsets = numbers - _gather_rows(spec.bin_starts, bins)
        fractions = (offsets * _gather_rows(spec.inverse_bin_widths, bins)).clip(0, 1)
        levels = jnp.where(codes < 0, 0, 1 + first_levels[None] + codes.astype(np.int32))

        def compute_member_logits(member: PyTree) -> Array:
            (W_dense, prefix_sums, bin_rows, level_rows), b, later_params = member
            z = jnp.matmul(dense_inputs, W_dense, precision="highest") + b[None]
            for index in range(len(numeric_slots)):
                partial_rows = fractions[:, index, None] * _gather_rows(bin_rows, bins[:, index])
                z += _gather_rows(prefix_sums, bins[:, index]) + partial_rows
            z += sum(_gather_rows(level_rows, column) for column in levels.T)
            hidden = (net.body[0].spec.activation or ACTIVATIONS["identity"]).function(z)
            forward = backpropagation.run_forward_pass(net.body[1:], later_params, hidden, None)
            return forward.activations[-1]

        return jax.lax.map(compute_member_logits, params)

    def compute_outputs(params: PyTree, slots: Array) -> Array:
        batches = slots.reshape(-1, BATCH_SIZE, slots.shape[1])
        logits = jax.lax.map(partial(compute_batch_logits, params), batches).swapaxes(0, 1)
        outputs = backpropagation.apply_link(net, logits.reshape(-1, net.outputs))
        return outputs.reshape(-1, len(slots), net.outputs)

    compiled = jit_with_options(compute_outputs, SINGLE_THREAD_OPTIONS)
    return partial(compiled, jax.device_put((tables, b, later_params)))


def select_slots(feature_slots: np.ndarray, min_count: int) -> tuple[np.ndarray, ...]:
    """Return the slots to look up, and the indices of the first and last feature of each."""
    slots, first_indices, _, counts = np.unique_all(feature_slots)
    largest = np.argsort(-counts, kind="stable")[:MAX_LOOKUP_COLUMNS]
    selected = largest[counts[largest] >= min_count]
    return slots[selected], first_indices[selected], (first_indices + counts - 1)[selected]


def _gather_rows(table: Array | np.ndarray, indices: Array) -> Array:
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds")
