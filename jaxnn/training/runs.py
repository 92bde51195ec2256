"""The results of training, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxnn.runtime.types import PyTree
from jaxnn.training.privacy.accounting import PrivacyAccountant


class Epoch(NamedTuple):
    """The argument of a callback.

    Attributes:
        epoch: The epoch that has just ended, counted from 1.
        params: The parameters after that epoch.
        cost: The epoch's mean training cost.
        validation_cost: The validation cost, or None without `validation`.
        step: The number of completed steps, including those before `state=`.
        metric: The value of the metric, or None without `metric`.
        records: The latest value of each record. It is empty until the first record is taken.
    """

    epoch: int
    params: PyTree
    cost: float
    validation_cost: float | None
    step: int
    metric: float | None
    records: dict[str, PyTree]


class DataIteratorState(NamedTuple):
    """The position of a run in its sequence of row orders and dropout masks."""

    step_index: int
    row_count: int
    batch_size: int
    shuffle: bool
    key_data: np.ndarray


@dataclass(frozen=True, eq=False)
class State:
    """What `train(..., state=)` needs to continue from a run's `params`. It can be pickled.

    Attributes:
        optimizer: The optax state (`opt_state`), including any moments.
        step: The number of completed steps, including those of earlier runs.
    """

    optimizer: PyTree = field(repr=False)
    step: int
    data_iterator: DataIteratorState = field(repr=False)
    # The optimizer's iterate and the returned evaluation parameters, if they differ.
    iterates: tuple[PyTree, PyTree] | None = field(default=None, repr=False)
    privacy: PrivacyAccountant | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class Run:
    """A trained model and its history. Epochs are counted from 1.

    Attributes:
        params: The parameters of `best_epoch` with `patience`, the last finite parameters if the
            run diverged, and otherwise the final parameters.
        costs: For each epoch, the row-weighted mean of its steps' costs before their updates.
        validation_costs: The cost after each epoch, or None without validation data.
        validation_metrics: The metric after each epoch, or None without a metric.
        epochs: The number of epochs trained.
        score: The metric of `params` if there is one, else the validation cost, else the cost.
        params_epoch: The epoch that `params` and `score` come from.
        best_epoch: The epoch with the lowest metric or validation cost, or None without validation.
        diverged: The epoch in which the cost or a parameter became non-finite, or None.
        records: For each record and each auxiliary value of the objective, a pytree of arrays whose
            first axis has an entry for each of `record_steps`.
        record_steps: The number of completed steps at each record.
        state: The state for continuing from `params` with `train(..., state=)`.
        privacy: With `noise_multiplier`, an accountant with `get_epsilon(delta)`; otherwise None.
        architecture: The count of `parameters` and, for one network, its `sizes` and settings.
        settings: The run's grid point in a sweep.
        seed: The run's seed in a sweep.
        network: The index of the run's network in a sweep.

    >>> net = jaxnn.mlp([1, 1], loss="squared_error")
    >>> params = jaxnn.init(net, jax.random.key(0))
    >>> run = jaxnn.train(net, params, [[1]], [2], optimizer=optax.sgd(0.1), epochs=3)
    >>> run.costs.shape, run.state.step
    ((3,), 3)
    """

    params: PyTree = field(repr=False)
    costs: np.ndarray = field(repr=False)
    validation_costs: np.ndarray | None = field(repr=False)
    validation_metrics: np.ndarray | None = field(repr=False)
    epochs: int
    score: float
    params_epoch: int = field(repr=False)
    best_epoch: int | None
    diverged: int | None
    records: dict[str, PyTree] = field(repr=False)
    record_steps: np.ndarray = field(repr=False)
    state: State = field(repr=False)
    privacy: PrivacyAccountant | None = field(default=None, repr=False)
    architecture: dict[str, object] = field(default_factory=dict, repr=False)
    settings: dict[str, object] = field(default_factory=dict)
    seed: int | None = None
    network: int = 0


class Diverged(FloatingPointError, ValueError):
    """The error that `train` raises when the cost or a parameter becomes non-finite.

    Attributes:
        epoch: The epoch in which training diverged.
        params: The last finite parameters.
        run: The `Run` up to that point.

    >>> net = jaxnn.mlp([1, 1], loss="squared_error")
    >>> params = jaxnn.init(net, jax.random.key(0))
    >>> try:
    ...     jaxnn.train(net, params, [[1]], [2], optimizer=optax.sgd(1e30), epochs=9)
    ... except jaxnn.Diverged as error:
    ...     print(error.epoch)
    2
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.run, self.params, self.epoch = run, run.params, run.diverged

    def __str__(self) -> str:
        return (
            f"Training diverged in epoch {self.epoch}: the cost or a parameter is no longer "
            "finite. Lower the learning rate, scale the data (jaxnn.fit_scaler) or clip the "
            "gradients. The last finite parameters are in this error's .params."
        )


class Interrupted(KeyboardInterrupt):
    """The `KeyboardInterrupt` that `train` and `sweep` raise on Ctrl-C.

    Attributes:
        run: The `Run` up to the interruption. For a sweep, it is the first of `runs`.
        runs: Every run that had started, finished or not.

    >>> def interrupt(epoch):
    ...     raise KeyboardInterrupt
    >>> net = jaxnn.mlp([1, 1], loss="squared_error")
    >>> params, sgd = jaxnn.init(net, jax.random.key(0)), optax.sgd(0.1)
    >>> try:
    ...     jaxnn.train(net, params, [[1]], [2], optimizer=sgd, epochs=9, callback=interrupt)
    ... except jaxnn.Interrupted as interrupted:
    ...     print(interrupted.run.epochs)
    1
    """

    def __init__(self, runs: list[Run]) -> None:
        super().__init__(runs)
        self.run, self.runs = runs[0], runs

    def __str__(self) -> str:
        return (
            f"Training was interrupted after step {self.run.state.step}. The result so far is in "
            "this exception's .run (.runs for a sweep). In a notebook, use sys.last_exc.run."
        )
