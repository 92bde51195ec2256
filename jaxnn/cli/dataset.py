"""Reading the training file of `jaxnn fit` into features, targets, weights and groups."""

from argparse import Namespace
from typing import cast

import pandas as pd

from jaxnn.cli import reading
from jaxnn.cli.target import Task, encode_target, get_requested_task, infer_task
from jaxnn.evaluation.formatting import format_count
from jaxnn.files.tables import read_names, read_table
from jaxnn.schema.fitting import fit_schema
from jaxnn.schema.table import Table, to_named_table

MIN_ROWS = 5
_KIND_BY_ROLE = {"time": None, "group": "raw", "weight": "number", "target": None}


class Dataset:
    """The rows of the training file that have a target and a positive weight.

    Attributes:
        roles: The columns that `--target`, `--weight`, `--group` and `--time` name.
        ignored: The columns that `--ignore` names.
        task: The requested or inferred task.
        notes: Notes on how the file was read.
        frame: All columns.
        X: The features.
        schema: The column types, inferred from all of `X`.
        rows: `X`, parsed by `schema`.
        y: The numeric targets or the classes.
        label_by_class: The spelling of each class. It is empty for a regression.
    """

    def __init__(self, args: Namespace) -> None:
        names = read_names(args.data, **reading.get_reader_options(args, (args.target, None)))
        self.roles: reading.Roles = {
            role: reading.find_column(getattr(args, role), names)
            for role in _KIND_BY_ROLE
            if getattr(args, role) is not None
        }
        self.ignored = reading.find_columns(args.ignore, names)
        target = self.roles["target"]
        if [*self.roles.values(), *self.ignored].count(target) > 1:
            raise ValueError(
                f"the target {target!r} cannot be passed to --ignore, --group, --time or --weight"
            )
        requested_task = get_requested_task(args)
        frame = self._read_frame(args, requested_task)
        self.task = requested_task or infer_task(frame[target])
        if self.task.name == "classification" and frame[target].dtype.kind in "biufM":
            frame = self._read_frame(args, self.task)  # Labels keep the spelling of the file.
        self.notes = reading.get_reader_notes(frame)
        # The constructor drops `attrs`, which pandas would otherwise copy in every operation.
        self.frame = reading.select_usable_rows(pd.DataFrame(frame), self.roles, self.notes)
        for role in "group", "time":
            if role in self.roles and self.frame[self.roles[role]].nunique() < 2:
                raise ValueError(
                    f"--{role} needs two or more distinct values in column {self.roles[role]!r}"
                )

        excluded = [name for role, name in self.roles.items() if role != "time"]
        X = self.frame.drop(columns=excluded + self.ignored, errors="ignore")
        if X.columns.empty or len(X) < MIN_ROWS:
            raise ValueError(
                f"fit needs a feature column and {MIN_ROWS} or more rows with a target; got "
                f"{format_count(X.shape[1], 'feature column')} and {format_count(len(X), 'row')}"
            )
        X.attrs = frame.attrs | {"notes": []}  # They record the file's value formats.
        self.schema, self.rows = fit_schema(cast(Table, to_named_table(X)))
        # A column that is text in the whole file stays text, whichever rows are held out.
        columns = zip(X.columns, self.schema.columns, strict=True)
        self.X = X.astype({name: "category" for name, column in columns if column.is_text})

        y = self.frame[target]
        if args.loss == "poisson":
            reading.reject_rows(y, y < 0, "--loss poisson needs targets of zero or more")
        self.y, self.label_by_class = encode_target(y, self.task)

    def _read_frame(self, args: Namespace, task: Task | None) -> pd.DataFrame:
        """Read the file. With a `task`, the target is read as the kind that the task needs."""
        target = self.roles["target"]
        options = reading.get_reader_options(
            args,
            *((name, "raw") for name in self.ignored),
            *((name, _KIND_BY_ROLE[role]) for role, name in self.roles.items()),
        )
        # Labels may stay raw, which makes a class of a word such as "NA".
        if task and (task.name, options["kinds"][str(target)]) != ("classification", "raw"):
            options["kinds"][str(target)] = "text" if task.name == "classification" else "number"
        frame = read_table(args.data, **options)
        for role, name in self.roles.items():
            if name not in frame:  # The reader drops a column with no name and no values.
                raise ValueError(f"--{role} names the column {name!r}, which has no values")
        if frame[target].nunique() < 2:
            raise ValueError(f"the target {target!r} needs two or more distinct values")
        return frame
