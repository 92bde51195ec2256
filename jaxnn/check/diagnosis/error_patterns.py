"""Recognizes and describes common errors in a gradient."""

from collections.abc import Callable

import numpy as np

from jaxnn.runtime.types import HostOrDeviceArray, Shape

type ArrayFunction = Callable[[np.ndarray], HostOrDeviceArray]

MAX_UNEXPLAINED_FRACTION = 0.03  # of the error's norm, for a pattern to count as its explanation
GENERIC_PROBLEM = "wrong values"
ZERO_PROBLEM = "zero where the true gradient is not"


def describe_shape_error(actual: Shape, expected: Shape) -> str:
    """Describe a gradient of shape `actual` for an array of shape `expected`."""
    problem = f"wrong shape: got {actual}, expected {expected}"
    if actual == expected[::-1]:
        return f"{problem}, a transpose"
    is_per_example = actual[1:] == expected and actual[0] > 1
    return f"{problem}, not summed over rows" if is_per_example else problem


def describe_point_error(claimed: float, side_derivatives: tuple[float, float]) -> str:
    """Describe a derivative `claimed` that is not between the two one-sided derivatives."""
    low, high = sorted(side_derivatives)
    if high - low < MAX_UNEXPLAINED_FRACTION * abs(claimed - low):
        return "wrong only at this exact value, as when a special case has its own branch"
    return f"on a kink, but not between its one-sided derivatives {low:g} and {high:g}"


def _explains_error(corrected: np.ndarray, claimed: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether `corrected` is far closer to `expected` than `claimed` is, ignoring NaNs."""
    residual, error, magnitude = (
        np.nansum((array - expected) ** 2) for array in (corrected, claimed, 0)
    )
    is_close = residual < MAX_UNEXPLAINED_FRACTION**2 * min(error, magnitude)
    return bool(np.isfinite(corrected).all() and is_close)


def _fit_scale(target: np.ndarray, basis: np.ndarray) -> float:
    """Return the least-squares coefficient of `basis` for `target`, ignoring NaNs in either."""
    return np.nansum(target * basis) / np.nansum(basis * basis + 0 * target)


def describe_error(
    claimed: np.ndarray, expected: np.ndarray, params: np.ndarray, row_count: int | None
) -> str:
    """Describe how `claimed` differs from `expected`, which is NaN where it was not measured."""
    errors = np.nan_to_num(np.abs(claimed - expected))
    if not claimed.any():
        return ZERO_PROBLEM
    if not np.nan_to_num(expected).any():
        return "not zero where the function is constant, as in a straight-through estimator"
    if np.count_nonzero(expected) > 2 and (errors > 1e-3 * errors.max()).sum() == 1:
        return "one element is wrong"
    factor = _fit_scale(claimed, expected)
    if _explains_error(claimed / factor, claimed, expected):
        return describe_factor(factor, row_count)
    if claimed.ndim == 2:
        transposes = claimed.T.reshape(claimed.shape), claimed.reshape(claimed.shape[::-1]).T
        if any(_explains_error(transpose, claimed, expected) for transpose in transposes):
            return "a transpose"
    decay = _fit_scale(expected - claimed, params)
    if claimed.size > 2 and _explains_error(claimed + decay * params, claimed, expected):
        return f"lacks {decay:.4g} times the parameter, as if a penalty were omitted"
    return GENERIC_PROBLEM


def describe_complex_error(claimed: np.ndarray, expected: np.ndarray) -> str:
    """Describe an error in a complex gradient, whose real and imaginary parts alternate."""
    if _explains_error(claimed.view(complex).conj().view(float), claimed, expected):
        return "the conjugate of the gradient"
    return describe_error(claimed, expected, np.zeros(claimed.size), None)


def describe_factor(factor: float, row_count: int | None) -> str:
    """Describe a result that is `factor` times the true one, in a batch of `row_count` rows."""
    if abs(factor + 1) < 1e-3:
        return "wrong sign"
    problem = f"a constant factor of {factor:.5g}"
    for ratio, actual, expected in ((factor, "sum", "mean"), (1 / factor, "mean", "sum")):
        count = round(ratio)
        if count > 1 and abs(ratio / count - 1) < 1e-3 and (count == row_count or count > 2):
            terms = (
                f"over the {count} rows" if count == row_count else f"of {count} terms, perhaps,"
            )
            return f"{problem}: a {actual} {terms} instead of a {expected}"
    return problem


def describe_activation_error(
    z: np.ndarray, output: np.ndarray, claimed_fn: ArrayFunction, expected_fn: ArrayFunction
) -> str | None:
    """Describe a derivative `claimed_fn` that confuses `z` with the activation's `output`."""
    claimed, expected = np.asarray(claimed_fn(z)), np.asarray(expected_fn(z))
    if _explains_error(np.asarray(claimed_fn(output)), claimed, expected):
        return "written in terms of the output, but given z (apply the function to z first)"
    if _explains_error(np.asarray(expected_fn(output)), expected, claimed):
        return "evaluated at the output instead of z (the function is applied twice)"
    if _explains_error(output, expected, claimed):
        return "the function itself instead of its derivative"
    return None
