"""Training on a GPU beside `lax.scan` and PyTorch with fused Adam in a CUDA graph.

Every library multiplies matrices in full float32. `python -m benchmarks.gpu NAME ...` runs only the
named sections, and `--any-device` also runs them on a CPU, with a small workload.
"""

import argparse
import sys
from functools import partial

import jax

import jaxnn
from benchmarks import common, residual, sweeps, training
from benchmarks.training import Shape

STEP_SHAPES = [
    Shape([13, 7, 3], 16, 1600, "tanh"),
    Shape([20, 32, 32, 3], 32, 4096),
    Shape([64, 256, 256, 10], 256, 8192),
    Shape([85, 150, 75, 12], 96, 9600, "relu", 0.25),
    Shape([784, 1024, 1024, 10], 1024, 16384),
    Shape([1024, 4096, 4096, 10], 4096, 32768),
]
RESIDUAL_SHAPES = [
    residual.ResidualShape(3, 32, 64, "layer", 32),
    residual.ResidualShape(8, 128, 256, "batch", 128),
]
STEP_ROUNDS = 3

SWEEP_SEED_COUNTS = 8, 128
FIT_ROW_COUNTS = 10_000, 200_000


def make_graph_trainer(shape, x, y):
    model = common.build_torch_mlp(shape.sizes, shape.activation, shape.dropout)
    return common.make_cuda_graph_trainer(model, x, y, shape.batch)


def make_residual_graph_trainer(shape, x, y):
    model = residual.build_torch_model(shape).to(common.get_torch_device())
    return common.make_cuda_graph_trainer(model, x, y, shape.batch)


def print_step_table(shapes, module, make_torch_trainer):
    trainers = {
        "jaxnn": module.make_jaxnn_trainer,
        "lax.scan": module.make_scan_trainer,
        "CUDA graph": make_torch_trainer,
    }
    peers = list(trainers)[1:]
    common.print_header("Network × batch", "First call (s)", "µs per step", *peers)
    for shape in shapes:
        timings, first_call_seconds = common.measure_step_seconds(shape, trainers, STEP_ROUNDS)
        speedups = [timings[peer] / timings["jaxnn"] for peer in peers]
        common.print_row(str(shape), first_call_seconds, timings["jaxnn"] * 1e6, *speedups)


def print_fit_table(row_counts):
    common.print_header("Rows of 20 numbers", "First fit (s)", "Second fit (s)", "Test accuracy")
    for row_count in row_counts:
        x, y = common.make_classification_data(2 * row_count, 20, 3)
        x, x_test, y, y_test = jaxnn.split(x, y, test=row_count)
        model = jaxnn.MLPClassifier(random_state=0)
        timings = [common.measure_seconds(model.fit, x, y) for _ in range(2)]
        common.print_row(row_count, *timings, model.score(x_test, y_test))


# Each section's function and its workloads, smallest first.
SECTIONS = {
    "steps": (
        partial(print_step_table, module=training, make_torch_trainer=make_graph_trainer),
        STEP_SHAPES,
    ),
    "residual": (
        partial(print_step_table, module=residual, make_torch_trainer=make_residual_graph_trainer),
        RESIDUAL_SHAPES,
    ),
    "sweeps": (sweeps.print_sweep_table, SWEEP_SEED_COUNTS),
    "fit": (print_fit_table, FIT_ROW_COUNTS),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS)
    parser.add_argument("--any-device", action="store_true")
    arguments = parser.parse_args()
    backend, torch_device = jax.default_backend(), common.get_torch_device()
    has_gpu = (backend, torch_device) == ("gpu", "cuda")
    if not has_gpu and not arguments.any_device:
        sys.exit(f"JAX and PyTorch must both use a GPU; got {backend} and {torch_device}.")
    print(jax.devices()[0].device_kind, flush=True)
    for name in arguments.sections or SECTIONS:
        print_table, workloads = SECTIONS[name]
        print_table(workloads if has_gpu else workloads[:1])


if __name__ == "__main__":
    main()
