"""Timing, printing, data and PyTorch utilities that the benchmarks share."""

import math
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

# PyTorch and JAX share the GPU, and JAX would otherwise preallocate most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

LEARNING_RATE = 1e-3
ROUND_COUNT = 5
MIN_CALIBRATION_SECONDS = 0.1
STEP_ROUND_SECONDS = 0.25
CALL_ROUND_SECONDS = 0.1
GRAPH_WARMUP_STEPS = 3


def get_data_directory():
    """Return the directory of public data sets, or exit if `JAXNN_DATA` is not set."""
    if not os.environ.get("JAXNN_DATA"):
        print("Skipped: set JAXNN_DATA to the directory of public data sets.")
        sys.exit()
    return Path(os.environ["JAXNN_DATA"])


def load_gas():
    """Return all 13,910 rows of the gas sensor data, and their class labels from 1 to 6."""
    from sklearn.datasets import load_svmlight_files

    paths = [get_data_directory() / f"gas/batch{number}.dat" for number in range(1, 11)]
    arrays = load_svmlight_files(paths)
    return np.vstack([features.toarray() for features in arrays[::2]]), np.concatenate(arrays[1::2])


def make_classification_data(row_count, input_size, class_count):
    """Return seeded float32 features, and class indices that depend on them."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, input_size), np.float32)
    hidden = np.tanh(x @ rng.standard_normal((input_size, 8), np.float32) / input_size**0.5)
    logits = hidden @ rng.normal(size=(8, class_count))
    return x, (logits + rng.gumbel(size=(row_count, class_count)) / 4).argmax(1)


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def measure_min_seconds(function, repeats=3):
    return min(measure_seconds(function) for _ in range(repeats))


def run_in_new_process(function, *arguments):
    """Return `function(*arguments)` from a new process, in which nothing is compiled or cached."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def get_peak_megabytes():
    """Return the peak resident memory of this process. It requires Linux."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def format_cell(value):
    if value is None or isinstance(value, str):
        return value or "–"
    return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:#.3g}"


def print_row(*cells):
    print("| " + " | ".join(map(format_cell, cells)) + " |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print("|---" + "|--:" * (len(titles) - 1) + "|", flush=True)


def get_torch_device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def build_torch_mlp(sizes, activation="relu", dropout=0.0, bias=True):
    from torch import nn

    activations = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}
    layers = []
    for input_size, output_size in pairwise(sizes[:-1]):
        layers += [nn.Linear(input_size, output_size, bias), activations[activation]()]
        layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:], bias)).to(get_torch_device())


def train_torch_epochs(cost_fn, optimizer, x, y, batch_size, epoch_count, shuffle=True):
    """Run the standard PyTorch loop, on tensors that are on the device and with no DataLoader."""
    import torch

    for _ in range(epoch_count):
        order = torch.randperm(len(x), device=x.device) if shuffle and batch_size < len(x) else ...
        batches = zip(x[order].split(batch_size), y[order].split(batch_size), strict=True)
        for x_batch, y_batch in batches:
            optimizer.zero_grad()
            loss = cost_fn(x_batch, y_batch)
            loss.backward()
            optimizer.step()
    return loss.item()


def make_torch_trainer(model, x, y, batch_size, compiled=False):
    """Return a function that trains `model` with fused Adam for a given number of epochs."""
    import torch

    adam = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)

    def compute_cost(x, y):
        return torch.nn.functional.cross_entropy(model(x), y)

    if compiled:
        torch.compiler.reset()
        compute_cost = torch.compile(compute_cost, dynamic=False)
    x, y = (torch.tensor(array, device=get_torch_device()) for array in (x, y))
    return partial(train_torch_epochs, compute_cost, adam, x, y, batch_size)


def capture_cuda_graph(take_step):
    """Return a function that replays `take_step`, which is warmed up as PyTorch's docs advise.

    Without a CUDA device, `take_step` is returned unchanged.
    """
    import torch

    if get_torch_device() != "cuda":
        return take_step
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(GRAPH_WARMUP_STEPS):
            take_step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        take_step()
    return graph.replay


def make_cuda_graph_trainer(model, x, y, batch_size):
    """Like `make_torch_trainer`, with each step, its gather included, in one CUDA graph.

    `batch_size` must divide the row count, because a graph has static shapes.
    """
    import torch

    device = get_torch_device()
    x, y = (torch.tensor(array, device=device) for array in (x, y))
    adam = torch.optim.Adam(
        model.parameters(), LEARNING_RATE, fused=True, capturable=device == "cuda"
    )
    order = torch.arange(len(x), device=device).view(-1, batch_size)
    batch_index = torch.zeros(1, dtype=torch.long, device=device)

    def take_step():
        row_indices = order[batch_index][0]
        adam.zero_grad()
        torch.nn.functional.cross_entropy(model(x[row_indices]), y[row_indices]).backward()
        adam.step()
        batch_index.add_(1).remainder_(len(order))

    replay_step = capture_cuda_graph(take_step)

    def train_epochs(epoch_count):
        for _ in range(epoch_count):
            torch.randperm(len(x), out=order.view(-1))
            for _ in range(len(order)):
                replay_step()
        return batch_index.item()  # waits for the device

    return train_epochs


def make_scan_trainer(cost_fn, params, x, y, batch_size):
    """Return a function that trains by `jax.grad` and optax under `lax.scan`, one epoch per call.

    `cost_fn` takes `(params, x, y, key)`. The rows stay on the device, the parameters are donated,
    and NumPy shuffles, because that is faster than XLA's sort. Matrix products use full float32.
    """
    import jax
    import optax

    adam, rng = optax.adam(LEARNING_RATE), np.random.default_rng(0)
    full_batch_rows = len(x) // batch_size * batch_size

    def take_step(state, x, y):
        params, opt_state = state
        key = jax.random.fold_in(jax.random.key(0), opt_state[0].count)
        cost, grads = jax.value_and_grad(cost_fn)(params, x, y, key)
        updates, opt_state = adam.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), cost

    @partial(jax.jit, donate_argnums=0)
    def run_epoch(state, x, y, order):
        def take_minibatch_step(state, row_indices):
            return take_step(state, x[row_indices], y[row_indices])

        if order is None:
            return take_step(state, x, y)
        batches = order[:full_batch_rows].reshape(-1, batch_size)
        state, costs = jax.lax.scan(take_minibatch_step, state, batches)
        if full_batch_rows < len(x):
            state, _ = take_minibatch_step(state, order[full_batch_rows:])
        return state, costs

    x, y = jax.device_put((x, y))

    def train_epochs(epoch_count):
        state = jax.tree.map(jax.numpy.array, (params, adam.init(params)))
        with jax.default_matmul_precision("highest"):
            for _ in range(epoch_count):
                order = rng.permutation(len(x)).astype(np.int32) if batch_size < len(x) else None
                state, _ = run_epoch(state, x, y, order)
        jax.block_until_ready(state)

    return train_epochs


def measure_step_seconds(shape, trainers, rounds=ROUND_COUNT):
    """Return each trainer's seconds per step, and the seconds of jaxnn's first call.

    The trainers alternate in rounds. Each round times a call of one epoch and a call that lasts
    about `STEP_ROUND_SECONDS` longer. The difference between the fastest of each excludes the fixed
    cost of a call.
    """
    x, y = make_classification_data(shape.rows, shape.sizes[0], shape.sizes[-1])
    calibrated, first_call_seconds = {}, {}
    for name, make_trainer in trainers.items():
        if train_epochs := make_trainer(shape, x, y):
            first_call_seconds[name], epoch_count = measure_seconds(train_epochs, 1), 1
            while (elapsed := measure_seconds(train_epochs, epoch_count)) < MIN_CALIBRATION_SECONDS:
                epoch_count *= 4
            calibrated[name] = train_epochs, math.ceil(epoch_count * STEP_ROUND_SECONDS / elapsed)
    timings = {name: [] for name in calibrated}
    for _ in range(rounds):
        for name, (train_epochs, extra_epochs) in calibrated.items():
            timings[name].append([measure_seconds(train_epochs, n) for n in (1, 1 + extra_epochs)])
    steps_per_epoch, step_seconds = math.ceil(shape.rows / shape.batch), {}
    for name, (_, extra_epochs) in calibrated.items():
        short_seconds, long_seconds = np.min(timings[name], axis=0)
        step_seconds[name] = (long_seconds - short_seconds) / extra_epochs / steps_per_epoch
    return step_seconds, first_call_seconds["jaxnn"]


def measure_call_seconds(calls, rounds=ROUND_COUNT):
    """Return the seconds of the first call of `calls[0]`, and each function's seconds per call.

    The functions alternate in rounds of `CALL_ROUND_SECONDS`, and each one's fastest round counts.
    """
    import jax

    def measure_mean_seconds(call, call_count):
        start_time = time.perf_counter()
        for _ in range(call_count):
            jax.block_until_ready(call())
        return (time.perf_counter() - start_time) / call_count

    first_call_seconds = [measure_mean_seconds(call, 1) for call in calls]
    call_counts = [max(1, round(CALL_ROUND_SECONDS / measure_mean_seconds(c, 2))) for c in calls]
    timings = [
        list(map(measure_mean_seconds, calls, call_counts, strict=True)) for _ in range(rounds)
    ]
    return first_call_seconds[0], np.min(timings, axis=0)
