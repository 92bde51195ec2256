"""`jaxnn demo`: check a gradient and train a network on scikit-learn's digits."""

from argparse import Namespace

import jax
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jaxnn
from jaxnn.cli.console import print_result, print_to_stderr
from jaxnn.cli.outputs import validate_output_paths
from jaxnn.storage.atomic import open_atomic

LAYER_SIZES, EPOCH_COUNT, PLOT_PATH = [64, 64, 10], 30, "cost.png"


def run_command(args: Namespace) -> None:
    validate_output_paths([PLOT_PATH], [])
    pixels, digits = load_digits(return_X_y=True)
    x, x_test, y, y_test = jaxnn.split(pixels / 16, digits)
    net = jaxnn.mlp(LAYER_SIZES, activation="tanh", output="softmax", loss="cross_entropy")
    params = jaxnn.init(net, jax.random.key(0))

    report = jaxnn.check_gradients(net, params, x[:8], y[:8])
    print_result(f"Gradient check: {report}".split("\n"))
    if not report.ok:
        raise ValueError("the gradient check failed")

    print_to_stderr(
        f"Training a {LAYER_SIZES} network on {len(x):,} images of digits for {EPOCH_COUNT} epochs."
    )
    run = jaxnn.train(
        net, params, x, y, optimizer=optax.adam(3e-3), epochs=EPOCH_COUNT, batch_size=32,
        validation=(x_test, y_test),
    )  # fmt: skip
    accuracy = jaxnn.accuracy(net, run.params, x_test, y_test)

    figure = Figure(layout="constrained")
    jaxnn.plot.costs(run, figure.subplots()).set_title("Cross-entropy on handwritten digits")
    with open_atomic(PLOT_PATH) as file:
        figure.savefig(file, format="png")
    print_result(
        [f"Accuracy: {accuracy:.1%} on {len(y_test)} held-out images.", f"Cost plot: {PLOT_PATH}"]
    )
