"""Reads a run from a checkpoint directory, without the code or the data that trained it."""

import os
from pathlib import Path

from jaxnn.storage.archive import read_archive
from jaxnn.training.checkpoint.format import FILE_PATTERN, deserialize_run
from jaxnn.training.models.params import put_params_on_device
from jaxnn.training.runs import Run


def load_run(checkpoint_directory: str | os.PathLike[str], *, index: int | None = None) -> Run:
    """Read a run as of its latest checkpoint. The job may still be running.

    Args:
        checkpoint_directory: The `checkpoint` argument of `train` or `sweep`.
        index: For a sweep, the index of the run in the list that `sweep` returns.

    Returns:
        The `Run`, with its parameters, costs, records and `state`. A node other than a list, tuple
        or dict, such as an Equinox module, becomes a dict of its floating-point arrays.

    >>> net, sgd = jaxnn.mlp([1, 1], loss="squared_error"), optax.sgd(0.1)
    >>> params = jaxnn.init(net, jax.random.key(0))
    >>> _ = jaxnn.train(net, params, [[1]], [2], optimizer=sgd, epochs=3, checkpoint="saved")
    >>> jaxnn.load_run("saved").epochs
    3
    """
    directory = Path(checkpoint_directory)
    first_path = next(directory.glob(FILE_PATTERN.format("*")), None)
    if first_path is None:
        raise FileNotFoundError(f"{directory} contains no {FILE_PATTERN.format('*')} checkpoint.")
    groups = read_archive(first_path, "checkpoint").metadata["groups"]
    paths = {
        run_index: directory / FILE_PATTERN.format(group_index)
        for group_index, group in enumerate(groups)
        for run_index in group
    }
    index = 0 if index is None and len(paths) == 1 else index
    if index not in paths:
        raise ValueError(
            f"index must be from 0 to {len(paths) - 1}, to select one of the runs in {directory}; "
            f"got {index!r}."
        )
    stored = read_archive(paths[index], "checkpoint")
    if stored.version < 3:
        raise ValueError(
            f"load_run requires checkpoint format version 3; {directory} has version "
            f"{stored.version}. Repeat the original call to get the run from it."
        )
    group_offset = next(group.index(index) for group in groups if index in group)
    return put_params_on_device(deserialize_run(stored, group_offset))
