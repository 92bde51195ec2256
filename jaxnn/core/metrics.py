"""Classification accuracy of a network."""

import operator
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jaxnn.core.api import forward
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.core.validation import validate_targets
from jaxnn.runtime.precision import is_traced
from jaxnn.runtime.types import ArrayLike, HostOrDeviceArray


def validate(
    net: Network,
    params: Params,
    x: ArrayLike,
    expected: Sequence[object] | np.ndarray,
    interpret: Callable[[np.ndarray], object],
) -> tuple[int, int, float]:
    """Count the rows for which `interpret` maps the outputs to the expected value.

    Args:
        net: The network.
        params: Its parameters.
        x: The inputs, with shape (rows, inputs).
        expected: The expected value for each row.
        interpret: Maps one row of outputs to a value.

    Returns:
        `(correct, total, fraction)`.

    >>> net, params = jaxnn.mlp([2, 2], bias=False), [(np.eye(2), None)]
    >>> jaxnn.validate(net, params, [[3, 1], [0, 2]], ["a", "a"], lambda row: "ab"[row.argmax()])
    (1, 2, 0.5)
    """
    outputs = np.asarray(forward(net, params, x))
    if hasattr(expected, "__array__"):
        expected = np.asarray(expected)
    if len(expected) != len(outputs):
        raise ValueError(
            f"expected must have a value for each of the {len(outputs)} rows; got {len(expected)}."
        )
    predictions = list(map(interpret, outputs))
    are_scalars = np.isscalar(predictions[0]) and np.isscalar(next(iter(expected)))
    is_equal: Callable[..., bool] = operator.eq if are_scalars else _are_elements_equal
    matches = list(map(is_equal, predictions, expected, strict=True))
    correct_count = int(np.count_nonzero(matches))
    return correct_count, len(outputs), correct_count / len(outputs)


def _are_elements_equal(actual: ArrayLike, expected: ArrayLike) -> bool:
    return np.array_equal(np.ravel(actual), np.ravel(expected))


def accuracy(net: Network, params: Params, x: ArrayLike, y: ArrayLike) -> float | Array:
    """Return the fraction of rows whose predicted class is correct.

    The predicted class is the index of the largest output, or for a single output whether it
    exceeds 0.5. With several independent labels, a row is correct if all of its labels are.

    Args:
        net: The network.
        params: Its parameters.
        x: The inputs, with shape (rows, inputs).
        y: Class indices with shape (rows,), or targets with shape (rows, outputs).

    Returns:
        A float from 0 to 1, or a scalar array when it is traced, as in a record of `train`.

    >>> jaxnn.accuracy(jaxnn.mlp([2, 2], bias=False), [(np.eye(2), None)], [[3, 1], [0, 2]], [0, 0])
    0.5
    """
    outputs = forward(net, params, x)
    if is_traced(outputs):
        return _find_correct_rows(net, outputs, y).mean()
    return float(np.mean(_find_correct_rows(net, np.asarray(outputs), y)))


def _find_correct_rows(net: Network, outputs: HostOrDeviceArray, y: ArrayLike) -> HostOrDeviceArray:
    is_multiclass = net.outputs > 1 and net.loss.link != "sigmoid"
    if is_multiclass and np.size(y) == len(outputs) and net.output != "softmax":
        y = np.ravel(y)[:, None] == np.arange(net.outputs)
        if not y.any(axis=1).all():
            raise ValueError(f"y must contain class indices from 0 to {net.outputs - 1}.")
    with jax.ensure_compile_time_eval():
        y = np.asarray(validate_targets(net, y, len(outputs), outputs.dtype))
    if is_multiclass:
        return outputs.argmax(axis=1) == (y if y.ndim == 1 else y.argmax(axis=1))
    if y.min() < 0 or y.max() > 1:
        raise ValueError(
            f"accuracy requires targets y from 0 to 1; got {y.min():g} to {y.max():g}."
        )
    return ((outputs > 0.5) == (y > 0.5)).all(axis=1)
