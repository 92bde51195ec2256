"""The time of a sweep relative to its peers, checkpoint overhead, and memory while streaming."""

import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import jax
import numpy as np
import optax

import jaxnn
from benchmarks import common
from benchmarks.trials import train_with_scan

LEARNING_RATES, SEED_COUNT = np.geomspace(1e-4, 3e-2, 8).tolist(), 8
EPOCH_COUNT, BATCH_SIZE, ROW_COUNT = 100, 32, 1024
LAYER_SIZES = [[20, 32, 32, 3], [10, 64, 2]]


# Each factory does its imports and returns the function to time.
def make_jaxnn_sweep(sizes, x, y, seed_count):
    options = {"seeds": range(seed_count), "epochs": EPOCH_COUNT, "batch_size": BATCH_SIZE}
    grid = {"learning_rate": LEARNING_RATES}
    return partial(jaxnn.sweep, jaxnn.mlp(sizes), x, y, optimizer=optax.adam, grid=grid, **options)


def make_scan_sweep(sizes, x, y, seed_count):
    """Train every run in one program. NumPy shuffles, because that is faster than XLA's sort."""

    def train_run(learning_rate, key, batches, x, y):
        params = jaxnn.init(jaxnn.mlp(sizes), key)
        return train_with_scan(optax.adam(learning_rate), params, x, y, batches)

    train_seeds = jax.vmap(train_run, (None, 0, 0, None, None))
    train_grid = jax.jit(jax.vmap(train_seeds, (0, None, None, None, None)))

    def train_runs():
        row_orders = np.tile(np.arange(ROW_COUNT, dtype=np.int32), (seed_count, EPOCH_COUNT, 1))
        row_orders = np.random.default_rng(0).permuted(row_orders, axis=2)
        batches = row_orders.reshape(seed_count, -1, BATCH_SIZE)
        keys = jax.random.split(jax.random.key(0), seed_count)
        with jax.default_matmul_precision("highest"):
            jax.device_get(train_grid(np.float32(LEARNING_RATES), keys, batches, x, y))

    return train_runs


def make_torch_sweep(sizes, x, y, seed_count):
    """Train stacked models with batched products, in a CUDA graph if there is a GPU."""
    import torch

    device, run_count = common.get_torch_device(), len(LEARNING_RATES) * seed_count
    x, y = torch.tensor(x, device=device), torch.tensor(y, device=device)
    models = [common.build_torch_mlp(sizes) for _ in range(seed_count)]
    # Each learning rate needs its own parameter group.
    group_params = [torch.func.stack_module_state(models)[0] for _ in LEARNING_RATES]
    groups = [
        {"params": list(params.values()), "lr": learning_rate}
        for params, learning_rate in zip(group_params, LEARNING_RATES, strict=True)
    ]
    adam = torch.optim.Adam(groups, fused=True, capturable=device == "cuda")
    row_indices = torch.zeros(run_count, BATCH_SIZE, dtype=torch.long, device=device)

    @torch.func.vmap
    def compute_costs(params, x, y):
        logits = torch.func.functional_call(models[0], params, x)
        return torch.nn.functional.cross_entropy(logits, y)

    def take_step():
        adam.zero_grad()
        stacked = {name: torch.cat([p[name] for p in group_params]) for name in group_params[0]}
        compute_costs(stacked, x[row_indices], y[row_indices]).sum().backward()
        adam.step()

    def train_runs():
        replay_step = common.capture_cuda_graph(take_step)
        for _ in range(EPOCH_COUNT):
            row_orders = torch.rand(run_count, ROW_COUNT, device=device).argsort()
            for batch in row_orders.split(BATCH_SIZE, dim=1):
                row_indices.copy_(batch)
                replay_step()
        row_indices.sum().item()  # waits for the device

    return train_runs


def measure_sweep_seconds(make_sweep, sizes, seed_count):
    x, y = common.make_classification_data(ROW_COUNT, sizes[0], sizes[-1])
    return common.measure_seconds(make_sweep(sizes, x, y, seed_count))


def print_sweep_table(seed_counts):
    common.print_header("Sizes", "Runs", "jaxnn (s)", "vmap over lax.scan", "torch.func.vmap")
    for seed_count, sizes in product(seed_counts, LAYER_SIZES):
        seconds, *peer_seconds = (
            common.run_in_new_process(measure_sweep_seconds, make_sweep, sizes, seed_count)
            for make_sweep in (make_jaxnn_sweep, make_scan_sweep, make_torch_sweep)
        )
        label, run_count = "-".join(map(str, sizes)), seed_count * len(LEARNING_RATES)
        common.print_row(label, run_count, seconds, *np.divide(peer_seconds, seconds))


def measure_checkpoint_seconds():
    """Return the seconds of a long run, of its fingerprint, and of each of its saves."""
    from jaxnn.training.checkpoint.directory import CheckpointDirectory

    durations = {"bind_runs": [], "save_group": []}

    def instrument_method(owner, name):
        method = getattr(owner, name)

        def call_and_measure(*arguments):
            start_time = time.perf_counter()
            result = method(*arguments)
            durations[name].append(time.perf_counter() - start_time)
            return result

        setattr(owner, name, call_and_measure)

    instrument_method(CheckpointDirectory, "bind_runs")
    instrument_method(CheckpointDirectory, "save_group")
    net, start_time = jaxnn.mlp([784, 512, 512, 10]), time.perf_counter()
    params, data = (
        jaxnn.init(net, jax.random.key(0)),
        common.make_classification_data(8192, 784, 10),
    )
    with tempfile.TemporaryDirectory() as directory:
        options = {"optimizer": optax.adam(1e-3), "batch_size": 128, "checkpoint": directory}
        jaxnn.train(net, params, *data, steps=15_000, **options)
    return time.perf_counter() - start_time, durations["bind_runs"][0], durations["save_group"]


def measure_streaming(directory):
    x, y = (np.load(Path(directory, name), mmap_mode="r") for name in ("x.npy", "y.npy"))
    net = jaxnn.mlp([64, 64, 4])
    options = {"optimizer": optax.adam(1e-3), "epochs": 1, "batch_size": 256}
    seconds = common.measure_seconds(
        partial(jaxnn.train, net, jaxnn.init(net, jax.random.key(0)), x, y, **options)
    )
    return len(x), x.nbytes / 2**20, seconds, common.get_peak_megabytes()


if __name__ == "__main__":
    print_sweep_table([SEED_COUNT])

    total_seconds, fingerprint_seconds, save_seconds = common.run_in_new_process(
        measure_checkpoint_seconds
    )
    common.print_header(
        "Run (s)", "Fingerprint (s)", "Saves", "Saving (s)", "Fraction spent saving"
    )
    common.print_row(
        total_seconds,
        fingerprint_seconds,
        len(save_seconds),
        sum(save_seconds),
        f"{sum(save_seconds) / total_seconds:.1%}",
    )

    common.print_header("Rows streamed", "File (MB)", "An epoch (s)", "Peak memory (MB)")
    for copy_count in 1, 10:
        with tempfile.TemporaryDirectory() as directory:
            for name, array in zip(
                "xy", common.make_classification_data(1_000_000, 64, 4), strict=True
            ):
                np.save(Path(directory, name), np.concatenate([array] * copy_count))
            common.print_row(*common.run_in_new_process(measure_streaming, directory))
