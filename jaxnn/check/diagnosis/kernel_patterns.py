"""Recognizes the typical errors of a fused kernel in its differences from a reference."""

from dataclasses import replace

import numpy as np

from jaxnn.check.arrays import NamedArrays, map_arrays, promote_to_float64
from jaxnn.check.backends.operation import Operation
from jaxnn.check.diagnosis.error_patterns import GENERIC_PROBLEM, describe_factor
from jaxnn.check.numerics.samples import MAX_INPUT_SHRINKAGE, Samples, compute_rms
from jaxnn.check.report import Report

COTANGENT_FACTOR = 0.7  # not a power of two, so it changes the rounding errors
MIN_RANDOM_FRACTION = 0.5  # of an error's norm that must change with the rounding


def describe_kernel_errors(
    samples: dict[str, Samples], kernel: Operation, exact: Operation, report: Report
) -> Report:
    """Return `report` with the pattern of each difference from the reference."""
    failures = tuple(
        replace(x, problem=_describe_pattern(x.path, samples[x.path], kernel, exact))
        if x.reference is not None
        else x
        for x in report.failures
    )
    return replace(report, failures=failures)


def _describe_pattern(name: str, samples: Samples, kernel: Operation, exact: Operation) -> str:
    def run_passes(inputs: NamedArrays, cotangents: NamedArrays) -> np.ndarray:
        """Return the array from the kernel and from the exact reference."""
        results = (x.run_passes(kernel.round_inputs(inputs), cotangents) for x in (kernel, exact))
        return np.nan_to_num([promote_to_float64(result[name]) for result in results])

    if not samples.actual.any():
        return "zero where the reference is not"
    if not samples.is_informative:
        return "not zero where the reference is zero to within its rounding error"
    factor, digit_count = 1 + samples.fit[0], 3 if samples.epsilon > 2e-3 else 4
    if replace(samples, actual=samples.actual / factor).is_accurate:
        return describe_factor(float(f"{factor:.{digit_count}g}"), None)
    shape = samples.exact.shape[1:]
    for axis, length in sorted(samples.iterate_last_blocks(), key=lambda x: x[1] / shape[x[0]]):
        if samples.select(axis, slice(-length)).is_accurate:
            block = f"last block, {length} of {shape[axis]} indices" if length > 1 else "last row"
            return f"wrong only in the {block} along axis {axis}"

    # A rounding error changes with the rounding, which the error of a formula does not. A gradient
    # is linear in the cotangents, and an output is almost unchanged by a small scaling.
    inputs, cotangents = map_arrays(promote_to_float64, kernel.inputs), kernel.cotangents
    if name in inputs:
        last = map_arrays(
            lambda x: x * (np.arange(x.size) == x.size - 1).reshape(x.shape), cotangents
        )
        actual, expected = run_passes(inputs, last)
        if expected.any() and not actual.any():
            return "its sum omits the last row or block of the upstream gradient"
        scaled = map_arrays(lambda x: COTANGENT_FACTOR * x, cotangents)
        actual, expected = run_passes(inputs, scaled) / COTANGENT_FACTOR
    elif name in kernel.outputs:
        scaled = map_arrays(lambda x: x * (1 - MAX_INPUT_SHRINKAGE * kernel.epsilon), inputs)
        actual, expected = run_passes(scaled, cotangents)
    else:
        return GENERIC_PROBLEM
    error = samples.actual[0] - samples.exact[0]
    if compute_rms(actual - expected - error) > MIN_RANDOM_FRACTION * compute_rms(error):
        return "excess rounding error, as from accumulation in low precision"
    return GENERIC_PROBLEM
