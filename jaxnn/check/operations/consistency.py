"""Checks that a backward pass is linear in the cotangent and independent of its calling context."""

from collections.abc import Collection
from functools import cache, partial
from itertools import chain

import numpy as np

from jaxnn.check.arrays import NamedArrays, compute_max_norm, map_arrays, promote_to_float64
from jaxnn.check.backends.operation import Operation, Probe
from jaxnn.check.operations.symmetric import symmetrize_arrays
from jaxnn.check.report import Failure, Failures, describe_exception, find_non_finite

CONSISTENCY_RTOL = 1e-5  # between two results that should differ only by rounding
EXACT_FACTOR = -256  # large enough to expose clipping, and a power of two, so it rounds nothing
INEXACT_FACTORS = 0.7, 0.85, 1.15  # each changes every rounding error in the backward pass
NOISE_MARGIN = 8


def find_backward_error(operation: Operation) -> Failures:
    """Return a failure if the backward pass raises an exception."""
    try:
        _ = operation.first_pass
    except Exception as error:
        return describe_exception("the backward pass", error)
    return ()


def find_nan_outputs(operation: Operation) -> Failures:
    """Return a failure for each differentiable output that has a NaN. Infinities are accepted."""
    outputs = map_arrays(promote_to_float64, operation.differentiable_outputs)
    return find_non_finite(map_arrays(lambda x: np.where(np.isinf(x), 0, x), outputs), "value")


def _compute_scaled_vjp(operation: Operation, factor: float) -> NamedArrays:
    """Return the VJP for `factor` times the cotangents, divided by `factor`."""
    cotangents = map_arrays(lambda x: factor * x, operation.cotangents)
    return map_arrays(lambda x: x / factor, operation.compute_vjp(operation.inputs, cotangents))


def measure_backward_noise(operation: Operation) -> dict[str, float]:
    """Return the largest rounding error in each gradient, assuming that the VJP is linear."""
    samples = [_compute_scaled_vjp(operation, factor) for factor in INEXACT_FACTORS]
    return {
        name: max(compute_max_norm(sample[name] - gradient) for sample in samples)
        for name, gradient in operation.gradients.items()
    }


def find_nonlinear_gradients(operation: Operation, rtol: float) -> Failures:
    """Return a failure for each gradient that does not scale with the cotangents."""
    gradients, rtol = operation.gradients, max(rtol, 10 * CONSISTENCY_RTOL)
    atol = max(1e-9, 4 * operation.epsilon) * max(map(compute_max_norm, gradients.values()))
    problems = {
        True: "it ignores the upstream gradient",
        False: "it is not linear in the upstream gradient: a term omits it or clips it",
    }
    return tuple(
        Failure(name, None, problems[np.array_equal(scaled * EXACT_FACTOR, gradients[name])])
        for name, scaled in _compute_scaled_vjp(operation, EXACT_FACTOR).items()
        # The norm ignores elements that overflow in float16.
        if compute_max_norm(scaled - gradients[name])
        > rtol * compute_max_norm(gradients[name]) + atol
    )


def _compute_vjp_in_two_parts(operation: Operation) -> NamedArrays:
    """Return the sum of the VJPs for a random half of the cotangents and for the other half."""
    rng, cotangents = np.random.default_rng(0), operation.cotangents
    masked = map_arrays(lambda x: x * (rng.permutation(x.size).reshape(x.shape) % 2), cotangents)
    remainder = {name: np.asarray(cotangents[name] - masked[name]) for name in cotangents}
    first, second = (operation.compute_vjp(operation.inputs, x) for x in (masked, remainder))
    return {name: first[name] + second[name] for name in first}


def find_inconsistencies(operation: Operation, rtol: float) -> Failures:
    """Return the failures of the first consistency check that fails.

    Differences within `rtol` of an array's largest element, or within the measured rounding error
    of the backward pass, are accepted.
    """
    if failures := find_nonlinear_gradients(operation, rtol):
        return failures
    rtol = max(rtol, CONSISTENCY_RTOL, 2 * operation.epsilon)
    get_noise = cache(partial(measure_backward_noise, operation))

    def is_close(name: str, actual: np.ndarray, expected: np.ndarray) -> bool:
        # Elements that are not finite in the first pass are masked inputs or are already reported.
        is_checked = np.isfinite(expected) & np.isfinite(operation.gradients.get(name, 0))
        errors = np.abs(promote_to_float64(actual) - expected)
        excess = errors.max(initial=0, where=is_checked) - rtol * compute_max_norm(expected) - 1e-12
        return bool(excess <= 0 or excess <= NOISE_MARGIN * get_noise().get(name, 0))

    additivity = Probe(
        "it is not linear in the upstream gradient: it is wrong if some elements are zero",
        partial(_compute_vjp_in_two_parts, operation),
        operation.gradients,
    )
    probes = chain(operation.iterate_probes(), [additivity]) if operation.has_custom_rules else ()
    for problem, compute, expected in probes:
        try:
            results = {name: array for name, array in compute().items() if name in expected}
        except Exception as error:
            return describe_exception(f"{problem}. It", error)
        if names := [name for name in results if not is_close(name, results[name], expected[name])]:
            return tuple(Failure(name, None, problem) for name in names)
    return ()


def compute_inner_product(cotangents: NamedArrays, arrays: NamedArrays) -> float:
    """Return the real inner product, skipping elements whose cotangent is zero."""
    products = (np.vdot(x, np.where(x, arrays[name], 0)) for name, x in cotangents.items())
    return float(sum(products).real)


def check_jvp(operation: Operation, rtol: float, symmetric: Collection[str] = ()) -> Failures:
    """Check that the forward rule is the transpose of the reverse rule, which has passed.

    The matrices `symmetric` get symmetric tangents.
    """
    rng, failures = np.random.default_rng(0), []
    for name, array in operation.inputs.items():
        # The tangent has the signs of the gradient, so that no terms of the product cancel.
        gradient = np.nan_to_num(operation.gradients[name])
        sizes = rng.uniform(0.5, 1.5, array.shape) * np.isfinite(array)
        tangent = np.asarray(sizes * np.where(gradient == 0, 1, np.sign(gradient)))
        zeros = map_arrays(np.zeros_like, operation.inputs)
        tangents = symmetrize_arrays(zeros | {name: tangent}, symmetric)
        try:
            jvp = operation.compute_jvp(tangents)
        except Exception as error:
            return describe_exception("its forward rule", error)
        if jvp is None:
            break
        actual = compute_inner_product(operation.cotangents, jvp)
        expected = np.vdot(tangents[name], gradient).real
        magnitudes = (map_arrays(np.abs, x) for x in (operation.cotangents, operation.outputs))
        atol = 4 * operation.epsilon * compute_inner_product(*magnitudes) + 1e-12
        atol += 1e-6 * max(map(compute_max_norm, operation.gradients.values()))
        tolerance = max(rtol, 10 * CONSISTENCY_RTOL, 2 * operation.epsilon) * abs(expected) + atol
        if not abs(actual - expected) <= tolerance:
            problem = f"its forward rule gives {actual:.6g}, expected {expected:.6g}"
            failures.append(Failure(name, None, problem))
    return tuple(failures)
