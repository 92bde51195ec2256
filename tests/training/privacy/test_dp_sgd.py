"""DP-SGD: the distributions of its batches and its noise, its accounting, and what it rejects."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxnn
from jaxnn.training.privacy.dp_sgd import sample_geometric
from tests.training.common import KEY, X, Y, assert_trees_close, assert_trees_equal, train_network

pytestmark = pytest.mark.usefixtures("x64")

# Row i is the i-th unit vector and has a huge target, so its clipped gradient is -CLIP * e_i.
ROW_COUNT, BATCH_SIZE, CLIP = 40, 6, 0.5
INDICATOR_NET = jaxnn.mlp([ROW_COUNT, 1], loss="squared_error", bias=False)
INDICATOR_DATA = np.eye(ROW_COUNT), np.full(ROW_COUNT, 1e9)
OPTIONS = {
    "optimizer": optax.sgd(1.0),
    "batch_size": BATCH_SIZE,
    "clip": CLIP,
    "noise_multiplier": 1.5,
    "record": {"sum": lambda grads: -BATCH_SIZE / CLIP * grads[0][0][:, 0]},
    "every": 1,
}


def train_indicators(params=None, targets=INDICATOR_DATA[1], **options):
    return train_network(INDICATOR_NET, params, INDICATOR_DATA[0], targets, **OPTIONS | options)


def test_batches_are_poisson_samples_divided_by_the_expected_size():
    sums = train_indicators(steps=20_000, noise_multiplier=0.0, key=KEY).records["sum"]
    is_sampled, rate = sums.round(), BATCH_SIZE / ROW_COUNT
    assert_trees_close(sums, is_sampled)
    assert set(is_sampled.ravel()) == {0, 1}
    assert_trees_close(is_sampled.mean(axis=0), np.full(ROW_COUNT, rate), 0.01)
    with_next_step = np.c_[is_sampled[:-1], is_sampled[1:]]
    assert_trees_close(np.corrcoef(with_next_step.T), np.eye(2 * ROW_COUNT), 0.035)
    # Sizes above 11 take a second chunk, and must not be truncated.
    size_counts = np.bincount(is_sampled.sum(axis=1).clip(max=14).astype(int))
    binomial = stats.binom(ROW_COUNT, rate)
    expected_counts = len(sums) * np.r_[binomial.pmf(range(14)), binomial.sf(13)]
    assert stats.chisquare(size_counts, expected_counts).pvalue > 0.01


def test_noise_is_gaussian_with_the_requested_deviation(compilations):
    noiseless = train_indicators(steps=2000, noise_multiplier=0.0, key=KEY).records["sum"]
    compilations.clear()
    run = train_indicators(steps=2000, noise_multiplier=1.5, clip=4 * CLIP, key=KEY)
    assert not compilations
    noise = run.records["sum"] / 4 - noiseless
    assert noise.std() == pytest.approx(1.5, rel=0.01)
    assert stats.kstest(noise.ravel(), stats.norm(scale=1.5).cdf).pvalue > 0.01
    assert_trees_close(np.corrcoef(np.c_[noise[:-1], noise[1:]].T), np.eye(2 * ROW_COUNT), 0.11)


def test_geometric_samples_are_accurate_at_a_low_rate():
    rate, limit = 1e-6, 3_000_000
    samples = np.asarray(
        jax.jit(sample_geometric, static_argnums=(1, 2, 3))(KEY, rate, 20_000, limit)
    )
    quantiles = np.array([limit // 30, limit // 3, limit])
    assert_trees_close((samples[:, None] >= quantiles).mean(axis=0), (1 - rate) ** quantiles, 0.01)


def test_full_batch_without_noise_equals_clipped_training():
    net = jaxnn.mlp([3, 1], loss="squared_error", l2=0.1)
    options = {"optimizer": optax.sgd(0.1), "batch_size": None, "clip": 0.3, "epochs": 5}
    private, clipped = (
        train_network(net, noise_multiplier=0.0, **options),
        train_network(net, **options),
    )
    assert_trees_close((private.params, private.costs), (clipped.params, clipped.costs))
    assert private.privacy.get_epsilon(1e-5) == np.inf and clipped.privacy is None


def test_transform_cannot_combine_rows():
    def replace_by_mean(x, y, key):
        return jnp.broadcast_to(x.mean(axis=0), x.shape), y

    options = {"steps": 20, "key": KEY}
    transformed = train_indicators(transform=replace_by_mean, **options)
    assert_trees_close(transformed.params, train_indicators(**options).params)


def test_key_comes_from_entropy_and_is_never_stored(tmp_path):
    assert not np.array_equal(*(train_indicators(steps=1).records["sum"] for _ in range(2)))
    key_data = np.array([0x1234ABCD, 0x5678CDEF], np.uint32)
    options = {"key": jax.random.wrap_key_data(key_data), "checkpoint": tmp_path}
    run = train_indicators(steps=5, **options)
    for content in pickle.dumps(run), (tmp_path / "group-0.safetensors").read_bytes():
        assert key_data[1:].tobytes() not in content and str(key_data[1]).encode() not in content
    expected = train_indicators(steps=9, key=options["key"])
    assert_trees_equal(train_indicators(steps=9, **options).params, expected.params)


def test_step_count_carries_across_checkpoints_and_states(tmp_path):
    rate = BATCH_SIZE / ROW_COUNT
    train_indicators(epochs=1, checkpoint=tmp_path)
    run = train_indicators(epochs=3, checkpoint=tmp_path)
    assert run.privacy.phases == jaxnn.load_run(tmp_path).privacy.phases == ((1.5, rate, 21),)
    continued = train_indicators(run.params, steps=4, state=run.state, noise_multiplier=2.0)
    assert continued.privacy.phases == ((1.5, rate, 21), (2.0, rate, 4))
    with pytest.raises(ValueError, match=r"other settings \(noise_multiplier\)"):
        train_indicators(epochs=4, checkpoint=tmp_path, noise_multiplier=2.0)


def test_steps_after_the_best_epoch_are_counted():
    validation = INDICATOR_DATA[0], -INDICATOR_DATA[1]
    run = train_indicators(epochs=50, validation=validation, patience=2, key=KEY)
    assert run.best_epoch < run.epochs < 50 and run.privacy.step_count == 7 * run.epochs


def test_calibrated_noise_meets_the_target_epsilon():
    options = {"row_count": ROW_COUNT, "batch_size": BATCH_SIZE, "epochs": 3}
    noise_multiplier = jaxnn.find_noise_multiplier(2.0, delta=1e-3, **options)
    run = train_indicators(epochs=3, noise_multiplier=noise_multiplier)
    assert 1.99 < run.privacy.get_epsilon(delta=1e-3) <= 2


def test_sweep_varies_the_noise_and_does_not_seed_it():
    options = OPTIONS | {"noise_multiplier": None, "grid": {"noise_multiplier": [0.0, 30.0]}}
    sweep = partial(jaxnn.sweep, INDICATOR_NET, *INDICATOR_DATA, steps=100, **options)
    noiseless, noisy = sweep()
    assert_trees_close(noiseless.records["sum"], noiseless.records["sum"].round().clip(0, 1))
    assert noisy.records["sum"].std() == pytest.approx(30, rel=0.1)
    assert noisy.privacy.phases == ((30, BATCH_SIZE / ROW_COUNT, 100),)
    assert not np.array_equal(sweep()[1].records["sum"], noisy.records["sum"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"net": jaxnn.mlp([3, 4, 2], norm="batch")}, "batch statistics"),
        ({"objective": lambda *_: 0}, "cannot be used with an objective"),
        ({"weights": np.ones(50)}, "cannot be used with weights"),
        ({"clip": None}, "requires clip"),
        ({"shuffle": False}, "Poisson sampling"),
        ({"noise_multiplier": -1}, "noise_multiplier must be"),
        ({"optimizer": optax.lbfgs()}, "must not read the batch's cost"),
        ({"optimizer": optax.polyak_sgd()}, "must not read the batch's cost"),
        ({"optimizer": optax.contrib.sophia(0.1)}, "must not read the batch's cost"),
        (
            {"optimizer": optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())},
            "must not read the batch's cost",
        ),
    ],
)
def test_settings_that_break_the_guarantee_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        train_network(x=X, y=Y, **{"epochs": 1, "clip": 1.0, "noise_multiplier": 1.0} | options)
