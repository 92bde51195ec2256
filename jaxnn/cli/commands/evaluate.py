"""`jaxnn evaluate`: score a saved model on a labelled file."""

import copy
from argparse import Namespace
from typing import Any

import pandas as pd

import jaxnn
from jaxnn.cli import reading
from jaxnn.cli.console import print_notes, print_result
from jaxnn.cli.model_input import ModelInput, load_estimator
from jaxnn.evaluation.formatting import format_count
from jaxnn.evaluation.labels import get_class_labels, get_fit_metadata
from jaxnn.schema.parsing import MISSING_LITERALS
from jaxnn.schema.schema import concatenate_rows


def evaluate_file(
    model_input: ModelInput,
    requested_roles: reading.Roles,
    groups_train: pd.Series | None = None,
    **training_data: Any,
) -> jaxnn.Evaluation:
    """Evaluate the model on the file's labelled rows, and add the file's notes to the result.

    A role that is not requested has its column of training, if the file has that.
    """
    model, features = model_input.model, model_input.model.schema_.names or []
    # In a raw column, a class such as "NA" is not a missing value.
    label_kind = "raw" if set(get_class_labels(model)) & set(MISSING_LITERALS) else "text"
    kinds = {
        "group": "raw",
        "weight": "number",
        "target": "number" if model.task_.is_regression else label_kind,
    }
    all_roles = get_fit_metadata(model) | requested_roles
    roles = {role: all_roles[role] for role in kinds if all_roles.get(role) in model_input.names}
    notes = [
        f"there is no column {all_roles[role]!r}, so the metrics ignore --{role}"
        for role in kinds
        if role not in roles and all_roles.get(role) is not None
    ]
    if str(roles["target"]) in features:
        raise ValueError(
            f"{roles['target']!r} is an input of the model, so it cannot be the target"
        )
    row_blocks, frames = zip(
        *model_input.iterate_blocks({name: kinds[role] for role, name in roles.items()}),
        strict=True,
    )
    frame = reading.select_usable_rows(pd.concat(frames), roles, notes)
    rows = concatenate_rows(row_blocks)[frame.index.to_numpy()]
    arguments = reading.get_row_arguments(frame, roles)
    if all_roles.get("time") is not None and str(all_roles["time"]) in features:
        arguments["timestamps"] = rows.values[:, features.index(str(all_roles["time"]))]
    evaluation = jaxnn.evaluate_model(
        model,
        rows,
        frame[roles["target"]],
        groups_train=groups_train if "group" in roles else None,
        **arguments,
        **training_data,
    )
    file_notes = [f"in {model_input.path}, {note}" for note in model_input.notes + notes]
    return copy.replace(evaluation, notes=file_notes + evaluation.notes)


def get_metric_fields(evaluation: jaxnn.Evaluation) -> dict[str, object]:
    """Return the JSON fields that `fit` and `evaluate` share."""
    task_field = "rare_classes" if evaluation.classes else "loss"
    return {
        task_field: evaluation.rare_classes if evaluation.classes else evaluation.model.loss,
        "metrics": evaluation.metrics,
        "baseline": evaluation.baseline,
        "interval": evaluation.confidence_interval,
    }


def run_command(args: Namespace) -> None:
    model_input = ModelInput(load_estimator(args.model), args.data, args)
    roles = {
        role: reading.find_column(getattr(args, role), model_input.names)
        for role in ("target", "group")
        if getattr(args, role) is not None
    }
    target = roles.get("target", get_fit_metadata(model_input.model).get("target"))
    if target not in model_input.names:
        raise ValueError(
            f"{args.model} does not record its target; name it with --target"
            if target is None
            else f"{args.data} lacks the target {target!r}; name another with --target"
        )
    evaluation = evaluate_file(model_input, roles)
    document = {
        "task": "classification" if evaluation.classes else "regression",
        "target": target,
        **({"unseen_labels": evaluation.unseen_labels} if evaluation.classes else {}),
        "rows": evaluation.row_count,
        **get_metric_fields(evaluation),
        "notes": evaluation.notes,
    }
    print_notes(evaluation.notes)
    print_result(
        [
            f"Quality on {format_count(evaluation.row_count, 'row')} of {args.data}:",
            "",
            *evaluation.format_metrics(),
        ],
        document if args.json else None,
    )
