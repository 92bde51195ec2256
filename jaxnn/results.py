"""Conversion of a sweep's runs to a pandas data frame."""

from collections import OrderedDict
from collections.abc import Iterable

import jax
import numpy as np
import pandas as pd

from jaxnn.training.runs import Run

_REQUIRED_ARCHITECTURE_KEYS = ("sizes", "parameters")


def sweep_frame(runs: Iterable[Run], *, by_step: bool = False) -> pd.DataFrame:
    """Build a data frame with one row for each run.

    Args:
        runs: The result of `sweep`.
        by_step: Return one row for each recorded `step` of each run instead.

    Returns:
        A frame whose first columns identify the run: the `network` index, its `sizes`, its number
        of `parameters`, any other architecture setting that varies, the grid's settings and the
        `seed`. The results follow: `epochs`; the `cost`, `validation_cost` and `metric` of the
        returned parameters; `score`, `best_epoch` and `diverged`; and each record's last value.
        A pytree record has a column for each leaf, such as `norms.encoder`. A record whose name
        collides with another column is renamed to `record_NAME`.

    >>> runs = jaxnn.sweep(jaxnn.mlp([1, 1]), [[1]], [1], optimizer=optax.sgd(1.0), epochs=1)
    >>> jaxnn.sweep_frame(runs)[["sizes", "parameters", "seed", "epochs"]]
      sizes  parameters  seed  epochs
    0   1-1           2     0       1
    """
    runs = list(runs)
    architecture_keys = [
        key
        for key in dict.fromkeys(key for run in runs for key in run.architecture)
        if key in _REQUIRED_ARCHITECTURE_KEYS
        or len({run.architecture.get(key) for run in runs}) > 1
    ]
    rows = []
    for run in runs:
        architecture = {key: run.architecture.get(key) for key in architecture_keys}
        row = {"network": run.network, **architecture, **run.settings, "seed": run.seed}
        if by_step:
            rows += [
                _add_records(row | {"step": step}, run, index)
                for index, step in enumerate(run.record_steps.tolist())
            ]
        else:
            rows.append(_add_records(row | _summarize_run(run), run, index=-1))
    return pd.DataFrame(rows)


def _summarize_run(run: Run) -> dict[str, object]:
    """Return the result columns of `run`, evaluated at the epoch of its returned parameters."""
    histories = {
        "cost": run.costs,
        "validation_cost": run.validation_costs,
        "metric": run.validation_metrics,
    }
    has_result = run.params_epoch and not run.diverged
    results = {
        name: history[run.params_epoch - 1] if has_result else np.nan
        for name, history in histories.items()
        if history is not None
    }
    best_epoch = {} if run.validation_costs is None else {"best_epoch": run.best_epoch}
    outcome = {"score": run.score, **best_epoch, "diverged": run.diverged is not None}
    return {"epochs": run.epochs, **results, **outcome}


def _add_records(row: dict[str, object], run: Run, index: int) -> dict[str, object]:
    """Add the value at `index` of each leaf of `run.records` to `row`, and return `row`."""
    # JAX sorts the keys of a dict, but keeps the order of an OrderedDict.
    for path, values in jax.tree.leaves_with_path(OrderedDict(run.records)):
        column = jax.tree_util.keystr(path, simple=True, separator=".")
        row[f"record_{column}" if column in row else column] = (
            values[index] if len(values) else np.nan
        )
    return row
