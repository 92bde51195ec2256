"""Training of the ensemble's members, each with early stopping on its own validation fold."""

from functools import partial
from itertools import cycle

import jax
import numpy as np
from jax import Array

from jaxnn.core import prng
from jaxnn.core.network import init
from jaxnn.runtime.padding import ceil_divide, pad_rows, round_up_to_bucket
from jaxnn.tabular.encoding.training_data import EncodedTable
from jaxnn.tabular.training.hyperparameters import Hyperparameters
from jaxnn.tabular.training.optimizer import build_optimizer
from jaxnn.training.config import Dataset, Job, LoopConfig, RunConfig, StepConfig
from jaxnn.training.data.sources import InMemoryDataSource
from jaxnn.training.loop.scheduler import train_many
from jaxnn.training.runs import Diverged, Run

MIN_FOLD_COUNT = 8
SHARED_FOLD_THRESHOLD = 32  # With this many folds or more, all members validate on the first one.
# A member is validated this many times in a full run, and stops after this many without a gain.
VALIDATION_COUNT, EARLY_STOPPING_PATIENCE = 30, 10
EMA_WINDOW_FRACTION = 0.08  # The moving average spans about this fraction of the steps so far.


def select_validation_rows(
    data: EncodedTable, member_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of the fold that each member holds out, shaped (members, rows).

    A group or a period with most of the rows is always trained on.
    """
    fold_count = max(MIN_FOLD_COUNT, ceil_divide(len(data.y), data.sample_size))
    folds = data.splitter.assign_folds(fold_count, rng)
    eligible = np.flatnonzero(2 * np.bincount(folds) <= len(folds))
    used = eligible if len(eligible) < SHARED_FOLD_THRESHOLD else eligible[:1]
    return (folds == np.resize(used, (member_count, 1))) & folds.any()


@jax.enable_x64(False)
def train_members(
    data: EncodedTable,
    validation: EncodedTable | None,
    is_held_out: np.ndarray,
    whitening: np.ndarray | None,
    hyperparameters: Hyperparameters,
    rng: np.random.Generator,
) -> list[Run]:
    """Train the members. Each keeps the parameters that score best on `validation` or its fold.

    With neither, a member is scored on its training rows.
    """
    net = hyperparameters.build_network(data.encoding.features.input_size, data.task)
    order, batch_size = rng.permutation(len(data.y)).astype(np.int32), hyperparameters.batch_size
    # Rows are repeated to fill the last batch, because a step on a few rows is mostly noise.
    epoch_row_count = ceil_divide(int((~is_held_out).sum(axis=1).max()), batch_size) * batch_size
    masks = is_held_out[:, order]
    # The members cycle through the folds, so the later ones share the data of the first ones.
    fold_masks = masks[: len(np.unique(masks.argmax(axis=1)))]
    fold_indices = ((order[m] if m.any() else order)[: data.sample_size] for m in fold_masks)
    holdouts = [validation] if validation else list(map(data.select_rows, fold_indices))
    # Rows of weight zero are appended, so that members and similar tables share compiled code.
    padded_count = round_up_to_bucket(max(len(rows.y) for rows in holdouts), 2)
    datasets = [_build_dataset(rows.get_inputs(padded_count), rows) for rows in holdouts]

    def compute_validation_error(outputs: np.ndarray, dataset: Dataset) -> float:
        errors = data.task.compute_errors(data.task.convert_outputs(outputs), dataset.y)
        return float(errors @ dataset.weights / dataset.weights.sum())

    loop_config = LoopConfig(
        row_count=epoch_row_count,
        batch_size=batch_size,
        stop_step=hyperparameters.step_count,
        steps_per_epoch=ceil_divide(hyperparameters.step_count, VALIDATION_COUNT),
        patience=EARLY_STOPPING_PATIENCE,
        stop_on_degradation=True,
        metric=compute_validation_error,
    )
    optimizer = build_optimizer(
        hyperparameters.learning_rate_init,
        hyperparameters.weight_decay,
        float(hyperparameters.step_count),
        whitening,
    )
    x, expand_batch = data.build_array()

    def transform_batch(x: Array, y: Array, key: Array) -> tuple[Array, Array]:
        inputs = expand_batch(x)
        if rate := np.float32(hyperparameters.input_dropout):
            inputs *= prng.sample_dropout_mask(key, inputs.shape, rate, x.dtype)
        return inputs, y

    job = Job(
        partial(StepConfig, net, optimizer, transform=transform_batch, ema_decay=get_ema_decay),
        loop_config,
        InMemoryDataSource(_build_dataset(x, data)),
    )
    output_bias = data.task.fit_constant_logits(data.y, data.weights).astype(np.float32)

    def build_member(mask: np.ndarray, dataset: Dataset) -> RunConfig:
        key_data = rng.integers(2**32, size=2, dtype=np.uint32)
        *hidden, (W, _) = jax.device_get(init(net, prng.wrap_key_data(key_data), np.float32))
        return RunConfig(
            job,
            [*hidden, (np.zeros_like(W), output_bias)],  # This starts at the best constant.
            key_data,
            row_indices=np.resize(order[~mask], epoch_row_count),
            validation=dataset,
        )

    runs = train_many(
        list(map(build_member, masks, cycle(datasets))),
        n_jobs=hyperparameters.n_jobs,
        progress=hyperparameters.verbose,
    )
    if diverged_runs := [run for run in runs if run.diverged]:
        raise Diverged(diverged_runs[0])
    return runs


def get_ema_decay(step: Array) -> Array:
    """The average removes the gradient noise of a member that stops at a high learning rate."""
    return 1 - 1 / (1 + EMA_WINDOW_FRACTION * step)


def _build_dataset(x: np.ndarray, data: EncodedTable) -> Dataset:
    return Dataset(x, pad_rows(data.y, len(x)), pad_rows(data.weights, len(x)))
