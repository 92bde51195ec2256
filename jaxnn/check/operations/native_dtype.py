"""Compares the gradient in the caller's own dtypes with the verified float64 gradient."""

from dataclasses import replace

import numpy as np

from jaxnn.check.arrays import (
    NamedArrays,
    compute_max_norm,
    find_max_index,
    map_arrays,
    promote_to_float64,
)
from jaxnn.check.backends.operation import Operation
from jaxnn.check.numerics.finite_differences import RTOL, sample_perturbation
from jaxnn.check.numerics.path_integrals import MIN_HALF_EPSILON, REFERENCE_HINT
from jaxnn.check.operations.consistency import (
    find_backward_error,
    find_inconsistencies,
    find_nan_outputs,
)
from jaxnn.check.operations.cotangent_checks import check_operation
from jaxnn.check.report import Failure, Report, add_context

CANCELLATION_MARGIN = 16  # rounding errors allowed in a gradient that is zero by cancellation
MAX_ERROR_AMPLIFICATION = 100  # of the outputs' relative error, in an ill-conditioned function


def _measure_errors(
    native: Operation, epsilon: float, actual: NamedArrays, expected: NamedArrays
) -> tuple[NamedArrays, float]:
    """Return the relative errors of the gradients beyond cancellation, and that of the outputs."""
    norms = {name: compute_max_norm(array) for name, array in expected.items()}
    errors = {name: abs(promote_to_float64(actual[name]) - expected[name]) for name in expected}
    output_norm = max(norms[name] for name in native.outputs)
    input_norm = max(1, *map(compute_max_norm, native.inputs.values()))
    scale = max(output_norm / input_norm, *(norms[name] for name in native.inputs))
    atol = max(CANCELLATION_MARGIN * epsilon, RTOL) * scale
    gradient_errors = {}
    for name, array in native.inputs.items():
        is_checked = np.isfinite(expected[name]) & np.isfinite(array)
        excess = np.nan_to_num(errors[name], nan=np.inf) - atol
        gradient_errors[name] = np.where(is_checked & (excess > 0), excess / norms[name], 0)
    output_error = max(compute_max_norm(errors[name]) for name in native.outputs)
    return gradient_errors, output_error / (output_norm or 1)


def check_native_dtype(native: Operation, promoted: Operation, rtol: float) -> Report:
    """Check `native`, given that the gradient of its float64 version `promoted` is correct.

    An element is inaccurate if it loses over half of its digits while the outputs do not.
    """
    dtypes = {array.dtype.name for array in native.inputs.values()}
    label = " and ".join(sorted(dtypes - {"float64", "complex128"})) or "the arguments' dtypes"
    if failures := (
        find_nan_outputs(native)
        or find_backward_error(native)
        or find_inconsistencies(native, rtol)
    ):
        return add_context(Report(failures), f"in {label}, ")
    epsilon = native.epsilon = max(
        native.epsilon, promoted.epsilon, native.find_intermediate_epsilon()
    )
    is_half, tolerance = epsilon >= MIN_HALF_EPSILON, max(rtol, epsilon**0.5)
    expected = promoted.run_passes(native.inputs, native.cotangents)
    errors, output_error = _measure_errors(native, epsilon, native.first_pass, expected)
    note = (
        f"In {label} f computes in half precision, where errors below {tolerance:.0%} cannot be "
        f"told from rounding. {REFERENCE_HINT}."
    )
    notes, context = [note] if is_half else [], f"in {label} but not in float64, "
    if (error := max(output_error, *(x.max(initial=0) for x in errors.values()))) <= tolerance:
        return Report(notes=tuple(notes))

    # The function may differ between the dtypes, as when it draws random numbers in them.
    if (report := check_operation(native, rtol=rtol)).failures:
        return add_context(replace(report, notes=()), context)
    # A true error recurs at a nearby point, which rounding across a kink does not.
    rng, inputs = np.random.default_rng(0), map_arrays(promote_to_float64, native.inputs)
    steps = map_arrays(lambda x: np.where(np.isfinite(x), sample_perturbation(x, rng), 0), inputs)
    nearby = native.round_inputs({name: inputs[name] - 0.01 * steps[name] for name in inputs})
    results = (operation.run_passes(nearby, native.cotangents) for operation in (native, promoted))
    nearby_errors, nearby_output_error = _measure_errors(native, epsilon, *results)
    tolerance = max(tolerance, MAX_ERROR_AMPLIFICATION * max(output_error, nearby_output_error))
    for name in inputs:
        if (persistent := np.minimum(errors[name], nearby_errors[name])).max(initial=0) > tolerance:
            index = find_max_index(persistent)
            actual, exact = native.gradients[name][index].real, expected[name][index].real
            problem = f"{context}the gradient is inaccurate, though the values are accurate"
            failures += (Failure(name, index, problem, actual, reference=exact),)
    notes.append(f"In {label} the results differ from those in float64 by up to {error:.2%}.")
    if failures and is_half:
        return Report(
            notes=tuple(notes), inconclusive=f"the error in {label} may be rounding or a bug"
        )
    return Report(failures, notes=tuple(notes))
