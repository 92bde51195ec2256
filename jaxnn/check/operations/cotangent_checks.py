"""Checks an operation with array outputs through one scalar: their sum under random weights.

Those weights are the cotangent, or upstream gradient. Every entry of the Jacobian contributes to
the scalar's gradient, so one backward pass covers all of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from jaxnn.check.arrays import NamedArrays, compute_max_norm, map_arrays, promote_to_float64
from jaxnn.check.backends.operation import Operation
from jaxnn.check.numerics.comparison import ComparisonOptions, compare_gradient
from jaxnn.check.numerics.finite_differences import FLOAT64_EPSILON
from jaxnn.check.numerics.flatten import FlatGradientProblem
from jaxnn.check.numerics.path_integrals import MIN_HALF_EPSILON, check_path_integrals
from jaxnn.check.operations import consistency
from jaxnn.check.operations.symmetric import find_triangular_inputs, symmetrize_arrays
from jaxnn.check.report import Report, add_context, add_notes, describe_exception, format_path_note

TOTAL_SAMPLE_COUNT = 512  # finite differences over all arrays, within the per-array limits below
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 4, 64
MAX_PROBED_OUTPUTS = 8


def check_derivatives(
    check: Callable[..., Report], operations: Sequence[Operation], order: int
) -> Report:
    """Apply `check` to `operations` and their derivatives up to `order`, until it fails."""
    report = check(*operations)
    report = add_notes(replace(report, notes=()), *operations[0].notes, *report.notes)
    if order == 1 or report.failures:
        return report
    references = [operation.differentiate() for operation in operations[1:]]
    try:
        derivative = operations[0].differentiate()
    except Exception as error:
        higher = Report(describe_exception("the backward pass", error))
    else:
        higher = check_derivatives(check, [derivative, *references], order - 1)
    if higher.inconclusive:
        report = add_notes(
            report, f"Not checked: the gradient's gradient, as {higher.inconclusive}."
        )
    if not higher.failures:
        return replace(report, coverage=report.coverage + higher.coverage)
    failures = tuple(replace(failure, order=failure.order + 1) for failure in higher.failures)
    higher = replace(higher, failures=failures, notes=report.notes)
    return add_context(higher, "in the gradient's gradient, ")


def check_operation(operation: Operation, order: int = 1, rtol: float = 0.0) -> Report:
    """Check the derivatives of `operation` up to `order` against finite differences."""
    return check_derivatives(partial(_check_first_order, rtol=rtol), [operation], order)


def _check_first_order(operation: Operation, rtol: float, symmetric: Sequence[str] = ()) -> Report:
    """Check the VJP, along symmetric changes only for the matrices `symmetric`."""
    if failures := consistency.find_nan_outputs(operation) or consistency.find_backward_error(
        operation
    ):
        return Report(failures)

    compare = partial(_compare_vjp, operation, symmetric, rtol)
    report = compare(operation.cotangents)
    if not report.coverage:  # the gradient is malformed or the function is random
        return report
    # Rounding may explain an unclear result, if the function casts to half precision internally.
    if not _is_clear_pass(report) and operation.epsilon < MIN_HALF_EPSILON:
        operation.epsilon = _estimate_epsilon(operation)
        report = report if operation.epsilon < MIN_HALF_EPSILON else compare(operation.cotangents)
    if report.failures and not symmetric and (names := find_triangular_inputs(operation)):
        label = "Only one triangle is read, so only symmetric changes were checked, of"
        return add_notes(
            _check_first_order(operation, rtol, names), *format_path_note(label, names)
        )

    failures = consistency.find_inconsistencies(operation, rtol)
    if not failures and report.failures:
        misuse = _describe_cotangent_misuse(operation, compare)
        failures = tuple(replace(x, problem=misuse or x.problem) for x in report.failures)
    if not failures and operation.epsilon < MIN_HALF_EPSILON:
        failures = consistency.check_jvp(operation, rtol, symmetric)
    infinite = [name for name, x in operation.differentiable_outputs.items() if np.isinf(x).any()]
    notes = format_path_note("Infinite elements were not checked in", infinite)
    return add_notes(replace(report, failures=failures), *notes)


def _is_clear_pass(report: Report) -> bool:
    return report.ok and all(array.informative for array in report.coverage)


def _estimate_epsilon(operation: Operation) -> float:
    """Return the machine epsilon of `operation`, including casts inside either pass.

    A cast in the backward pass is visible only as noise. It is not excused if the caller's own
    arguments are all 64-bit.
    """
    epsilon = max(operation.epsilon, operation.find_intermediate_epsilon())
    allows_rounding = operation.is_promoted or operation.epsilon > FLOAT64_EPSILON
    norm = max(map(compute_max_norm, operation.gradients.values()))
    if allows_rounding and norm and not consistency.find_nonlinear_gradients(operation, 0):
        return max(epsilon, max(consistency.measure_backward_noise(operation).values()) / norm)
    return epsilon


def _compare_vjp(
    operation: Operation, symmetric: Sequence[str], rtol: float, cotangents: NamedArrays
) -> Report:
    """Check the gradient of the sum of the outputs, weighted by `cotangents`.

    The scalar is the change from the initial outputs, so unchanged outputs add no rounding error.
    It is offset by the norm of the terms, from which the rounding error is estimated.
    """
    initial = map_arrays(promote_to_float64, operation.outputs)
    terms = [(x * initial[name])[x != 0] for name, x in cotangents.items()]
    offset = float(np.linalg.norm(np.concatenate(terms)))

    def compute_weighted_sum(inputs: NamedArrays) -> float:
        outputs = operation.compute_outputs(symmetrize_arrays(inputs, symmetric))
        if resized := [name for name in initial if outputs[name].shape != initial[name].shape]:
            raise ValueError(f"The shape of {resized[0]} depends on the arguments' values.")
        changes = {name: outputs[name] - initial[name] for name in initial}
        return offset + consistency.compute_inner_product(cotangents, changes)

    def compute_gradients(inputs: NamedArrays) -> NamedArrays:
        gradients = operation.compute_vjp(symmetrize_arrays(inputs, symmetric), cotangents)
        return symmetrize_arrays(gradients, symmetric)

    problem = FlatGradientProblem(compute_weighted_sum, compute_gradients, operation.inputs)
    if cotangents is operation.cotangents and not symmetric:  # these results are already known
        gradients = {name: operation.first_pass[name] for name in operation.inputs}
        problem.value, problem.gradients = offset, gradients
    if operation.epsilon >= MIN_HALF_EPSILON:
        return check_path_integrals(problem, operation.epsilon, rtol)
    count = min(max(TOTAL_SAMPLE_COUNT // len(problem.spans), MIN_SAMPLE_COUNT), MAX_SAMPLE_COUNT)
    return compare_gradient(problem, ComparisonOptions(count, rtol=rtol))


def _describe_cotangent_misuse(
    operation: Operation, compare: Callable[[NamedArrays], Report]
) -> str | None:
    """Describe an error that disappears under a special cotangent."""
    if operation.epsilon >= MIN_HALF_EPSILON:  # an error could also disappear in the rounding
        return None
    cotangents, zeros = operation.cotangents, map_arrays(np.zeros_like, operation.cotangents)
    for name in list(cotangents)[:MAX_PROBED_OUTPUTS] if len(cotangents) > 1 else []:
        gradients = operation.compute_vjp(operation.inputs, zeros | {name: cotangents[name]})
        if not any(map(np.any, gradients.values())) and compare(cotangents | {name: zeros[name]}):
            return f"it ignores the upstream gradient of {name}"
    ones = map_arrays(lambda x: np.ones_like(x) * (x != 0), cotangents)
    # After a softmax or a norm, equal elements give a zero gradient, which is no evidence.
    if not any(map(np.iscomplexobj, ones.values())) and _is_clear_pass(compare(ones)):
        return "it mixes up the upstream gradient's elements, and is right only if they are equal"
    return None
