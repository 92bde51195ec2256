"""Central finite differences with estimates of rounding and truncation error."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxnn.check.numerics.flatten import FlatGradientProblem, Index, Step

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)
RTOL = 1e-5  # the relative error that a gradient element may have in addition to rounding error
RELATIVE_STEP = 1e-5  # close to optimal for central differences in float64
SIMPSON_WEIGHTS = np.array([1, 4, 2, 4, 1]) / 12
MAX_GROUP_RATIO = 100  # gradient elements within this factor of each other are checked together
DIRECTION_COUNT = 2  # along one direction, 0.1% errors in 12 elements cancel once in about 700
MIN_MASK_MAGNITUDE = 1e8  # larger elements are additive masks, and do not set an array's scale
MIN_FLOAT32_NOISE, MAX_FLOAT32_NOISE = 1e-9, 1e-5  # relative to the function's value


class Measurement(NamedTuple):
    """The error of one element of the claimed gradient, with bounds on that estimate.

    Attributes:
        error: The claimed derivative minus the true derivative.
        rounding_error: The bound due to rounding in the function's value.
        truncation_error: The second difference of the claimed derivative, which is large at a kink.
        side_derivatives: The claimed derivative one step to the left and one step to the right.
    """

    error: float
    rounding_error: float
    truncation_error: float
    side_derivatives: tuple[float, float]

    @property
    def error_bound(self) -> float:
        return self.rounding_error + self.truncation_error


def sample_perturbation(point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random direction whose elements have about the magnitudes of those of `point`."""
    magnitudes = np.where(point == 0, 1, np.abs(point)) * rng.uniform(0.5, 1, np.shape(point))
    return magnitudes * rng.choice([-1, 1], np.shape(point))


def _compute_residual_std(offsets: np.ndarray, values: np.ndarray) -> float:
    """Return the standard deviation of `values` about a cubic polynomial in `offsets`."""
    powers = np.vander(offsets - offsets.mean(), 4)
    return float(np.std(values - powers @ np.linalg.lstsq(powers, values)[0]))


class FiniteDifferenceEstimator:
    """Estimates the partial derivatives of a problem's function at its point.

    Attributes:
        claimed: The gradient under test.
        scale: The magnitude of each element, but at least the mean magnitude of its array.
    """

    def __init__(self, problem: FlatGradientProblem) -> None:
        self.problem, self.rng = problem, np.random.default_rng(0)
        self.claimed = problem.flatten_gradients(problem.gradients)
        self.scale = np.abs(problem.point)
        for span in problem.spans.values():
            unmasked = self.scale[span][self.scale[span] < MIN_MASK_MAGNITUDE]
            mean = (unmasked if unmasked.size else self.scale[span]).mean()
            self.scale[span] = np.maximum(self.scale[span], mean or 1)

    def _compute_difference(self, index: Index, step: Step) -> float:
        ahead, behind = (self.problem.compute_value(index, x) for x in (step, -step))
        return (ahead - behind) / 2

    def _compute_group_error(self, indices: np.ndarray, step: np.ndarray) -> float:
        """Return the error of the claimed change in value when the elements `indices` move."""
        return abs(self._compute_difference(indices, step) - self.claimed[indices] @ step)

    @cached_property
    def noise(self) -> float:
        """A bound on the rounding error of the function's value.

        It is measured, because a function that accepts float64 may still compute in float32.
        """
        point, value = self.problem.point, self.problem.value
        direction = sample_perturbation(point, self.rng)
        offsets = np.sort(self.rng.uniform(1, 4, 16))
        noise, min_noise = 0.0, FLOAT64_EPSILON * abs(value)
        # Zeros are not perturbed at first: they have no scale, so a step could cross a kink.
        for step_size, zero_weight in ((1e-6, 0), (1e-6, 1), (1e-4, 1), (1e-2, 1)):
            step = np.where(point == 0, zero_weight * np.abs(direction), direction) * step_size
            values = np.array([self.problem.compute_value(..., x * step) for x in offsets])
            if not np.isfinite(values).all():
                break
            if (values == values.astype(np.float32)).all():
                min_noise = 2.0**-25 * abs(value)
            # If one half of the points has far smaller residuals, the other has a discontinuity.
            halves = zip(np.split(offsets, 2), np.split(values - value, 2), strict=True)
            limits = [100 * _compute_residual_std(x, y) for x, y in halves if np.diff(y).all()]
            estimate = min([_compute_residual_std(offsets, values - value), *limits])
            if estimate > max(0.01 * abs(value), float(np.linalg.norm(self.claimed * step))):
                break  # too large for rounding error, so the function is discontinuous
            noise = estimate
            if len(set(values)) > 8:  # otherwise the steps were below the function's resolution
                break
        return 8 * max(noise, min_noise, 1e-300)

    @property
    def has_float32_noise(self) -> bool:
        """Whether the function's rounding error is at least that of float32."""
        return self.noise > MIN_FLOAT32_NOISE * abs(self.problem.value)

    def find_unconfirmed(self, indices: np.ndarray) -> np.ndarray:
        """Return those of `indices` that a few directional derivatives do not confirm.

        Elements with similar gradients are perturbed together, with steps that give each one about
        the same effect on the value. A relative error of `RTOL` in any one of them is then visible.
        """
        effects = np.abs(self.claimed[indices]) * self.scale[indices]
        group_ids = np.ceil(np.log(effects / effects.max()) / np.log(MAX_GROUP_RATIO))
        offsets = self.rng.uniform(-0.5, 0.5, (DIRECTION_COUNT, len(indices)))
        steps = RELATIVE_STEP * self.scale[indices] * (offsets + np.copysign(0.5, offsets))
        is_confirmed = np.zeros(len(indices), bool)
        for group_id in np.unique(group_ids) if effects.any() else []:
            members = np.flatnonzero(group_ids == group_id)
            min_effect, value = effects[members].min(), self.problem.value
            atol = RTOL * RELATIVE_STEP * min_effect / 2 or 4 * FLOAT64_EPSILON * abs(value)
            is_confirmed[members] = all(
                self._compute_group_error(indices[members], step) <= atol
                for step in steps[:, members] * (min_effect / effects[members] if min_effect else 1)
            )
        return indices[~is_confirmed]

    def find_worst_index(self, indices: np.ndarray) -> int:
        """Return the one of `indices` most likely to be wrong, by bisecting a random direction."""
        step = 1e-6 * self.scale * self.rng.choice([-1, 1], len(self.scale))
        while len(indices) > 1:
            halves = np.array_split(indices, 2)
            indices = max(halves, key=lambda half: self._compute_group_error(half, step[half]))
        return int(indices[0])

    def estimate_derivative(self, index: int) -> tuple[float, float]:
        """Return a cheap estimate at `index`, and its error bound, or NaN if unreliable."""
        claimed, short_step = self.claimed[index], RELATIVE_STEP * self.scale[index]
        short_estimate = self._compute_difference(index, short_step) / short_step
        if abs(short_estimate - claimed) < RTOL * abs(claimed):
            return short_estimate, 0.0
        long_step = (1e-2 if self.has_float32_noise else 1e-3) * max(self.scale[index], 1)
        long_estimate = self._compute_difference(index, long_step) / long_step
        if abs(long_estimate - claimed) <= RTOL * abs(claimed) + self.noise / long_step:
            return long_estimate, self.noise / long_step
        are_consistent = abs(long_estimate - short_estimate) < self.noise / short_step
        return long_estimate if are_consistent else short_estimate, np.nan

    def measure_error(self, index: int, suspected_error: float, atol: float) -> Measurement:
        """Measure the error at `index`, which appears to be about `suspected_error`.

        A central difference is the mean of the true derivative over its step, even across kinks,
        so it is compared with the mean of the claimed derivative over that step. The step starts
        as short as rounding allows and grows while the error bound decreases.
        """
        scale = self.scale[index]
        step = max(np.fmin(2 * self.noise / suspected_error, RELATIVE_STEP * scale), 1e-12 * scale)
        best = Measurement(0.0, np.inf, 0.0, (np.nan, np.nan))
        while step < max(scale, 1):
            candidate = self._measure_with_step(index, step)
            agrees = abs(candidate.error - best.error) < best.error_bound + candidate.error_bound
            if not (agrees and candidate.error_bound < best.error_bound):
                break
            best, step = candidate, 4 * step
            if best.error_bound < max(atol / 100, 1e-7 * abs(best.error)):
                break
            if best.truncation_error > best.rounding_error:
                break
        if abs(best.error) > best.error_bound + atol:  # two kinks may lie between the samples
            repeated = self._measure_with_step(index, 1.37 * self.noise / best.rounding_error)
            return min(best, repeated, key=lambda result: abs(result.error) - result.error_bound)
        return best

    def _measure_with_step(self, index: int, step: float) -> Measurement:
        nearby = [self.problem.compute_gradient(index, x * step)[index] for x in (-1, -0.5, 0.5, 1)]
        claimed = np.insert(nearby, 2, self.claimed[index])
        error = SIMPSON_WEIGHTS @ claimed - self._compute_difference(index, step) / step
        truncation_error = np.abs(np.diff(claimed, 2)).max()
        return Measurement(error, self.noise / step, truncation_error, (claimed[0], claimed[-1]))

    def is_near_discontinuity(self, index: int, error: float) -> bool:
        """Return whether a one-sided difference confirms the claim, so a jump caused `error`."""
        claimed, step = self.claimed[index], RELATIVE_STEP / 10 * self.scale[index]
        problem, magnitude = self.problem, abs(self.problem.value)
        atol = RTOL * abs(claimed) + 8 * FLOAT64_EPSILON * magnitude / step
        is_float32 = self.has_float32_noise and self.noise < MAX_FLOAT32_NOISE * magnitude
        if abs(error) < 10 * atol or (is_float32 and abs(claimed) < 100 * atol):
            return False  # at this step size, rounding is indistinguishable from a discontinuity
        for signed_step in (step, -step):
            near, far = (problem.compute_value(index, x * signed_step) for x in (0.5, 1.5))
            side_claimed = problem.compute_gradient(index, signed_step)[index]
            is_confirmed = abs((far - near) / signed_step - side_claimed) <= atol
            if is_confirmed and abs(side_claimed - claimed) < abs(error) / 10:
                return True
        return False

    def is_outside_subdifferential(self, index: int, sides: tuple[float, float]) -> bool:
        """Return whether `index` is on an isolated kink and its claim is not between `sides`.

        Where several kinks intersect, the chain rule itself can give a value outside that range.
        An intersection is recognized by nearby derivatives that equal neither of `sides`.
        """
        distance = max(min(sides) - self.claimed[index], self.claimed[index] - max(sides))
        return distance > 0.01 * np.abs(sides).max() and all(
            np.abs(gradient[index] - sides).min() < 1e-3 * distance
            for gradient in self._nearby_gradients
        )

    @cached_property
    def _nearby_gradients(self) -> list[np.ndarray]:
        point, rng = self.problem.point, self.rng
        steps = [sample_perturbation(point, rng) * 10 ** rng.uniform(-7, -6) for _ in range(24)]
        return [self.problem.compute_gradient(..., step) for step in steps]
