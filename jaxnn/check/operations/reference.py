"""Compares a kernel's values and gradients with those of a reference implementation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from jaxnn.check.arrays import NamedArrays, find_max_index, promote_to_float64
from jaxnn.check.backends.operation import Operation
from jaxnn.check.diagnosis.error_patterns import GENERIC_PROBLEM, describe_shape_error
from jaxnn.check.diagnosis.kernel_patterns import describe_kernel_errors
from jaxnn.check.numerics.finite_differences import RTOL
from jaxnn.check.numerics.samples import MAX_INPUT_SHRINKAGE, Samples
from jaxnn.check.operations.consistency import check_jvp, find_backward_error, find_inconsistencies
from jaxnn.check.report import (
    Coverage,
    Failure,
    Report,
    build_report,
    find_non_finite,
    format_path_note,
    run_diagnosis,
)

# An array gets more trials until its scale is resolved. The first count never reports a failure.
TRIAL_COUNTS = 8, 16, 32, 64
LARGE_ARRAY_TRIAL_COUNTS = 2, 16, 32, 64
MIN_LARGE_ARRAY_SIZE = 2**18  # rounding errors average out within one trial of such an array

type Trial = dict[str, list[np.ndarray]]  # by array name: actual, exact and baseline


def _iterate_trials(operations: Sequence[Operation]) -> Iterator[Trial]:
    """Yield a trial at the caller's inputs, and then trials with independent rounding errors.

    Scaling a whole array changes every rounding error but keeps its zeros, ties and symmetries.
    """
    kernel, rng = operations[0], np.random.default_rng(1)
    inputs, cotangents = kernel.inputs, kernel.cotangents
    names = [name for name in kernel.outputs | inputs if kernel.first_pass[name].size]
    scaled_names = [name for name, gradient in operations[1].gradients.items() if gradient.any()]
    while True:
        results = [operation.run_passes(inputs, cotangents) for operation in operations]
        trial = {name: [result[name] for result in results] for name in names}
        # A `custom_vjp` has separate forward passes for evaluation and for differentiation.
        for name, output in kernel.outputs.items():
            if output.tobytes() != kernel.first_pass[name].tobytes():
                primal = kernel.compute_outputs(inputs)[name]
                trial[f"{name} (not differentiated)"] = [primal, *trial[name][1:]]
        yield trial
        factors = {
            n: 1 - MAX_INPUT_SHRINKAGE * kernel.epsilon * rng.uniform() for n in scaled_names
        }
        scaled = {n: promote_to_float64(x) * factors.get(n, 1) for n, x in kernel.inputs.items()}
        inputs, cotangents = kernel.round_inputs(scaled), kernel.sample_cotangents(rng)


def _stack_trials(trials: list[list[np.ndarray]], epsilon: float, rtol: float) -> Samples:
    """Return the samples of one array, with zeros where the reference is not finite."""
    dtype = np.complex128 if any(map(np.iscomplexobj, trials[0])) else np.float64
    arrays = np.array([*zip(*trials, strict=True)], dtype)
    actual, exact, baseline = arrays
    if not np.isfinite(arrays).all():
        is_shared_overflow = np.isinf(baseline) & (actual == baseline)
        is_excluded = np.isnan(exact) | is_shared_overflow | (np.isinf(exact) & ~np.isnan(actual))
        np.copyto(baseline, exact, where=~np.isfinite(baseline))
        arrays[:, is_excluded] = 0
    return Samples(actual, exact, baseline, epsilon, max(rtol, RTOL))


def _make_failure(name: str, samples: Samples, noun: str) -> Failure:
    """Describe the worst element, at the caller's inputs unless a later trial is not finite."""
    for actual in samples.actual:
        if failures := find_non_finite({name: np.asarray(actual)}, noun):
            return failures[0]
    actual, exact = samples.actual[0], samples.exact[0]
    index = find_max_index(np.asarray(abs(actual - exact)))
    return Failure(name, index, GENERIC_PROBLEM, actual[index].real, reference=exact[index].real)


def _find_shape_errors(
    actual: NamedArrays, expected: NamedArrays, noun: str
) -> tuple[Failure, ...]:
    if actual.keys() != expected.keys():
        raise ValueError(
            f"f and reference must have the same {noun}; got {list(actual)} and {list(expected)}."
        )
    return tuple(
        Failure(name, None, describe_shape_error(array.shape, expected[name].shape))
        for name, array in actual.items()
        if array.shape != expected[name].shape
    )


def compare_with_reference(
    kernel: Operation, exact: Operation, baseline: Operation, rtol: float
) -> Report:
    """Compare `kernel` with the reference in float64, `exact`, and in its dtypes, `baseline`."""
    if failures := (
        _find_shape_errors(kernel.inputs, exact.inputs, "differentiable inputs")
        or _find_shape_errors(kernel.outputs, exact.outputs, "floating-point outputs")
        or find_backward_error(kernel)
        or _find_shape_errors(kernel.gradients, kernel.inputs, "gradients")
    ):
        return Report(failures)
    trial_iterator = _iterate_trials([kernel, exact, baseline])
    trials, coverage, notes, inaccurate = [next(trial_iterator)], [], [], {}
    for name in trials[0]:
        is_large = trials[0][name][0].size >= MIN_LARGE_ARRAY_SIZE
        for count in LARGE_ARRAY_TRIAL_COUNTS if is_large else TRIAL_COUNTS:
            trials += islice(trial_iterator, max(count - len(trials), 0))
            samples = _stack_trials([x[name] for x in trials[:count]], kernel.epsilon, rtol)
            is_resolved = not samples.fit[1] > samples.rounding_bias
            if is_resolved and (samples.is_accurate or count > TRIAL_COUNTS[0]):
                break
        if not samples.is_accurate:
            inaccurate[name] = samples
            failures += (
                _make_failure(name, samples, "gradient" if name in exact.inputs else "value"),
            )
        coverage.append(
            Coverage(name, samples.exact[0].size, False, 0, samples.is_informative, True)
        )
        if samples.is_informative:
            error, baseline_error = 100 * np.divide(samples.norms[1:], samples.norms[0])
            notes.append(
                f"{name}: error {error:.3g}% (the reference's own is {baseline_error:.3g}%), "
                f"and a scale error over {100 * samples.resolution:.2g}% would be detected."
            )
    non_finite = [name for name, x in trials[0].items() if not np.isfinite(np.stack(x[1:])).all()]
    notes += format_path_note("The reference is not finite at some elements of", non_finite)

    # A wrong value is reported first. An inconsistency explains a wrong gradient better.
    if all(failure.path in kernel.inputs and failure.is_finite for failure in failures):
        failures = find_inconsistencies(kernel, rtol) or failures or check_jvp(kernel, rtol)
    report = build_report(failures, [x for x in coverage if x.path in kernel.inputs], notes)
    report = replace(report, coverage=tuple(coverage))
    return run_diagnosis(report, partial(describe_kernel_errors, inaccurate, kernel, exact))
