"""Every optimizer and wrapper in optax trains as its documentation describes, or is rejected."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxnn
from jaxnn.runtime.signatures import get_signature
from tests.training.common import KEY, X, assert_trees_close, assert_trees_equal, train_network

pytestmark = pytest.mark.usefixtures("x64")
Y = X @ [1, -2, 0.5]
NET, STEP_COUNT = jaxnn.mlp([3, 4, 1], "tanh", loss="squared_error"), 9
ADAM = optax.adam(0.02)
ADVERSARIAL_OPTIMIZER = optax.chain(contrib.normalize(), optax.sgd(0.05))
LAYER_LABELS = ["first", "last"]
compute_cost = partial(jaxnn.cost, NET, x=X, y=Y)
train_full_batch = partial(train_network, NET, y=Y, batch_size=None)


def iterate_factories(module):
    """Yield each function that builds an optimizer from a learning rate, including new ones."""
    for name in dir(module):
        factory = getattr(module, name)
        if "scale_by" in name or not (inspect.isfunction(factory) or isinstance(factory, partial)):
            continue
        parameters = get_signature(factory).parameters
        required = {key for key, item in parameters.items() if item.default is item.empty}
        if "learning_rate" in parameters and required <= {"learning_rate"}:
            keywords = {"key": 0} if "key" in parameters else {}
            yield name, partial(factory, learning_rate=0.02, **keywords)


OPTIMIZERS = dict([*iterate_factories(optax), *iterate_factories(contrib)]) | {
    "polyak_sgd": optax.polyak_sgd,
    "lbfgs": optax.lbfgs,
    "sam": lambda: contrib.sam(ADAM, ADVERSARIAL_OPTIMIZER),
    "opaque sam": lambda: contrib.sam(ADAM, ADVERSARIAL_OPTIMIZER, opaque_mode=True),
    "mechanize": lambda: contrib.mechanize(ADAM),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(0.02), 0.02),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(ADAM),
    "plateau": lambda: optax.chain(ADAM, contrib.reduce_on_plateau(rtol=0.5, patience=1)),
    "MultiSteps": lambda: optax.MultiSteps(OPTIMIZERS["plateau"](), 2),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.polyak_sgd(), 3),
    "apply_every": lambda: optax.chain(ADAM, optax.apply_every(2)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(contrib.schedule_free_adamw)(0.02),
    "masked": lambda: optax.chain(optax.masked(ADAM, [True, False]), optax.scale(0.01)),
    "partition": lambda: optax.partition({"first": ADAM, "last": optax.sgd(0.1)}, LAYER_LABELS),
    "selective_transform": lambda: optax.selective_transform(ADAM, freeze_mask=[True, False]),
    "conditionally_mask": lambda: optax.conditionally_mask(ADAM, lambda step: step % 2 == 0),
    "flatten": lambda: optax.flatten(ADAM),
    "named_chain": lambda: optax.named_chain(("clip", optax.clip(1)), ("adam", ADAM)),
    "backtracking": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)),
    "ema": lambda: optax.chain(ADAM, optax.ema(0.5)),
}
# The extra arguments that each optimizer's documentation passes.
EXTRA_ARGUMENTS = {
    "lbfgs": ["value", "grad", "value_fn"],
    "backtracking": ["value", "grad", "value_fn"],
    "opaque sam": ["grad_fn"],
    "sophia": ["obj_fn"],
    **dict.fromkeys(
        ["polyak_sgd", "momo", "momo_adam", "plateau", "MultiSteps", "apply_if_finite"], ("value",)
    ),
}
# One optimizer of each kind that needs special handling. The others are marked as slow.
REPRESENTATIVE_OPTIMIZERS = {"backtracking", "opaque sam", "polyak_sgd", "schedule_free"}


def train_with_reference_loop(name, optimizer):
    @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def take_step(params, opt_state):
        value, grad = jax.value_and_grad(compute_cost)(params)
        available = {
            "value": value,
            "grad": grad,
            "value_fn": lambda params: compute_cost(params),
            "obj_fn": compute_cost,
            "grad_fn": lambda params, _: jax.grad(compute_cost)(params),
        }
        keywords = {key: available[key] for key in EXTRA_ARGUMENTS.get(name, [])}
        updates, opt_state = optimizer.update(grad, opt_state, params, **keywords)
        return optax.apply_updates(params, updates), opt_state

    params = jaxnn.init(NET, KEY)
    opt_state = optimizer.init(params)
    for _ in range(STEP_COUNT - (name == "sam")):  # SAM's odd steps are adversarial
        params, opt_state = take_step(params, opt_state)
    if "schedule_free" in name or name == "inject_hyperparams":
        return contrib.schedule_free_eval_params(
            getattr(opt_state, "inner_state", opt_state), params
        )
    return params


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # raised by optax.optimistic_adam
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in REPRESENTATIVE_OPTIMIZERS else pytest.mark.slow)
        for name in OPTIMIZERS
    ],
)
def test_optimizer_matches_reference_loop_and_continues_from_state(name):
    optimizer = OPTIMIZERS[name]()
    whole, first = (train_full_batch(optimizer=optimizer, steps=n) for n in (STEP_COUNT, 3))
    assert_trees_close(whole.params, train_with_reference_loop(name, optimizer), 1e-6)
    rest = train_full_batch(
        first.params, optimizer=optimizer, steps=STEP_COUNT - 3, state=first.state
    )
    assert_trees_equal(rest.params, whole.params)


def test_factory_discovery_finds_known_optimizers():
    assert {"adam", "nadam", "lion", "muon", "sophia", "schedule_free_sgd"} <= set(OPTIMIZERS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["polyak_sgd", "noisy_sgd", "MultiSteps", "inject_hyperparams", "backtracking"]
)
def test_optimizer_resumes_from_a_checkpoint(name, tmp_path):
    train_for = partial(train_full_batch, optimizer=OPTIMIZERS[name]())
    train_for(epochs=20, checkpoint=tmp_path)
    run = train_for(epochs=40, checkpoint=tmp_path)
    assert run.costs[-1] < 0.95 * run.costs[0]
    assert_trees_equal(run.params, train_for(epochs=40).params)


def test_custom_optimizer_receives_only_the_arguments_that_it_names():
    def update(grads, opt_state, params, *, value):
        return optax.tree.full_like(grads, value), opt_state

    optimizer = optax.GradientTransformationExtraArgs(lambda params: (), update)
    run = train_full_batch(optimizer=optimizer, steps=1)
    assert_trees_close(run.params[1][1], run.costs)


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (contrib.dpsgd(0.1, 1.0, 1.0, 0), "per-example gradients"),
        (optax.lookahead(ADAM, 2, 0.5), "fast and slow"),
        (
            optax.chain(contrib.sam(ADAM, ADVERSARIAL_OPTIMIZER), contrib.reduce_on_plateau()),
            "Every part of a chain",
        ),
        (optax.flatten(contrib.schedule_free_sgd()), "keep the structure of params"),
    ],
)
def test_unsupported_optimizer_is_rejected_with_the_reason(optimizer, reason, tmp_path):
    for checkpoint in None, tmp_path:
        with pytest.raises(ValueError, match=reason):
            train_full_batch(optimizer=optimizer, steps=1, checkpoint=checkpoint)


def test_schedule_free_run_is_scored_and_recorded_at_its_evaluation_parameters():
    epochs = []
    options = {"validation": (X, Y), "patience": 2, "record": {"cost": compute_cost}}
    optimizer = contrib.schedule_free(optax.sgd(0.3), 0.3)
    run = train_full_batch(optimizer=optimizer, epochs=40, callback=epochs.append, **options)
    assert_trees_close(run.records["cost"], run.validation_costs, 1e-12)
    expected = [compute_cost(run.params), compute_cost(epochs[-1].params)]
    assert_trees_close([run.score, run.validation_costs[-1]], expected, 1e-12)


@pytest.mark.parametrize(
    "guard",
    [
        partial(optax.apply_if_finite, max_consecutive_errors=9),
        pytest.param(
            partial(
                optax.MultiSteps, every_k_schedule=1, should_skip_update_fn=optax.skip_not_finite
            ),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_guarded_optimizer_skips_non_finite_batches(guard):
    def corrupt_second_batch(x, y, key):
        return x, jnp.where(x[0, 0] == X[10, 0], jnp.nan, y)

    options, sgd = {"epochs": 3, "batch_size": 10, "shuffle": False}, optax.sgd(0.02, 0.9)
    run = train_full_batch(optimizer=guard(sgd), transform=corrupt_second_batch, **options)
    other_rows = np.r_[0:10, 20:50]
    expected = train_full_batch(x=X[other_rows], y=Y[other_rows], optimizer=sgd, **options)
    assert_trees_close((run.params, run.costs), (expected.params, expected.costs), 1e-12)


def test_guarded_optimizer_that_gives_up_raises_diverged():
    with pytest.raises(jaxnn.Diverged) as caught:
        train_full_batch(optimizer=optax.apply_if_finite(optax.sgd(1e3), 2), epochs=500)
    assert np.isfinite(caught.value.params[1][0]).all()
