"""`train` and `update`, compared with Python loops, scikit-learn and closed forms."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression

import jaxnn
from jaxnn.training import constants
from tests.training.common import (
    ADAM,
    DROPOUT_NET,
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

pytestmark = pytest.mark.usefixtures("x64")
ZERO_RATE_SGD = optax.sgd(0.0)
PENALISED_NET = jaxnn.mlp([3, 8, 2], "tanh", l2=0.01)
SCHEDULED_ADAM = optax.adam(optax.cosine_decay_schedule(0.05, 100))


@jax.jit
def take_reference_step(params, opt_state, row_mask):
    cost, grads = jax.value_and_grad(jaxnn.cost, 1)(PENALISED_NET, params, X, Y, weights=row_mask)
    updates, opt_state = SCHEDULED_ADAM.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, cost


@pytest.mark.parametrize(
    ("batch_size", "gradient"),
    [(None, "backprop"), (1, "backprop"), (16, "backprop"), (16, "autodiff")],
)
def test_train_matches_python_loop_over_jax_grad(batch_size, gradient):
    params, size, costs = jaxnn.init(PENALISED_NET, KEY), batch_size or 50, np.zeros(3)
    opt_state = SCHEDULED_ADAM.init(params)
    for epoch in range(3):
        for start in range(0, 50, size):
            rows = np.arange(start, start + size)
            params, opt_state, cost = take_reference_step(
                params, opt_state, np.isin(range(50), rows)
            )
            costs[epoch] += cost * np.sum(rows < 50) / 50
    options = {"batch_size": batch_size, "shuffle": False, "gradient": gradient}
    run = train_network(PENALISED_NET, optimizer=SCHEDULED_ADAM, epochs=3, **options)
    assert_trees_close((run.params, run.costs), (params, costs))


def test_update_takes_the_same_step_as_train():
    params = jaxnn.init(LINEAR_NET, KEY)
    first = jaxnn.update(LINEAR_NET, SGD, params, SGD.init(params), X, Y)
    second = jax.jit(partial(jaxnn.update, LINEAR_NET, SGD))(*first[:2], X, Y)
    run = train_network(LINEAR_NET, optimizer=SGD, batch_size=None, epochs=2)
    assert_trees_close((run.params, run.costs), (second[0], np.array([first[2], second[2]])))


@pytest.mark.parametrize("net", [DROPOUT_NET, jaxnn.mlp([3, 8, 2], dropout=0.1, norm="batch")])
def test_update_requires_a_key_for_dropout(net):
    params = jaxnn.init(net, KEY)
    with pytest.raises(ValueError, match="key is required"):
        jaxnn.update(net, SGD, params, SGD.init(params), X, Y)


@pytest.mark.slow
def test_lbfgs_reaches_exact_solutions_without_autodiff(rng):
    opaque = jax.custom_jvp(lambda z: z)
    opaque.defjvp(lambda *_: pytest.fail("the line search used autodiff"))
    identity = jaxnn.Activation("opaque", opaque, jnp.ones_like)
    target = X @ [1, -2, 3] + 4 + rng.normal(size=50)
    options = {"optimizer": optax.lbfgs(), "batch_size": None, "epochs": 30}
    [(W, b)] = train_network(jaxnn.mlp([3, 1], output=identity), y=target, **options).params
    assert_trees_close(np.r_[W[:, 0], b], np.linalg.lstsq(np.c_[X, np.ones(50)], target)[0], 1e-7)
    labels, weights = target > 4, rng.uniform(size=50)
    run = train_network(
        jaxnn.mlp([3, 1], l2=1 / weights.sum()), y=labels, weights=weights, **options
    )
    reference = LogisticRegression(tol=1e-12).fit(X, labels, weights)
    assert_trees_close(run.params, [(reference.coef_.T, reference.intercept_)], 1e-5)


@pytest.mark.parametrize("batch_size", [1, 16])
def test_each_row_counts_once_per_epoch_with_its_weight(batch_size, rng):
    weights = rng.uniform(size=50) * (np.arange(50) > 9)
    run = train_network(
        LINEAR_NET, optimizer=ZERO_RATE_SGD, epochs=3, batch_size=batch_size, weights=weights
    )
    expected = jaxnn.cost(LINEAR_NET, run.params, X, Y, weights=weights)
    assert_trees_close(run.costs, np.full(3, expected))


def test_sample_weights_of_any_scale_give_the_same_run(rng):
    weights = rng.uniform(0.5, 1, size=50)

    def train_with_scale(scale):
        options = {"weights": scale * weights, "validation": (X, Y, scale * weights[::-1])}
        with jax.enable_x64(False):
            run = train_network(LINEAR_NET, optimizer=SGD, epochs=2, **options)
        return run.params, run.costs, run.validation_costs

    for scale in 1e-60, 1e-41, 1e38, 1e300:
        assert_trees_close(train_with_scale(scale), train_with_scale(1), 1e-6)


def test_key_determines_the_run_and_inputs_are_not_modified(compilations):
    params, x, other_key = jaxnn.init(DROPOUT_NET, KEY), jnp.asarray(X), jax.random.key(1)
    first = train_network(DROPOUT_NET, params, x, epochs=4, key=KEY)
    compilations.clear()
    assert_trees_equal(
        train_network(DROPOUT_NET, params, x, epochs=4, key=KEY).params, first.params
    )
    other = train_network(DROPOUT_NET, params, x, epochs=6, key=other_key)
    assert not np.array_equal(other.costs[:4], first.costs)
    assert not compilations
    assert_trees_equal((params, x), (jaxnn.init(DROPOUT_NET, KEY), X))


def test_each_step_has_a_new_dropout_mask():
    run = train_network(DROPOUT_NET, optimizer=ZERO_RATE_SGD, batch_size=None, epochs=5000)
    assert len(set(run.costs)) == 5000


def test_each_epoch_has_a_new_row_order():
    def report_rows(params, x, y, key):
        return 0 * params.sum(), {"rows": x[:, 0]}

    run = train_network(None, np.ones(1), objective=report_rows, epochs=2, batch_size=10, every=1)
    first, second = run.records["rows"].reshape(2, 50)
    assert sorted(first) == sorted(second) == sorted(X[:, 0]) and list(first) != list(second)


def test_result_is_independent_of_the_steps_per_call(monkeypatch):
    expected = train_network(epochs=6)
    monkeypatch.setattr(constants, "OPERATIONS_PER_CALL", 16_000)  # about three steps
    actual = train_network(epochs=6)
    assert_trees_equal((actual.params, actual.costs), (expected.params, expected.costs))


def test_steps_can_end_within_an_epoch():
    run = train_network(steps=10, validation=(X, Y))
    assert_trees_close(run.costs[:2], train_network(epochs=2).costs)
    assert len(run.costs) == len(run.validation_costs) == 3
    assert_trees_close(run.validation_costs[-1], jaxnn.cost(NET, run.params, X, Y))
    assert_trees_equal(train_network(epochs=0).params, jaxnn.init(NET, KEY))


def test_transform_can_change_the_input_width():
    train_linear = partial(train_network, LINEAR_NET, optimizer=SGD, epochs=3)
    widened = train_linear(x=X[:, :1], transform=lambda x, y, key: (jnp.tile(x, 3), y))
    assert_trees_close(widened.params, train_linear(x=np.tile(X[:, :1], 3)).params)


def test_early_stopping_restores_the_best_parameters(rng):
    validation = X, np.where(rng.uniform(size=50) < 0.3, 1 - Y, Y)
    run = train_network(DROPOUT_NET, epochs=1000, validation=validation, patience=5)
    assert run.best_epoch == run.validation_costs.argmin() + 1 == len(run.costs) - 5
    assert_trees_close(run.params, train_network(DROPOUT_NET, epochs=run.best_epoch).params)
    assert_trees_close(run.score, jaxnn.cost(NET, run.params, *validation))

    def compute_error_rate(outputs, y):
        return np.mean(outputs.argmax(axis=1) != y)

    run = train_network(
        DROPOUT_NET, epochs=1000, validation=validation, patience=9, metric=compute_error_rate
    )
    assert run.best_epoch == run.validation_metrics.argmin() + 1
    assert_trees_close(run.score, 1 - jaxnn.accuracy(NET, run.params, *validation))


def test_validation_cost_excludes_penalties():
    run = train_network(PENALISED_NET, optimizer=SCHEDULED_ADAM, epochs=1, validation=(X, Y))
    assert_trees_close(run.score, jaxnn.cost(NET, run.params, X, Y))


@pytest.mark.parametrize("options", [{"batch_size": None}, {}, {"validation": (X, Y)}])
def test_divergence_raises_with_the_last_finite_parameters(options):
    train_unstable = partial(train_network, LINEAR_NET, optimizer=optax.sgd(100.0), **options)
    with pytest.raises(jaxnn.Diverged, match=r"epoch \d+.*learning rate") as caught:
        train_unstable(epochs=10**9)
    error = pickle.loads(pickle.dumps(caught.value))
    assert 1e100 < abs(np.asarray(error.params[0][0])).max() < np.inf
    assert_trees_equal(error.run.costs, train_unstable(epochs=error.epoch - 1).costs)
    with pytest.raises(jaxnn.Diverged):
        train_unstable(epochs=error.epoch)


def test_overflow_in_the_last_step_is_divergence():
    with pytest.raises(jaxnn.Diverged, match="epoch 1") as caught:
        train_network(
            LINEAR_NET, y=Y * 1e100, optimizer=optax.sgd(1e300), batch_size=None, epochs=1
        )
    assert_trees_equal(caught.value.params, jaxnn.init(LINEAR_NET, KEY))


@pytest.mark.parametrize(("x64_enabled", "dtype"), [(True, np.float32), (False, np.float64)])
def test_parameter_dtype_is_preserved(x64_enabled, dtype):
    with jax.enable_x64(x64_enabled):
        run = train_network(LINEAR_NET, jaxnn.init(LINEAR_NET, KEY, dtype), optimizer=SGD, epochs=3)
    assert run.params[0][0].dtype == dtype
    expected = train_network(LINEAR_NET, optimizer=SGD, epochs=3).params
    assert_trees_close(run.params, expected, 1e-6 if x64_enabled else 1e-12)


@pytest.mark.parametrize(
    ("precision", "batch_size"), [("tf32", 16), ("bfloat16", 1), ("bfloat16", 16)]
)
def test_lower_precision_keeps_float32_parameters(precision, batch_size):
    options = {"optimizer": optax.sgd(0.01), "epochs": 1, "batch_size": batch_size}
    with jax.enable_x64(False):
        run = train_network(LINEAR_NET, precision=precision, **options)
    exact = train_network(LINEAR_NET, **options)
    assert run.params[0][0].dtype == np.float32
    assert_trees_close((run.params, run.costs), (exact.params, exact.costs), 1e-2)
    assert precision == "tf32" or abs(run.costs[0] - exact.costs[0]) > 1e-6


def test_progress_bar_shows_the_cost_on_stderr(capsys):
    run = train_network(epochs=3, progress=True)
    stdout, stderr = capsys.readouterr()
    assert not stdout and "100%" in stderr and f"cost {run.costs[-1]:.4g}" in stderr
    train_network(epochs=3)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": None}, "one of epochs and steps"),
        ({"epochs": 1.5}, "epochs must be an integer"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"optimizer": optax.adam}, "must be an optax.GradientTransformation"),
        ({"gradient": "numeric"}, "backprop, autodiff"),
        ({"precision": "half"}, "float32, tf32, bfloat16"),
        ({"patience": 3}, "require validation"),
        ({"validation": (X, Y[:3])}, "In the validation data, y must be"),
        ({"x": X * np.nan}, "NaN"),
        ({"y": None}, "y is required"),
        ({"transform": lambda x, y, key: x}, r"must return \(x, y\)"),
        ({"metric": {"mean": np.mean}}, "metric must be a function or None; got dict"),
        ({"callback": [print]}, "callback must be a function or None; got list"),
        ({"ema_decay": 1.0}, "ema_decay must be"),
        ({"state": ()}, "the .state of an earlier run"),
        ({"mesh": "cpu"}, "jax.sharding.Mesh"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        train_network(**{"epochs": 1, "optimizer": ADAM} | options)
