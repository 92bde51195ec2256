"""The fitted state of an estimator, and its predictions."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache, partial

import jax
import numpy as np
from jax import Array

from jaxnn.core import backpropagation
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.runtime.compilation import jit_with_options
from jaxnn.runtime.compiler_options import SINGLE_THREAD_OPTIONS
from jaxnn.runtime.padding import pad_rows
from jaxnn.runtime.process.fork_guard import check_not_forked
from jaxnn.runtime.process.thread_pool import get_thread_count, open_thread_pool
from jaxnn.runtime.types import PyTree
from jaxnn.schema.drift import DriftDetector
from jaxnn.schema.schema import ParsedRows, Schema
from jaxnn.tabular.conformal import ConformalCalibration
from jaxnn.tabular.encoding.features import Encoding, expand_features
from jaxnn.tabular.encoding.lookups import BATCH_SIZE, SlotFunction, compile_lookup_prediction
from jaxnn.tabular.linear.trend import Trend
from jaxnn.tabular.matrices import get_block_size
from jaxnn.tabular.tasks import Task

SMALL_BATCH_SIZES = (2, 32)  # Prediction is compiled only for these sizes and `BATCH_SIZE`.
MIN_LOOKUP_ROWS = 64 * BATCH_SIZE  # More rows than this repay compiling the lookup tables.
MAX_BATCHES_PER_CALL = 16  # Several batches in one call keep threads from waiting for the GIL.


@dataclass(frozen=True, eq=False)
class Ensemble:
    """`members` holds each network's parameters in NumPy, so that they pickle and save as is."""

    schema: Schema
    encoding: Encoding
    task: Task
    net: Network
    members: list[Params]
    trend: Trend | None
    calibration: ConformalCalibration | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle the fields, without the cached device arrays."""
        return Ensemble, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def stacked_params(self) -> Params:
        """The parameters on the device, with a leading axis of members."""
        return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *self.members))

    @cached_property
    def drift_detector(self) -> DriftDetector:
        return DriftDetector(self.schema)

    @cached_property
    def _compute_lookup_outputs(self) -> SlotFunction:
        """This is faster than `compute_outputs`, but is compiled anew for each ensemble."""
        return compile_lookup_prediction(self.net, self.encoding.features, self.stacked_params)

    def compute_outputs(self, slots: np.ndarray) -> np.ndarray:
        """Return each network's outputs, shaped (members, rows, outputs)."""
        size = next((size for size in SMALL_BATCH_SIZES if len(slots) <= 4 * size), BATCH_SIZE)
        predict = partial(compile_for_network(_compute_outputs, self.net), self.stacked_params)
        batches = (pad_rows(slots[i : i + size], size) for i in range(0, len(slots), size))
        outputs = [predict(expand_features(self.encoding.features, batch)) for batch in batches]
        return np.concatenate(outputs, axis=1)[:, : len(slots)]

    def predict_members(
        self, slots: np.ndarray, compute_outputs: SlotFunction | None = None
    ) -> np.ndarray:
        """Return each network's expectations, combined with the trend and the linear model."""
        check_not_forked()
        outputs = np.asarray((compute_outputs or self.compute_outputs)(slots))
        expectations = self.task.convert_outputs(outputs)
        if self.trend:
            expectations = expectations + self.trend.compute_terms(
                self.encoding.features, slots
            ).sum(0)
        if linear_model := self.encoding.linear_model:
            expectations = linear_model.blend_expectations(expectations, slots, self.task.link)
        return expectations

    def reduce_members(
        self,
        rows: ParsedRows,
        reduce: Callable[[np.ndarray, np.ndarray], np.ndarray],
        n_jobs: int | None,
    ) -> np.ndarray:
        """Return `reduce(slots, predict_members(slots))` for blocks of `rows`, concatenated."""
        check_not_forked()
        size, compute_outputs = min(len(rows), BATCH_SIZE), None
        if len(rows) > MIN_LOOKUP_ROWS:
            width = max(len(self.members) * self.net.outputs, len(self.encoding.slot_columns))
            batch_count = get_block_size(rows.values, width) // BATCH_SIZE
            size *= int(np.clip(batch_count, 1, MAX_BATCHES_PER_CALL))
            compute_outputs = self._compute_lookup_outputs

        def reduce_block(start: int) -> np.ndarray:
            slots = pad_rows(self.encoding.pack(rows[start : start + size]), size)
            return reduce(slots, self.predict_members(slots, compute_outputs))

        blocks = map_batches(reduce_block, range(0, len(rows), size), n_jobs)
        return np.concatenate(blocks)[: len(rows)]


def map_batches[Batch, Result](
    function: Callable[[Batch], Result], batches: Sequence[Batch], n_jobs: int | None
) -> list[Result]:
    """On a CPU, threads that each take a batch are faster than threads that share each product."""
    uses_threads = len(batches) > 1 and jax.default_backend() == "cpu"
    with open_thread_pool(get_thread_count(n_jobs) if uses_threads else 1) as parallel_map:
        return list(parallel_map(function, batches))


@lru_cache(maxsize=24)
def compile_for_network(
    function: Callable[..., PyTree], *static: Hashable
) -> Callable[..., PyTree]:
    return jit_with_options(partial(function, *static), SINGLE_THREAD_OPTIONS)


def _compute_outputs(net: Network, members: Params, x: Array) -> Array:
    return jax.lax.map(lambda params: backpropagation.compute_outputs(net, params, x), members)
