"""Checkpoints resume exactly, reject other jobs, and can be read without the training code."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

import jaxnn
from tests.training.common import (
    LINEAR_NET,
    SGD,
    X,
    Y,
    assert_trees_equal,
    compute_network_cost,
    train_network,
)

pytestmark = pytest.mark.usefixtures("x64")
OPTIMIZER = optax.sgd(optax.cosine_decay_schedule(0.05, 2000), momentum=0.9)
OPTIONS = {
    "net": LINEAR_NET,
    "optimizer": OPTIMIZER,
    "epochs": 20,
    "validation": (X + 0.3, Y),
    "patience": 50,
    "record": {"norm": optax.tree.norm},
    "every": 3,
}


def train_default(**options):
    return train_network(**OPTIONS | options)


def get_results(run):
    return run.params, run.costs, run.validation_costs, run.records, run.record_steps, run.score


@pytest.mark.parametrize("first", [{"epochs": 10}, {"epochs": None, "steps": 18}, {"epochs": 20}])
def test_resumed_run_equals_uninterrupted_run(tmp_path, first):
    train_default(checkpoint=tmp_path, **first)
    epochs = []
    resumed = train_default(checkpoint=tmp_path, callback=epochs.append)
    assert_trees_equal(get_results(resumed), get_results(train_default()))
    assert len(epochs) == 20 - (first["epochs"] or 4)


def test_stopped_run_stays_stopped_while_its_condition_holds(tmp_path):
    conditions = {"patience": 1, "callback": lambda epoch: epoch.epoch >= 5}
    for name, value in conditions.items():
        expected = train_default(**{name: value})
        assert expected.epochs < 20
        for _ in range(2):
            run = train_default(checkpoint=tmp_path / name, **{name: value})
            assert_trees_equal(get_results(run), get_results(expected))
    resumed = train_default(checkpoint=tmp_path / "callback")
    assert_trees_equal(get_results(resumed), get_results(train_default()))


def test_default_shuffle_follows_the_checkpoint(tmp_path):
    assert_trees_equal(train_default().params, train_default(shuffle=True).params)
    train_default(epochs=1, shuffle=False, checkpoint=tmp_path)
    assert_trees_equal(
        train_default(checkpoint=tmp_path).params, train_default(shuffle=False).params
    )


def test_locked_directory_is_rejected(tmp_path):
    def start_second_job(epoch):
        with pytest.raises(ValueError, match="locked by another process"):
            train_default(checkpoint=tmp_path)
        return True

    assert train_default(checkpoint=tmp_path, callback=start_second_job).epochs == 1
    assert train_default(checkpoint=tmp_path).epochs == 20


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": 2 * X}, "with other data[.]"),
        ({"validation": (X, Y)}, "with other validation data[.]"),
        ({"batch_size": 15}, r"with other settings \(batch_size\)"),
        ({"key": jax.random.key(1)}, r"\(key\)"),
        ({"optimizer": optax.sgd(optax.cosine_decay_schedule(0.05, 2100), 0.9)}, r"\(optimizer\)"),
        ({"epochs": 2}, "has trained 3 epochs"),
        ({"every": None, "record_at": [3]}, r"\(every, record_at\)"),
        ({"record": {"norm": lambda params: 2 * optax.tree.norm(params)}}, r"\(record\)"),
        ({"ema_decay": 0.9}, r"\(ema_decay\)"),
        ({"transform": lambda x, y, key: (x * 1.01, y)}, r"\(transform\)"),
        mark_slow({"transform": lambda x, y, key: (-x[:, ::-1], y)}, r"settings \(transform\)"),
        mark_slow({"optimizer": optax.chain(optax.clip(5), OPTIMIZER)}, r"\(optimizer\)"),
        mark_slow({"net": jaxnn.mlp([3, 2, 1], loss="squared_error")}, "with another network[.]"),
    ],
)
def test_other_job_is_rejected_without_modifying_the_checkpoint(tmp_path, options, message):
    train_default(checkpoint=tmp_path, epochs=3)
    content = (tmp_path / "group-0.safetensors").read_bytes()
    with pytest.raises(ValueError, match=message):
        train_default(checkpoint=tmp_path, **options)
    assert (tmp_path / "group-0.safetensors").read_bytes() == content


def build_sine_network(frequency, *first_layers):
    sine = jaxnn.Activation("sine", lambda z: jnp.sin(frequency * z))
    return jaxnn.Network(3, [*first_layers, jaxnn.Dense(1, sine)], "squared_error")


def build_annealed_objective(step_count):
    def compute_objective(params, x, y, key, net, step):
        return jnp.minimum(step / step_count, 1) * compute_network_cost(params, x, y, key, net)

    return compute_objective


def build_late_stopping_sgd(step_count):
    """Return an optimizer whose state is a bare array."""
    return optax.GradientTransformation(
        lambda params: jnp.zeros(()),
        lambda grads, count, params: (
            optax.tree.scale(-0.1 * (count < step_count), grads),
            count + 1,
        ),
    )


def build_plateau_sgd(patience):
    return optax.chain(SGD, contrib.reduce_on_plateau(patience=patience))


def build_piecewise_sgd(boundary):
    return optax.sgd(optax.piecewise_constant_schedule(0.1, {10_000 + boundary: 0.1}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_options", "message"),
    [
        (lambda n: {"net": build_sine_network(n)}, "another network"),
        (lambda n: {"objective": build_annealed_objective(n)}, r"settings \(objective\)"),
        (lambda n: {"optimizer": build_late_stopping_sgd(n)}, r"settings \(optimizer\)"),
        (
            lambda n: {"validation": (X, Y), "metric": lambda outputs, y: n * outputs.mean()},
            r"settings \(metric\)",
        ),
        mark_slow(
            lambda n: {"net": build_sine_network(n, jaxnn.Embedding(2, 2)), "x": X > 0},
            "another network",
        ),
        mark_slow(lambda n: {"optimizer": optax.MultiSteps(SGD, n)}, r"settings \(optimizer\)"),
        mark_slow(lambda n: {"optimizer": build_plateau_sgd(n)}, r"settings \(optimizer\)"),
        mark_slow(lambda n: {"optimizer": build_piecewise_sgd(n)}, r"settings \(optimizer\)"),
    ],
)
def test_changed_constant_in_user_code_is_detected(build_options, message, tmp_path):
    def train_with(constant, **options):
        defaults = {"net": LINEAR_NET, "optimizer": SGD, "batch_size": None}
        return train_network(**defaults | build_options(constant) | options)

    train_with(200, epochs=2, checkpoint=tmp_path)
    resumed = train_with(200, epochs=3, checkpoint=tmp_path)
    assert_trees_equal(resumed.params, train_with(200, epochs=3).params)
    with pytest.raises(ValueError, match=message):
        train_with(201, epochs=4, checkpoint=tmp_path)


def test_checkpoint_resumes_under_another_jax_version(tmp_path, monkeypatch):
    train_default(epochs=3, checkpoint=tmp_path)
    monkeypatch.setattr(jax, "__version__", "99.0")
    equivalent = optax.chain(OPTIMIZER, optax.scale(1.0))  # the same results from another trace
    resumed = train_default(optimizer=equivalent, checkpoint=tmp_path)
    assert_trees_equal(resumed.costs[:3], train_default(epochs=3).costs)
    assert resumed.epochs == 20


@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.9, "patience": None}])
def test_load_run_returns_the_run_and_a_usable_state(options, tmp_path):
    train_job = partial(train_default, **options)
    run = train_job(checkpoint=tmp_path)
    loaded = jaxnn.load_run(tmp_path)
    assert_trees_equal(get_results(loaded), get_results(run))
    assert (loaded.best_epoch, loaded.architecture) == (run.best_epoch, run.architecture)
    continued = [
        train_job(params=item.params, state=item.state, epochs=1) for item in (loaded, run)
    ]
    assert_trees_equal(*map(get_results, continued))


def test_load_run_reports_a_missing_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="contains no group"):
        jaxnn.load_run(tmp_path)
