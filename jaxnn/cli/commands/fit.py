"""`jaxnn fit`: train on most rows, evaluate on the rest, then train again on all of them."""

import copy
import warnings
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import jaxnn
from jaxnn.cli import reading
from jaxnn.cli.commands import evaluate
from jaxnn.cli.console import print_notes, print_result, print_to_stderr
from jaxnn.cli.dataset import Dataset
from jaxnn.cli.holdout import Holdout, select_holdout
from jaxnn.cli.model_input import ModelInput
from jaxnn.cli.outputs import validate_output_paths
from jaxnn.cli.target import resolve_class_weight
from jaxnn.evaluation.formatting import format_count
from jaxnn.evaluation.labels import compute_class_frequencies, match_class_indices
from jaxnn.files.tables import read_names
from jaxnn.schema.errors import ColumnWarning
from jaxnn.schema.names import format_list
from jaxnn.serialization.saving import Estimator
from jaxnn.storage.atomic import open_atomic

# If a smaller fraction of the rows was held out at random, a second fit gains too little.
MIN_REFIT_FRACTION = 0.05


def _build_estimator(dataset: Dataset, args: Namespace) -> Estimator:
    options = {"random_state": args.seed, "quick": args.quick, "distill": args.distill}
    if dataset.label_by_class:
        return jaxnn.MLPClassifier(
            class_weight=resolve_class_weight(args.class_weight, dataset.label_by_class), **options
        )
    return jaxnn.MLPRegressor(loss=args.loss or dataset.task.loss, **options)


def _train_model(
    estimator: Estimator, dataset: Dataset, holdout: Holdout, is_training: np.ndarray
) -> tuple[Estimator, list[str]]:
    """Return a copy of `estimator` fitted on the rows in `is_training`, and its notes."""
    y, arguments, notes = dataset.y[is_training], holdout.fit_arguments[is_training], list[str]()
    # A file of two groups or periods leaves one for training, which cannot be split again.
    arguments = arguments.loc[:, (arguments.nunique() > 1) | (arguments.columns == "sample_weight")]
    with warnings.catch_warnings(record=True, action="always", category=ColumnWarning) as records:
        model = copy.copy(estimator).fit(dataset.X[is_training], y, **arguments)
    for record in records:
        if isinstance(record.message, ColumnWarning):
            notes += record.message.args
        else:
            warnings.showwarning(record.message, record.category, record.filename, record.lineno)
    labels = [dataset.label_by_class[value] for value in getattr(model, "classes_", ())]
    model.metadata_ = dataset.roles | {
        "time": holdout.time_column,
        "labels": labels,
        "reading": dataset.X.attrs,
    }
    if labels:
        model.metadata_["baseline"] = compute_class_frequencies(
            match_class_indices(y, labels), arguments.get("sample_weight"), len(labels)
        ).tolist()
    return model, notes


def _evaluate_holdout(
    model: Estimator, dataset: Dataset, holdout: Holdout, args: Namespace
) -> jaxnn.Evaluation:
    # Parsing first avoids drift warnings, which would compare the file with itself.
    rows, is_test, arguments = model.parse_rows(dataset.X), holdout.is_test, holdout.test_arguments
    training_data: dict[str, Any] = {"X_train": rows[~is_test], "y_train": dataset.y[~is_test]}
    groups_train = arguments[~is_test].get("groups")
    if args.test:
        return evaluate.evaluate_file(
            ModelInput(model, args.test, args), {}, groups_train, **training_data
        )
    return jaxnn.evaluate_model(
        model,
        rows[is_test],
        dataset.frame[dataset.roles["target"]][is_test],
        groups_train=groups_train,
        **arguments[is_test],
        **training_data,
    )


def _format_summary(document: dict[str, Any], holdout: Holdout) -> list[str]:
    """Return the lines that describe the task, the columns and the split."""
    classes = f" into {format_list(document['classes'])}" if "classes" in document else ""
    loss = document.get("loss", "squared_error")
    used_columns = format_count(len(document["features"]) - len(document["unused"]), "column")
    unused_names = document["unused"] + document["ignored"]
    return [
        f"{document['task'].capitalize()} of column {document['target']!r}{classes}, from "
        f"{used_columns}{'' if loss == 'squared_error' else f', with the {loss} loss'}.",
        *([f"Not used: {format_list(unused_names, 20)}."] if unused_names else []),
        f"The file has {document['rows']:,} usable rows, and the saved model is trained on "
        f"{document['trained_rows']:,}.",
        f"Test rows: {holdout.description}.",
        f"Quality on {format_count(document['test_rows'], 'row')}, held out of training and early "
        "stopping:",
    ]


def run_command(args: Namespace) -> None:
    validate_output_paths([args.output, args.report], [args.data, args.test])
    dataset = Dataset(args)
    roles, task, row_count = dataset.roles, dataset.task, len(dataset.y)
    if args.test:
        names = read_names(args.test, **reading.get_reader_options(args), like=dataset.X.attrs)
        if missing := [name for name in (*dataset.X, roles["target"]) if name not in names]:
            raise ValueError(f"{args.test} lacks columns of {args.data}: {format_list(missing)}")
    holdout, estimator = select_holdout(dataset, args), _build_estimator(dataset, args)
    test_count = int(holdout.is_test.sum())
    print_notes(dataset.notes)
    reason = f", since column {roles['target']!r} holds {task.reason} (--task overrides)"
    print_to_stderr(
        f"Task: {task.name}{reason if task.reason else ''}.",
        f"Training on {format_count(row_count - test_count, 'row')}"
        + (f", with {test_count:,} held out for the test." if test_count else "."),
    )
    model, fit_notes = _train_model(estimator, dataset, holdout, ~holdout.is_test)
    evaluation = _evaluate_holdout(model, dataset, holdout, args)

    # The latest rows, and the only rows of a class, are worth a refit however few they are.
    is_refit = test_count > 0 and (
        holdout.kind == "time"
        or bool(evaluation.unseen_labels)
        or test_count > MIN_REFIT_FRACTION * row_count
    )
    if is_refit:
        print_to_stderr(f"Training again on all {row_count:,} rows.")
        model, fit_notes = _train_model(estimator, dataset, holdout, np.ones(row_count, bool))
    notes = list(dict.fromkeys(dataset.notes + fit_notes + evaluation.notes))
    print_notes(note for note in notes if note not in dataset.notes)
    document = {
        "task": task.name,
        "target": roles["target"],
        **({"classes": model.metadata_["labels"]} if dataset.label_by_class else {}),
        "features": list(dataset.X),
        "ignored": dataset.ignored,
        "unused": list(dataset.X.columns[~model.columns_["used"].to_numpy()]),
        "weight": roles.get("weight"),
        "group": roles.get("group"),
        "rows": row_count,
        "split": holdout.kind,
        "test_rows": evaluation.row_count,
        "trained_rows": row_count if is_refit else row_count - test_count,
        **evaluate.get_metric_fields(evaluation),
        "seed": args.seed,
        "model": args.output,
        "notes": notes,
    }
    summary = _format_summary(document, holdout)
    footer = f"Saved {args.output}."

    # The model is written first and replaces the previous file last. So a model that cannot be
    # written yields no report and no result, and any failure leaves the previous model intact.
    with open_atomic(args.output) as model_file, TemporaryDirectory() as staging_directory:
        staged_path = Path(staging_directory, "model")
        jaxnn.save(model, staged_path)
        model_file.write(staged_path.read_bytes())
        model_file.flush()
        if args.report:
            title = f"Predicting column {roles['target']!r}"
            report = copy.replace(evaluation, notes=notes)
            report.to_html(args.report, title=title, paragraphs=summary)
        lines = [*summary, "", *evaluation.format_metrics(), footer]
        print_result(lines, document if args.json else None)
