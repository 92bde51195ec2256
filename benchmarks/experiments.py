"""The two reference experiments in jaxnn and PyTorch, in new processes, compilation included."""

import time
from typing import NamedTuple

import jax
import numpy as np
import optax
from sklearn.datasets import load_iris

import jaxnn
from benchmarks import common


class Experiment(NamedTuple):
    net: jaxnn.Network
    learning_rate: float
    batch_size: int
    arrays: list[np.ndarray]  # x, y, x_test and y_test


def load_experiment(name):
    if name == "gas":
        x, y = common.load_gas()
        x, x_test, y, y_test = jaxnn.split(x[y <= 2], y[y <= 2, None] == 2)
        scale, net = jaxnn.fit_scaler(x), jaxnn.mlp([128, 200, 100, 1])
        learning_rate, batch_size = 0.01, len(x)
    else:
        x, y = load_iris(return_X_y=True)
        x, x_test, y, y_test = jaxnn.split(x, np.eye(3)[y], test=10)
        scale = jaxnn.fit_scaler(x, "minmax")
        net = jaxnn.mlp([4, 6, 3], "sigmoid", "sigmoid", "squared_error", bias=False)
        learning_rate, batch_size = 0.3, 1
    arrays = [np.float32(array) for array in (scale(x), y, scale(x_test), y_test)]
    return Experiment(net, learning_rate, batch_size, arrays)


def run_jaxnn(name, epoch_count):
    """Return the training time in seconds and the test accuracy."""
    net, learning_rate, batch_size, (x, y, x_test, y_test) = load_experiment(name)
    options = {"epochs": epoch_count, "batch_size": batch_size, "shuffle": False}
    start_time = time.perf_counter()
    params = jaxnn.init(net, jax.random.key(0))
    run = jaxnn.train(net, params, x, y, optimizer=optax.sgd(learning_rate), **options)
    return time.perf_counter() - start_time, jaxnn.accuracy(net, run.params, x_test, y_test)


def run_torch(name, epoch_count):
    """Return the training time in seconds and the test accuracy."""
    import torch

    net, learning_rate, batch_size, arrays = load_experiment(name)
    x, y, x_test, y_test = (torch.tensor(a, device=common.get_torch_device()) for a in arrays)
    torch.manual_seed(0)
    first_layer = net.layers[0]
    sizes = [net.inputs, *(layer.outputs for layer in net.layers)]
    model = common.build_torch_mlp(sizes, first_layer.activation.name, bias=first_layer.bias)

    def compute_cost(x, y):
        if name == "gas":
            return torch.nn.functional.binary_cross_entropy_with_logits(model(x), y)
        return 0.5 * ((model(x).sigmoid() - y) ** 2).sum()

    sgd = torch.optim.SGD(model.parameters(), learning_rate, fused=True)
    start_time = time.perf_counter()
    common.train_torch_epochs(compute_cost, sgd, x, y, batch_size, epoch_count, shuffle=False)
    elapsed = time.perf_counter() - start_time
    logits = model(x_test)
    is_correct = (logits > 0) == y_test if name == "gas" else logits.argmax(1) == y_test.argmax(1)
    return elapsed, is_correct.float().mean().item()


if __name__ == "__main__":
    common.get_data_directory()
    common.print_header("Experiment", "jaxnn (s)", "PyTorch (s)", "Ratio", "Accuracy", "PyTorch's")
    for name, epoch_count in ("gas", 5000), ("iris row by row", 50), ("iris row by row", 2000):
        seconds, accuracy = common.run_in_new_process(run_jaxnn, name, epoch_count)
        torch_seconds, torch_accuracy = common.run_in_new_process(run_torch, name, epoch_count)
        common.print_row(
            f"{name}, {epoch_count:,} epochs",
            seconds,
            torch_seconds,
            torch_seconds / seconds,
            f"{accuracy:.2%}",
            f"{torch_accuracy:.2%}",
        )
