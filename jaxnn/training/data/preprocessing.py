"""Train-test splitting and feature scaling."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxnn.core.validation import validate_matrix
from jaxnn.runtime.types import ArrayLike, HostOrDeviceArray

# A column is constant if its range, relative to its magnitude, is within a few rounding errors.
CONSTANT_RTOL = {"float32": 5e-7, "float64": 5e-14}

type ScalingMethod = Callable[[np.ndarray], tuple[ArrayLike, ArrayLike]]
SCALING_METHODS: dict[str, ScalingMethod] = {
    "zscore": lambda x: (x.mean(axis=0), x.std(axis=0)),
    "minmax": lambda x: (x.min(axis=0), np.ptp(x, axis=0)),
}


def split(*arrays: ArrayLike, test: float = 0.2, seed: int = 0) -> list[np.ndarray]:
    """Shuffle the arrays in the same order, and split each into training rows and test rows.

    Args:
        *arrays: Arrays with the same number of rows.
        test: The size of the test set: a fraction if it is a float, and a row count if an int.
        seed: The seed of the shuffle.

    Returns:
        The training part and then the test part of each array, in NumPy.

    >>> x, x_test, y, y_test = jaxnn.split(np.ones((10, 3)), np.arange(10))
    >>> x.shape, y_test.shape
    ((8, 3), (2,))
    """
    host_arrays = list(map(np.asarray, arrays))
    lengths = list(map(len, host_arrays))
    if len(set(lengths)) != 1:
        raise ValueError(f"The arrays must have the same number of rows; got {lengths}.")
    row_count = lengths[0]
    test_count = test if isinstance(test, int | np.integer) else round(test * row_count)
    if not 0 < test_count < row_count:
        raise ValueError(
            f"test must leave both the training set and the test set non-empty; got test={test} "
            f"for {row_count} rows."
        )
    order = np.random.default_rng(seed).permutation(row_count)
    train_and_test = order[test_count:], order[:test_count]
    return [array[indices] for array in host_arrays for indices in train_and_test]


class Scaler(NamedTuple):
    """A fitted feature scaler. Calling it on `x` returns `(x - centre) / spread`.

    Attributes:
        centre: The offset of each column, (columns,).
        spread: The scale of each column, (columns,).

    >>> print(jaxnn.Scaler(np.array([1.0]), np.array([2.0]))([[5.0]]))
    [[2.]]
    """

    centre: np.ndarray
    spread: np.ndarray

    def __call__(self, x: ArrayLike) -> HostOrDeviceArray:
        return (validate_matrix(x, len(self.centre), np.dtype(float)) - self.centre) / self.spread


def fit_scaler(x: ArrayLike, method: str | ScalingMethod = "zscore") -> Scaler:
    """Fit a scaling of the columns. A constant column is only centred.

    Args:
        x: The training rows, (rows, columns).
        method: "zscore", "minmax", or a function from `x` to its columns' `(centre, spread)`.

    Returns:
        A `Scaler`, to call on the training rows and on new rows.

    >>> print(jaxnn.fit_scaler([[0.0], [4.0]], "minmax")([[1.0]]))
    [[0.25]]
    """
    if not callable(method) and method not in SCALING_METHODS:
        raise ValueError(f"method must be a function, 'zscore' or 'minmax'; got {method!r}.")
    rtol = CONSTANT_RTOL.get(np.asarray(x).dtype.name, CONSTANT_RTOL["float64"])
    column_count = np.shape(x)[-1] if np.ndim(x) else 1
    x = np.asarray(validate_matrix(x, column_count, np.dtype(float)))
    statistics = (method if callable(method) else SCALING_METHODS[method])(x)
    centre, spread = (np.broadcast_to(np.asarray(item, float), column_count) for item in statistics)
    # Rounding can give a constant column a tiny standard deviation, so the range is tested instead.
    is_constant = np.ptp(x, axis=0) <= rtol * abs(x).max(axis=0)
    return Scaler(centre, np.where(is_constant | (spread == 0), 1.0, spread))
