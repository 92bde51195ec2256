"""The reference experiments on public data sets."""

import json

import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_svmlight_files

import jaxnn


def build_textbook_network(sizes):
    return jaxnn.mlp(sizes, "sigmoid", "sigmoid", "squared_error", bias=False)


def test_textbook_iris_run_is_reproduced(data):
    book = json.loads((data / "book/iris_run.json").read_text())
    net, x, labels = (
        build_textbook_network(book["sizes"]),
        np.array(book["x"]),
        np.array(book["labels"]),
    )
    params = [(np.array(W), None) for W in book["initial_weights"]]
    optimizer, train_count = optax.sgd(book["learning_rate"]), book["train_rows"]
    for epochs, weights_key in (1, "weights_after_one_epoch"), (book["epochs"], "final_weights"):
        y = np.eye(3)[labels[:train_count]]
        run = jaxnn.train(
            net,
            params,
            x[:train_count],
            y,
            optimizer=optimizer,
            epochs=epochs,
            batch_size=1,
            shuffle=False,
        )
        for (W, _), expected in zip(run.params, book[weights_key], strict=True):
            np.testing.assert_allclose(W, expected, rtol=0, atol=1e-9)
    result = jaxnn.validate(net, run.params, x[train_count:], labels[train_count:], np.argmax)
    assert list(result) == book["validation"]


def test_textbook_network_classifies_wine(data):
    wine = np.loadtxt(data / "book/wine.csv", delimiter=",")
    x, x_test, y, y_test = jaxnn.split(wine[:, 1:], wine[:, 0].astype(int) - 1, test=28)
    scale, net = jaxnn.fit_scaler(x, "minmax"), build_textbook_network([13, 7, 3])
    params = jaxnn.init(net, jax.random.key(0))
    options = {"epochs": 10, "batch_size": 1, "shuffle": False}
    run = jaxnn.train(net, params, scale(x), np.eye(3)[y], optimizer=optax.sgd(0.9), **options)
    correct, total, _ = jaxnn.validate(net, run.params, scale(x_test), y_test, np.argmax)
    assert total == 28 and correct >= 26


@pytest.mark.slow
def test_gas_network_classifies_two_gases(data):
    parts = load_svmlight_files([data / f"gas/batch{i}.dat" for i in range(1, 11)])
    x, gas = np.vstack([part.toarray() for part in parts[::2]]), np.concatenate(parts[1::2])
    x, x_test, y, y_test = jaxnn.split(x[gas <= 2], gas[gas <= 2] == 2)
    assert len(x) + len(x_test) == 5491
    scale, net = jaxnn.fit_scaler(x), jaxnn.mlp([128, 200, 100, 1])
    params = jaxnn.init(net, jax.random.key(0))
    run = jaxnn.train(net, params, scale(x), y, optimizer=optax.sgd(0.01), epochs=5000)
    assert jaxnn.accuracy(net, run.params, scale(x_test), y_test) >= 0.99
