"""Moving averages, evaluation parameters, and continuing a run from its `state`."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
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
WEIGHT_RECORD = {"W": lambda params: params[0][0]}


@pytest.mark.parametrize(
    "decay", [0.8, lambda step: step / (step + 3.0)], ids=["number", "schedule"]
)
def test_moving_average_is_recorded_validated_and_returned(decay):
    options = {"optimizer": SGD, "record": WEIGHT_RECORD, "record_at": range(9)}
    expected = train_network(LINEAR_NET, steps=8, **options).records["W"].copy()
    for step in range(8):
        step_decay = decay(step) if callable(decay) else decay
        expected[step + 1] = step_decay * expected[step] + (1 - step_decay) * expected[step + 1]
    train_averaged = partial(
        train_network, LINEAR_NET, ema_decay=decay, validation=(X, Y), **options
    )
    run = train_averaged(steps=8)
    assert_trees_close((run.records["W"], run.params[0][0]), (expected, expected[-1]), 1e-7)
    assert_trees_close(run.score, jaxnn.cost(LINEAR_NET, run.params, X, Y))
    first = train_averaged(steps=3)
    assert_trees_equal(train_averaged(first.params, steps=5, state=first.state).params, run.params)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": optax.sgd(0.01), "ema_decay": 0.999},
        pytest.param({"optimizer": optax.contrib.schedule_free_adamw(0.1)}, marks=pytest.mark.slow),
    ],
)
def test_running_statistics_describe_the_returned_parameters(options):
    net = jaxnn.Network(3, [jaxnn.Dense(2), jaxnn.BatchNorm(momentum=1.0)], "squared_error")
    x = X + 3
    run = train_network(net, x=x, y=np.sin(X[:, :2]), batch_size=None, steps=30, **options)
    (W, b), (_, (running_mean, _)) = jax.device_get(run.params)
    assert_trees_close(running_mean, (x @ W + b).mean(axis=0))


@pytest.mark.parametrize("first_step_count", [20, 9])
def test_continued_run_equals_one_long_run(first_step_count):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 40))
    train_more = partial(
        train_network, DROPOUT_NET, optimizer=optimizer, record=WEIGHT_RECORD, every=6
    )
    whole, first = (train_more(steps=n, key=jax.random.key(5)) for n in (40, first_step_count))
    state = pickle.loads(pickle.dumps(first.state))
    for _ in range(2):  # a state can be continued more than once
        rest = train_more(first.params, steps=40 - first_step_count, state=state)
        assert_trees_equal(rest.params, whole.params)
    assert_trees_equal(np.r_[first.records["W"], rest.records["W"]], whole.records["W"])
    assert [*first.record_steps, *rest.record_steps] == list(whole.record_steps)
    assert rest.state.step == 40 and list(rest.costs[-4:]) == list(whole.costs[-4:])


@pytest.mark.parametrize("sgd", [optax.sgd, optax.inject_hyperparams(optax.sgd)])
def test_run_continues_at_a_new_learning_rate_with_its_momentum(sgd):
    first = train_network(LINEAR_NET, optimizer=sgd(0.03, 0.9), epochs=2)
    rest = train_network(
        LINEAR_NET, first.params, optimizer=sgd(0.003, 0.9), epochs=2, state=first.state
    )
    scheduled = optax.sgd(lambda count: jnp.where(count < 8, 0.03, 0.003), 0.9)
    assert_trees_close(
        rest.params, train_network(LINEAR_NET, optimizer=scheduled, epochs=4).params, 1e-6
    )


def test_new_data_starts_a_new_epoch_and_keeps_the_step_count():
    first = train_network(LINEAR_NET, optimizer=SGD, steps=9)
    options = {
        "optimizer": SGD,
        "batch_size": 5,
        "epochs": 2,
        "record": {"step": lambda step: step},
    }
    train_more = partial(
        train_network, LINEAR_NET, first.params, X[:35], Y[:35], state=first.state, **options
    )
    rest = train_more()
    assert (rest.epochs, rest.record_steps.tolist(), rest.state.step) == (2, [16, 23], 23)
    assert train_more(record_at=[0, 9, 10, 20]).records["step"].tolist() == [10, 20]


def test_mismatched_state_is_rejected():
    state = train_network(epochs=1).state
    with pytest.raises(ValueError, match=r"does not match the optimizer: it holds \(ScaleByAdam"):
        train_network(NET, epochs=1, state=state, optimizer=optax.sgd(0.1, 0.9))
    with pytest.raises(ValueError, match="its arrays have different shapes"):
        train_network(LINEAR_NET, epochs=1, state=state)
