"""Step time of `train` and its peers after compilation, with float32, Adam and shuffling.

`python -m benchmarks.training CHART.png` also draws the chart that the README shows.
"""

import math
import os
import sys
import warnings
from functools import partial
from itertools import pairwise
from statistics import geometric_mean
from typing import NamedTuple

import jax
import numpy as np
import optax

import jaxnn
from benchmarks import common

MATMUL_SIZE = 2048
KERAS_STEPS_PER_CALL = 32


class Shape(NamedTuple):
    sizes: list[int]
    batch: int
    rows: int
    activation: str = "relu"
    dropout: float = 0.0

    def count_flops(self):
        """Return the operations in a step's matrix products. The first layer computes no dx."""
        mean_batch_size = self.rows / math.ceil(self.rows / self.batch)
        weight_counts = [fan_in * fan_out for fan_in, fan_out in pairwise(self.sizes)]
        return mean_batch_size * (6 * sum(weight_counts) - 2 * weight_counts[0])

    def __str__(self):
        batch = f"all {self.rows}" if self.batch == self.rows else self.batch
        labels = [f"{'-'.join(map(str, self.sizes))} × {batch}"]
        if self.activation != "relu":
            labels.append(self.activation)
        if self.dropout:
            labels.append("dropout")
        return ", ".join(labels)


TUNED_SHAPES = [
    Shape([4, 6, 3], 1, 150),
    Shape([13, 7, 3], 16, 1600, "tanh"),
    Shape([7, 19, 11, 5], 8, 1000),
    Shape([20, 32, 32, 3], 32, 4096),
    Shape([54, 100, 7], 200, 8000),
    Shape([200, 128, 128, 128, 2], 128, 8192, "gelu", 0.2),
    Shape([64, 256, 256, 10], 256, 8192),
    Shape([784, 512, 512, 10], 128, 4096, "gelu", 0.1),
    Shape([128, 200, 100, 2], 4392, 4392),
    Shape([784, 1024, 1024, 10], 1024, 8192),
]
UNTUNED_SHAPES = [
    Shape([9, 24, 2], 4, 600, "tanh"),
    Shape([85, 150, 75, 12], 96, 9000, "relu", 0.25),
    Shape([25, 96, 96, 3], 7000, 7000, "gelu"),
    Shape([500, 300, 300, 40], 384, 7680),
]


# Each factory returns a function that trains for a given number of epochs, or None if the library
# lacks a feature of the shape.
def make_jaxnn_trainer(shape, x, y, gradient="backprop"):
    net = jaxnn.mlp(shape.sizes, shape.activation, dropout=shape.dropout)
    params, adam = jaxnn.init(net, jax.random.key(0)), optax.adam(common.LEARNING_RATE)
    options = {"optimizer": adam, "batch_size": shape.batch, "gradient": gradient}
    return lambda epoch_count: jaxnn.train(net, params, x, y, epochs=epoch_count, **options)


def make_scan_trainer(shape, x, y):
    activation = getattr(jax.nn, shape.activation)

    def compute_cost(params, hidden, y, key):
        for index, (W, b) in enumerate(params[:-1]):
            hidden = activation(hidden @ W + b)
            if shape.dropout:
                keep_rate = 1 - shape.dropout
                mask = jax.random.bernoulli(jax.random.fold_in(key, index), keep_rate, hidden.shape)
                hidden = hidden * mask / keep_rate
        W, b = params[-1]
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ W + b, y).mean()

    params = jaxnn.init(jaxnn.mlp(shape.sizes, shape.activation), jax.random.key(0))
    return common.make_scan_trainer(compute_cost, params, x, y, shape.batch)


def make_torch_trainer(shape, x, y):
    model = common.build_torch_mlp(shape.sizes, shape.activation, shape.dropout)
    return common.make_torch_trainer(model, x, y, shape.batch)


def make_compiled_torch_trainer(shape, x, y):
    model = common.build_torch_mlp(shape.sizes, shape.activation, shape.dropout)
    return common.make_torch_trainer(model, x, y, shape.batch, compiled=True)


def make_sklearn_trainer(shape, x, y):
    from sklearn.neural_network import MLPClassifier

    def train_epochs(epoch_count):
        model = MLPClassifier(
            shape.sizes[1:-1],
            shape.activation,
            alpha=0,
            batch_size=shape.batch,
            max_iter=epoch_count,
            n_iter_no_change=epoch_count,
        )
        with warnings.catch_warnings(action="ignore"):
            model.fit(x, y)

    return None if shape.dropout or shape.activation == "gelu" else train_epochs


def make_keras_trainer(shape, x, y):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    layers = [keras.Input(x.shape[1:])]
    for width in shape.sizes[1:-1]:
        layers += [keras.layers.Dense(width, shape.activation)]
        layers += [keras.layers.Dropout(shape.dropout)] if shape.dropout else []
    model = keras.Sequential([*layers, keras.layers.Dense(shape.sizes[-1])])
    model.compile(
        keras.optimizers.Adam(common.LEARNING_RATE),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        jit_compile=True,
        steps_per_execution=min(KERAS_STEPS_PER_CALL, math.ceil(shape.rows / shape.batch)),
    )
    return lambda epoch_count: model.fit(x, y, shape.batch, epoch_count, verbose=0)


TRAINERS = {
    "jaxnn": make_jaxnn_trainer,
    "autodiff": partial(make_jaxnn_trainer, gradient="autodiff"),
    "lax.scan": make_scan_trainer,
    "PyTorch": make_torch_trainer,
    "torch.compile": make_compiled_torch_trainer,
    "scikit-learn": make_sklearn_trainer,
    "Keras": make_keras_trainer,
}
CHART_MARKERS = {
    "lax.scan": "v",
    "PyTorch": "o",
    "torch.compile": "s",
    "scikit-learn": "^",
    "Keras": "D",
}


def measure_matmul_flop_rate():
    """Return the highest rate of JAX, NumPy and PyTorch on large square float32 matrices."""
    import torch

    matrix = np.random.default_rng(0).random((MATMUL_SIZE, MATMUL_SIZE), np.float32)
    array, tensor = jax.device_put(matrix), torch.tensor(matrix, device=common.get_torch_device())
    matmuls = (
        lambda: matrix @ matrix,
        lambda: jax.numpy.matmul(array, array, precision="highest").block_until_ready(),
        lambda: (tensor @ tensor)[0, 0].item(),
    )
    return 2 * MATMUL_SIZE**3 / min(common.measure_min_seconds(matmul) for matmul in matmuls)


def plot_speedups(step_seconds_by_shape, path):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(9, 5.5), layout="constrained")
    for name, marker in CHART_MARKERS.items():
        speedups = [row.get(name, np.nan) / row["jaxnn"] for row in step_seconds_by_shape.values()]
        if np.isfinite(speedups).any():
            ax.plot(speedups, list(step_seconds_by_shape), marker, label=name, alpha=0.85)
    ax.axvline(1, color="black")
    ax.set(xscale="log", xlabel="the peer's step time over jaxnn's (above 1, jaxnn is faster)")
    figure.text(0.01, 0.01, "† not tuned on")
    ticks = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]
    ax.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    ax.set_title("Training with Adam in float32: layer sizes × batch size", loc="left")
    ax.invert_yaxis()
    ax.grid(alpha=0.3)
    ax.legend(loc="center right")
    figure.savefig(path, dpi=100)


def main(trainers=TRAINERS, chart_path=None):
    shapes = [*TUNED_SHAPES, *UNTUNED_SHAPES]
    flop_rate, step_seconds_by_shape, first_call_seconds = 0.0, {}, {}
    for shape in shapes:
        # One slow measurement of the rate would inflate every fraction, so the highest counts.
        flop_rate = max(flop_rate, measure_matmul_flop_rate())
        label = f"{shape} †" if shape in UNTUNED_SHAPES else str(shape)
        timings = common.measure_step_seconds(shape, trainers)
        step_seconds_by_shape[label], first_call_seconds[label] = timings

    peers = list(trainers)[1:]
    print(f"Matrix products run at {flop_rate / 1e9:.0f} GFLOP/s.")
    common.print_header("Sizes × batch", "First call (s)", "µs per step", "Of the rate", *peers)
    for shape, (label, timings) in zip(shapes, step_seconds_by_shape.items(), strict=True):
        seconds = timings["jaxnn"]
        speedups = [timings[peer] / seconds if peer in timings else None for peer in peers]
        utilization = f"{shape.count_flops() / seconds / flop_rate:.0%}"
        common.print_row(label, first_call_seconds[label], seconds * 1e6, utilization, *speedups)
    mean = geometric_mean(row["autodiff"] / row["jaxnn"] for row in step_seconds_by_shape.values())
    print(f"\n† Not tuned on. Geometric mean of backprop's speedup over autodiff: {mean:.2f}.")
    if chart_path:
        plot_speedups(step_seconds_by_shape, chart_path)


if __name__ == "__main__":
    main(chart_path=sys.argv[1] if sys.argv[1:] else None)
