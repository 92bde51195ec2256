"""Plots of training runs, layers and predictions.

Each function draws on the matplotlib axes `ax`, or on a new figure, and returns the axes.
"""

from jaxnn.plot.layers import activations, gradients
from jaxnn.plot.predictions import boundary, confusion, predicted
from jaxnn.plot.runs import costs, record, scores, sweep

__all__ = [
    "activations", "boundary", "confusion", "costs", "gradients", "predicted", "record", "scores",
    "sweep",
]  # fmt: skip
