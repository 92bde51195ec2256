"""A training job that runs as a subprocess, for the tests that kill or connect processes."""

import json
import os
import signal
import sys

import jax
import numpy as np
import optax

import jaxnn
from jaxnn.training import constants

RNG = np.random.default_rng(0)
X = RNG.normal(size=(101, 4))
Y = (X[:, 0] * X[:, 1] > 0).astype(int)
WEIGHTS = RNG.uniform(size=101)
NET = jaxnn.mlp([4, 16, 2], dropout=0.1, norm="batch")
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.02, 2000))


def train_network(rows=slice(None), validation_rows=slice(None), **options):
    key = jax.random.key(7)
    options = {
        "optimizer": OPTIMIZER,
        "epochs": 60,
        "batch_size": 15,
        "shuffle": True,
        "key": key,
        "weights": WEIGHTS[rows],
        "validation": (X[:20][validation_rows] + 0.3, Y[:20][validation_rows]),
        "patience": 50,
    } | options
    return flatten_results(jaxnn.train(NET, jaxnn.init(NET, key), X[rows], Y[rows], **options))


def run_sweep(rows=slice(None), **options):
    grid = {"learning_rate": [0.01, 0.1, 0.03]}
    options |= {"optimizer": optax.adam, "grid": grid, "epochs": 3, "batch_size": 15}
    runs = jaxnn.sweep(
        NET, X[rows], Y[rows], shuffle=True, validation=(X[rows], Y[rows]), **options
    )
    return [value for run in runs for value in flatten_results(run)]


def train_with_objective_and_clip(**options):
    """Return the results of an objective with a record, then of clipping, then of DP-SGD."""

    def compute_objective(params, x, y, key):
        return jaxnn.forward(NET, params, x, key=key).var(axis=0).sum()

    record = {"size": optax.tree.norm}
    objective_results = train_network(
        objective=compute_objective, weights=None, record=record, every=4, epochs=2, **options
    )
    net, adam = jaxnn.mlp([4, 8, 2], norm="layer", dropout=0.1), optax.adam(0.01)
    options |= {"optimizer": adam, "epochs": 2, "batch_size": 15, "clip": 0.5}
    key = jax.random.key(0)
    clipped = jaxnn.train(net, jaxnn.init(net, key), X, Y, weights=WEIGHTS, **options)
    private = jaxnn.train(net, jaxnn.init(net, key), X, Y, noise_multiplier=1, key=key, **options)
    return objective_results + flatten_results(clipped) + flatten_results(private)


def flatten_results(run):
    leaves = jax.tree.leaves((run.params, run.costs, run.validation_costs, run.records))
    return np.concatenate([np.ravel(leaf) for leaf in leaves]).tolist()


def create_kill_callback(failure, epoch):
    """Return a callback that signals this process, or kills it during its next save."""

    def truncate_and_kill(descriptor):
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)

    def handle_epoch(progress):
        if progress.epoch == epoch and failure == "partial write":
            os.fsync = truncate_and_kill
        elif progress.epoch == epoch:
            os.kill(os.getpid(), getattr(signal, failure))

    return handle_epoch


def main(
    directory=None, save_interval=0, failure=None, epoch=None, port=None, process=0, device_count=1
):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", device_count)
    constants.SAVE_INTERVAL_SECONDS, constants.MAX_SAVE_TIME_FRACTION = save_interval, 1e9
    options = {"checkpoint": directory, "callback": create_kill_callback(failure, epoch)}
    if port:
        mesh = jaxnn.connect(f"127.0.0.1:{port}", 2, process)
        rows, validation_rows = [(slice(37), slice(5)), (slice(37, None), slice(5, None))][process]
        results = [
            train_network(rows, validation_rows, mesh=mesh, **options),
            run_sweep(rows, mesh=mesh),
        ]
    elif device_count > 1:
        mesh = jax.make_mesh((2, device_count // 2), ("a", "b"))
        full_batch_results = [
            train_network(slice(rows), mesh=mesh, batch_size=None) for rows in (100, 101)
        ]
        results = [
            train_network(mesh=mesh),
            run_sweep(mesh=mesh),
            train_with_objective_and_clip(mesh=mesh),
            *full_batch_results,
        ]
    else:
        results = train_network(**options)
    print(json.dumps(results))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    main(**json.loads(sys.argv[1]))
