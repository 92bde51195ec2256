"""Streaming from a memory map, compared with training in memory."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn.training import constants
from tests.training.common import LINEAR_NET, assert_trees_close, train_network

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture
def mapped_x(tmp_path, monkeypatch):
    """1,003 rows on disk, which are read in windows of about 130."""
    monkeypatch.setattr(constants, "WINDOW_BYTES", 128 * 24)
    np.save(tmp_path / "x.npy", np.random.default_rng(1).normal(size=(1003, 3)))
    return np.load(tmp_path / "x.npy", mmap_mode="r+")


def test_unshuffled_streaming_equals_training_in_memory(mapped_x):
    options = {"y": mapped_x[:, 0] ** 2, "weights": abs(mapped_x[:, 1]), "shuffle": False}
    train_on = partial(train_network, LINEAR_NET, optimizer=optax.sgd(0.01), epochs=2, **options)
    streamed, in_memory = train_on(x=mapped_x), train_on(x=np.array(mapped_x))
    assert_trees_close((streamed.params, streamed.costs), (in_memory.params, in_memory.costs))
    mapped_x[777, 2] = np.nan
    with pytest.raises(ValueError, match="row 777, column 2"):
        train_on(x=mapped_x)


def test_shuffled_streaming_uses_each_row_once_in_sweeps_and_resumes(mapped_x, tmp_path):
    y, grid = mapped_x[:, 0] ** 2, {"learning_rate": [0.0, 0.01]}
    options = {"grid": grid, "seeds": [0, 1], "epochs": 2, "batch_size": 16}
    runs = jaxnn.sweep(LINEAR_NET, mapped_x, y, optimizer=optax.sgd, **options)
    expected_cost = jaxnn.cost(LINEAR_NET, runs[0].params, mapped_x, y)
    assert_trees_close(runs[0].costs, np.full(2, expected_cost))

    key = jax.random.key(1)
    options = {"optimizer": optax.sgd(0.01), "key": key, "checkpoint": tmp_path / "run"}
    resume = partial(train_network, LINEAR_NET, jaxnn.init(LINEAR_NET, key), mapped_x, y, **options)
    resume(steps=83)
    assert_trees_close(resume(epochs=2).params, runs[3].params)
    with pytest.raises(ValueError, match=r"made with other settings \(batch_size\)"):
        resume(epochs=2, batch_size=7)
