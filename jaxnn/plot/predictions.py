"""Plots of predictions: decision boundaries, confusion matrices and regression scatter plots."""

import math
from collections import Counter

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from jaxnn.core.api import forward
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.plot.axes import add_side_legend, add_top_legend, escape_mathtext, prepare_axes
from jaxnn.runtime.types import ArrayLike

MIN_CENTRAL_RANGE_FRACTION = 0.25  # A linear axis must give this much to the central 90% of values.
MAX_LOG_SCALE_RATIO = 1e6  # A larger ratio of maximum to minimum gets a symlog scale.
BOUNDARY_GRID_SIZE = 300  # The number of grid points along each axis.
MAX_UNROTATED_CHARACTERS = 50  # Tick labels are rotated if one exceeds its fraction of this.


def boundary(
    net: Network, params: Params, x: ArrayLike, y: ArrayLike, ax: Axes | None = None
) -> Axes:
    """Plot the decision regions of a classifier with two inputs, and the labelled rows over them.

    Args:
        net: The network.
        params: The network's parameters.
        x: The inputs, of shape (rows, 2).
        y: Class indices of shape (rows,), or one-hot rows.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    >>> net, x = jaxnn.mlp([2, 8, 2]), np.random.default_rng(0).normal(size=(50, 2))
    >>> params = jaxnn.init(net, jax.random.key(0))
    >>> jaxnn.plot.boundary(net, params, x, x[:, 0] > 0).get_xlabel()
    'input 0'
    """
    x, y = np.asarray(x, float), np.asarray(y)
    if net.inputs != 2 or x.shape[1:] != (2,) or len(x) != len(y):
        raise ValueError(
            "net must have 2 inputs, x must have shape (rows, 2) and y must have the same row "
            f"count; got {net.inputs} inputs, x of shape {x.shape} and y of shape {y.shape}."
        )
    class_count = max(net.outputs, 2)
    y = y.argmax(axis=1) if y.size > len(y) else y.ravel()
    if len(invalid_labels := y[~np.isin(y, range(class_count))]):
        raise ValueError(
            f"y must contain class indices from 0 to {class_count - 1}, or one-hot rows; "
            f"got {invalid_labels[0]}."
        )
    margin = np.where(np.ptp(x, axis=0) > 0, 0.1 * np.ptp(x, axis=0), 1)
    coordinates = np.linspace(x.min(axis=0) - margin, x.max(axis=0) + margin, BOUNDARY_GRID_SIZE).T
    outputs = np.asarray(forward(net, params, np.dstack(np.meshgrid(*coordinates)).reshape(-1, 2)))
    regions = outputs.argmax(axis=1) if net.outputs > 1 else (outputs > 0.5).astype(int)
    axes = prepare_axes(ax, xlabel="input 0", ylabel="input 1")
    colors = [f"C{index}" for index in range(class_count)]
    axes.pcolormesh(
        *coordinates, regions.reshape(BOUNDARY_GRID_SIZE, -1), cmap=ListedColormap(colors),
        vmin=-0.5, vmax=class_count - 0.5, alpha=0.25, rasterized=True,
    )  # fmt: skip
    for index, color in enumerate(colors):
        x0, x1 = x[y == index].T
        axes.scatter(x0, x1, s=20, c=color, edgecolors="white", linewidths=0.5, label=str(index))
    return add_side_legend(axes, resize_figure=ax is None, title="class")


def confusion(
    expected: ArrayLike,
    predicted: ArrayLike,
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a confusion matrix. Each cell shows a count, shaded by its fraction of the true class.

    Args:
        expected: The true classes, of shape (rows,).
        predicted: The predicted classes, of the same shape.
        labels: The classes in display order or, if the values are class indices, their names.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    >>> [cell.get_text() for cell in jaxnn.plot.confusion(["a", "a", "b"], ["a", "a", "a"]).texts]
    ['2', '1']
    """
    label_pairs = _stack_pairs(expected, predicted, object)
    if label_pairs.shape[1] > 1 or pd.isna(label_pairs).any():
        raise ValueError(
            "expected and predicted must have one class per row and no missing labels; got shape "
            f"{np.shape(expected)} with {pd.isna(label_pairs).sum()} missing."
        )
    observed = sorted(set(label_pairs.T.flat), key=lambda value: (isinstance(value, str), value))
    names = observed if labels is None else np.asarray(labels, object).tolist()
    classes = names if set(observed) <= set(names) else range(len(names))
    if not set(observed) <= set(classes) or len(set(classes)) < len(classes):
        raise ValueError(
            "labels must list every class once, or name every class index; "
            f"got {names} for the classes {observed}."
        )
    pair_counts = Counter(map(tuple, label_pairs[:, 0]))
    counts = np.array([[pair_counts[row, column] for column in classes] for row in classes])
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
    axes = prepare_axes(ax, xlabel="predicted", ylabel="true")
    # With square cells, the constrained layout would clip long labels.
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for row, column in np.argwhere(counts).tolist():
        axes.text(
            column, row, str(counts[row, column]), ha="center", va="center",
            color="white" if fractions[row, column] > 0.6 else "black",
            size=min(10, 140 / len(names)),
        )  # fmt: skip
    tick_labels = [escape_mathtext(name) for name in names]
    rotation = 45 if len(names) * max(map(len, tick_labels)) > MAX_UNROTATED_CHARACTERS else 0
    axes.set_xticks(range(len(names)), tick_labels, rotation=rotation, rotation_mode="xtick")
    axes.set_yticks(range(len(names)), tick_labels)
    return axes


def predicted(expected: ArrayLike, predicted: ArrayLike, ax: Axes | None = None) -> Axes:
    """Plot predicted values against true values, with the identity line.

    The scales are logarithmic if the values are heavy-tailed.

    Args:
        expected: The true values, of shape (rows,) or (rows, targets).
        predicted: The predicted values, of the same shape.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    >>> jaxnn.plot.predicted([1, 2, 3], [1.1, 2.2, 2.9]).get_xlabel()
    'true'
    """
    pairs = _stack_pairs(expected, predicted, float)
    axes = prepare_axes(ax, xlabel="true", ylabel="predicted", aspect="equal")
    _set_heavy_tail_scales(axes, pairs[np.isfinite(pairs)])
    alpha = float(np.clip(300 / len(pairs), 0.1, 0.8))
    for index, (y_true, y_pred) in enumerate(pairs.transpose(1, 2, 0)):
        axes.scatter(y_true, y_pred, s=12, alpha=alpha, linewidths=0, label=f"output {index}")
    limits = min(*axes.get_xlim(), *axes.get_ylim()), max(*axes.get_xlim(), *axes.get_ylim())
    axes.plot(limits, limits, color="grey", linewidth=1)
    axes.set(xlim=limits, ylim=limits)
    return add_top_legend(axes, column_count=3) if pairs.shape[1] > 1 else axes


def _stack_pairs(expected: ArrayLike, predicted: ArrayLike, dtype: type) -> np.ndarray:
    """Stack `expected` and `predicted` into an array of shape (rows, targets, 2)."""
    y_true: np.ndarray = np.asarray(expected, dtype)
    y_pred: np.ndarray = np.asarray(predicted, dtype)
    if not y_true.size or np.squeeze(y_true).shape != np.squeeze(y_pred).shape:
        raise ValueError(
            "expected and predicted must be non-empty and have the same shape; "
            f"got shapes {y_true.shape} and {y_pred.shape}."
        )
    return np.dstack([y.reshape(len(y_true), -1) for y in (y_true, y_pred)])


def _set_heavy_tail_scales(ax: Axes, values: np.ndarray) -> None:
    """Switch both axes to a log or symlog scale if outliers dominate the range of `values`."""
    minimum, lower, upper, maximum = pd.Series(values).quantile([0, 0.05, 0.95, 1])
    if not upper - lower < MIN_CENTRAL_RANGE_FRACTION * (maximum - minimum):  # NaN if empty
        return
    median_magnitude = np.median(abs(values[values != 0]))
    for set_scale in ax.set_xscale, ax.set_yscale:
        if 0 < maximum / MAX_LOG_SCALE_RATIO < minimum:
            set_scale("log")
        else:
            set_scale("symlog", linthresh=10 ** math.floor(math.log10(median_magnitude)))
