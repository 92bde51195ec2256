"""A hyperparameter search of 30 short trials, compilation included, relative to `lax.scan`.

Each trial has a new learning rate and weight decay, as in a loop driven by Optuna or by hand.
"""

from functools import partial

import jax
import numpy as np
import optax

import jaxnn
from benchmarks import common

TRIAL_COUNT, EPOCH_COUNT, BATCH_SIZE, ROW_COUNT = 30, 20, 32, 1024
LAYER_SIZES = [[20, 64, 64, 3], [10, 32, 2], [64, 256, 256, 10]]


def compute_cost(params, x, y):
    """Return the cross-entropy of a ReLU network, in plain JAX."""
    for W, b in params[:-1]:
        x = jax.nn.relu(x @ W + b)
    logits = x @ params[-1][0] + params[-1][1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def make_jaxnn_trial(net, params, x, y):
    def run_trial(learning_rate, weight_decay):
        optimizer = optax.adamw(learning_rate, weight_decay=weight_decay)
        options = {"epochs": EPOCH_COUNT, "batch_size": BATCH_SIZE}
        return jaxnn.train(net, params, x, y, optimizer=optimizer, **options).costs[-1]

    return run_trial


def train_with_scan(optimizer, params, x, y, batches):
    def take_step(state, row_indices):
        params, opt_state = state
        cost, grads = jax.value_and_grad(compute_cost)(params, x[row_indices], y[row_indices])
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), cost

    return jax.lax.scan(take_step, (params, optimizer.init(params)), batches)


def make_scan_trial(net, params, x, y, settings_are_arguments):
    """The whole trial is one scan. NumPy shuffles, because that is faster than XLA's sort."""

    def train_with_adamw(learning_rate, weight_decay, *arguments):
        return train_with_scan(optax.adamw(learning_rate, weight_decay=weight_decay), *arguments)

    x, y = jax.device_put((x, y))
    rng, shared_function = np.random.default_rng(0), jax.jit(train_with_adamw)

    def run_trial(*settings):
        row_orders = np.tile(np.arange(ROW_COUNT, dtype=np.int32), (EPOCH_COUNT, 1))
        batches = rng.permuted(row_orders, axis=1).reshape(-1, BATCH_SIZE)
        if settings_are_arguments:
            function = partial(shared_function, *settings)
        else:
            function = jax.jit(partial(train_with_adamw, *settings))
        with jax.default_matmul_precision("highest"):
            _, costs = function(params, x, y, batches)
        return np.asarray(costs)[-ROW_COUNT // BATCH_SIZE :].mean()

    return run_trial


def measure_search_seconds(make_trial, sizes):
    net = jaxnn.mlp(sizes)
    x, y = common.make_classification_data(ROW_COUNT, sizes[0], sizes[-1])
    run_trial = make_trial(net, jaxnn.init(net, jax.random.key(0)), x, y)
    settings = 10 ** np.random.default_rng(0).uniform(-4, -2, (TRIAL_COUNT, 2))
    return common.measure_seconds(lambda: [run_trial(*values) for values in settings.tolist()])


if __name__ == "__main__":
    peers = {
        "Scan jitted for each trial": partial(make_scan_trial, settings_are_arguments=False),
        "Scan with settings as arguments": partial(make_scan_trial, settings_are_arguments=True),
    }
    common.print_header(f"{TRIAL_COUNT} trials of", "jaxnn (s)", *peers)
    for sizes in LAYER_SIZES:
        seconds, *peer_seconds = (
            common.run_in_new_process(measure_search_seconds, make_trial, sizes)
            for make_trial in [make_jaxnn_trial, *peers.values()]
        )
        common.print_row("-".join(map(str, sizes)), seconds, *np.divide(peer_seconds, seconds))
