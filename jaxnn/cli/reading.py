"""Reader options from flags, column lookup, and validation of the cells that commands rely on."""

from argparse import Namespace
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxnn.cli.arguments import READER_OPTIONS
from jaxnn.evaluation.formatting import format_count
from jaxnn.schema.names import format_list, suggest_name

# The column of each of the roles "target", "weight", "group" and "time" that has one.
type Roles = dict[str, Hashable]

# A sentinel is a column's only negative value, at most this, in a column that is not categorical.
MAX_SENTINEL_VALUE, MIN_SENTINEL_COUNT, MIN_DISTINCT_VALUES = -9, 3, 11


def get_reader_options(args: Namespace, *default_kinds: tuple[Hashable, Any]) -> dict[str, Any]:
    """Return keyword arguments for `read_table`. `--kinds` overrides the (column, kind) pairs."""
    kinds = {str(name): kind for name, kind in (*default_kinds, *args.kinds)}
    return {name: getattr(args, name) for name in READER_OPTIONS} | {"kinds": kinds}


def find_column(argument: str, names: Sequence[Hashable]) -> Hashable:
    """Return the column whose name is `argument`, or else the column at that index."""
    if argument in (name_strings := list(map(str, names))):
        return names[name_strings.index(argument)]
    if argument.isdecimal() and int(argument) < len(names):
        return names[int(argument)]
    if name_strings == list(map(str, range(len(names)))):
        hint = f"; the columns have no names, so pass an index from 0 to {len(names) - 1}"
    else:
        hint = suggest_name(argument, names) or f"; the columns are {format_list(names, 12)}"
    raise ValueError(f"there is no column {argument!r}{hint}")


def find_columns(arguments: Sequence[str], names: Sequence[Hashable]) -> list[Hashable]:
    """Return the distinct columns in `arguments`, each a column or a comma-separated list."""
    name_strings = set(map(str, names))
    lists = ([text] if text in name_strings else text.split(",") for text in arguments)
    columns = (find_column(item.strip(), names) for items in lists for item in items)
    return list(dict.fromkeys(columns))


def get_reader_notes(frame: pd.DataFrame) -> list[str]:
    """Return the reader's notes, and one for each number that may be a missing-value sentinel."""
    columns_by_sentinel: dict[float, list[Hashable]] = {}
    # The constructor drops `attrs`, which pandas would otherwise copy for each column.
    for name, column in pd.DataFrame(frame).select_dtypes("number").items():
        negatives = column[column < 0]
        is_repeated = len(negatives) >= MIN_SENTINEL_COUNT and negatives.min() == negatives.max()
        is_sentinel = is_repeated and negatives.min() <= MAX_SENTINEL_VALUE
        if is_sentinel and column.nunique() >= MIN_DISTINCT_VALUES:
            columns_by_sentinel.setdefault(negatives.min(), []).append(name)
    return frame.attrs["notes"] + [
        f"{sentinel:g} is the only negative value in {format_list(names, 3)}; "
        f"if it marks a missing value, add --missing {sentinel:g}"
        for sentinel, names in columns_by_sentinel.items()
    ]


def reject_rows(column: pd.Series, is_invalid: pd.Series, requirement: str) -> None:
    """Raise a ValueError that names the first invalid row of `column`, if there is one."""
    if is_invalid.any():
        row_index = is_invalid.idxmax()
        value = "no value" if pd.isna(column[row_index]) else f"{column[row_index]:g}"
        raise ValueError(
            f"data row {row_index + 1:,} has {value} in column {column.name!r}; {requirement}"
        )


def select_usable_rows(frame: pd.DataFrame, roles: Roles, notes: list[str]) -> pd.DataFrame:
    """Return the rows that have a target and a positive weight, and add notes on the others."""
    target = roles["target"]
    has_target = frame[target].notna()
    if not has_target.any():
        raise ValueError(f"the target {target!r} has no values")
    if not has_target.all():
        notes.append(
            f"{target!r} is missing in {(~has_target).sum():,} of {len(frame):,} rows, which are "
            f"left out; the first is data row {has_target.idxmin() + 1:,}"
        )
    frame = frame[has_target]
    if "weight" in roles:
        weights = frame[roles["weight"]]
        reject_rows(weights, ~(weights >= 0), "a weight must be zero or more")
        if not weights.any():
            raise ValueError(f"every weight in column {weights.name!r} is 0")
        if zero_count := (weights == 0).sum():
            notes.append(f"leaving out {format_count(zero_count, 'row')} with a weight of 0")
        frame = frame[weights > 0]
    for _, column in frame.select_dtypes("float").items():
        reject_rows(column, np.isinf(column), "correct it, or list it in --missing")
    if "group" in roles:
        reject_rows(frame[roles["group"]], frame[roles["group"]].isna(), "every row needs a group")
    return frame


def get_row_arguments(frame: pd.DataFrame, roles: Roles) -> pd.DataFrame:
    """Return the weights and groups, in columns named like the arguments of `fit`."""
    argument_names = {"weight": "sample_weight", "group": "groups"}
    columns = {name: frame[roles[role]] for role, name in argument_names.items() if role in roles}
    return pd.DataFrame(columns, frame.index)
