"""Each run of a sweep, compared with the equivalent `train` call."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn.training.loop import scheduler
from jaxnn.training.models.params import describe_architecture
from tests.training.common import (
    DROPOUT_NET,
    LINEAR_NET,
    NET,
    SGD,
    X,
    Y,
    assert_trees_close,
    assert_trees_equal,
    train_network,
)

pytestmark = pytest.mark.usefixtures("x64")


def run_sweep(net=LINEAR_NET, **options):
    defaults = {"optimizer": optax.sgd, "epochs": 12, "batch_size": 16}
    return jaxnn.sweep(net, X, Y, **defaults | options)


def train_seed(net, seed, **options):
    key = jax.random.key(seed)
    return train_network(net, jaxnn.init(net, key), key=key, **{"epochs": 12} | options)


@pytest.mark.slow
def test_each_run_equals_train_with_its_own_early_stopping():
    nets, grid = [DROPOUT_NET, NET], {"learning_rate": [0.01, 0.1, 0.3]}
    options = {"validation": (X + 0.5, Y), "patience": 2}
    runs = run_sweep(nets, optimizer=optax.adam, grid=grid, seeds=[3, 1, 4], **options)
    assert len(runs) == 18 and len({run.epochs for run in runs}) > 2
    assert (runs[10].network, runs[10].settings, runs[10].seed) == (1, {"learning_rate": 0.01}, 1)
    for run in runs[::4]:
        single = train_seed(
            nets[run.network], run.seed, optimizer=optax.adam(**run.settings), **options
        )
        assert_trees_close(*((r.params, r.costs, r.validation_costs) for r in (run, single)), 1e-10)
    min_costs = [run.validation_costs.min() for run in runs]
    assert jaxnn.best_run(runs) is runs[np.argmin(min_costs)]
    assert jaxnn.sweep_frame(runs)["validation_cost"].tolist() == min_costs


def test_larger_grid_of_floats_needs_no_new_trace_or_compilation(compilations, monkeypatch):
    run_sweep(grid={"learning_rate": [0.01, 0.1]}, seeds=range(4))
    traced_runs, trace_programs = [], scheduler.trace_programs
    monkeypatch.setattr(
        scheduler, "trace_programs", lambda run: traced_runs.append(run) or trace_programs(run)
    )
    compilations.clear()
    run_sweep(grid={"learning_rate": np.geomspace(1e-3, 0.1, 8)}, seeds=range(4))
    assert not compilations and len(traced_runs) == 1


def test_settings_that_code_branches_on_stay_concrete():
    def build_optimizer(clip, keywords):
        sgd = optax.sgd(0.02, **keywords)
        return optax.chain(optax.clip(clip), sgd) if clip > 0 else sgd

    grid = {"clip": [0.0, 0.01], "keywords": [{"momentum": 0.9}]}
    for run in run_sweep(optimizer=build_optimizer, grid=grid):
        single = train_network(LINEAR_NET, optimizer=build_optimizer(**run.settings), epochs=12)
        assert_trees_close(run.params, single.params)


@pytest.mark.slow
def test_grid_varies_network_clip_and_batch_size():
    def build_network(width):
        return jaxnn.mlp([3, width, 2])

    grid = {"width": [2, 5], "clip": [0.1, 1.0], "batch_size": [10, 25], "learning_rate": [0.1]}
    runs = run_sweep(build_network, grid=grid, batch_size=None)
    assert [run.network for run in runs] == [0] * 4 + [1] * 4
    for run in runs[0], runs[2], runs[7]:
        options = {name: run.settings[name] for name in ("clip", "batch_size")}
        single = train_network(
            build_network(run.settings["width"]), optimizer=SGD, epochs=12, **options
        )
        assert_trees_close((run.params, run.costs), (single.params, single.costs))


def test_grid_keys_reach_init_fn_objective_and_transform():
    def init_fn(key, start):
        return {"w": np.full(1, start), "seed": np.asarray(jax.random.key_data(key))[1]}

    def compute_objective(params, x, y, key, factor):
        return factor * params["w"].sum() * (y.mean() + params["seed"])

    def transform_batch(x, y, key, factor, shift):
        return x, factor + shift + 0 * y

    grid = {"start": [0.0, 5.0], "factor": [1.0, 2.0], "shift": [10.0, 20.0]}
    functions = {"init_fn": init_fn, "objective": compute_objective, "transform": transform_batch}
    runs = run_sweep(
        None, optimizer=SGD, grid=grid, seeds=[3, 4], epochs=1, batch_size=None, **functions
    )
    assert len(runs) == 16
    for run in runs:
        start, factor, shift = run.settings.values()
        assert_trees_close(run.params["w"][0], start - 0.1 * factor * (factor + shift + run.seed))


def test_diverged_run_is_marked_and_does_not_affect_the_others():
    runs = run_sweep(grid={"learning_rate": [1e9, 0.01, 1e30]})
    train_run = partial(train_network, LINEAR_NET, epochs=12)
    assert_trees_close(runs[1].params, train_run(optimizer=optax.sgd(0.01)).params)
    assert jaxnn.best_run(runs) is runs[1] and runs[1].diverged is None
    for run in runs[::2]:
        with pytest.raises(jaxnn.Diverged) as caught:
            train_run(optimizer=optax.sgd(**run.settings))
        assert run.diverged == caught.value.epoch
        np.testing.assert_allclose(run.params[0][0], caught.value.params[0][0])


def test_each_run_keeps_its_own_records_and_state():
    options = {"epochs": 40, "record": {"norm": optax.tree.norm}, "every": 3}
    options |= {"validation": (X, -Y), "patience": 30}
    grid = {"learning_rate": [0.01, 0.5, 1e9]}
    runs = run_sweep(
        optimizer=lambda **settings: optax.sgd(momentum=0.5, **settings), grid=grid, **options
    )
    assert len({len(run.record_steps) for run in runs}) == 3
    for run in runs[:2]:
        train_run = partial(
            train_network, LINEAR_NET, optimizer=optax.sgd(momentum=0.5, **run.settings)
        )
        assert_trees_close(run.records, train_run(**options).records)
        continued = train_run(run.params, epochs=2, state=run.state)
        assert_trees_close(continued.params, train_run(epochs=run.best_epoch + 2).params)


def test_score_is_the_metric_and_records_receive_the_network():
    record = {"accuracy": lambda params, net=None: jaxnn.accuracy(net, params, X, Y)}
    options = {"validation": (X, Y), "metric": lambda outputs, y: np.mean(outputs.argmax(1) == y)}
    runs = run_sweep(NET, grid={"learning_rate": [1e-5, 1.0]}, epochs=40, record=record, **options)
    frame = jaxnn.sweep_frame(runs)
    assert jaxnn.best_run(runs) is runs[0]
    accuracies = [jaxnn.accuracy(NET, run.params, X, Y) for run in runs]
    assert frame["metric"].tolist() == accuracies == pytest.approx(frame["accuracy"].tolist())
    assert_trees_close(frame["validation_cost"][1], jaxnn.cost(NET, runs[1].params, X, Y))


def test_architecture_sizes_omit_normalization_layers():
    nets = [jaxnn.mlp([3, 8, 2], "relu"), jaxnn.mlp([3, 8, 2], "tanh", norm="layer")]
    architectures = [describe_architecture(net, None) for net in nets]
    assert [item["sizes"] for item in architectures] == ["3-8-2"] * 2
    assert [item["activation"] for item in architectures] == ["relu", "tanh"]


def test_sweep_resumes_loads_and_is_independent_of_thread_count(tmp_path):
    sweep_rates = partial(run_sweep, grid={"learning_rate": [0.01, 0.1]}, seeds=range(8))
    sweep_rates(epochs=5, checkpoint=tmp_path)
    resumed_runs = sweep_rates(checkpoint=tmp_path)
    for resumed, expected in zip(resumed_runs, sweep_rates(n_jobs=1), strict=True):
        assert_trees_equal((resumed.params, resumed.costs), (expected.params, expected.costs))
    loaded = jaxnn.load_run(tmp_path, index=11)
    assert (loaded.settings, loaded.seed) == ({"learning_rate": 0.1}, 3)
    assert_trees_equal(loaded.params, resumed_runs[11].params)
    with pytest.raises(ValueError, match="index must be from 0 to 15"):
        jaxnn.load_run(tmp_path)
    with pytest.raises(ValueError, match=r"other settings \(optimizer\)"):
        sweep_rates(checkpoint=tmp_path, grid={"learning_rate": [0.01, 0.2]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"learning_rate": [0.1], "rate": [0.1]}}, "grid key 'rate' is not a parameter"),
        ({"grid": {"learning_rate": 0.1}}, "one or more values"),
        ({"grid": {"learning_rate": [0.1], "batch_size": [5]}}, "batch_size must be in grid or"),
        ({"grid": {"learning_rate": [0.1], "clip": [1.0, -1.0]}}, "clip must be"),
        ({"grid": None}, "optimizer cannot be called.*learning_rate"),
        ({"optimizer": SGD}, "pass its factory"),
        ({"seeds": 8}, r"range\(8\)"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"net": []}, "one or more networks"),
        ({"net": None}, "init_fn is required"),
        ({"net": [LINEAR_NET, jaxnn.mlp([4, 1])]}, r"x must .*\(rows, 4\)"),
    ],
)
def test_invalid_sweeps_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        run_sweep(**{"grid": {"learning_rate": [0.1]}} | options)


@pytest.mark.parametrize(("training_index", "validation_index"), [(7, 0), (0, 7)])
def test_indices_are_checked_for_each_embedding(training_index, validation_index):
    nets = [
        jaxnn.Network(1, [jaxnn.Embedding(count, 2), jaxnn.Dense(1)], "squared_error")
        for count in (10, 5)
    ]
    options = {"optimizer": optax.sgd(0.1), "epochs": 1, "validation": ([[validation_index]], [1])}
    with pytest.raises(ValueError, match="embedding indices from 0 to 4; got 7"):
        jaxnn.sweep(nets, [[training_index]], [1], **options)
