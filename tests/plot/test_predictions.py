"""The decision boundary, confusion matrix and predicted-against-true plots."""

import numpy as np
import pytest

import jaxnn
from jaxnn import plot

X = np.random.default_rng(0).normal(size=(50, 2))
Y = (X[:, 0] > 0).astype(int)


@pytest.mark.parametrize("W", [[[1.0], [0.0]], [[0.0, 1.0], [0.0, 0.0]]])
def test_boundary_regions_match_network_predictions(ax, W):
    net = jaxnn.mlp(np.shape(W), bias=False)
    mesh, class_0, class_1 = plot.boundary(net, [(np.float32(W), None)], X, Y, ax).collections
    corners = mesh.get_coordinates()[..., 0]
    np.testing.assert_array_equal(mesh.get_array(), corners[1:, 1:] + corners[:-1, :-1] > 0)
    np.testing.assert_array_equal(class_1.get_offsets(), X[Y == 1])
    np.testing.assert_array_equal(class_0.get_offsets(), X[Y == 0])


@pytest.mark.usefixtures("close_figures")
def test_boundary_legend_with_many_classes_fits_in_new_figure():
    params = [(np.zeros((2, 40), np.float32), None)]
    ax = plot.boundary(jaxnn.mlp([2, 40], bias=False), params, X, Y)
    ax.figure.draw_without_rendering()
    assert ax.figure.bbox.count_contains(ax.get_legend().get_window_extent().corners()) == 4


@pytest.mark.parametrize(
    ("expected", "predicted", "labels"),
    [
        (["$^$", "$^$", "$^$", "b"], ["$^$", "b", "b", "b"], None),
        ([0, 0, 0, 1], np.array([[0.0], [1], [1], [1]]), ["$^$", "b"]),
    ],
)
def test_confusion_has_one_row_per_true_class(ax, expected, predicted, labels):
    plot.confusion(expected, predicted, labels, ax)  # Rendering fails if "$^$" is read as mathtext.
    cells = {tuple(text.get_position()): text.get_text() for text in ax.texts}
    assert cells == {(0, 0): "1", (1, 0): "2", (1, 1): "1"}
    assert ax.get_yticklabels()[1].get_text() == "b"


@pytest.mark.usefixtures("close_figures")
def test_confusion_with_long_labels_fits_in_new_figure():
    ax = plot.confusion([0, 1, 2], [0, 1, 2], ["a", "b", "payment declined by the issuing bank"])
    ax.figure.draw_without_rendering()
    assert ax.yaxis.label.get_window_extent().x0 >= 0
    assert ax.get_xticklabels()[0].get_rotation() == 45


def test_confusion_names_classes_as_the_true_values_spell_them(ax):
    plot.confusion([False, True], [1, 1], ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["False", "True"]


@pytest.mark.parametrize(("offset", "expected_scale"), [(0, "log"), (-0.5, "symlog")])
def test_heavy_tailed_values_use_logarithmic_scales(ax, rng, offset, expected_scale):
    y = rng.lognormal(0, 1.5, 2000) + offset
    plot.predicted(y, y, ax)
    axis_fractions = ax.transLimits.transform(ax.transScale.transform(np.c_[y, y]))[:, 0]
    assert ax.get_xscale() == expected_scale
    assert np.ptp(np.quantile(axis_fractions, [0.05, 0.95])) > 0.25


def test_predicted_values_are_plotted_against_true_values(ax):
    plot.predicted([1, 2], [[3], [5]], ax)
    assert ax.collections[0].get_offsets().tolist() == [[1, 3], [2, 5]]
    assert ax.get_xlim() == ax.get_ylim()


@pytest.mark.parametrize(
    ("draw", "arguments", "message"),
    [
        (plot.boundary, (jaxnn.mlp([3, 2]), None, X, Y), "2 inputs"),
        (plot.boundary, (jaxnn.mlp([2, 2]), None, X, Y + 1), "from 0 to 1.*got 2"),
        (plot.confusion, ([1, None], [1, 1]), "no missing labels"),
        (plot.confusion, ([1, 2], [1]), "the same shape"),
        (plot.confusion, ([[1, 2]], [[1, 2]]), "one class per row"),
        (plot.confusion, (["a"], ["b"], ["a"]), r"for the classes \['a', 'b'\]"),
        (plot.confusion, (["a"], ["a"], ["a", "a"]), "every class once"),
    ],
)
def test_invalid_arguments_are_rejected(draw, arguments, message):
    with pytest.raises(ValueError, match=message):
        draw(*arguments)
