"""Train-test splitting and feature scaling."""

import numpy as np
import pytest

import jaxnn
from tests.training.common import X, assert_trees_close, assert_trees_equal


def test_split_partitions_all_arrays_in_the_same_order():
    x_train, x_test, train_indices, test_indices = jaxnn.split(X, np.arange(50), test=0.2, seed=1)
    assert (len(x_train), len(x_test)) == (40, 10)
    assert sorted([*train_indices, *test_indices]) == list(range(50))
    assert_trees_equal((X[train_indices], X[test_indices]), (x_train, x_test))
    _, by_count = jaxnn.split(np.arange(50), test=10, seed=1)
    assert list(test_indices) == list(by_count) != sorted(test_indices)


@pytest.mark.parametrize(
    ("method", "row", "expected"),
    [
        ("minmax", [11, 0.1], [2, 0]),
        ("zscore", [4, 1.1], [(3 / 14) ** 0.5, 1]),
        (lambda x: (0, x.max(axis=0)), [3, 0], [0.5, 0]),
    ],
)
def test_scaler_matches_closed_form(method, row, expected):
    x = np.c_[[1.0, 2, 6], np.full(3, 0.1)]
    assert_trees_close(jaxnn.fit_scaler(x, method)([row]), np.array([expected]))


@pytest.mark.parametrize("column", [[0.3, 0.1 + 0.2], np.float32([1, 1 + 2**-23])])
def test_column_that_is_constant_up_to_rounding_is_not_scaled(column):
    assert jaxnn.fit_scaler(np.reshape(column, (2, 1))).spread == 1
