"""Plots of each layer's activations and gradients on a batch."""

import math
from collections.abc import Sequence

import jax
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxnn.core.api import BlockTrace, LayerTrace
from jaxnn.plot.axes import add_top_legend, prepare_axes
from jaxnn.runtime.types import PyTree

type Trace = LayerTrace | BlockTrace

MAX_DETAILED_LAYERS = 5  # With more layers, the unit counts move from the ticks to the legend.
MAX_TICK_LABELS = 12
SATURATION_DERIVATIVE = 0.05  # An activation is saturated where its derivative is below this.
MIN_SATURATED_FRACTION = 0.9  # This is a fraction of the rows on which the unit is nonzero.
ZERO_OUTPUT_ATOL = 1e-6
UNIT_STATE_STYLES = {"active": ("C0", "."), "saturated": ("C1", "s"), "dead": ("C3", "x")}


def activations(traces: Sequence[Trace], ax: Axes | None = None) -> Axes:
    """Plot each unit's median output and its 5th to 95th percentile range, layer by layer.

    Dead and saturated units are marked and counted.

    Args:
        traces: The result of `jaxnn.trace`.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    >>> net, x = jaxnn.mlp([2, 8, 2]), np.random.default_rng(0).normal(size=(50, 2))
    >>> params = jaxnn.init(net, jax.random.key(0))
    >>> jaxnn.plot.activations(jaxnn.trace(net, params, x, x[:, 0] > 0)).get_xlabel()
    'layer'
    """
    layers = _flatten_traces(traces)
    percentiles = [np.percentile(trace.output, [5, 50, 95], axis=0) for trace in layers.values()]
    axes = prepare_axes(ax, xlabel="layer", ylabel="output (median, 5% to 95%)")
    return _draw_units(axes, layers, np.hstack(percentiles))


def gradients(traces: Sequence[Trace], ax: Axes | None = None) -> Axes:
    """Plot the root mean square of each unit's delta, and of each layer's dW and db.

    The scale is logarithmic, so values of zero are drawn on a labelled line below all others.

    Args:
        traces: The result of `jaxnn.trace`.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    >>> net, x = jaxnn.mlp([2, 8, 2]), np.random.default_rng(0).normal(size=(50, 2))
    >>> params = jaxnn.init(net, jax.random.key(0))
    >>> jaxnn.plot.gradients(jaxnn.trace(net, params, x, x[:, 0] > 0)).get_yscale()
    'log'
    """
    layers = _flatten_traces(traces)
    deltas = np.hstack([trace.delta for trace in layers.values()], dtype=float)
    delta_rms = np.sqrt(np.mean(deltas**2, axis=0))
    layer_rms = pd.DataFrame(
        {"dW": _compute_tree_rms(trace.dW), "db": _compute_tree_rms(trace.db)}
        for trace in layers.values()
    )
    all_rms = np.append(delta_rms, layer_rms)
    zero_level = all_rms[all_rms > 0].min(initial=1) / 10
    axes = prepare_axes(ax, xlabel="layer", ylabel="gradient RMS (markers: deltas)", yscale="log")
    if (all_rms == 0).any():
        axes.axhline(zero_level, color="grey", linewidth=0.5)
        axes.text(1.01, zero_level, "zero", va="center", transform=axes.get_yaxis_transform())
    size = 6 if len(layers) <= MAX_TICK_LABELS else 3
    for name, rms in layer_rms.dropna(axis=1, how="all").clip(zero_level).items():
        axes.plot(
            rms.dropna(), "k-o" if name == "dW" else "k:^", label=name, fillstyle="none",
            markersize=size, linewidth=size / 4, zorder=4,
        )  # fmt: skip
    return _draw_units(axes, layers, np.tile(np.maximum(delta_rms, zero_level), (3, 1)))


def _flatten_traces(traces: Sequence[Trace], path_prefix: str = "") -> dict[str, Trace]:
    """Map each layer path, such as "2.0", to its trace. A container follows its sublayers."""
    is_nonempty_sequence = isinstance(traces, Sequence) and len(traces) > 0
    if not (is_nonempty_sequence and all(hasattr(trace, "delta") for trace in traces)):
        raise ValueError(
            "traces must be the result of jaxnn.trace(net, params, x, y); "
            f"got {type(traces).__name__}."
        )
    layers: dict[str, Trace] = {}
    for index, trace in enumerate(traces):
        if isinstance(trace, BlockTrace):
            layers |= _flatten_traces(trace.inside, f"{path_prefix}{index}.")
            trace = trace._replace(dW=None)  # The sublayers already show these gradients.
        layers[f"{path_prefix}{index}"] = trace
    return layers


def _compute_tree_rms(tree: PyTree) -> float:
    """Return the root mean square of all elements of `tree`, or NaN if it has no arrays."""
    leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(tree)] or [np.full(1, np.nan)]
    return math.sqrt(np.mean(np.concatenate(leaves, dtype=float) ** 2))


def _estimate_derivatives(z: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Estimate the activation's absolute derivative at `z` by interpolating (z, output) pairs."""
    is_softmax = output.shape[1] > 1 and output.min() >= 0 and np.allclose(output.sum(axis=1), 1)
    if is_softmax:
        return output * (1 - output)
    is_nonzero = output != 0  # Dropout may have caused a zero, so zeros are not interpolated.
    knots, knot_indices = np.unique(z[is_nonzero], return_index=True)
    if len(knots) < 2:
        return np.ones_like(z)
    step_size = 0.1 + 0.01 * np.abs(z)
    endpoints = np.clip([z - step_size, z + step_size], knots[0], knots[-1])
    dy = np.interp(endpoints, knots, output[is_nonzero][knot_indices]) - output
    dz = endpoints - z
    one_sided_derivatives = np.divide(dy, dz, out=np.full_like(dz, np.inf), where=dz != 0)
    # The larger one-sided difference may span an interval without knots.
    return np.abs(one_sided_derivatives).min(axis=0)


def _classify_units(trace: Trace) -> np.ndarray:
    """Return each unit's state as a key of `UNIT_STATE_STYLES`.

    A dead unit outputs zero on every row. A saturated unit has a small derivative on most of the
    rows where its output is nonzero.
    """
    z, output = np.asarray(trace.z, float), np.asarray(trace.output, float)
    has_small_derivative = _estimate_derivatives(z, output) < SATURATION_DERIVATIVE
    is_nonzero = output != 0
    is_inactive = ~is_nonzero | (has_small_derivative & (np.abs(output) < ZERO_OUTPUT_ATOL))
    saturated_row_counts = (has_small_derivative & is_nonzero).sum(axis=0)
    is_saturated = saturated_row_counts >= MIN_SATURATED_FRACTION * is_nonzero.sum(axis=0)
    return np.select([is_inactive.all(axis=0), is_saturated], ["dead", "saturated"], "active")


def _draw_units(ax: Axes, layers: dict[str, Trace], ranges: np.ndarray) -> Axes:
    """Draw a marker and a vertical bar for each unit, coloured by its state, and return `ax`.

    `ranges` has shape (3, units in all layers): the bar's bottom, the marker and the bar's top.
    """
    layer_states = [_classify_units(trace) for trace in layers.values()]
    positions = np.concatenate(
        [i + np.linspace(-0.4, 0.4, len(states) + 2)[1:-1] for i, states in enumerate(layer_states)]
    )
    is_detailed = len(layers) <= MAX_DETAILED_LAYERS
    for state, (color, marker) in UNIT_STATE_STYLES.items():
        if (mask := np.concatenate(layer_states) == state).any():
            bottom, center, top = ranges[:, mask]
            ax.vlines(positions[mask], bottom, top, color, alpha=0.4 if is_detailed else 0.1)
            size, label = (24, state) if is_detailed else (6, f"{state} ({mask.sum():,})")
            ax.scatter(positions[mask], center, size, color, marker=marker, label=label, zorder=3)
    # If there are too many labels, omit the sublayers first, and then subsample the rest.
    ticks = [
        (index, _format_unit_counts(path, layer_states[index]) if is_detailed else path)
        for index, path in enumerate(layers)
        if len(layers) <= MAX_TICK_LABELS or "." not in path
    ]
    ax.set_xticks(*zip(*ticks[:: math.ceil(len(ticks) / MAX_TICK_LABELS)], strict=True))
    return add_top_legend(
        ax, fontsize="small", columnspacing=0.8, handlelength=1.2, handletextpad=0.3
    )


def _format_unit_counts(layer_path: str, states: np.ndarray) -> str:
    """Return a tick label with the layer's path and its total, dead and saturated unit counts."""
    total = "1 unit" if len(states) == 1 else f"{len(states)} units"
    counts = [
        f"{(states == name).sum()} {name}" for name in ("dead", "saturated") if name in states
    ]
    return "\n".join([layer_path, total, *counts])
