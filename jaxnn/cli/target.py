"""The target column: inferring the task from it, and encoding its class labels."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxnn.evaluation.labels import UNSEEN_CLASS, match_class_indices, parse_integer_label
from jaxnn.schema.names import format_list

MAX_CLASS_CODE = 30  # The largest integer that is taken for a class code or a small count.
MIN_ROWS_PER_CLASS = 3  # On average.
STEEP_TAIL_RATIO = 20  # Of the most frequent value's row count to the rarest's.


class Task(NamedTuple):
    name: str
    reason: str = ""  # What the target holds, if the task was inferred from it.
    loss: Literal["squared_error", "poisson"] = "squared_error"


def get_requested_task(args: Namespace) -> Task | None:
    """Return the task that `--task` names, or that `--loss` or `--class-weight` implies."""
    task_name = args.task
    for flag, value, implied_name in [
        ("--loss", args.loss, "regression"),
        ("--class-weight", args.class_weight, "classification"),
    ]:
        if value and task_name not in (None, implied_name):
            raise ValueError(f"{flag} is for {implied_name}, but the task is {task_name}")
        task_name = implied_name if value else task_name
    return Task(task_name) if task_name else None


def _has_steep_tail(value_counts: pd.Series) -> bool:
    """Return whether frequency falls steeply past the mode, as it does for event counts."""
    tail = value_counts.sort_index().loc[value_counts.idxmax() :].to_numpy()
    sampling_noise = 3 * np.sqrt(tail[:-1]) + 2
    is_decreasing = (np.diff(tail) <= sampling_noise).all()
    return len(tail) > 2 and is_decreasing and STEEP_TAIL_RATIO * tail[-1] < tail[0]


def infer_task(target: pd.Series) -> Task:
    value_counts = target.value_counts()
    values, distinct_count = value_counts.index, len(value_counts)
    if target.dtype.kind not in "iuf":
        if distinct_count > max(MAX_CLASS_CODE, value_counts.sum() / 2):
            raise ValueError(
                f"the target {target.name!r} is not numeric, and has {distinct_count:,} distinct "
                f"values in {value_counts.sum():,} rows, such as {str(values[0])!r}.\n"
                "Choose another --target, or set --task."
            )
        return Task("classification", f"{distinct_count:,} labels")
    is_discrete = (values % 1 == 0).all() and value_counts.mean() >= MIN_ROWS_PER_CLASS
    is_small = is_discrete and values.min() in (0, 1) and values.max() <= MAX_CLASS_CODE
    # A count whose small values are the most frequent includes zero. Class codes need not.
    if is_small and values.min() == 0 and _has_steep_tail(value_counts):
        return Task("regression", f"counts up to {values.max():g}, with a steep tail", "poisson")
    is_long_tailed = (
        distinct_count > 10 and value_counts.max() > STEEP_TAIL_RATIO * value_counts.min()
    )
    if distinct_count <= (4 if is_discrete else 2) or (is_small and not is_long_tailed):
        return Task("classification", f"{distinct_count} numbers that look like class codes")
    return Task(
        "regression", f"{distinct_count:,} numbers from {values.min():g} to {values.max():g}"
    )


def encode_target(target: pd.Series, task: Task) -> tuple[np.ndarray, dict[object, str]]:
    """Return each row's number or class, and the first spelling of each class in sorted order.

    If every label spells an integer, the classes are integers, so "2" and "2.0" are one class.
    """
    if task.name == "regression":
        return target.to_numpy(float), {}
    classes = {label: parse_integer_label(label) for label in target.unique()}
    if any(isinstance(value, str) for value in classes.values()):
        return target.to_numpy(object), {label: label for label in sorted(classes)}
    label_by_class = {value: label for label, value in reversed(classes.items())}
    return target.map(classes).to_numpy(np.int64), dict(sorted(label_by_class.items()))


def resolve_class_weight(
    arguments: Sequence[tuple[str, float] | str], label_by_class: Mapping[object, str]
) -> Literal["balanced"] | dict[object, float] | None:
    """Convert the values of `--class-weight` to the estimator's `class_weight`."""
    pairs = [argument for argument in arguments if not isinstance(argument, str)]
    if not pairs:
        return "balanced" if arguments else None
    if len(pairs) < len(arguments):
        raise ValueError("--class-weight takes balanced or LABEL=WEIGHT, but not both")
    names, requested_weights = zip(*pairs, strict=True)
    labels = list(label_by_class.values())
    indices = match_class_indices(np.array(names, object), labels)
    if UNSEEN_CLASS in indices:
        raise ValueError(
            f"--class-weight names {names[indices.argmin()]!r}; "
            f"the classes are {format_list(labels)}"
        )
    if len(set(indices)) < len(indices):
        raise ValueError("--class-weight names a class twice")
    weights = np.ones(len(labels))
    weights[indices] = requested_weights
    return dict(zip(label_by_class, weights.tolist(), strict=True))
