"""The plots of the HTML report that `jaxnn.plot` does not provide."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.metrics import precision_recall_curve

from jaxnn import plot
from jaxnn.evaluation.labels import compute_class_frequencies
from jaxnn.evaluation.metrics import MIN_PROBABILITY
from jaxnn.evaluation.predictions import Predictions
from jaxnn.plot.axes import add_top_legend
from jaxnn.serialization.saving import Estimator

MAX_CLASSES = 20
MAX_CALIBRATION_BINS, MIN_EXPECTED_POSITIVES_PER_BIN = 10, 5


def plot_learning_curves(model: Estimator, ax: Axes) -> None:
    for color, label, member_costs in [
        ("C0", "training", model.costs_),
        ("C1", "validation", model.validation_costs_),
    ]:
        rounds = np.arange(1, member_costs.shape[1] + 1)
        ax.plot(rounds, member_costs.T, color, linewidth=1, alpha=0.7)[0].set_label(label)
    # A log scale shows the later rounds. The Poisson cost can be negative.
    ax.set(
        xlabel="validation round (evenly spaced through training)",
        ylabel="cost",
        yscale="log" if ax.dataLim.ymin > 0 else "linear",
    )
    add_top_legend(ax, column_count=2)


def plot_confusion_matrix(predictions: Predictions, labels: Sequence[str], ax: Axes) -> Axes:
    """Show the `MAX_CLASSES` most frequent classes, and merge the others and unseen ones."""
    classes = np.stack([predictions.y_true, predictions.y_pred.argmax(axis=1)])
    frequencies = compute_class_frequencies(predictions.y_true, None, len(labels))
    shown = np.sort(np.argsort(-frequencies)[:MAX_CLASSES])
    matrix_indices = np.where(np.isin(classes, shown), shown.searchsorted(classes), len(shown))
    names = [labels[index] for index in shown.tolist()]
    if len(shown) in matrix_indices:
        names.append("(others)")
    return plot.confusion(matrix_indices[0], matrix_indices[1], names, ax)


def plot_precision_recall(predictions: Predictions, labels: Mapping[int, str], ax: Axes) -> None:
    """Draw a curve for each class index in `labels`, and its frequency as a dotted line."""
    y_true, probabilities, weights, _ = predictions
    for class_index, label in labels.items():
        is_positive, scores = y_true == class_index, probabilities[:, class_index]
        precision, recall, _ = precision_recall_curve(is_positive, scores, sample_weight=weights)
        (line,) = ax.step(recall, precision, where="post", label=label)
        # The curve starts by selecting every row, where the precision is the class frequency.
        ax.axhline(precision[0], color=line.get_color(), linestyle=":", linewidth=1)
    ax.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
    add_top_legend(ax, column_count=2)


def plot_calibration(predictions: Predictions, labels: Mapping[int, str], ax: Axes) -> None:
    """Draw a reliability diagram whose bins hold equal sums of predicted probability."""
    y_true, probabilities, weights, _ = predictions
    for class_index, label in labels.items():
        # The scores weight the quantiles, so they must not all be zero.
        scores = probabilities[:, class_index].clip(MIN_PROBABILITY)
        bin_count = min(scores.sum() // MIN_EXPECTED_POSITIVES_PER_BIN + 1, MAX_CALIBRATION_BINS)
        edges = np.quantile(
            scores, np.arange(1, bin_count) / bin_count, weights=scores, method="inverted_cdf"
        )
        bin_indices = pd.factorize(edges.searchsorted(scores), sort=True)[0]
        predicted, observed = (
            np.bincount(bin_indices, weights * values) / np.bincount(bin_indices, weights)
            for values in (scores, y_true == class_index)
        )
        margins = 2 * np.sqrt(predicted * (1 - predicted) / np.bincount(bin_indices))
        ax.errorbar(predicted, observed, margins, fmt="o-", elinewidth=0.7, label=label)
    limits = 0, min(1.02, max(ax.get_xlim()[1], ax.get_ylim()[1]))
    ax.plot(limits, limits, color="grey", linewidth=1)
    ax.set(xlabel="predicted probability", ylabel="observed frequency", xlim=limits, ylim=limits)
    add_top_legend(ax, column_count=2)
