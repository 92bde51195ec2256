"""The check, without a reference, of a function that computes in half precision.

Its rounding error swamps the finite difference of any single element. The claimed gradient is
instead integrated along a long path through a whole array, and compared with the change in value.
"""

import numpy as np

from jaxnn.check.numerics.finite_differences import sample_perturbation
from jaxnn.check.numerics.flatten import FlatGradientProblem
from jaxnn.check.report import Coverage, Failure, Report

MIN_HALF_EPSILON = 1e-4  # between float32's 1.2e-7 and float16's 9.8e-4
PATH_OFFSETS = np.linspace(-1, 1, 17)
NOISE_MARGIN = 8
MAX_RESOLUTION = 0.5  # an array whose smallest detectable error is larger counts as not checked
REFERENCE_HINT = "Pass reference=, a plain implementation of f, to detect errors below 1%"


def _integrate_gradient(
    problem: FlatGradientProblem, span: slice, step: np.ndarray, epsilon: float
) -> tuple[float, float, float]:
    """Return the claimed and the measured derivative along `step`, and a bound on their error."""
    values = np.array([problem.compute_value(span, x * step) for x in PATH_OFFSETS])
    terms = np.array([problem.compute_gradient(span, x * step)[span] * step for x in PATH_OFFSETS])
    derivatives = terms.sum(axis=1)
    trapezoids = (derivatives[1:] + derivatives[:-1]) / 2 * np.diff(PATH_OFFSETS)
    integral = np.cumulative_sum(trapezoids, include_initial=True)

    # The derivatives are the slopes of least-squares lines, and the residuals measure the noise.
    claimed, measured = np.array([integral, values]) @ PATH_OFFSETS / (PATH_OFFSETS @ PATH_OFFSETS)
    noise = np.std(values - integral - (measured - claimed) * PATH_OFFSETS)
    rounding_error = epsilon * (problem.value + np.abs(terms).sum(axis=1).max())
    is_constant = len(set(values)) <= 2  # the whole step was lost in rounding
    return claimed, measured, np.inf if is_constant else NOISE_MARGIN * (noise + rounding_error)


def check_path_integrals(problem: FlatGradientProblem, epsilon: float, rtol: float) -> Report:
    """Check each array along its claimed gradient and along a random direction."""
    if not (report := problem.check_results(NOISE_MARGIN * epsilon)).ok:
        return report
    rng, gradient = np.random.default_rng(0), problem.flatten_gradients(problem.gradients)
    random_step = 2 * epsilon**0.5 * sample_perturbation(problem.point, rng)
    uphill_step = np.where(gradient == 0, random_step, np.copysign(random_step, gradient))
    failures, resolutions = dict[str, Failure](), dict.fromkeys(problem.spans, np.inf)
    for path, span in problem.spans.items():
        for step in (uphill_step[span], random_step[span]):
            claimed, measured, bound = _integrate_gradient(problem, span, step, epsilon)
            bound += rtol * abs(measured)
            resolutions[path] = np.fmin(resolutions[path], bound / abs(claimed))
            if abs(claimed - measured) > bound and path not in failures:
                text = "wrong directional derivative"
                failures[path] = Failure(path, None, text, claimed, measured)
    summary = ", ".join(
        f"{path} {f'to {resolution:.0%}' if resolution < MAX_RESOLUTION else 'not resolved'}"
        for path, resolution in resolutions.items()
    )
    note = (
        "f computes in half precision, so finite differences resolve only the overall scale of "
        f"each gradient: {summary}. A forward rule is not checked. {REFERENCE_HINT}."
    )
    is_conclusive = failures or max(resolutions.values()) < MAX_RESOLUTION
    return Report(
        tuple(failures.values()),
        tuple(Coverage(path, problem.arrays[path].size, False, 0, True) for path in problem.spans),
        (*problem.notes, note),
        None if is_conclusive else "rounding in half precision hides the gradient",
    )
