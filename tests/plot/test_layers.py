"""The plots of activations and gradients."""

from itertools import pairwise

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn import plot
from jaxnn.core.api import BlockTrace

X = np.random.default_rng(0).normal(size=(50, 2))
Y = (X[:, 0] > 0).astype(int)
KEY = jax.random.key(0)

for_each_plot = pytest.mark.parametrize("draw", [plot.activations, plot.gradients])


@for_each_plot
@pytest.mark.parametrize("input_scale", [1e-4, 1])
def test_dead_and_saturated_units_are_counted(ax, draw, input_scale):
    layers = [jaxnn.Dense(6, "relu"), jaxnn.Dense(5, "tanh", dropout=0.3), jaxnn.Scale()]
    net = jaxnn.Network(2, [*layers, jaxnn.Dense(2, "softmax")], "cross_entropy")
    params = jax.tree.map(np.array, jaxnn.init(net, KEY))
    params[0][1][:2], params[1][1][:3] = -100, 8
    draw(jaxnn.trace(net, params, X * input_scale, Y, key=jax.random.key(1)), ax)
    assert [label.get_text() for label in ax.get_xticklabels()[:3]] == [
        "0\n6 units\n2 dead",
        "1\n5 units\n3 saturated",
        "2\n5 units",
    ]
    markers = {collection.get_label(): collection.get_offsets() for collection in ax.collections}
    assert np.round(markers["dead"][:, 0]).tolist() == [0, 0]


def test_plotted_gradient_rms_matches_backprop(ax):
    net = jaxnn.mlp([2, 3, 1], "tanh", bias=False)
    params = jaxnn.init(net, KEY)
    [line] = plot.gradients(jaxnn.trace(net, params, X, Y), ax).lines
    gradients = jaxnn.backprop(net, params, X, Y)
    expected = [np.linalg.norm(dW) / np.sqrt(dW.size) for dW, _ in gradients]
    np.testing.assert_allclose(line.get_ydata(), expected, rtol=1e-5)


@pytest.fixture(scope="module")
def saturated_traces():
    """Traces of a dense layer, a residual block and an output layer, from very large inputs."""
    dense = jaxnn.Dense(128, "tanh")
    layers = [dense, jaxnn.Residual([jaxnn.LayerNorm(), dense]), jaxnn.Dense(2, "softmax")]
    net = jaxnn.Network(2, layers, "cross_entropy")
    return jaxnn.trace(net, jaxnn.init(net, KEY), 1e3 * X[:8], Y[:8])


@pytest.mark.slow
@for_each_plot
@pytest.mark.parametrize("depth", [5, 6, 11, 20, 40])
@pytest.mark.parametrize("use_blocks", [False, True])
def test_layer_tick_labels_do_not_overlap(ax, saturated_traces, draw, depth, use_blocks):
    dense, block, output = saturated_traces
    assert isinstance(block, BlockTrace)
    draw([dense, *[block if use_blocks else dense] * (depth - 2), output], ax)
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert len(boxes) >= 4
    assert not any(left.overlaps(right) for left, right in pairwise(boxes))


@for_each_plot
def test_non_trace_argument_is_rejected(draw):
    with pytest.raises(ValueError, match=r"result of jaxnn\.trace.*got ndarray"):
        draw(X)
