"""Attribution of predictions to columns by integrated gradients (Sundararajan et al., 2017).

The path starts at the baseline row, which has every number at its median and every category at
its most frequent level. An input's attribution is the integral of its gradient, from the backward
pass, along the path to the explained row. A column's attribution is the sum over its inputs.

The path stays near realistic rows, where the networks were trained. It has three stages: numbers
move halfway, then categories and missing indicators change, then numbers move the rest of the way.
Each stage has straight segments, which are integrated by Gauss-Legendre quadrature.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse, special

from jaxnn.core import backpropagation
from jaxnn.core.activations import ACTIVATIONS, Activation
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.runtime.padding import pad_rows
from jaxnn.schema.schema import ParsedRows
from jaxnn.tabular.encoding.features import Encoding, FeatureSpec, expand_features
from jaxnn.tabular.ensemble import Ensemble, compile_for_network, map_batches

# The linear model has its own straight path, on which the link can be steep.
SEGMENTS_PER_STAGE, LINEAR_SEGMENT_COUNT = 4, 32
# A row gets the next number of nodes per segment while its error exceeds the tolerance.
NODE_COUNTS = (2, 4, 8, 16, 32)
CONVERGENCE_ATOL = 1e-5  # In standard deviations of the target, or in probability.
# With a non-smooth activation more nodes gain little. An error that falls by less than this factor
# is accepted at this tolerance.
MIN_ERROR_REDUCTION, SLOW_CONVERGENCE_ATOL = 3, 2e-3
BATCH_SIZE = 64
MAX_RESULT_BYTES = 2**32
LINKS = ACTIVATIONS | {"exp": Activation("exp", jnp.exp, jnp.exp)}


def build_baseline_slots(encoding: Encoding) -> np.ndarray:
    """A median is encoded as 0, but a date's periodic slots must be those of the median date."""
    columns, periods, centers, _, _ = encoding.numeric
    medians = np.bincount(columns, centers * (periods == 0), minlength=1)
    first_levels = (level_slots[0] for level_slots in encoding.categorical.values())
    slots = np.concatenate(
        [encoding.pack_numbers(medians[None])[0], *first_levels], dtype=np.float32
    )
    return pad_rows(slots, len(encoding.slot_columns))[None]


def compute_attributions(
    ensemble: Ensemble, rows: ParsedRows, outputs: np.ndarray, n_jobs: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the attributions, (rows, columns, outputs), and convergence errors, (rows, outputs).

    Both are on the scale of expectations, for the output indices in `outputs`. The error is the
    baseline plus the attributions, minus the prediction.
    """
    encoding, model = ensemble.encoding, ensemble.encoding.linear_model
    column_count = len(ensemble.schema.columns)
    if (byte_count := 8 * len(rows) * column_count * len(outputs)) > MAX_RESULT_BYTES:
        raise ValueError(
            f"The attributions of {len(rows):,} rows and {column_count:,} columns need "
            f"{byte_count / 2**30:.1f} GB, and the limit is {MAX_RESULT_BYTES / 2**30:.0f} GB. "
            "Pass fewer rows in X."
        )
    attributions = np.empty((len(rows), column_count, len(outputs)))
    errors = np.full((len(rows), len(outputs)), np.inf)
    baseline_slots = build_baseline_slots(encoding)
    baseline = ensemble.predict_members(baseline_slots).mean(axis=0, dtype=float)
    linear_link = model and (model.bias, model.gain)
    arguments = ensemble.stacked_params, outputs, encoding.features, linear_link, baseline_slots
    compiled = compile_for_network(_compute_integrand, ensemble.net, ensemble.task.link)
    integrand = partial(compiled, *jax.device_put(arguments))
    # The extra row of zeros is selected by -1, for the scores of the linear model.
    input_columns = encoding.input_columns
    to_columns = sparse.eye_array(column_count + 1, column_count, format="csr")[input_columns]

    def explain_batch(nodes: np.ndarray, weights: np.ndarray, indices: np.ndarray) -> None:
        slots = encoding.pack(rows[indices])
        values = [integrand(pad_rows(slots, BATCH_SIZE), np.float32(node)) for node in nodes]
        by_input, link_gradients = (
            np.tensordot(weights, np.asarray(terms), 1)[:, : len(slots), : len(input_columns)]
            for terms in zip(*values, strict=True)
        )
        result = np.array([matrix @ to_columns for matrix in by_input])
        if trend := ensemble.trend:
            terms = trend.compute_terms(encoding.features, slots)
            result[:, :, encoding.slot_columns[trend.slots]] += terms.T[outputs]
        if model:
            scores, weight = slots[:, encoding.slot_columns < 0], model.blend_weight
            network_gradients = by_input[:, :, input_columns < 0] / np.where(scores == 0, 1, scores)
            gradients = (1 - weight) * network_gradients + weight * link_gradients
            result = (1 - weight) * result + model.compute_attributions(
                rows[indices], gradients, column_count
            )
        changes = ensemble.predict_members(slots).mean(axis=0, dtype=float) - baseline
        attributions[indices] = result.transpose(1, 2, 0)
        errors[indices] = result.sum(axis=2).T - changes[:, outputs]

    pending = np.arange(len(rows))
    for node_count in NODE_COUNTS:
        previous_errors = abs(errors).max(axis=1)
        batches = [pending[i : i + BATCH_SIZE] for i in range(0, len(pending), BATCH_SIZE)]
        map_batches(partial(explain_batch, *special.roots_sh_legendre(node_count)), batches, n_jobs)
        row_errors = abs(errors).max(axis=1)
        is_converging = row_errors < previous_errors / MIN_ERROR_REDUCTION
        tolerances = np.where(is_converging, CONVERGENCE_ATOL, SLOW_CONVERGENCE_ATOL)
        pending = np.flatnonzero(row_errors > tolerances)
    return attributions, errors


def _build_integration_path(spec: FeatureSpec, baseline_slots: Array, slots: Array) -> Array:
    """Return the network inputs at each vertex of the path, shaped (vertices, rows, inputs)."""
    start, end = expand_features(spec, baseline_slots), expand_features(spec, slots)
    # The features of a binned number follow the number. All others are interpolated directly.
    is_binned = jnp.zeros(slots.shape[1], bool).at[spec.piecewise_linear].set(True)
    follows_number = jnp.r_[is_binned[spec.soft_clipped], is_binned[spec.piecewise_linear]]
    follows_number = jnp.pad(follows_number, (0, spec.input_size - len(follows_number)))

    def compute_vertex(stage: Array) -> Array:
        category_progress = (stage - 1).clip(0, 1)
        number_changes = (stage - category_progress) / 2 * (jnp.nan_to_num(slots) - baseline_slots)
        numbers = expand_features(spec, baseline_slots + number_changes)
        return jnp.where(follows_number[None], numbers, start + category_progress * (end - start))

    return jax.vmap(compute_vertex)(
        jnp.arange(3 * SEGMENTS_PER_STAGE + 1, dtype=np.float32) / SEGMENTS_PER_STAGE
    )


def _compute_integrand(
    net: Network,
    link: str,
    members: Params,
    outputs: Array,
    spec: FeatureSpec,
    linear_link: tuple[Array, Array] | None,
    baseline_slots: Array,
    slots: Array,
    node: Array,
) -> tuple[Array, Array]:
    """Evaluate the integrands at the fraction `node` of every segment.

    Returns:
        The networks' gradient times the displacement, shaped (outputs, rows, inputs), and the mean
        gradient of the linear prediction with respect to the scores: (outputs, rows, scores).
    """
    vertices = _build_integration_path(spec, baseline_slots, slots)
    displacements = vertices[1:] - vertices[:-1]
    x = (vertices[:-1] + node * displacements).reshape(-1, net.inputs)

    def compute_link_gradient(logits: Array, output: Array) -> Array:
        one_hot = jnp.broadcast_to(jnp.arange(net.outputs) == output, logits.shape)
        return LINKS[link].backward(logits, one_hot.astype(logits.dtype))

    def attribute_member(params: Params) -> Array:
        forward = backpropagation.run_forward_pass(net.body, params, x, None)

        def attribute_output(output: Array) -> Array:
            dz = compute_link_gradient(forward.activations[-1], output)
            gradients = backpropagation.run_backward_pass(
                net.body, params, forward, dz
            ).activation_grads[0]
            return (gradients.reshape(displacements.shape) * displacements).sum(axis=0)

        return jax.lax.map(attribute_output, outputs)

    by_input = jax.lax.map(attribute_member, members).mean(axis=0)
    if linear_link is None:
        return by_input, by_input[:, :, :0]
    bias, gain = linear_link
    fractions = (jnp.arange(LINEAR_SEGMENT_COUNT) + node)[:, None, None] / LINEAR_SEGMENT_COUNT
    logits = bias[None, None] + gain * fractions * slots[None, :, -net.outputs :]
    return by_input, jax.lax.map(lambda i: gain * compute_link_gradient(logits, i).mean(0), outputs)
