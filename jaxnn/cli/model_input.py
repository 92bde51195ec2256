"""Loading a saved estimator, and reading a file with the column types that it was trained on."""

import copy
from argparse import Namespace
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

import jaxnn
from jaxnn.cli.reading import get_reader_options
from jaxnn.evaluation.labels import get_fit_metadata
from jaxnn.files.tables import open_reader, read_names
from jaxnn.schema.column import Column, decode_column_attrs
from jaxnn.schema.drift import DriftDetector
from jaxnn.schema.errors import InfiniteValueError
from jaxnn.schema.names import format_list, suggest_name
from jaxnn.schema.schema import ParsedRows
from jaxnn.serialization.saving import Estimator


def load_estimator(path: str) -> Estimator:
    if isinstance(model := jaxnn.load(path), tuple):
        raise ValueError(
            f"{path} holds a plain network, which has no column schema.\n"
            "This command takes a model from jaxnn fit, or a saved estimator."
        )
    return model


def _get_training_layout(model: Estimator) -> dict[str, Any]:
    """Return the `like` option of the reader, which helps it to find the header and the columns."""
    names = model.schema_.names or []
    has_header = not all(name.isdecimal() for name in names)
    layout: dict[str, Any] = {
        "columns": names if has_header else list(map(int, names)),
        "header": has_header,
    }
    if metadata := get_fit_metadata(model):
        layout = metadata["reading"] | {"target": metadata["target"]}
    return layout | {"kinds": ["raw"] * len(layout["columns"])} if layout["columns"] else {}


class ModelInput:
    """A file to be read for `model`. `notes` is complete once `iterate_blocks` is exhausted."""

    def __init__(self, model: Estimator, path: str, args: Namespace) -> None:
        self.model, self.path, self.notes, self.row_count = model, path, list[str](), 0
        self.options = get_reader_options(args) | {"like": _get_training_layout(model)}
        self.names = read_names(path, **self.options)

    def _find_features(self, extra_names: list[Hashable]) -> list[Hashable]:
        """Return the file's columns in the model's order. An unnamed model takes all the others."""
        schema, name_by_string = self.model.schema_, {str(name): name for name in self.names}
        names = schema.names or [str(name) for name in self.names if name not in extra_names]
        if len(names) != len(schema.columns):
            raise ValueError(
                f"the model was fitted on {len(schema.columns)} unnamed columns, "
                f"but {self.path} has {len(names)} feature columns"
            )
        if missing_names := [name for name in names if name not in name_by_string]:
            new_names = [name for name in self.names if name not in self.options["like"]["columns"]]
            raise ValueError(
                f"{self.path} lacks columns that the model needs: {format_list(missing_names)}"
                + suggest_name(missing_names[0], new_names)
            )
        return [name_by_string[name] for name in names]

    def iterate_blocks(
        self, extra_kinds: Mapping[Hashable, Any], *, trim: bool = True
    ) -> Iterator[tuple[ParsedRows, pd.DataFrame]]:
        """Yield each block's parsed features, and a frame of the columns in `extra_kinds`.

        `trim` removes the padding around the text in those columns.
        """
        schema, features = self.model.schema_, self._find_features(list(extra_kinds))
        training_columns = decode_column_attrs(self.options["like"])
        columns = {
            name: copy.replace(training_columns.get(str(name), Column()), kind=kind)
            for name, kind in extra_kinds.items()
        }
        for name, column, is_used in zip(
            features, schema.columns, schema.statistics.is_used, strict=True
        ):
            columns[name] = column if is_used else Column("raw")
            if self.options["kinds"].get(str(name), column.kind) != column.kind:
                self.notes.append(f"column {name!r} keeps the kind that it had in training")
        reader = open_reader(self.path, columns, **self.options)
        drift_detector, anomaly_counts = DriftDetector(schema), np.zeros(1)
        for block in reader.read_blocks():
            cells = dict(zip(self.names, block, strict=True))
            try:
                rows = schema.parse_cells(
                    dict(enumerate(cells[name] for name in features)),
                    dict(enumerate(reader.columns[name] for name in features)),
                )
            except InfiniteValueError as error:
                raise ValueError(
                    f"data row {self.row_count + error.row_index + 1:,} is infinite in column "
                    f"{features[error.column_index]!r}; correct it, or list it in --missing"
                ) from None
            extra_arrays = {
                name: cells[name].to_numbers(reader.columns[name])
                if kind == "number"
                else cells[name].to_text(raw=kind == "raw", trim=trim).to_pandas().array
                for name, kind in extra_kinds.items()
            }
            yield rows, pd.DataFrame(extra_arrays, pd.RangeIndex(len(rows)) + self.row_count)
            anomaly_counts = anomaly_counts + drift_detector.count_anomalies(rows)
            self.row_count += len(rows)
        self.notes += [*reader.notes, *drift_detector.get_notes(anomaly_counts, self.row_count)]
