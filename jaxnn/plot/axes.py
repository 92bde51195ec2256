"""Axes, legend and label utilities that the plots share."""

import math

from matplotlib.axes import Axes

MAX_LEGEND_ROWS = 16  # A legend with more entries gets another column.


def prepare_axes(ax: Axes | None, **properties: str) -> Axes:
    """Set `properties` on `ax`, or on the axes of a new figure if `ax` is None, and return them."""
    if ax is None:
        # The import is deferred because pyplot selects a backend and retains its figures.
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    ax.set(**properties)
    return ax


def add_side_legend(ax: Axes, resize_figure: bool, title: str | None = None) -> Axes:
    """Add a legend to the right of `ax`, where it covers no data, and return `ax`.

    With `resize_figure`, the figure grows by the legend's width, so that a legend of any size fits.
    """
    if labels := ax.get_legend_handles_labels()[1]:
        legend = ax.legend(
            loc="upper left",
            bbox_to_anchor=(1, 1),
            ncols=math.ceil(len(labels) / MAX_LEGEND_ROWS),
            title=title,
            frameon=False,
            fontsize="small",
        )
        if resize_figure and (figure := ax.get_figure(root=True)):
            legend_inches = legend.get_window_extent().width / figure.dpi
            figure.set_figwidth(figure.get_figwidth() + legend_inches)
    return ax


def add_top_legend(ax: Axes, column_count: int = 5, **options: object) -> Axes:
    """Add a legend above `ax`, and return `ax`. `options` go to `Axes.legend`."""
    ax.legend(
        loc="lower center", bbox_to_anchor=(0.5, 1), ncols=column_count, frameon=False, **options
    )
    return ax


def escape_mathtext(label: object) -> str:
    """Convert `label` to a string that matplotlib does not parse as mathtext."""
    return str(label).replace("$", r"\$")
