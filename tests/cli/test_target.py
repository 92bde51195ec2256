import numpy as np
import pandas as pd
import pytest

from jaxnn.cli.target import infer_task


@pytest.mark.parametrize(
    ("values", "expected_task"),
    [
        (["a", "b", "c"], "classification"),
        ([0.5, 1.5], "classification"),
        ([10, 20, 30], "classification"),
        (range(10), "classification"),
        (range(3, 9), "regression"),
        ([0.5, 1, 1.5], "regression"),
        (range(100), "regression"),
        ([0] * 30 + list(range(15)), "regression"),
    ],
)
def test_task_is_inferred_from_the_target_values(values, expected_task):
    assert infer_task(pd.Series(list(values) * 10)).name == expected_task


@pytest.mark.parametrize(
    ("frequencies", "expected_task"),
    [
        ([900, 90, 9], "regression"),
        ([300, 500, 200, 60, 9, 0, 1, 2], "regression"),
        ([4900, 330, 28, 88, 115], "classification"),
        ([500, 300, 200], "classification"),
        ([0, 900, 90, 9], "classification"),
        ([0, 700, 300, 120, 50, 20, 8, 3], "classification"),
    ],
)
def test_integers_are_counts_if_they_start_at_zero_and_have_a_steep_tail(
    frequencies, expected_task
):
    target = pd.Series(np.repeat(range(len(frequencies)), frequencies))
    assert infer_task(target).name == expected_task
