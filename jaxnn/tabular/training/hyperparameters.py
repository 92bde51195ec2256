"""The hyperparameters of a fit, and the rules that derive their defaults from the table."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxnn.core.activations import Activation
from jaxnn.core.layers import Dense
from jaxnn.core.network import Network
from jaxnn.core.types import validate_float, validate_integer
from jaxnn.runtime.padding import ceil_divide
from jaxnn.tabular.inputs import TrainingTable
from jaxnn.tabular.tasks import Task
from jaxnn.tabular.training.truth_tables import is_truth_table

REFERENCE_ROW_COUNT, REFERENCE_STEP_COUNT = 6000, 660
TRUTH_TABLE_DEFAULTS = {
    "dropout": 0.0,
    "input_dropout": 0.0,
    "weight_decay": 0.0,
    "step_count": 600,
    "is_truth_table": True,
}


class Hyperparameters(NamedTuple):
    """An estimator argument of the same name overrides a field, unless the argument is None."""

    hidden_layer_sizes: tuple[int, ...]
    n_members: int
    learning_rate_init: float
    batch_size: int
    dropout: float
    weight_decay: float
    input_dropout: float
    step_count: int
    activation: str | Activation = "gelu"
    n_jobs: int | None = None
    verbose: bool | None = None
    is_truth_table: bool = False

    def get_epoch_count(self, row_count: int) -> int:
        return ceil_divide(self.step_count, ceil_divide(row_count, self.batch_size))

    def build_network(self, input_size: int, task: Task) -> Network:
        hidden = [
            Dense(size, self.activation, dropout=self.dropout) for size in self.hidden_layer_sizes
        ]
        output = Dense(task.output_count, task.loss.link or "identity")
        return Network(input_size, [*hidden, output], task.loss)


def get_default_hyperparameters(
    row_count: int, is_regression: bool, quick: bool
) -> Hyperparameters:
    """More rows get more steps but fewer epochs, a larger network, and less regularization.

    Regression gets less dropout than classification, because dropout blurs its fine detail.
    """
    size = row_count / REFERENCE_ROW_COUNT
    batch_size = 32 if row_count < 400 else 128 if row_count < 2000 else 256 if size < 8 else 512
    growth = size ** (0.7 if size > 1 else 0.4)
    step_count = round(REFERENCE_STEP_COUNT * growth * 256 / max(batch_size, 128))
    regularization = min(1, size**-0.5)
    learning_rate = (0.016 if batch_size > 128 else 0.008) * regularization**0.5
    return Hyperparameters(
        hidden_layer_sizes=(128, 128) if size < 4 or quick else (256, 128, 128),
        n_members=2 if quick else 8 if size < 16 else 4,
        # Fewer members average out less gradient noise.
        learning_rate_init=learning_rate / 2 if quick else learning_rate,
        batch_size=batch_size,
        dropout=round((0.06 if is_regression else 0.11) * regularization, 2),
        weight_decay=0.3 * min(1, 2 * REFERENCE_STEP_COUNT / step_count),
        input_dropout=0.0 if is_regression else round(0.05 * regularization, 2),
        step_count=step_count // 2 if quick else step_count,
    )


def resolve_hyperparameters(arguments: Mapping[str, Any], table: TrainingTable) -> Hyperparameters:
    """Validate the estimator's `arguments`, and replace those that are None by defaults."""
    row_count = len(table.y)
    values = get_default_hyperparameters(
        row_count, table.task.is_regression, arguments["quick"]
    )._asdict()
    if is_truth_table(table):
        values |= TRUTH_TABLE_DEFAULTS
    values |= {name: arguments[name] for name in values if arguments.get(name) is not None}
    values |= {
        name: validate_float(values[name], name, lambda value: 0 <= value < math.inf, "nonnegative")
        for name in ("learning_rate_init", "dropout", "weight_decay")
    }
    values |= {name: validate_integer(values[name], name) for name in ("n_members", "batch_size")}
    sizes = values["hidden_layer_sizes"]
    sizes = sizes if np.iterable(sizes) else [sizes]
    values["hidden_layer_sizes"] = tuple(validate_integer(n, "hidden_layer_sizes") for n in sizes)
    if values["batch_size"] > 2 * row_count + 32:
        values["batch_size"] = row_count
    if arguments["max_iter"] is not None:
        epoch_count = validate_integer(arguments["max_iter"], "max_iter")
        values["step_count"] = epoch_count * ceil_divide(row_count, values["batch_size"])
    return Hyperparameters(**values)
