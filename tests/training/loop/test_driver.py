"""Observing a run: records, auxiliary values, callbacks and interruption."""

import pickle
import signal
from functools import partial
from typing import TYPE_CHECKING
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn.training import constants
from jaxnn.training.loop import compiled
from tests.training.common import (
    KEY,
    LINEAR_NET,
    NET,
    SGD,
    X,
    Y,
    assert_trees_close,
    assert_trees_equal,
    train_network,
)

if TYPE_CHECKING:
    from jax import Array

pytestmark = pytest.mark.usefixtures("x64")
train_linear = partial(train_network, LINEAR_NET, optimizer=SGD)


def get_params(tree: Array) -> Array:  # the annotations are not defined at run time
    return tree


def select_record(records, index):
    return jax.tree.map(lambda values: values[index], records)


@pytest.mark.parametrize("buffer_bytes", [constants.RECORD_BUFFER_BYTES, 70])
@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [
        ({}, [4, 8]),
        ({"every": 1}, list(range(1, 12))),
        ({"every": 5}, [5, 10]),
        ({"every": 10**12}, []),
        ({"record_at": [11, 0, 1, 2, 7, 7, 500]}, [0, 1, 2, 7, 11]),
    ],
)
def test_record_equals_parameters_after_its_step(
    options, expected_steps, buffer_bytes, monkeypatch
):
    monkeypatch.setattr(constants, "RECORD_BUFFER_BYTES", buffer_bytes)
    run = train_linear(steps=11, record={"params": get_params}, **options)
    assert run.record_steps.tolist() == expected_steps
    assert run.records["params"][0][0].shape == (len(expected_steps), 3, 1)
    for index, step in enumerate(expected_steps):
        assert_trees_close(
            select_record(run.records["params"], index), train_linear(steps=step).params
        )
    assert_trees_close(run.params, train_linear(steps=11).params)


def test_record_at_iterator_applies_to_every_job_of_a_sweep():
    options = {"optimizer": SGD, "steps": 3, "record": {"step": lambda step: step}}
    grid = {"batch_size": [4, 8]}
    runs = jaxnn.sweep(LINEAR_NET, X, Y, grid=grid, record_at=iter([3, 1]), **options)
    assert [run.records["step"].tolist() for run in runs] == [[1, 3], [1, 3]]


def test_late_divergence_is_located_in_few_calls(monkeypatch):
    def compute_cost(params, x, y, key, step, last_step):
        return jnp.where(step < last_step, 1.0, jnp.nan) * params["w"]

    run_steps = Mock(wraps=compiled.run_steps)
    monkeypatch.setattr(compiled, "run_steps", run_steps)
    last_steps = [3001.0, 0.0, 3999.0, 3002.0, 4000.0]
    runs = jaxnn.sweep(
        None,
        X,
        optimizer=optax.sgd(1.0),
        objective=compute_cost,
        init_fn=lambda key: {"w": 0.0},
        grid={"last_step": last_steps},
        steps=4000,
    )
    assert [run.state.step for run in runs] == last_steps
    assert [-run.params["w"] for run in runs] == last_steps
    assert [run.diverged for run in runs] == [3002, 1, 4000, 3003, None]
    assert run_steps.call_count < 100


def test_records_receive_the_gradient_update_and_step():
    record = {
        "params": get_params,
        "grads": lambda grads: grads,
        "previous": lambda updates, params: optax.tree.sub(params, updates),
        "step": lambda tree, step: step,
    }
    run = train_linear(steps=3, batch_size=None, record=record, record_at=range(4))
    assert run.records["step"].tolist() == [0, 1, 2, 3]
    assert np.isnan(run.records["grads"][0][0][0]).all()
    for step in 1, 2, 3:
        before, after = select_record(run.records, step - 1), select_record(run.records, step)
        assert_trees_close(after["grads"], jaxnn.backprop(LINEAR_NET, before["params"], X, Y))
        assert_trees_close(after["previous"], before["params"])


def test_auxiliary_values_are_averaged_between_records(monkeypatch, tmp_path):
    def compute_objective(params, x, y, key, step):
        return params.sum(), {"step": step, "nested": {"square": step**2}}

    options = {
        "objective": compute_objective,
        "optimizer": SGD,
        "batch_size": 10,
        "record_at": [4, 7, 13],
    }
    train_network(None, np.ones(1), steps=6, checkpoint=tmp_path, **options)
    monkeypatch.setattr(constants, "OPERATIONS_PER_CALL", 50)  # about two steps
    run = train_network(None, np.ones(1), steps=14, checkpoint=tmp_path, **options)
    intervals = np.split(np.arange(13), [4, 7])
    assert_trees_close(run.records["step"], np.array([steps.mean() for steps in intervals]))
    squares = np.array([np.mean(steps**2) for steps in intervals])
    assert_trees_close(run.records["nested"]["square"], squares)


def test_callback_receives_each_epoch_and_can_stop_training():
    epochs = []

    def stop_after_four(epoch):
        epochs.append(epoch)
        return epoch.epoch == 4

    options = {"record": {"params": get_params}, "every": 6, "validation": (X, Y)}
    options["metric"] = lambda outputs, y: abs(outputs - y).mean()
    run = train_linear(epochs=100, callback=stop_after_four, **options)
    assert [(epoch.epoch, epoch.step) for epoch in epochs] == [(1, 4), (2, 8), (3, 12), (4, 16)]
    scores = [(epoch.cost, epoch.validation_cost, epoch.metric) for epoch in epochs]
    assert scores == list(zip(run.costs, run.validation_costs, run.validation_metrics, strict=True))
    assert epochs[0].records == {}
    assert_trees_equal(epochs[-1].records, select_record(run.records, 1))
    assert_trees_equal(run.params, epochs[-1].params)
    assert_trees_close(run.params, train_linear(epochs=4).params)


@pytest.fixture
def default_sigint_handler():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize(
    "interrupt", [partial(signal.raise_signal, signal.SIGINT), raise_keyboard_interrupt]
)
def test_interrupted_run_can_be_continued(interrupt):
    with pytest.raises(jaxnn.Interrupted, match="after step 12") as caught:
        train_network(epochs=100, callback=lambda epoch: interrupt() if epoch.epoch == 3 else None)
    run = pickle.loads(pickle.dumps(caught.value)).run
    assert run.epochs == 3
    assert_trees_equal(
        train_network(NET, run.params, epochs=2, state=run.state).params,
        train_network(epochs=5).params,
    )


@pytest.mark.usefixtures("default_sigint_handler")
def test_interrupted_sweep_returns_the_runs_that_started():
    def send_interrupt(outputs, y):
        signal.raise_signal(signal.SIGINT)
        return 0.0

    options = {"optimizer": SGD, "epochs": 9, "batch_size": 16, "validation": (X, Y), "n_jobs": 1}
    with pytest.raises(jaxnn.Interrupted) as caught:
        jaxnn.sweep([LINEAR_NET] * 2, X, Y, metric=send_interrupt, **options)
    assert [(run.network, run.epochs) for run in caught.value.runs] == [(0, 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 5}, "got no record"),
        ({"record_at": [5]}, "got no record"),
        ({"record": [len]}, "must map names to functions"),
        ({"record": {"a": lambda params: float(params[0][0].sum())}}, r"record\['a'\].*JAX code"),
        ({"record": {"a": get_params}, "every": 1, "record_at": [1]}, "at most one of"),
        ({"record": {"a": get_params}, "record_at": [-1]}, "record_at must be an integer"),
        ({"record": {"a": get_params}, "record_at": 5}, "record_at must be a sequence"),
        (
            {"record": {"a": get_params}, "objective": lambda *_: (jnp.zeros(()), {"a": 1})},
            "must have different names",
        ),
    ],
)
def test_invalid_records_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        train_linear(jaxnn.init(LINEAR_NET, KEY), epochs=1, **options)
