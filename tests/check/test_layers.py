from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
from benchmarks.planted import Affine, Dropout
from jaxnn import Dense, Scale, check_gradients, check_layer
from jaxnn.analysis import Outer

X = np.random.default_rng(0).normal(size=(6, 4))


class NumPyScale(Scale):
    def forward(self, params, x, key):
        return np.asarray(x) * np.asarray(params[0]), np.asarray(x)

    def backward(self, params, x, dy):
        return dy * params[0], ((x * dy).sum(axis=0), None)


class ScaleWithoutWeightInDx(Scale):
    def backward(self, params, x, dy):
        return dy, super().backward(params, x, dy)[1]


@pytest.mark.parametrize(
    "layer",
    [
        Dense(3, "relu", dropout=0.5),
        Dense(3, "softmax", bias=False),
        NumPyScale(),
        Dropout(lambda dy, mask: 2 * dy * mask),
    ],
)
@pytest.mark.parametrize("scale", [1e-4, 1])
def test_correct_layer_passes(layer, scale):
    report = check_layer(layer, X * scale)
    assert report.ok, report


@pytest.mark.parametrize(
    ("layer", "path", "piece"),
    [
        (ScaleWithoutWeightInDx(), "['x']", "dx"),
        (Affine("db", lambda x, W, dy: 0 * dy[0] + len(x)), "['params'][1]", "db"),
        (Affine("dW", lambda x, W, dy: x @ dy), "", "backward"),
    ],
    ids=["hidden by initial weights of one", "hidden by a cotangent of ones", "raises"],
)
def test_wrong_component_is_named(layer, path, piece):
    report = check_layer(layer, X)
    assert ([f.path for f in report.failures], report.piece) == ([path], piece)
    assert report.culprit is None


def test_dead_layer_is_inconclusive():
    report = check_layer(Dense(2, "relu"), X, params=(np.ones((4, 2)), np.full(2, -100.0)))
    assert report.inconclusive


def test_one_dimensional_input_is_rejected():
    with pytest.raises(ValueError, match="rows, inputs"):
        check_layer(Scale(), X[0])


@dataclass(frozen=True)
class Linear:
    """`x @ W`, doubled in training mode, with an optional `bug`."""

    bug: str | None = None

    def init(self, key, input_size):
        return (jnp.eye(input_size), None), input_size

    def forward(self, params, x, key):
        factor = 1.0 if key is None else 2.0
        return factor * x @ params[0], (x, 2.0 if self.bug == "evaluation" else factor)

    def backward(self, params, cache, dy):
        x, factor = cache
        results = factor * dy @ params[0].T, (factor * x.T @ dy, None)
        return results[::-1] if self.bug == "order" else results

    def row_gradients(self, params, cache, dy):
        x, factor = cache
        arguments = x, factor * dy
        return Outer(*(arguments[::-1] if self.bug == "row_gradients" else arguments)), None


@pytest.mark.parametrize(
    ("bug", "piece", "expected_text"),
    [
        (None, None, "OK"),
        ("evaluation", "dW", "Only in evaluation mode"),
        ("row_gradients", "row_gradients", "disagree with backward: a transpose"),
        ("order", "backward", "wrong order: expected (dx, dparams)"),
    ],
)
def test_both_modes_and_per_example_gradients_are_checked(bug, piece, expected_text):
    net = jaxnn.Network(4, [Scale(), Linear(bug)], "squared_error")
    network_report = check_gradients(net, jaxnn.init(net, jax.random.key(0)), X, X[::-1])
    assert network_report.culprit == (1 if bug else None)
    for report in (network_report, check_layer(Linear(bug), X)):
        assert (report.ok, report.piece) == (bug is None, piece)
        assert expected_text in str(report)


def test_error_inside_a_concatenation_is_located():
    report = check_layer(jaxnn.Concatenate([Scale(), ScaleWithoutWeightInDx()]), X)
    assert (report.place, report.piece) == ((1,), "dx")


def test_unchecked_evaluation_mode_is_listed():
    report = check_layer(Dropout(lambda dy, mask: 2 * dy * mask), X)
    assert "Not checked: evaluation mode, where forward raises" in str(report)


def test_false_declaration_of_independent_rows_fails():
    class Center:
        spec = jaxnn.LayerSpec(batch_dependent=False)

        def init(self, key, input_size):
            return (None, None), input_size

        def forward(self, params, x, key):
            return x - x.mean(axis=0, keepdims=True), None

    assert "batch_dependent=True" in check_layer(Center(), X).cause


def test_edited_code_is_checked_again():
    factors = [1.0]
    layer = Affine("db", lambda x, W, dy: factors[0] * dy.sum(axis=0))
    assert check_layer(layer, X).ok
    factors[0] = 3.0
    assert check_layer(layer, X).piece == "db"


def test_inconclusive_evaluation_mode_is_listed():
    class TrainingOnly:
        def init(self, key, input_size):
            return (), input_size

        def forward(self, params, x, key):
            factor = 0.0 if key is None else 2.0
            return factor * x, factor

        def backward(self, params, factor, dy):
            return factor * dy, ()

    report = jaxnn.check_layer(TrainingOnly(), [[0.5, -1.0], [2.0, 0.1]])
    assert report.ok and "Not checked: evaluation mode, where every gradient" in str(report)
