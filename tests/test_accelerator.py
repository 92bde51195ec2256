"""Accelerator code paths, taken on any device, and lowering for CUDA."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import analysis
from jaxnn.runtime import compilation
from jaxnn.training import constants
from jaxnn.training.checkpoint import fingerprint
from jaxnn.training.loop import compiled, scheduler
from tests.frames import make_classifier

X = np.random.default_rng(0).normal(size=(600, 5)).astype(np.float32)
Y = X[:, :3].argmax(axis=1)
BLOCK = jaxnn.Residual([jaxnn.LayerNorm(), jaxnn.Dense(8, "gelu", dropout=0.1)])
NET = jaxnn.Network(5, [jaxnn.Dense(8), BLOCK, jaxnn.Dense(3, "softmax")], "cross_entropy")
PARAMS = jaxnn.init(NET, jax.random.key(0))
OPTIONS = {"epochs": 3, "batch_size": 60, "validation": (X[:50], Y[:50]), "patience": 2}


def train_network(**options):
    return jaxnn.train(NET, PARAMS, X, Y, optimizer=optax.sgd(0.1), **OPTIONS, **options)


def run_sweep():
    grid = {"learning_rate": [0.01, 0.1]}
    net = jaxnn.mlp([5, 8, 3], dropout=0.1)
    return jaxnn.sweep(net, X, Y, optimizer=optax.sgd, grid=grid, seeds=range(5), **OPTIONS)


def fit_and_predict():
    return make_classifier(n_members=3, max_iter=3).fit(X, Y).predict_proba(X)


@pytest.mark.slow
@pytest.mark.parametrize(("memory_bytes", "expected_size"), [(2**30, 10), (2**21, 3)])
def test_accelerator_groups_all_runs_that_fit_in_memory(monkeypatch, memory_bytes, expected_size):
    expected_costs, group_sizes = [run.costs for run in run_sweep()], set()

    def create_driver(runs, programs, driver_type=scheduler.Driver):
        group_sizes.add(len(runs))
        return driver_type(runs, programs)

    monkeypatch.setattr(scheduler, "Driver", create_driver)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(constants, "MAX_ACCELERATOR_GROUP_BYTES", memory_bytes)
    np.testing.assert_allclose([run.costs for run in run_sweep()], expected_costs, rtol=1e-4)
    assert group_sizes == {expected_size}


@pytest.mark.slow
def test_accelerator_paths_give_the_same_run_and_estimator(monkeypatch):
    costs, probabilities = train_network().costs, fit_and_predict()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    np.testing.assert_allclose(train_network().costs, costs, rtol=1e-5)
    np.testing.assert_allclose(fit_and_predict(), probabilities, atol=1e-3)


def lower_matmuls_for_cuda(function, *arguments):
    """Return the lowered matrix products. Export rejects calls that only a CPU supports."""
    leaves, structure = jax.tree.flatten(arguments)
    flat_function = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves))))
    module = jax.export.export(flat_function, platforms=["cuda"])(*leaves).mlir_module()
    return [line for line in module.splitlines() if "stablehlo.dot_general" in line]


@pytest.fixture
def lowered_matmuls(monkeypatch):
    """The matrix products of each compiled training function. Calls return ones, uncompiled."""
    matmuls = []

    def build_function(function, config, build_jit=compiled._build_jitted_function):
        jitted = (
            compilation._jit_partial(function, None)
            if config is None
            else build_jit(function, config)
        )
        shapes = []

        def call_function(*arguments):
            if not shapes:
                matmuls.extend(lower_matmuls_for_cuda(jitted, *arguments))
                shapes.append(jax.eval_shape(jitted, *arguments))
            return jax.tree.map(lambda shape: np.ones(shape.shape, shape.dtype), shapes[0])

        return call_function

    monkeypatch.setattr(compilation, "jit_with_options", lambda function, _: jax.jit(function))
    monkeypatch.setattr(compiled, "_loop_cache", compilation.CompilationCache(9, build_function))
    monkeypatch.setattr(compiled, "_program_cache", compilation.CompilationCache(9, build_function))
    monkeypatch.setattr(
        fingerprint, "_probe_cache", compilation.CompilationCache(9, build_function)
    )
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    return matmuls


def compute_plain_matmul_cost(params, x, y=None, key=None):
    return ((x @ params[0][0] @ params[2][0]) ** 2).mean()


CUSTOM_CODE_OPTIONS = {
    "objective": compute_plain_matmul_cost,
    "record": {"cost": partial(compute_plain_matmul_cost, x=X)},
}


@pytest.mark.parametrize(
    "job",
    [
        lambda directory: train_network(),
        lambda directory: train_network(clip=1.0, noise_multiplier=1.0),
        lambda directory: train_network(checkpoint=directory, **CUSTOM_CODE_OPTIONS),
        lambda directory: run_sweep(),
        pytest.param(lambda directory: fit_and_predict(), marks=pytest.mark.slow),
    ],
    ids=["train", "private", "objective, record and checkpoint", "sweep", "estimator"],
)
def test_training_lowers_for_cuda_with_full_precision_matmuls(lowered_matmuls, job, tmp_path):
    job(tmp_path)
    assert len(lowered_matmuls) > 6 and all("HIGHEST" in line for line in lowered_matmuls)


@pytest.mark.parametrize(("precision", "marker"), [("tf32", "[HIGH, HIGH]"), ("bfloat16", "bf16")])
def test_lower_precisions_lower_for_cuda(lowered_matmuls, precision, marker):
    train_network(precision=precision)
    assert any(marker in line for line in lowered_matmuls)
    assert not any("HIGHEST" in line and marker not in line for line in lowered_matmuls)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (jaxnn.backprop, (X, Y)),
        (analysis.row_norms, (X, Y)),
        (analysis.row_products, (X, Y, X[:9], Y[:9])),
        (analysis.gradient_variance, (X, Y)),
        (analysis.tangent_kernel, (X,)),
        (analysis.kronecker_factors, (X, Y)),
        (analysis.curvature_product, (X, Y, PARAMS)),
        (analysis.compute_per_example_losses, (X, Y)),
        (analysis.compute_curvature_diagonal, (X, Y)),
        (analysis.sharpness, (X, Y)),
        (analysis.input_gradient, (X,)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_analysis_lowers_for_cuda_with_full_precision_matmuls(function, arguments):
    matmuls = lower_matmuls_for_cuda(partial(function, NET), PARAMS, *arguments)
    assert matmuls and all("HIGHEST" in line for line in matmuls)
