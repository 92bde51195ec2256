"""The plots of training runs and sweeps, and `sweep_frame`."""

import copy
from functools import cache, partial

import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

import jaxnn
from jaxnn import plot

X = np.random.default_rng(0).normal(size=(50, 2))
Y = (X[:, 0] > 0).astype(int)


@cache
def train_sweep():
    nets = [jaxnn.mlp([2, width, 1]) for width in (3, 40)]
    return jaxnn.sweep(
        nets, X, Y, optimizer=optax.sgd, grid={"learning_rate": [0.3, 0.01], "momentum": [0.5]},
        seeds=range(3), epochs=4, record={"W": lambda params: params[0][0][:, 0]}, every=2,
        validation=(X, Y), metric=lambda outputs, y: np.mean((outputs[:, 0] > 0.5) != y),
    )  # fmt: skip


def build_run(costs=(1.0,), validation_costs=None, **overrides):
    """Return a `Run` with the given history, no metric, no records and no settings."""
    fields = {
        "costs": np.array(costs),
        "validation_costs": validation_costs,
        "validation_metrics": None,
        "best_epoch": None,
        "params_epoch": len(costs),
        "architecture": {},
        "settings": {},
        "records": {},
        "record_steps": np.array([1, 2]),
    }
    return copy.replace(train_sweep()[0], **fields | overrides)


def create_axes():
    return Figure(layout="constrained").subplots()


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_line_values(ax):
    return [list(line.get_ydata()) for line in ax.lines]


def test_cost_epochs_start_at_one(ax):
    assert plot.costs(build_run([30, 2, 1], [4, 3, 5], best_epoch=2), ax) is ax
    training, validation, best_epoch = ax.lines
    assert training.get_xydata().tolist() == [[1, 30], [2, 2], [3, 1]]
    assert list(validation.get_ydata()) == [4, 3, 5]
    assert (best_epoch.get_xdata()[0], ax.get_yscale()) == (2, "log")


@pytest.mark.usefixtures("close_figures")
def test_each_call_without_axes_creates_new_figure():
    first, second = plot.costs(build_run([1, 0])), plot.costs(build_run([np.nan]))
    assert first.figure is not second.figure
    assert first.get_yscale() == "linear"


def test_sweep_averages_over_seeds_and_excludes_diverged_runs(ax):
    runs = [
        build_run([9, 9, 9], [4, 2, 1], settings={"a": 1}),
        build_run([9, 9], [2, 4], settings={"a": 1}),
        build_run([9], [np.inf], settings={"a": 1}, diverged=1),
        build_run([], [], settings={"a": 1}, network=1, diverged=1),
    ]
    plot.sweep(runs, ax)
    assert get_line_values(ax)[0] == [3, 3, 1]
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {1, 2, 4}
    assert get_legend_labels(ax) == ["network=0 (1 of 3 diverged)", "network=1 (1 of 1 diverged)"]


@pytest.mark.parametrize("draw", [plot.sweep, partial(plot.record, name="W")])
def test_legend_names_varying_settings_and_lies_outside_axes(draw):
    runs = [
        copy.replace(run, architecture=run.architecture | {"dropout": rate})
        for run in train_sweep()
        for rate in (0, 0.5)
    ]
    ax = draw(runs, ax=create_axes())
    ax.figure.draw_without_rendering()
    assert get_legend_labels(ax)[0].endswith("learning_rate=0.3, sizes=2-3-1, dropout=0")
    assert ax.get_legend().get_window_extent().x0 >= ax.get_window_extent().x1


@pytest.mark.usefixtures("close_figures")
@pytest.mark.parametrize("draw", [plot.sweep, partial(plot.scores, against="network")])
def test_new_figure_is_widened_to_fit_large_legend(draw):
    runs = [build_run(settings={"a_setting_with_a_long_name": index / 7}) for index in range(40)]
    ax = draw(runs)
    ax.figure.draw_without_rendering()
    assert ax.figure.bbox.count_contains(ax.get_legend().get_window_extent().corners()) == 4
    assert ax.get_window_extent().width > 4 * ax.figure.dpi


def test_sweep_and_scores_plot_mean_metric_over_seeds(ax):
    runs = train_sweep()
    expected = np.mean([run.validation_metrics for run in runs[:3]], axis=0)
    np.testing.assert_allclose(get_line_values(plot.sweep(runs, ax))[0], expected)
    lines = plot.scores(runs, "learning_rate", ax=create_axes()).lines
    assert len(lines) == 2
    np.testing.assert_allclose(lines[0].get_xydata()[1], [0.3, expected[-1]])
    assert plot.costs(runs[0], create_axes()).figure.axes[1].get_ylabel() == "metric"


def test_record_plots_mean_over_seeds(ax):
    runs = train_sweep()
    line = plot.record(runs, "W", ax).lines[1]
    expected = np.mean([run.records["W"][:, 1] for run in runs[:3]], axis=0)
    np.testing.assert_allclose(line.get_xydata(), np.c_[[2, 4], expected], rtol=1e-6)


def test_scores_support_numeric_and_categorical_architecture_settings(ax):
    lines = plot.scores(train_sweep(), "parameters", ax=create_axes()).lines
    assert [list(line.get_xdata()) for line in lines] == [[13, 161], [13, 161]]
    plot.scores(train_sweep(), "sizes", ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["2-3-1", "2-40-1"]


@pytest.mark.parametrize("rates", [[0.99999, 0.999999], [*map(optax.constant_schedule, (0.1, 1))]])
def test_settings_with_identical_short_text_get_separate_lines(rates):
    runs = [
        build_run([score], score=score, settings={"learning_rate": rate})
        for score, rate in zip([3.0, 4.0], rates, strict=True)
    ]
    assert get_line_values(plot.sweep(runs, create_axes())) == [[3], [4]]
    assert get_line_values(plot.scores(runs, "learning_rate", ax=create_axes())) == [[3, 4]]


def test_records_of_different_sizes_plot_every_element():
    runs = [
        build_run(records={"k": np.array([values] * 2)}, settings={"depth": len(values)})
        for values in ([5], [5, 6])
    ]
    assert get_line_values(plot.record(runs, "k", create_axes())) == [[5, 5], [5, 5], [6, 6]]
    assert get_line_values(plot.scores(runs, "depth", "k", create_axes())) == [[5, 5], [6]]


def test_pytree_record_gets_one_line_and_one_column_per_leaf(ax):
    norms = {"decoder": [np.array([1.0, 2.0]), None], "encoder": np.array([[3.0, 5.0], [4.0, 6.0]])}
    run = build_run(records={"norms": norms, "cost": np.array([7.0, 8.0])})
    plot.record(run, ["norms", "cost"], ax)
    assert get_line_values(ax) == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert get_legend_labels(ax) == [
        "norms.decoder.0",
        "norms.encoder[0]",
        "norms.encoder[1]",
        "cost",
    ]
    [row] = jaxnn.sweep_frame([run]).to_dict("records")
    assert (row["norms.decoder.0"], list(row["norms.encoder"]), row["record_cost"]) == (
        2,
        [4, 6],
        8,
    )
    assert list(jaxnn.sweep_frame([run], by_step=True)["norms.decoder.0"]) == [1, 2]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.sweep([]), "at least one run"),
        (lambda: plot.sweep([train_sweep()]), "at least one run.*list"),
        (lambda: plot.costs([build_run()]), r"result of jaxnn\.train; got list"),
        (lambda: plot.record(train_sweep(), "b"), r"one of \['W'\]; got 'b'"),
        (lambda: plot.record(build_run(records={"b": np.ones((2, 11))}), "b"), "'b' has 11"),
        (lambda: plot.scores(train_sweep(), "width"), "against must be one of"),
    ],
)
def test_invalid_arguments_are_rejected(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
