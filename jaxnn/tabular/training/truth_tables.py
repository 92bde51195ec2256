"""Recognition of truth tables, such as XOR and parity, in which no row can be held out.

A network that lacks one row of parity predicts that row wrongly, so its validation rows would
reject the right fit. Leave-one-out validation of a simpler predictor separates parity from noise.
In a pure interaction, the targets along a column average to the overall mean, so each target
follows from the rows that differ from its own in that column alone.
"""

import numpy as np
import pandas as pd

from jaxnn.tabular.inputs import TrainingTable
from jaxnn.tabular.matrices import to_dense

MAX_ROW_COUNT = 1024


def is_truth_table(table: TrainingTable) -> bool:
    """Return whether that predictor makes no error along two or more columns."""
    columns, splitter = np.flatnonzero(table.schema.statistics.is_used), table.splitter
    is_independent = splitter.timestamps is None and not splitter.has_groups
    is_small_factorial = len(columns) > 1 and 2 ** len(columns) <= len(table.y) <= MAX_ROW_COUNT
    if not (is_independent and is_small_factorial):
        return False
    targets = pd.DataFrame(table.task.to_matrix(table.y)).add_prefix("y")
    rows = pd.DataFrame(to_dense(table.rows.values[:, columns])).join(targets).drop_duplicates()
    column_indices, overall_means = set(range(len(columns))), rows[targets.columns].mean()
    if rows.duplicated(column_indices).any() or (targets.nunique() == 1).all():
        return False  # Equal rows have different targets, or there is nothing to learn.
    neighbors = (rows.groupby(list(column_indices - {i}), dropna=False) for i in column_indices)
    means = (groups[targets.columns].mean() for groups in neighbors)
    return sum(np.allclose(mean, overall_means, atol=1e-5) for mean in means) > 1
