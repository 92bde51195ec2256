"""Validates the data arguments of `train` and `sweep`, and turns them into data sources."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn.core import validation
from jaxnn.core.network import Network
from jaxnn.runtime import sharding
from jaxnn.runtime.types import ArrayLike, PyTree
from jaxnn.training import constants
from jaxnn.training.arguments import raise_first_violation
from jaxnn.training.config import Dataset, StepConfig
from jaxnn.training.data.sources import DataSource, InMemoryDataSource, MemoryMappedDataSource
from jaxnn.training.models.params import get_compute_dtype


def load_data(
    step: StepConfig,
    params: PyTree,
    data: Dataset,
    validation_arrays: tuple[PyTree, ...] | None,
    mesh: Mesh | None,
    shard_batches: bool,
) -> tuple[DataSource, Dataset | None]:
    """Return the training data, streamed if it is a large memory map, and the validation data."""
    dtype, mesh = get_compute_dtype(params), sharding.flatten_mesh(mesh)
    is_private = step.noise_multiplier is not None
    is_multi_process = sharding.is_multi_process(mesh)
    raise_first_violation(
        (
            step.objective is None and data.y is None,
            "y is required unless there is an objective; got y=None.",
        ),
        (
            is_private and data.weights is not None,
            "noise_multiplier cannot be used with weights, which would let a row's contribution "
            "exceed clip.",
        ),
        (
            is_private and is_multi_process,
            "noise_multiplier cannot be used with a mesh of several processes.",
        ),
    )
    x, y, weights = map(sharding.fetch_if_on_mesh, data)
    validate_rows = partial(_validate_rows, step, dtype, step.transform is not None)
    validation_data = _load_validation_data(step, dtype, validation_arrays, mesh)
    is_large_map = isinstance(x, np.memmap) and x.nbytes > constants.WINDOW_BYTES
    # Poisson sampling can select any row at any step, so it cannot stream.
    can_stream = is_large_map and not (is_private or is_multi_process)
    if can_stream and step.batch_size and step.batch_size < len(x):
        data = _validate_weights(
            step, dtype, Dataset(x, _map_targets(np.asanyarray, y, len(x)), weights), mesh
        )
        return MemoryMappedDataSource(
            data, mesh, shard_batches, validate_rows, step.batch_size
        ), validation_data
    data = _validate_weights(step, dtype, validate_rows(Dataset(x, y, weights)), mesh)
    return InMemoryDataSource(data, mesh, shard_batches), validation_data


def _load_validation_data(
    step: StepConfig, dtype: np.dtype, arrays: object, mesh: Mesh | None
) -> Dataset | None:
    """Return the validation rows of all processes. With an objective, y can be absent."""
    if arrays is None:
        return None
    if not isinstance(arrays, tuple | list) or not (1 if step.objective else 2) <= len(arrays) <= 3:
        raise ValueError(
            f"validation must be (x, y) or (x, y, weights); got {type(arrays).__name__}."
        )
    try:
        data = _validate_rows(step, dtype, False, Dataset(*map(sharding.fetch_if_on_mesh, arrays)))
        return sharding.all_gather_rows(_validate_weights(step, dtype, data, mesh), mesh)
    except ValueError as error:
        raise ValueError(f"In the validation data, {error}") from None


def _validate_rows(
    config: StepConfig, dtype: np.dtype, has_transform: bool, data: Dataset, first_row: int = 0
) -> Dataset:
    """Check `x` and `y` against the network, or with an objective only for equal lengths."""
    net = config.net
    if isinstance(net, Network) and config.objective is None:
        if has_transform and np.ndim(data.x) == 2:  # the transform may change the width
            x = validation.validate_matrix(data.x, np.shape(data.x)[1], dtype, first_row)
        else:
            x = validation.validate_inputs(net, data.x, dtype, first_row)
        return Dataset(
            x, validation.validate_targets(net, data.y, len(x), dtype, first_row), data.weights
        )

    def validate_array(values: ArrayLike, name: str = "y") -> PyTree:
        """Integers stay integers, except as the inputs of a network."""
        array = np.asarray(values)
        if array.dtype.kind not in "biu" or (name == "x" and net is not None):
            return validation.validate_finite(values, name, dtype, first_row)
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if (overflowed := array[narrowed != array]).size:
            raise ValueError(
                f"{name} must fit in {narrowed.dtype} when jax_enable_x64 is off; "
                f"got {overflowed[0]}. Encode the values as indices starting at 0."
            )
        return narrowed

    x = validate_array(data.x, "x")
    if not x.ndim or not len(x):
        raise ValueError(f"x must have at least one row; got shape {x.shape}.")
    return Dataset(x, _map_targets(validate_array, data.y, len(x)), data.weights)


def _validate_weights(
    config: StepConfig, dtype: np.dtype, data: Dataset, mesh: Mesh | None
) -> Dataset:
    if data.weights is None:
        return data
    if config.objective is not None:
        raise ValueError(
            "weights cannot be used with an objective. Pass them as part of y, and apply them in "
            "the objective."
        )
    weights = validation.validate_weights(data.weights, len(data.x), dtype)
    if sharding.is_multi_process(mesh):
        # Extreme weights are rescaled according to their maximum, which must be a common one.
        local_weights = np.asarray(data.weights, float)
        extended = np.append(local_weights, sharding.all_gather_rows(local_weights, mesh).max())
        weights = validation.validate_weights(extended, len(extended), dtype)
    return data._replace(weights=np.asarray(weights)[: len(data.x)])


def _map_targets(convert: Callable[[PyTree], np.ndarray], y: PyTree, row_count: int) -> PyTree:
    """Convert and check an array, or each array in a tuple or dict. A list is one array."""

    def convert_array(values: ArrayLike) -> np.ndarray:
        array = convert(values)
        if array.shape[:1] != (row_count,):
            raise ValueError(f"y must have the {row_count} rows of x; got shape {array.shape}.")
        return array

    is_tuple_of_arrays = isinstance(y, tuple) and all(hasattr(item, "shape") for item in y)
    if y is None or isinstance(y, dict) or is_tuple_of_arrays:
        return jax.tree.map(convert_array, y, is_leaf=lambda node: isinstance(node, list))
    return convert_array(y)
