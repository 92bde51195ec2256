"""Decides whether rounding explains the difference between a kernel's results and the exact ones.

The exact result is the reference in float64, on the same rounded inputs. The baseline is the
reference in the arguments' own dtypes, and its error sets the tolerance.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

MAX_ERROR_RATIO = 3  # of the kernel's error to the baseline's; correct kernels measure up to 1.4
MAX_ROUNDING_BIAS = 0.65  # in units of epsilon; one rounded constant alone contributes up to 0.5
MAX_INPUT_SHRINKAGE = 16  # between trials, in units of epsilon
BIAS_SIGNIFICANCE = 6  # in standard errors
BLOCK_SIZES = 1, 2, 4, 8, 16, 32, 64, 128, 256


def compute_rms(array: np.ndarray) -> float:
    """Return the root mean square of `array`, or 0 if it is empty."""
    return float(np.linalg.norm(array.ravel())) / max(array.size, 1) ** 0.5


def fit_bias(values: np.ndarray, exact: np.ndarray) -> tuple[float, float]:
    """Fit `values = (1 + bias) * exact` by least squares. The first axis indexes the trials.

    Returns:
        The bias, and the margin within which it could be the result of random errors.
    """
    energy = np.vdot(exact, exact).real
    bias = np.vdot(exact, values).real / energy - 1
    scores = (exact.conj() * (values - (1 + bias) * exact)).real.reshape(len(exact), -1)
    # Rounding errors may be independent, or shared within a trial, as that of a row's norm is.
    standard_error = max(np.linalg.norm(scores), np.linalg.norm(scores.sum(axis=1))) / energy
    return bias, BIAS_SIGNIFICANCE * standard_error


@dataclass(frozen=True)
class Samples:
    """One output or gradient from each implementation, stacked over the trials.

    Attributes:
        epsilon: The machine epsilon of the least precise argument or output.
        rtol: The relative error that is accepted regardless of the baseline's error.
    """

    actual: np.ndarray
    exact: np.ndarray
    baseline: np.ndarray
    epsilon: float
    rtol: float

    def select(self, axis: int, span: slice) -> Samples:
        """Return the samples in `span` along `axis` of the original array."""
        index = (*[slice(None)] * (axis + 1), span)
        return replace(
            self, actual=self.actual[index], exact=self.exact[index], baseline=self.baseline[index]
        )

    def iterate_last_blocks(self) -> Iterator[tuple[int, int]]:
        """Yield each axis with the length of its last block, for each block size that splits it."""
        for axis, size in enumerate(self.exact.shape[1:]):
            lengths = {(size - 1) % block + 1 for block in BLOCK_SIZES if block < size}
            yield from ((axis, length) for length in sorted(lengths))

    @cached_property
    def norms(self) -> tuple[float, ...]:
        """The norms of the exact values, of the kernel's error and of the baseline's error."""
        errors = (compute_rms(values - self.exact) for values in (self.actual, self.baseline))
        return compute_rms(self.exact), *errors

    @property
    def is_informative(self) -> bool:
        """Whether the exact values stand out from the error of the kernel or of the baseline."""
        return self.norms[0] > MAX_ERROR_RATIO * min(self.norms[1:])

    @property
    def rounding_bias(self) -> float:
        return max(MAX_ROUNDING_BIAS * self.epsilon, self.rtol)

    @cached_property
    def fit(self) -> tuple[float, float]:
        """The kernel's bias and its margin, or zeros if there is nothing to fit."""
        return fit_bias(self.actual, self.exact) if self.is_informative else (0.0, 0.0)

    @property
    def resolution(self) -> float:
        """The largest bias that rounding explains. Its independent sources add in quadrature."""
        bias, margin = self.fit
        baseline_bias, baseline_margin = fit_bias(self.baseline, self.exact)
        is_shared = np.sign(bias) * baseline_bias > baseline_margin
        return float(
            np.linalg.norm([self.rounding_bias, margin, baseline_bias if is_shared else 0])
        )

    @cached_property
    def is_accurate(self) -> bool:
        """Whether rounding explains the error: in norm, elementwise, and in scale."""
        min_rtol = max(self.epsilon, self.rtol)
        maxima = [np.abs(values - self.exact).max() for values in (self.actual, self.baseline)]
        for margin, (norm, error, baseline_error) in (
            (1, self.norms),
            (2, (np.abs(self.exact).max(), *maxima)),
        ):
            if not error <= margin * max(MAX_ERROR_RATIO * baseline_error, min_rtol * norm):
                return False
        blocks = (self.select(axis, slice(-n, None)) for axis, n in self.iterate_last_blocks())
        return all(
            abs(region.fit[0]) <= region.rounding_bias or abs(region.fit[0]) <= region.resolution
            for region in (self, *blocks)
        )
