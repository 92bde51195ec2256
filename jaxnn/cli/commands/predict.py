"""`jaxnn predict`: write a CSV row for each input row, holding one block in memory at a time."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
from numpy.typing import ArrayLike

from jaxnn.cli import reading
from jaxnn.cli.console import print_notes, print_to_stderr, write_to_stdout
from jaxnn.cli.csv_writer import format_csv_rows
from jaxnn.cli.model_input import ModelInput, load_estimator
from jaxnn.cli.outputs import validate_output_paths
from jaxnn.evaluation.formatting import format_count
from jaxnn.evaluation.labels import get_class_labels
from jaxnn.evaluation.predictions import has_multiple_targets, predict_outputs
from jaxnn.schema.names import format_list
from jaxnn.schema.schema import ParsedRows
from jaxnn.serialization.saving import Estimator
from jaxnn.storage.atomic import open_atomic

MAX_OUTPUT_CELLS = 1 << 19  # In memory at once. A narrow block may have many rows and classes.


def _predict_columns(
    model: Estimator, rows: ParsedRows, coverage: float | None
) -> dict[str, np.ndarray]:
    outputs, labels = predict_outputs(model, rows).reshape(len(rows), -1), get_class_labels(model)
    if has_multiple_targets(model):
        targets = (outputs.T > 0.5).astype(int) if labels else outputs.T
        columns = {f"prediction_{index}": values for index, values in enumerate(targets)}
    elif labels:
        columns = {"prediction": np.array(labels, object)[outputs.argmax(axis=1)]}
    else:
        columns = {"prediction": outputs[:, 0]}
    for index, label in enumerate(labels):
        columns[f"probability_{label}"] = outputs[:, index].astype(np.float32)
    if coverage:
        bounds = model.predict_interval(rows, coverage).reshape(len(rows), -1, 2)
        for index, name in enumerate(list(columns)):
            columns[name.replace("prediction", "lower")] = bounds[:, index, 0]
            columns[name.replace("prediction", "upper")] = bounds[:, index, 1]
    return columns


def _iterate_output_blocks(
    model_input: ModelInput, args: Namespace
) -> Iterator[dict[str, ArrayLike]]:
    """Yield the output columns for the header line, and then for consecutive blocks of rows."""
    kept_names = reading.find_columns(args.keep, model_input.names)
    block_size = MAX_OUTPUT_CELLS // (8 + len(get_class_labels(model_input.model)))
    for rows, kept in model_input.iterate_blocks(dict.fromkeys(kept_names, "raw"), trim=False):
        for start in range(0, len(rows), block_size):
            block = slice(start, start + block_size)
            columns = _predict_columns(model_input.model, rows[block], args.interval)
            if conflicts := [name for name in kept_names if name in columns]:
                raise ValueError(f"cannot keep {format_list(conflicts)}: an output has that name")
            if kept.index[start] == 0:
                yield {name: [name] for name in (*map(str, kept_names), *columns)}
            yield {str(name): kept[name].iloc[block] for name in kept_names} | columns


def run_command(args: Namespace) -> None:
    validate_output_paths([args.output], [args.model, args.data])
    model_input = ModelInput(load_estimator(args.model), args.data, args)
    escaped_names = set[str]()
    if args.interval and get_class_labels(model_input.model):
        raise ValueError(f"--interval is for regression, but {args.model} is a classifier")
    with open_atomic(args.output) if args.output else nullcontext() as file:
        write_bytes = file.write if file else write_to_stdout
        for data, names in map(format_csv_rows, _iterate_output_blocks(model_input, args)):
            write_bytes(data)
            escaped_names |= names
    if escaped_names:
        model_input.notes.append(
            f"in {format_list(sorted(escaped_names))}, text that a spreadsheet would run as a "
            "formula is escaped with a leading apostrophe; remove it before joining on that text"
        )
    print_notes(model_input.notes)
    if args.output:
        print_to_stderr(f"Wrote {format_count(model_input.row_count, 'row')} to {args.output}.")
