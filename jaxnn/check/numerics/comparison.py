"""Compares a claimed gradient with autodiff and with finite differences, array by array."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxnn.check.diagnosis import error_patterns
from jaxnn.check.numerics.finite_differences import (
    RELATIVE_STEP,
    RTOL,
    FiniteDifferenceEstimator,
    sample_perturbation,
)
from jaxnn.check.numerics.flatten import FlatGradientProblem, GradientFunction
from jaxnn.check.report import Coverage, Failure, Report, add_notes, build_report

DEFAULT_ATOL = 1e-14  # the cancellation error of a gradient whose terms have magnitude 1
_AUTODIFF_HINT = ": look for a custom derivative or stop_gradient in the forward pass"


class ComparisonOptions(NamedTuple):
    """The settings of a comparison.

    Attributes:
        sample_count: The maximum number of elements per array that get a finite difference.
        row_count: The batch size, used to recognize a sum in place of a mean.
        atol: The absolute tolerance.
        rtol: An additional tolerance, relative to the largest element of each array's gradient.
        autodiff_fn: A second gradient, with which every element is compared.
        baseline_fn: A term of the gradient, such as a penalty's, that is no evidence for the rest.
    """

    sample_count: int
    row_count: int | None = None
    atol: float = DEFAULT_ATOL
    rtol: float = 0.0
    autodiff_fn: GradientFunction | None = None
    baseline_fn: GradientFunction | None = None


def compare_gradient(problem: FlatGradientProblem, options: ComparisonOptions) -> Report:
    """Check the gradient at the problem's point, and at a nearby one if that is not conclusive."""
    if not (report := problem.check_results()).ok:
        return add_notes(report, *problem.notes)
    first = _PointComparison(problem, options)
    failures, coverage, notes = first.failures, first.coverage, [*problem.notes, *first.notes]
    # A kink admits a range of derivatives, and a zero derivative hides any constant factor.
    is_informative = all(array.informative for array in coverage)
    needs_second_point = first.has_kink or first.autodiff_failures or not is_informative
    if not failures and needs_second_point and (nearby := _build_nearby_problem(problem)):
        second = _PointComparison(nearby, options)
        failures = second.failures or second.autodiff_failures
        coverage = [
            replace(array, informative=array.informative or other.informative)
            for array, other in zip(coverage, second.coverage, strict=True)
        ]
        action = "The values above are from a point" if failures else "Checked again"
        notes.append(f"{action} 1% away, because kinks or zero gradients can hide an error.")
    return build_report(list(failures.values()), coverage, notes)


def _build_nearby_problem(problem: FlatGradientProblem) -> FlatGradientProblem | None:
    """Return `problem` at a point 1% away, or None if that is outside the function's domain."""
    step = 0.01 * sample_perturbation(problem.point, np.random.default_rng(1))
    arrays = problem.perturb_arrays(..., step)
    nearby = FlatGradientProblem(problem.value_fn, problem.gradient_fn, arrays)
    with suppress(ArithmeticError, ValueError):
        return nearby if nearby.check_results().ok else None
    return None


class _PointComparison(FiniteDifferenceEstimator):
    """The comparison at one point.

    Attributes:
        autodiff: The gradient from autodiff, or NaNs.
        signal: The magnitude of each claimed element without the baseline.
        autodiff_failures: By path, where autodiff is wrong and the claimed gradient is right.
    """

    def __init__(self, problem: FlatGradientProblem, options: ComparisonOptions) -> None:
        super().__init__(problem)
        self.options, self.has_kink = options, False
        self.autodiff = self._evaluate_gradient(options.autodiff_fn, np.nan)
        self.signal = np.abs(self.claimed - self._evaluate_gradient(options.baseline_fn, 0.0))
        self.atol = options.atol + 1e-12 * max(abs(problem.value), np.abs(self.claimed).max())
        self.failures, self.autodiff_failures = dict[str, Failure](), dict[str, Failure]()
        is_partial = options.autodiff_fn and not np.isfinite(self.autodiff).all()
        note = "Where jax.grad is not finite, only finite differences were used."
        self.notes = [note] if is_partial else []
        self.coverage = [self._check_array(path, span) for path, span in problem.spans.items()]

    def _evaluate_gradient(self, function: GradientFunction | None, default: float) -> np.ndarray:
        if function is None:
            return np.full(len(self.claimed), default)
        return self.problem.flatten_gradients(function(self.problem.perturb_arrays()))

    def _sample_indices(self, indices: np.ndarray, has_autodiff: bool) -> list[int]:
        """Return all `indices`, or a sample that includes the likeliest errors."""
        if len(indices) <= self.options.sample_count:
            return indices.tolist()
        sample = self.rng.choice(indices, self.options.sample_count, False).tolist()
        sample[0] = int(indices[self.signal[indices].argmax()])
        sample[-1] = sample[-1] if has_autodiff else self.find_worst_index(indices)
        return list(dict.fromkeys(sample))

    def _check_array(self, path: str, span: slice) -> Coverage:
        size, has_autodiff = span.stop - span.start, bool(np.isfinite(self.autodiff[span]).all())
        has_signal = bool(self.signal[span].max() > 100 * self.atol)
        pending = np.arange(span.start, span.stop)
        pending = pending if self.options.autodiff_fn else self.find_unconfirmed(pending)
        if not pending.size:
            return Coverage(path, size, False, size, has_signal)

        # An error bound is NaN until the element is confirmed.
        estimates, error_bounds, expected = np.full((3, len(self.claimed)), np.nan)
        estimates[span], error_bounds[span] = self.claimed[span], 0
        estimates[pending] = error_bounds[pending] = np.nan
        indices = self._sample_indices(pending, has_autodiff)
        estimates[indices], error_bounds[indices] = np.transpose(
            [self.estimate_derivative(index) for index in indices]
        )
        expected[span] = (self.autodiff if has_autodiff else estimates)[span]
        errors = np.abs(self.claimed - expected)
        user_atol = self.options.rtol * np.abs(self.claimed[span]).max()
        rounding_atol = self._estimate_float32_atol(span, errors[span], has_autodiff)
        tolerances = RTOL * np.abs(self.claimed) + self.atol + user_atol + rounding_atol

        # Disagreements with autodiff are verified first, and then those with finite differences.
        disputed = np.flatnonzero(errors > tolerances).tolist() if has_autodiff else []
        disputed = sorted(disputed, key=lambda index: -errors[index])[:4]
        deviations = np.nan_to_num(np.abs(self.claimed - estimates), nan=np.inf)
        error_bounds[np.isnan(error_bounds) & (deviations < user_atol)] = 0
        deviations[disputed] = errors[disputed]
        doubtful = [x for x in indices if np.isnan(error_bounds[x]) and x not in disputed]
        for index in disputed + sorted(doubtful, key=lambda index: -deviations[index]):
            error_bounds[index] = self._verify_element(
                path, index, deviations[index], tolerances[index], expected
            )
            if path in self.failures:
                break
        is_resolved = bool((self.signal > 100 * (error_bounds + self.atol)).any())
        is_informative = has_signal if has_autodiff else is_resolved
        return Coverage(
            path,
            size,
            has_autodiff,
            size - len(pending) + len({*indices, *disputed}),
            is_informative,
        )

    def _estimate_float32_atol(self, span: slice, errors: np.ndarray, has_autodiff: bool) -> float:
        """Return a tolerance for float32 rounding, if most elements in `span` show such errors."""
        max_atol = 2e-6 * np.abs(self.claimed[span]).max()
        if not has_autodiff and self.has_float32_noise:
            return max_atol
        explained = 0 if has_autodiff else self.noise / (RELATIVE_STEP * self.scale[span])
        excess = (errors - explained)[errors > 0]
        return float(np.clip(100 * np.median(excess), 0, max_atol)) if len(excess) else 0.0

    def _verify_element(
        self, path: str, index: int, suspected_error: float, atol: float, expected: np.ndarray
    ) -> float:
        """Record a failure if the suspect element `index` is wrong, and return its error bound."""
        claimed, autodiff = float(self.claimed[index]), float(self.autodiff[index])
        measurement = self.measure_error(index, suspected_error, atol)
        error, rounding_error, truncation_error, sides = measurement
        autodiff_error = abs(claimed - autodiff)  # NaN without autodiff, so comparisons are False

        def make_failure(problem: str, derivative: float = claimed - error) -> Failure:
            array = self.problem.arrays[path]
            offset = (index - self.problem.spans[path].start) // (1 + np.iscomplexobj(array))
            array_index = tuple(map(int, np.unravel_index(offset, array.shape)))
            autodiff_value = None if np.isnan(autodiff) else autodiff
            return Failure(path, array_index, problem, claimed, float(derivative), autodiff_value)

        is_wrong = abs(error) > measurement.error_bound + atol
        is_kink = truncation_error > max(rounding_error, atol)
        if is_wrong and not autodiff_error > atol and self.is_near_discontinuity(index, error):
            self.has_kink = True
        elif not is_wrong and is_kink and not autodiff_error > 10 * truncation_error:
            self.has_kink = True
            if not autodiff_error <= atol and self.is_outside_subdifferential(index, sides):
                problem = error_patterns.describe_point_error(claimed, sides)
                self.failures[path] = make_failure(problem, sum(sides) / 2)
        elif is_wrong and autodiff_error <= atol:
            problem = f"wrong, and jax.grad has the same error{_AUTODIFF_HINT}"
            self.failures[path] = make_failure(problem)
        # Autodiff decides when the disagreement is too small for finite differences to resolve.
        elif is_wrong or atol < autodiff_error < 2 * (measurement.error_bound + abs(error)):
            self.failures[path] = make_failure(self._describe_error(path, index, expected))
        elif autodiff_error > atol:
            problem = f"jax.grad is the one that is wrong{_AUTODIFF_HINT}"
            self.autodiff_failures.setdefault(path, make_failure(problem))
        return 0.0 if path in self.failures else measurement.error_bound

    def _describe_error(self, path: str, index: int, expected: np.ndarray) -> str:
        array, span = self.problem.arrays[path], self.problem.spans[path]
        if np.iscomplexobj(array):
            problem = error_patterns.describe_complex_error(self.claimed[span], expected[span])
            component = "imaginary" if (index - span.start) % 2 else "real"
            return f"{problem} (the {component} part is shown)"
        claimed, expected, point = (
            x[span].reshape(array.shape) for x in (self.claimed, expected, self.problem.point)
        )
        return error_patterns.describe_error(claimed, expected, point, self.options.row_count)
