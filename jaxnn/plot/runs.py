"""Plots of training runs and sweeps."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from numbers import Real

import jax
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxnn.plot.axes import add_side_legend, add_top_legend, escape_mathtext, prepare_axes
from jaxnn.plot.grouping import format_setting, get_settings, group_runs
from jaxnn.training.runs import Run

MAX_RECORD_ELEMENTS = 10  # Each element of each array in a record is drawn as one line.
MIN_LOG_SCALE_RATIO = 10  # Positive values with a larger ratio of maximum to minimum use log scale.
COLOR_CYCLE_LENGTH = 10  # The line style changes whenever matplotlib's colour cycle restarts.
LINE_STYLES = ("-", "--", ":", "-.")


def costs(run: Run, ax: Axes | None = None) -> Axes:
    """Plot a run's training and validation cost by epoch, and mark its best epoch.

    A validation metric is drawn against a second y-axis on the right.

    Args:
        run: The result of `train`.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    >>> [run] = jaxnn.sweep(jaxnn.mlp([1, 1]), [[1]], [1], optimizer=optax.sgd(1.0), epochs=9)
    >>> jaxnn.plot.costs(run).get_xlabel()
    'epoch'
    """
    if not hasattr(run, "costs"):
        raise ValueError(f"run must be the result of jaxnn.train; got {type(run).__name__}.")
    axes = prepare_axes(ax, xlabel="epoch", ylabel="cost")
    epochs, marker = np.arange(1, len(run.costs) + 1), "o" if len(run.costs) == 1 else ""
    lines = axes.plot(epochs, run.costs, marker=marker, label="training")
    if run.validation_costs is not None:
        lines += axes.plot(epochs, run.validation_costs, marker=marker, label="validation")
    _configure_scales(axes, epochs)
    if run.validation_metrics is not None:
        lines += prepare_axes(axes.twinx(), ylabel="metric").plot(
            epochs, run.validation_metrics, "C2", marker=marker, label="metric"
        )
    if (epoch := run.best_epoch) is not None:
        lines.append(axes.axvline(epoch, color="grey", linestyle=":", label=f"best epoch, {epoch}"))
    return add_top_legend(axes, handles=lines)


def sweep(runs: Iterable[Run], ax: Axes | None = None) -> Axes:
    """Plot the score by epoch for each configuration: its mean and min-max range over seeds.

    The score is the validation metric if there is one, else the validation cost, else the training
    cost. A run that stopped early contributes up to its last epoch. Diverged runs are excluded, and
    the legend counts them.

    Args:
        runs: The result of `sweep`.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    >>> runs = jaxnn.sweep(jaxnn.mlp([1, 1]), [[1]], [1], optimizer=optax.sgd(1.0), epochs=9)
    >>> jaxnn.plot.sweep(runs).get_ylabel()
    'training cost'
    """
    runs = _validate_runs(runs)
    attribute, ylabel = _select_score_attribute(runs)
    curves = {
        run: pd.DataFrame({"score": getattr(run, attribute)}, 1 + np.arange(len(run.costs)))
        for run in runs
    }
    return _plot_groups(ax, curves, "epoch", ylabel)


def record(runs: Run | Iterable[Run], name: str | Sequence[str], ax: Axes | None = None) -> Axes:
    """Plot records by step for each configuration: their mean and min-max range over seeds.

    Args:
        runs: The result of `train` or `sweep`.
        name: A key of `run.records`, or a sequence of keys. A record that is an array or a pytree
            gets one line for each element.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    >>> options = {"optimizer": optax.sgd(1.0), "record": {"bias": lambda params: params[0][1]}}
    >>> runs = jaxnn.sweep(jaxnn.mlp([1, 1]), [[1]], [1], epochs=9, **options)
    >>> jaxnn.plot.record(runs, "bias").get_ylabel()
    'bias'
    """
    names = [name] if isinstance(name, str) else list(name)
    curves = {run: _tabulate_records(run, names) for run in _validate_runs(runs, names)}
    return _plot_groups(ax, curves, "step", ", ".join(names))


def scores(
    runs: Iterable[Run], against: str, record: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the final score against one setting: its mean and min-max range over seeds.

    Args:
        runs: The result of `sweep`. Each combination of the other settings gets one line.
        against: A key of the sweep's grid, or of `run.architecture`, such as "parameters".
        record: The name of a record whose last value is plotted instead of the score.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes.

    >>> nets = [jaxnn.mlp([1, width, 1]) for width in (2, 8, 32)]
    >>> runs = jaxnn.sweep(nets, [[1]], [1], optimizer=optax.sgd(1.0), epochs=9)
    >>> jaxnn.plot.scores(runs, "parameters").get_xscale()
    'log'
    """
    runs = _validate_runs(runs, [record] if record else [])
    if against not in get_settings(runs[0]):
        raise ValueError(f"against must be one of {list(get_settings(runs[0]))}; got {against!r}.")
    settings = [get_settings(run).get(against) for run in runs]
    is_numeric = all(isinstance(setting, Real) for setting in settings)
    indices, categories = pd.factorize(pd.Series(format_setting(runs, against).values()))
    points = {}
    for run, x in zip(runs, np.array(settings, float) if is_numeric else indices, strict=True):
        values = _tabulate_records(run, [record]).tail(1) if record else pd.DataFrame([run.score])
        points[run] = values.set_axis(np.full(len(values), x))
    axes = _plot_groups(ax, points, against, record or _select_score_attribute(runs)[1], against)
    if not is_numeric:
        axes.set_xticks(range(len(categories)), map(escape_mathtext, categories))
    elif _needs_log_scale(np.array(settings, float)):
        axes.set_xscale("log")
    return axes


def _validate_runs(runs: Run | Iterable[Run], record_names: Sequence[str] = ()) -> list[Run]:
    runs = [runs] if isinstance(runs, Run) else list(runs)
    if (types := {type(run) for run in runs}) != {Run}:
        raise ValueError(f"runs must be at least one run of train or sweep; got {list(types)}.")
    if unknown_names := [name for name in record_names if name not in runs[0].records]:
        raise ValueError(
            f"The record name must be one of {list(runs[0].records)}; got {unknown_names[0]!r}."
        )
    return runs


def _select_score_attribute(runs: list[Run]) -> tuple[str, str]:
    """Return the name and the axis label of the most specific score history that all runs have."""
    for name, label in ("validation_metrics", "metric"), ("validation_costs", "validation cost"):
        if all(getattr(run, name) is not None for run in runs):
            return name, label
    return "costs", "training cost"


def _tabulate_records(run: Run, names: list[str]) -> pd.DataFrame:
    """Return a frame indexed by step, with a column for each scalar element of the records."""
    columns = {}
    # JAX sorts the keys of a dict, but keeps the order of an OrderedDict.
    records = OrderedDict((name, run.records.get(name)) for name in names)
    for path, leaf in jax.tree.leaves_with_path(records):
        label = jax.tree_util.keystr(path, simple=True, separator=".")
        if (element_count := math.prod(leaf.shape[1:])) > MAX_RECORD_ELEMENTS:
            raise ValueError(
                f"A plotted record may have at most {MAX_RECORD_ELEMENTS} elements per array; "
                f"{label!r} has {element_count}."
            )
        for index, values in enumerate(leaf.reshape(len(leaf), element_count).T):
            columns[f"{label}[{index}]" if leaf.ndim > 1 else label] = values.astype(float)
    return pd.DataFrame(columns, run.record_steps)


def _plot_groups(
    ax: Axes | None,
    curves: dict[Run, pd.DataFrame],
    xlabel: str,
    ylabel: str,
    x_setting: str = "",
) -> Axes:
    """Draw one line for each group of runs and each column of their frames, whose index is x."""
    axes = prepare_axes(ax, xlabel=escape_mathtext(xlabel), ylabel=escape_mathtext(ylabel))
    all_points = pd.concat(curves.values())
    for group_label, group in group_runs(list(curves), x_setting).items():
        if diverged_count := sum(run.diverged is not None for run in group):
            group_label += f" ({diverged_count} of {len(group)} diverged)"
        # A diverged run contributes its columns but no rows, so that it still gets a legend entry.
        points = pd.concat(curves[run].iloc[: None if run.diverged is None else 0] for run in group)
        for name, values in points.astype(float).items():
            label = f"{name}, {group_label}" if len(all_points.columns) > 1 else group_label
            _draw_mean_and_range(axes, values, label.strip(", "), has_markers=bool(x_setting))
    _configure_scales(axes, all_points.index.to_numpy())
    return add_side_legend(axes, resize_figure=ax is None)


def _draw_mean_and_range(ax: Axes, values: pd.Series, label: str, has_markers: bool) -> None:
    """Draw the mean and the min-max range of the finite `values` at each x in their index."""
    summary = values[np.isfinite(values)].groupby(level=0).agg(["mean", "min", "max"])
    x, mean, minimum, maximum = summary.reset_index().to_numpy(float).T
    [line] = ax.plot(
        x,
        mean,
        linestyle=LINE_STYLES[len(ax.lines) // COLOR_CYCLE_LENGTH % len(LINE_STYLES)],
        marker="o" if has_markers or len(x) == 1 else "",
        label=escape_mathtext(label),
    )
    if (minimum < maximum).any():
        ax.fill_between(x, minimum, maximum, color=line.get_color(), alpha=0.2, linewidth=0)


def _needs_log_scale(values: np.ndarray) -> bool:
    """Return whether the finite `values` are positive and span an order of magnitude."""
    values = values[np.isfinite(values)]
    return len(values) > 0 and 0 < MIN_LOG_SCALE_RATIO * values.min() < values.max()


def _configure_scales(ax: Axes, x: np.ndarray) -> None:
    """Use integer ticks if `x` has only integers, and a log y-axis if the lines need it."""
    if (x == np.floor(x)).all():
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if _needs_log_scale(np.concatenate([[], *(line.get_ydata() for line in ax.lines)])):
        ax.set_yscale("log")
