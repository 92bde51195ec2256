"""Choosing the time column of `jaxnn fit`, and asking the splitter for its test rows."""

import re
from argparse import Namespace
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import cast

import numpy as np

from jaxnn.cli.dataset import Dataset
from jaxnn.cli.reading import get_row_arguments
from jaxnn.evaluation.formatting import format_count
from jaxnn.schema.fitting import fit_schema
from jaxnn.schema.table import Table, to_named_table
from jaxnn.tabular.splitting import SplitError, build_splitter

MIN_MONOTONIC_FRACTION = 0.9  # Of a column's changes. The others are restarts of a panel's series.
MIN_TIMESTAMPS, MIN_DATED_FRACTION = 5, 0.8
# A column whose name is not `absolute` may be cyclic, such as the month of the year.
_TIME_NAME = re.compile(
    r"t|time|day|week|month|period|(.*(?<!per)[\W_])?(?P<absolute>timestamp|date|year)",
    re.IGNORECASE,
)


class Holdout:
    """A split of a dataset: by its groups, by `time_column`, at random, or none with `--test`.

    Attributes:
        is_test: The mask of the test rows.
        kind: "random", "group", "time" or "file".
        description: How the test rows were chosen.
        time_column: The column that orders the rows, or None.
        fit_arguments: A column for each of `sample_weight`, `groups` and `timestamps` that applies.
        test_arguments: The same for `evaluate_model`, where duplicate rows also form groups.
    """

    def __init__(self, dataset: Dataset, args: Namespace, time_column: Hashable | None) -> None:
        arguments = get_row_arguments(dataset.frame, dataset.roles)
        if time_column is not None:
            arguments["timestamps"] = _parse_times(dataset, time_column)[1]
        self.time_column = time_column
        self.fit_arguments = self.test_arguments = arguments
        if args.test:
            self.is_test = np.zeros(len(dataset.y), bool)
            self.kind, self.description = "file", f"those of {args.test}"
            return
        y = np.unique(dataset.y, return_inverse=True)[1]
        groups, timestamps = arguments.get("groups"), arguments.get("timestamps")
        try:
            splitter = build_splitter(dataset.schema, dataset.rows, y, groups, timestamps)
            self.is_test = splitter.select_test_rows(
                args.seed, y if dataset.label_by_class else None
            )
        except SplitError as error:
            raise ValueError(
                f"{error}\nCheck --task, --group and --time, or pass a --test file."
            ) from None
        if groups is not None or (splitter.duplicate_count and timestamps is None):
            self.test_arguments = arguments.assign(groups=splitter.group_ids)

        group_column = dataset.roles.get("group")
        self.kind, self.description = "random", "drawn at random"
        if timestamps is not None:
            selection = (
                "latest" if groups is None else f"groups of {group_column!r} that began last"
            )
            self.kind, self.description = "time", f"the {selection} by column {time_column!r}"
            if not args.time:
                self.description += ", since the file is in that order (--random-split overrides)"
        elif groups is not None:
            self.kind = "group"
            self.description = f"whole groups of column {group_column!r}, drawn at random"
        elif splitter.duplicate_count:
            duplicates = format_count(splitter.duplicate_count, "duplicate row")
            self.description += f", with {duplicates} kept beside their originals"


def _parse_times(dataset: Dataset, name: Hashable) -> tuple[str, np.ndarray]:
    """Return the kind and values of a column of dates, times or numbers."""
    schema, rows = fit_schema(cast(Table, to_named_table(dataset.frame.reindex(columns=[name]))))
    if schema.columns[0].is_text:
        raise ValueError(f"--time needs dates, times or numbers in column {name!r}")
    return str(schema.columns[0].kind), np.asarray(rows.values[:, 0], float)


def _find_time_columns(dataset: Dataset) -> Iterator[tuple[Hashable, bool]]:
    """Yield the name of each time column, and whether the file is sorted by it."""
    names = [
        name
        for name, column in zip(dataset.X.columns, dataset.schema.columns, strict=True)
        if column.kind == "date" or _TIME_NAME.fullmatch(str(name))
    ]
    for name in *names, *dataset.ignored:
        with suppress(ValueError):  # The column may hold anything.
            kind, values = _parse_times(dataset, name)
            times, name_match = values[~np.isnan(values)], _TIME_NAME.fullmatch(str(name))
            if (
                len(times) >= MIN_DATED_FRACTION * len(values)
                and len(np.unique(times)) >= MIN_TIMESTAMPS
            ):
                changes = np.diff(times)
                fraction = max((changes > 0).sum(), (changes < 0).sum()) / np.count_nonzero(changes)
                if kind == "date" or (name_match and (name_match["absolute"] or fraction == 1)):
                    yield name, fraction >= MIN_MONOTONIC_FRACTION


def select_holdout(dataset: Dataset, args: Namespace) -> Holdout:
    """Split by `--time`, else by a time column that orders the file, else without time."""
    if args.time:
        holdout = Holdout(dataset, args, dataset.roles["time"])
        if len(set(dataset.y[~holdout.is_test])) < 2:
            raise ValueError(
                f"the target is constant in the earlier rows by {holdout.time_column!r}"
            )
        return holdout
    if args.group or args.random_split:
        return Holdout(dataset, args, None)
    notes = []
    for name, is_sorted in _find_time_columns(dataset):
        if is_sorted:
            holdout = Holdout(dataset, args, name)
            if len(set(dataset.y[~holdout.is_test])) > 1:
                return holdout
        else:
            notes.append(
                f"column {name!r} holds times, but the file is not sorted by it, so rows are split "
                f"at random; if the model will predict later periods, add --time {name!r}"
            )
    dataset.notes += notes[:1]
    return Holdout(dataset, args, None)
