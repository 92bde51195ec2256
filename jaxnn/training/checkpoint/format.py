"""The contents of one group's checkpoint file, which docs/formats.md specifies.

Every stored key is written out here or in `RunConfig.metadata`, so that renaming a Python attribute
changes no file.
"""

import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, keystr

from jaxnn.runtime.types import PyTree
from jaxnn.storage.archive import Archive
from jaxnn.storage.networks import flatten_pytree, unflatten_pytree
from jaxnn.training.config import LoopConfig
from jaxnn.training.loop.driver import Driver
from jaxnn.training.loop.early_stopping import EarlyStopping
from jaxnn.training.loop.history import History
from jaxnn.training.loop.run_builder import build_runs
from jaxnn.training.optimizers import SerializedOptState
from jaxnn.training.runs import Run

type Arrays = Mapping[str, np.ndarray]

FILE_PATTERN = "group-{}.safetensors"

# Each table maps a stored key to a Python attribute.
STOPPING_KEYS = {
    "best": "best_score",
    "best_epoch": "best_epoch",
    "length": "epoch_count",
    "diverged": "diverged_epoch",
    "last_step": "stop_step",
    "kept_step": "best_step",
    "called_off": "stopped_by_callback",
}
LOOP_KEYS = {
    "row_count": "row_count",
    "batch_size": "batch_size",
    "stop_step": "stop_step",
    "steps_per_epoch": "steps_per_epoch",
    "shuffle": "shuffle",
    "patience": "patience",
    "record_interval": "record_interval",
    "record_steps": "record_steps",
    "start_step": "start_step",
    "skipped_steps": "skipped_steps",
}


def serialize_group(
    driver: Driver, fingerprint: Archive, groups: list[list[int]]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the metadata and the arrays from which the group resumes or `load_run` reads it."""
    history, stopping, records = driver.history, driver.stopping, driver.history.get_records()
    params, opt_state, eval_params = driver.get_final_arrays()
    arrays = {
        **flatten_pytree("state", driver.job.layout.unpack(driver.state)),
        **flatten_pytree("kept", driver.job.layout.unpack(stopping.best_state)),
        **flatten_pytree("eval_params", eval_params),
        **flatten_pytree("record", records),
        **{key: np.asarray(getattr(stopping, name)) for key, name in STOPPING_KEYS.items()},
        **fingerprint.arrays,
        "step": np.array(history.step, np.int64),
        "entries": history.get_entries(),
        "sums": history.open_epoch_sums,
    }
    metadata = {
        "facts": fingerprint.metadata,
        "groups": groups,
        "loop": {key: getattr(driver.config, name) for key, name in LOOP_KEYS.items()},
        "runs": [run.metadata for run in driver.runs],
        "params": _describe_structure(params),
        "opt_state_size": len(jax.tree.leaves(opt_state)),
        "records": [[name, _describe_structure(tree)] for name, tree in records.items()],
    }
    return json.loads(json.dumps(metadata, default=_convert_to_json)), arrays


def _convert_to_json(value: PyTree) -> object:
    """Return an array as a list, and a setting such as a schedule as its name."""
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", repr(value))


def restore_group(driver: Driver, stored: Archive) -> None:
    """Put `driver` in the state in which `stored` was saved."""
    arrays = stored.arrays if stored.version > 1 else _migrate_version_1(driver, stored.arrays)
    template = driver.job.layout.unpack(driver.state)
    states = [
        unflatten_pytree(prefix, template, arrays) if f"{prefix}.0" in arrays else None
        for prefix in ("state", "kept")
    ]
    driver.state, driver.stopping.best_state = driver.put_on_devices(driver.job.layout.pack(states))
    _restore_progress(driver.history, driver.stopping, arrays)


def _restore_progress(history: History, stopping: EarlyStopping, arrays: Arrays) -> None:
    for key, name in STOPPING_KEYS.items():
        setattr(stopping, name, np.array(arrays[key]))
    history.step, history.open_epoch_sums = int(arrays["step"]), np.array(arrays["sums"])
    history.entries = list(np.array(arrays["entries"]))
    history.record_chunks = [unflatten_pytree("record", history.record_chunks[0], arrays)]


def _migrate_version_1(driver: Driver, arrays: Arrays) -> Arrays:
    """Convert the arrays of version 1.

    That version stored the best parameters without their optimizer state, which restarts there. It
    had one row count for all runs, and no step indices for the runs that had stopped.
    """
    params = driver.put_on_devices(unflatten_pytree("kept", driver.runs[0].float_params, arrays))
    cost_sums, row_count = arrays["sums"][:-1], arrays["sums"][-1]
    best_epochs = np.where(arrays["diverged"], arrays["length"], arrays["best_epoch"])
    return {
        **arrays,
        **flatten_pytree("kept", driver.job.layout.unpack(driver.initialize_state(params))),
        "sums": np.array([cost_sums, np.full(len(cost_sums), row_count)]),
        "last_step": arrays["length"] * driver.config.steps_per_epoch,
        "kept_step": best_epochs * driver.config.steps_per_epoch,
    }


def deserialize_run(stored: Archive, index: int) -> Run:
    """Return the run at `index` in a saved group."""
    metadata, arrays = stored.metadata, stored.arrays
    config = LoopConfig(**{name: metadata["loop"][key] for key, name in LOOP_KEYS.items()})
    record_leaves, run_count = _iterate_arrays("record", arrays), len(metadata["runs"])
    records = OrderedDict(
        (name, _build_tree(tree, record_leaves)) for name, tree in metadata["records"]
    )
    history, stopping = History(config, run_count, records), EarlyStopping(config, run_count)
    _restore_progress(history, stopping, arrays)
    history.close_open_epoch()
    leaves = _iterate_arrays("state" if stopping.uses_latest_state[index] else "kept", arrays)
    eval_structure = metadata["params"] if "eval_params.0" in arrays else None
    final_arrays = (
        _build_tree(metadata["params"], leaves),
        SerializedOptState(list(islice(leaves, metadata["opt_state_size"]))),
        _build_tree(eval_structure, _iterate_arrays("eval_params", arrays)),
    )
    return list(build_runs(history, stopping, final_arrays, metadata["runs"]))[index]


def _iterate_arrays(prefix: str, arrays: Arrays) -> Iterator[np.ndarray]:
    return (arrays[f"{prefix}.{index}"] for index in count())


def _describe_structure(tree: PyTree) -> PyTree:
    """Return the structure of `tree` as JSON. Any other kind of node is described as a dict."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return None if tree is None else "array"
    if type(tree) in (list, tuple):
        return {type(tree).__name__: list(map(_describe_structure, tree))}
    children, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    keys = [
        path[0].key if isinstance(path[0], DictKey) else keystr(path, simple=True)
        for path, _ in children
    ]
    return {
        "dict": [
            [key, _describe_structure(child)]
            for key, (_, child) in zip(keys, children, strict=True)
        ]
    }


def _build_tree(structure: PyTree, leaves: Iterator[np.ndarray]) -> PyTree:
    """Return the pytree that `structure` describes, filled from `leaves`."""
    match structure:
        case {"list": children}:
            return [_build_tree(child, leaves) for child in children]
        case {"tuple": children}:
            return tuple(_build_tree(child, leaves) for child in children)
        case {"dict": items}:
            return {key: _build_tree(child, leaves) for key, child in items}
    return None if structure is None else next(leaves)
