"""Distillation of an ensemble into one network, which is faster to serve.

The student starts as the first member. It trains on the ensemble's predictions for synthetic rows,
each of which lies part of the way from one training row to another. The encoding, the trend, the
linear model and the calibration of intervals are kept as they are.
"""

from dataclasses import replace

import jax
import numpy as np
from sklearn.utils import gen_batches

from jaxnn.core import prng
from jaxnn.tabular.encoding.features import expand_features
from jaxnn.tabular.encoding.training_data import EncodedTable
from jaxnn.tabular.ensemble import Ensemble
from jaxnn.tabular.training.hyperparameters import Hyperparameters
from jaxnn.tabular.training.members import get_ema_decay
from jaxnn.tabular.training.optimizer import MAX_WHITENED_INPUTS, build_optimizer, compute_whitening
from jaxnn.training.train import train

BATCH_SIZE, MAX_BATCH_COUNT, MAX_CELLS = 256, 512, 2**26
BLOCK_SIZE = 4096
MAX_MIX_FRACTION = 0.4  # Each synthetic row's fraction of the way is uniform up to this value.
STEP_COUNT_RATIO = 8  # The student's steps over a member's.
LEARNING_RATE, WEIGHT_DECAY = 0.008, 0.01


@jax.enable_x64(False)
def distill_ensemble(
    ensemble: Ensemble,
    data: EncodedTable,
    hyperparameters: Hyperparameters,
    rng: np.random.Generator,
) -> Ensemble:
    """Return `ensemble` with its members replaced by one network that imitates their mean."""
    spec, task = data.encoding.features, ensemble.task
    batch_count = int(np.clip(MAX_CELLS // (BATCH_SIZE * spec.input_size), 1, MAX_BATCH_COUNT))
    x = np.empty((batch_count * BATCH_SIZE, spec.input_size), np.float32)
    y = np.empty((len(x), task.output_count), np.float32)
    for block in gen_batches(len(x), BLOCK_SIZE):
        slots = _sample_synthetic_slots(data, len(x[block]), rng)
        x[block] = expand_features(spec, slots)
        y[block] = task.convert_outputs(ensemble.compute_outputs(slots)).mean(axis=0)

    net = hyperparameters._replace(dropout=0.0).build_network(spec.input_size, task)
    whitening = compute_whitening(x[:BLOCK_SIZE]) if net.inputs <= MAX_WHITENED_INPUTS else None
    step_count = STEP_COUNT_RATIO * hyperparameters.step_count
    run = train(
        net,
        ensemble.members[0],
        x,
        y,
        optimizer=build_optimizer(LEARNING_RATE, WEIGHT_DECAY, float(step_count), whitening),
        steps=step_count,
        batch_size=BATCH_SIZE,
        key=prng.wrap_key_data(rng.integers(2**32, size=2, dtype=np.uint32)),
        ema_decay=get_ema_decay,
        progress=hyperparameters.verbose,
    )
    return replace(ensemble, net=net, members=[jax.device_get(run.params)])


def _sample_synthetic_slots(
    data: EncodedTable, row_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the slots of rows between random pairs of training rows.

    A binned number is interpolated by the row's fraction. Any other column takes the second row's
    value with that probability.
    """
    first, second = map(data.get_slots, rng.integers(len(data.y), size=(2, row_count)))
    fractions = MAX_MIX_FRACTION * rng.random((row_count, 1), np.float32)
    columns, column_indices = np.unique(data.encoding.slot_columns, return_inverse=True)
    is_swapped = (rng.random((row_count, len(columns))) < fractions)[:, column_indices]
    is_binned = np.isin(np.arange(first.shape[1]), data.encoding.features.piecewise_linear)
    interpolated = first + fractions * np.nan_to_num(second - first)
    return np.where(is_binned, interpolated, np.where(is_swapped, second, first))
