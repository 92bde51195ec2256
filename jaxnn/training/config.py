"""The inputs of the training loop.

- `StepConfig` defines one update step: the model, the optimizer and what is recorded.
- `LoopConfig` defines when things happen: batches, epochs, records and early stopping.
- `Job` combines those two with the data. Runs that share a job are vectorised together.
- `RunConfig` is the starting point of one run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from jaxnn.core import prng
from jaxnn.core.network import Network
from jaxnn.runtime.padding import ceil_divide
from jaxnn.runtime.pytrees import select_float_arrays
from jaxnn.runtime.types import PyTree
from jaxnn.training.models.layout import UNPACKED_LAYOUT, Layout
from jaxnn.training.privacy.accounting import PrivacyPhase
from jaxnn.training.runs import Epoch, State

if TYPE_CHECKING:
    from jaxnn.training.data.sources import DataSource

type Networks = Network | Mapping[str, Network] | None
type Optimizer = optax.GradientTransformation | optax.MultiSteps
type Objective = Callable[..., Array | tuple[Array, Mapping[str, PyTree]]]
type Record = Callable[..., PyTree]
type Transform = Callable[..., tuple[Array, PyTree]]
type Metric = Callable[[np.ndarray, np.ndarray], float]

MATMUL_PRECISIONS = {"float32": "highest", "tf32": "tensorfloat32", "bfloat16": "bfloat16"}


class Dataset(NamedTuple):
    """Arrays on the host or on a device, each with one entry per row on its first axis."""

    x: PyTree
    y: PyTree = None
    weights: PyTree = None


@dataclass(frozen=True)
class StepConfig:
    """The arguments of `train` that define one update step."""

    net: Networks
    optimizer: Optimizer
    batch_size: int | None = None
    transform: Transform | None = None
    objective: Objective | None = None
    clip: float | None = None
    noise_multiplier: float | None = None
    ema_decay: float | optax.Schedule | None = None
    record: Mapping[str, Record] | None = None
    gradient: str = "backprop"
    precision: str = "float32"


@dataclass
class LoopConfig:
    """The schedule of a run, which takes the step indices from `start_step` up to `stop_step`."""

    row_count: int
    batch_size: int
    stop_step: int
    steps_per_epoch: int  # the interval between validations and between entries of the history
    shuffle: bool | None = True  # `train_many` replaces None with the checkpoint's value, or True
    poisson_sampling: bool = False  # the step receives all rows and samples its own batch
    patience: int | None = None
    stop_on_degradation: bool = False  # also stop a run that peaked early and is clearly worse
    metric: Callable[[np.ndarray, Dataset], float] | None = None  # of outputs and validation data
    callback: Callable[[Epoch], object] | None = None
    record_interval: int | None = None  # in steps; None records after each epoch
    record_steps: Sequence[int] | None = None  # sorted step indices, in place of an interval
    start_step: int = 0
    skipped_steps: int = 0  # indices skipped to start a new epoch, which the user does not count

    @property
    def rows_per_step(self) -> int:
        """The number of rows that the loop passes to a step, including any padding."""
        return self.row_count if self.poisson_sampling else self.batch_size

    @property
    def steps_per_pass(self) -> int:
        """The number of steps after which the loop has passed every row once."""
        return ceil_divide(self.row_count, self.rows_per_step)

    def count_real_rows(self, steps: np.ndarray) -> np.ndarray:
        """Return the number of rows other than padding at each of the step indices `steps`."""
        remaining_counts = self.row_count - steps % self.steps_per_pass * self.rows_per_step
        return np.minimum(self.rows_per_step, remaining_counts).astype(np.int32)

    def count_epochs(self, step: int | np.ndarray) -> int | np.ndarray:
        """Return the number of epochs that end between `start_step` and `step`."""
        return step // self.steps_per_epoch - self.start_step // self.steps_per_epoch


@dataclass(frozen=True, eq=False)
class Job:
    """What a set of runs have in common.

    Attributes:
        build_step: Returns the step for a run's `settings`, which may be traced, by keyword.
        loop_config: The schedule.
        source: The training data.
        layout: How the loop holds the parameters. Users and checkpoints see them unpacked.
    """

    build_step: Callable[..., StepConfig]
    loop_config: LoopConfig
    source: DataSource
    layout: Layout = UNPACKED_LAYOUT


@dataclass(frozen=True, eq=False)
class RunConfig:
    """The starting point of one run.

    Attributes:
        job: The step, the schedule and the data.
        params: The initial parameters. Only their floating-point arrays are trained.
        key_data: The two 32-bit words of the run's key.
        settings: Floating-point values that differ between the runs of `job`.
        row_indices: The rows that the run trains on, or None for all rows.
        validation: The validation data.
        state: The state of an earlier run to continue from.
        privacy_phases: For a private run, the earlier phases, and then this run's with zero steps.
        labels: The descriptive fields of the resulting `Run`.
    """

    job: Job
    params: PyTree
    key_data: np.ndarray = field(repr=False)
    settings: Mapping[str, np.floating] = field(default_factory=dict)
    row_indices: np.ndarray | None = None
    validation: Dataset | None = None
    state: State | None = None
    privacy_phases: Sequence[PrivacyPhase] = ()
    labels: Mapping[str, object] = field(default_factory=dict)

    @cached_property
    def float_params(self) -> PyTree:
        return select_float_arrays(self.params)

    @cached_property
    def initial_iterate(self) -> PyTree:
        """The parameters that the optimizer starts from.

        If the earlier run returned evaluation parameters, this is that run's iterate, shifted by
        any change that the caller has since made to the returned parameters.
        """
        if self.state is None or self.state.iterates is None:
            return self.float_params
        leaves, structure = jax.tree.flatten(self.float_params)
        iterate, returned = map(jax.tree.leaves, self.state.iterates)
        if list(map(np.shape, iterate)) != list(map(np.shape, leaves)):
            raise ValueError("state does not match params: its arrays have different shapes.")
        triples = zip(iterate, leaves, returned, strict=True)
        return jax.tree.unflatten(structure, [point + (new - old) for point, new, old in triples])

    @property
    def metadata(self) -> dict[str, Any]:
        """What the resulting `Run` takes from this record, under the keys that checkpoints store.

        The key of a private run is left out, because it would reveal the noise.
        """
        return {
            "labels": self.labels,
            "key": (prng.ZERO_KEY_DATA if self.privacy_phases else self.key_data).tolist(),
            "privacy_phases": self.privacy_phases,
            "has_validation": self.validation is not None,
            "has_metric": self.job.loop_config.metric is not None,
        }
