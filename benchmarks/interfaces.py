"""The latency of imports, commands and estimator calls, beside PyTorch and scikit-learn.

Each library runs in a new process. "First" is the first call in that process, after imports and
setup, and "Again" is the fastest of the later calls.
"""

import gc
import os
import subprocess
import sys
import tempfile
import timeit
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import jaxnn
from benchmarks import common

SMALL_SIZES, LARGE_SIZES = [4, 16, 3], [784, 512, 512, 10]
MAX_REPEATED_SECONDS = 5  # A slower call is measured only once.
COMPARISON_TITLES = ["First (ms)", "Peer's", "Ratio", "Again (ms)", "Peer's", "Ratio"]
COMMANDS = [
    "--help",
    "demo",
    "inspect small.csv",
    "fit small.csv --target y -o model",
    "evaluate model small.csv",
    "export model -o model.onnx",
    "predict model small.csv",
    "predict model tenth.csv",
    "predict model million.csv",
]
IMPORT_STATEMENTS = {
    "`jaxnn.train`": ("import jaxnn; jaxnn.train", "import torch"),
    "`jaxnn.MLPClassifier`": ("import jaxnn; jaxnn.MLPClassifier", "import sklearn.neural_network"),
}


def make_network_call(is_jaxnn, operation, sizes, row_count):
    """Return a function that runs `operation` on a network, in jaxnn or in PyTorch."""
    x, y = common.make_classification_data(row_count, sizes[0], sizes[-1])
    path = Path("network")
    if is_jaxnn:
        import jax
        import optax

        net, optimizer = jaxnn.mlp(sizes), optax.adam(0.01)
        params = jaxnn.init(net, jax.random.key(0))
        return {
            "train": partial(
                jaxnn.train, net, params, x, y, optimizer=optimizer, epochs=200, batch_size=16
            ),
            "forward": lambda: np.asarray(jaxnn.forward(net, params, x)),
            "validate": partial(jaxnn.validate, net, params, x, y, np.argmax),
            "save and load": lambda: (jaxnn.save((net, params), path), jaxnn.load(path)),
        }[operation]
    import torch

    model, loss_fn = common.build_torch_mlp(sizes).cpu(), torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    forward = torch.inference_mode()(lambda: model(torch.from_numpy(x)).softmax(1).numpy())
    tensors = torch.tensor(x), torch.tensor(y)

    def compute_cost(x, y):
        return loss_fn(model(x), y)

    def count_correct():
        return sum(np.argmax(output) == label for output, label in zip(forward(), y, strict=True))

    return {
        "train": partial(common.train_torch_epochs, compute_cost, optimizer, *tensors, 16, 200),
        "forward": forward,
        "validate": count_correct,
        "save and load": lambda: (torch.save(model.state_dict(), path), torch.load(path)),
    }[operation]


def make_table(row_count, column_count):
    """Return a frame with two categorical columns and otherwise numbers, and binary targets."""
    import pandas as pd

    x, y = common.make_classification_data(row_count, column_count, 2)
    table = pd.DataFrame(x.astype(float)).rename(columns=str)
    for name in "01":
        level_indices = table[name].round().clip(-3, 3).astype(int)
        table[name] = np.array(list("abcdefg"))[level_indices]
    return table, y


def make_estimator_call(is_jaxnn, operation, row_count, column_count):
    """Return a function that runs `operation` on jaxnn's classifier or a scikit-learn pipeline."""
    import joblib
    from sklearn.model_selection import GridSearchCV

    from benchmarks.tables import make_sklearn_pipeline

    X, y = make_table(row_count, column_count)
    model = (
        jaxnn.MLPClassifier(random_state=0)
        if is_jaxnn
        else make_sklearn_pipeline(False, ["0", "1"])
    )
    if operation == "fit":
        return partial(model.fit, X, y)
    if operation == "5-fold search of 3":
        grid = {f"{'' if is_jaxnn else 'mlpclassifier__'}learning_rate_init": [1e-3, 3e-3, 1e-2]}
        return partial(GridSearchCV(model, grid, n_jobs=None if is_jaxnn else -1).fit, X, y)
    model.fit(*make_table(2000, column_count))
    if operation == "predict":
        return partial(model.predict, X)
    save, load = (jaxnn.save, jaxnn.load) if is_jaxnn else (joblib.dump, joblib.load)
    return lambda: (save(model, "model"), load("model"))


def measure_first_and_repeated(make_call, *arguments):
    """Return the seconds of the first call, and of a repeated call unless that is too slow."""
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        call = make_call(*arguments)
        first_seconds, repeated_seconds = common.measure_seconds(call), None
        if first_seconds < MAX_REPEATED_SECONDS:
            repeated_seconds = common.measure_seconds(call)
            if repeated_seconds <= 0.5:
                call_count = max(1, int(0.1 / repeated_seconds))
                repeated_seconds = (
                    min(timeit.repeat(call, number=call_count, repeat=3)) / call_count
                )
    if "joblib" in sys.modules:  # Its idle workers would keep this process alive.
        sys.modules["joblib"].externals.loky.get_reusable_executor().shutdown(kill_workers=True)
    return first_seconds, repeated_seconds


def print_comparison(label, make_call, *arguments):
    jaxnn_times, peer_times = (
        common.run_in_new_process(measure_first_and_repeated, make_call, is_jaxnn, *arguments)
        for is_jaxnn in (True, False)
    )
    cells = []
    for jaxnn_seconds, peer_seconds in zip(jaxnn_times, peer_times, strict=True):
        ratio = jaxnn_seconds and peer_seconds and peer_seconds / jaxnn_seconds
        cells += [jaxnn_seconds and jaxnn_seconds * 1e3, peer_seconds and peer_seconds * 1e3, ratio]
    common.print_row(label, *cells)


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")


def measure_fit_scaling(row_count):
    """Return `row_count`, the table's megabytes, and the seconds and added megabytes of a fit."""
    X, y = common.make_classification_data(row_count, 20, 2)
    X, model = X.astype(float), jaxnn.MLPClassifier(random_state=0)
    reset_peak_memory()
    initial_megabytes = common.get_peak_megabytes()
    seconds = common.measure_seconds(model.fit, X, y)
    return row_count, X.nbytes / 2**20, seconds, common.get_peak_megabytes() - initial_megabytes


def measure_memory_over_fits(vary_shape):
    """Return the resident megabytes after every 25 of 100 fits."""
    megabytes = []
    for index in range(100):
        shape = (150 + 5 * index, 3 + index % 12, 2 + index % 3) if vary_shape else (400, 9, 3)
        X, y = common.make_classification_data(*shape)
        jaxnn.MLPClassifier(quick=True).fit(X, y).predict(X)
        if index % 25 == 24:
            gc.collect()
            reset_peak_memory()
            megabytes.append(common.get_peak_megabytes())
    return megabytes


def measure_process(directory, *arguments):
    """Return the seconds and the peak megabytes of a Python process that runs in `directory`."""
    start_time = timeit.default_timer()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=directory,
        env=os.environ | {"XDG_CACHE_HOME": directory},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, arguments
    return timeit.default_timer() - start_time, usage.ru_maxrss / 1024


def write_tables(directory):
    for name, row_count in ("small", 2000), ("tenth", 100_000), ("million", 1_000_000):
        X, y = make_table(row_count, 20)
        X.round(4).assign(y=y).to_csv(Path(directory, f"{name}.csv"), index=False)


def benchmark_processes(directory):
    common.print_header("Import", "Seconds", "Peer's", "Ratio")
    for label, statements in IMPORT_STATEMENTS.items():
        jaxnn_seconds, peer_seconds = (
            min(measure_process(directory, "-c", statement)[0] for _ in range(3))
            for statement in statements
        )
        ratio = peer_seconds / jaxnn_seconds
        common.print_row(f"{label} beside `{statements[1]}`", jaxnn_seconds, peer_seconds, ratio)
    common.run_in_new_process(write_tables, directory)
    common.print_header("Command", "First (s)", "Again (s)", "Peak memory (MB)")
    for command in COMMANDS:
        arguments = directory, "-m", "jaxnn", *command.split()
        first_seconds, _ = measure_process(*arguments)
        common.print_row(f"`{command}`", first_seconds, *measure_process(*arguments))


def benchmark_networks():
    common.print_header("Beside PyTorch", *COMPARISON_TITLES)
    label = "`train`, iris-sized, 2,000 steps"
    print_comparison(label, make_network_call, "train", SMALL_SIZES, 150)
    for operation, sizes, row_count in [
        ("forward", SMALL_SIZES, 150),
        ("forward", LARGE_SIZES, 10_000),
        ("validate", SMALL_SIZES, 100_000),
        ("save and load", LARGE_SIZES, 1),
    ]:
        label = f"{operation}, {'-'.join(map(str, sizes))} × {row_count:,}"
        print_comparison(label, make_network_call, operation, sizes, row_count)


def benchmark_estimators():
    common.print_header("Beside scikit-learn", *COMPARISON_TITLES)
    for operation, row_count, column_count in [
        ("fit", 150, 4),
        ("fit", 10_000, 20),
        ("fit", 2000, 5000),
        ("fit", 1_000_000, 20),
        ("predict", 1, 20),
        ("predict", 1000, 20),
        ("predict", 1_000_000, 20),
        ("5-fold search of 3", 2000, 20),
        ("save and load", 1, 20),
    ]:
        label = f"{operation}, {row_count:,} × {column_count:,}"
        print_comparison(label, make_estimator_call, operation, row_count, column_count)


def benchmark_memory():
    common.print_header("Rows of 20 numbers", "Table (MB)", "`fit` (s)", "Memory added (MB)")
    for row_count in 100_000, 1_000_000:
        common.print_row(*common.run_in_new_process(measure_fit_scaling, row_count))
    common.print_header("Memory (MB) after this many fits", "25", "50", "75", "100")
    for label, vary_shape in ("of one table", False), ("of tables that all differ in shape", True):
        common.print_row(label, *common.run_in_new_process(measure_memory_over_fits, vary_shape))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory:
        benchmark_processes(working_directory)
    benchmark_networks()
    benchmark_estimators()
    benchmark_memory()
