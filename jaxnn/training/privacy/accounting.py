"""Privacy accounting for DP-SGD, by Rényi differential privacy (RDP).

One training step is a Poisson-subsampled Gaussian mechanism. Its RDP follows Mironov, Talwar and
Zhang (2019), adds up over steps, and is converted to (epsilon, delta) as in Balle et al. (2020).
Two data sets are neighbours if they differ by the addition or removal of one row.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxnn.core.types import validate_integer
from jaxnn.runtime.padding import ceil_divide

# Every Rényi order gives a valid epsilon, and the accountant reports the smallest. Low orders are
# best for a large epsilon, and high orders for a small one.
MAX_RENYI_ORDER = 1024
RENYI_ORDERS = np.r_[np.arange(11, 110) / 10, 11:64, np.geomspace(64, MAX_RENYI_ORDER, 25).round()]
NOISE_MULTIPLIER_BOUNDS = (1e-3, 1e6)
NOISE_MULTIPLIER_RTOL = 1e-4


class PrivacyPhase(NamedTuple):
    """Consecutive training steps with the same privacy settings.

    Attributes:
        noise_multiplier: The standard deviation of the noise, divided by the clipping norm.
        sampling_rate: The probability that a given row is in a given batch.
        step_count: The number of steps.
    """

    noise_multiplier: float
    sampling_rate: float
    step_count: int


@dataclass(frozen=True)
class PrivacyAccountant:
    """The immutable record of the private training steps that produced a set of parameters.

    Attributes:
        phases: `(noise_multiplier, sampling_rate, step_count)` for each sequence of steps with the
            same settings, in order.

    >>> from jaxnn.training.privacy.accounting import PrivacyAccountant
    >>> accountant = PrivacyAccountant().add_steps(1.1, sampling_rate=0.01, step_count=1000)
    >>> round(accountant.get_epsilon(delta=1e-5), 2)
    1.71
    """

    phases: tuple[PrivacyPhase, ...] = ()

    @property
    def step_count(self) -> int:
        """The total number of steps in all phases."""
        return sum(phase.step_count for phase in self.phases)

    def add_steps(
        self, noise_multiplier: float, sampling_rate: float, step_count: int
    ) -> PrivacyAccountant:
        """Return an accountant that also covers `step_count` more steps with these settings."""
        if not (0 <= noise_multiplier < math.inf and 0 < sampling_rate <= 1 and step_count >= 0):
            raise ValueError(
                "noise_multiplier must be finite and non-negative, sampling_rate in (0, 1] and "
                f"step_count non-negative; got noise_multiplier={noise_multiplier!r}, "
                f"sampling_rate={sampling_rate!r} and step_count={step_count!r}."
            )
        phase = PrivacyPhase(float(noise_multiplier), float(sampling_rate), step_count)
        return PrivacyAccountant((*self.phases, phase)) if step_count else self

    def get_epsilon(self, delta: float) -> float:
        """Return an epsilon for which the steps are (epsilon, delta)-differentially private.

        Args:
            delta: A probability between 0 and 1. Choose it well below 1 / (number of rows).

        Returns:
            An upper bound on epsilon: 0 without steps, and infinity after a step without noise.
        """
        if not 0 < delta < 1:
            raise ValueError(f"delta must be greater than 0 and less than 1; got {delta!r}.")
        if not self.phases:
            return 0.0
        total_rdp = sum(
            phase.step_count * _compute_step_rdp(phase.noise_multiplier, phase.sampling_rate)
            for phase in self.phases
        )
        delta_term = np.log(delta * RENYI_ORDERS) / (RENYI_ORDERS - 1)
        epsilons = total_rdp + np.log1p(-1 / RENYI_ORDERS) - delta_term
        return float(np.maximum(epsilons.min(), 0))


def _compute_step_rdp(sigma: float, q: float) -> np.ndarray:
    """Return one step's RDP at each of `RENYI_ORDERS`, for noise `sigma` and sampling rate `q`.

    At order alpha it is `log E[(1 - q + q r(z))^alpha] / (alpha - 1)`, where z is drawn from
    N(0, sigma²) and r is the density ratio of N(1, sigma²) to that distribution. The expectation is
    split at the z where `1 - q` equals `q r(z)`, so that a binomial series converges on each side.
    """
    from scipy import special  # its import takes 0.3 s, and `train` does not need it

    if sigma**2 == 0:
        return np.full_like(RENYI_ORDERS, np.inf)
    if q == 1:
        return RENYI_ORDERS / (2 * sigma**2)
    alpha, k = RENYI_ORDERS[:, None], np.arange(MAX_RENYI_ORDER + 2)
    split_point = 0.5 - sigma**2 * special.logit(q)

    def compute_log_partial_moment(power: np.ndarray, side: int) -> np.ndarray:
        """Return log E[(1 - q)^(alpha - power) (q r)^power] below (-1) or above (1) the split."""
        log_weight = power * math.log(q) + (alpha - power) * math.log1p(-q)
        log_moment = power * (power - 1) / (2 * sigma**2)
        return log_weight + log_moment + special.log_ndtr(side * (power - split_point) / sigma)

    log_moments = np.logaddexp(
        compute_log_partial_moment(k, side=-1), compute_log_partial_moment(alpha - k, side=1)
    )
    log_denominators = special.gammaln(k + 1) + special.gammaln(alpha - k + 1)
    log_binomials = special.gammaln(alpha + 1) - log_denominators
    # Beyond k = alpha the terms alternate in sign and decrease in magnitude. Counting the last term
    # as positive therefore makes the truncated series an upper bound.
    signs = (-1.0) ** np.maximum(k - np.ceil(alpha), 0)
    signs[:, -1] = 1
    return special.logsumexp(log_binomials + log_moments, axis=1, b=signs) / (RENYI_ORDERS - 1)


def find_noise_multiplier(
    epsilon: float,
    *,
    delta: float,
    row_count: int,
    batch_size: int,
    epochs: int | None = None,
    steps: int | None = None,
) -> float:
    """Find the smallest `noise_multiplier` with which `train` stays within a privacy budget.

    Args:
        epsilon: The target. `run.privacy.get_epsilon(delta)` will not exceed it.
        delta: A probability between 0 and 1. Choose it well below `1 / row_count`.
        row_count: The number of training rows.
        batch_size: The expected batch size, as passed to `train`.
        epochs: The number of epochs, as passed to `train`.
        steps: The number of steps, as an alternative to `epochs`.

    Returns:
        The noise multiplier, rounded up by at most 0.01%.

    >>> from jaxnn.training.privacy.accounting import find_noise_multiplier
    >>> settings = {"row_count": 60_000, "batch_size": 256, "epochs": 10}
    >>> round(find_noise_multiplier(1.0, delta=1e-5, **settings), 2)
    1.16
    """
    row_count = validate_integer(row_count, "row_count")
    batch_size = min(validate_integer(batch_size, "batch_size"), row_count)
    if (epochs is None) == (steps is None):
        raise ValueError(f"Pass exactly one of epochs and steps; got {epochs=} and {steps=}.")
    step_count = (
        validate_integer(steps, "steps")
        if epochs is None
        else validate_integer(epochs, "epochs") * ceil_divide(row_count, batch_size)
    )

    def compute_epsilon(noise_multiplier: float) -> float:
        phase = PrivacyPhase(noise_multiplier, batch_size / row_count, step_count)
        return PrivacyAccountant((phase,)).get_epsilon(delta)

    max_epsilon, min_epsilon = map(compute_epsilon, NOISE_MULTIPLIER_BOUNDS)
    if not min_epsilon < epsilon < max_epsilon:
        raise ValueError(
            f"epsilon must be between {min_epsilon:.3g} and {max_epsilon:.3g}, the range that the "
            f"accountant covers for {step_count} steps at delta={delta!r}; got {epsilon!r}."
        )
    from scipy import optimize  # slow to import, and `train` does not need it

    log_root = optimize.bisect(
        lambda log_noise: compute_epsilon(math.exp(log_noise)) - epsilon,
        *np.log(NOISE_MULTIPLIER_BOUNDS),
        xtol=NOISE_MULTIPLIER_RTOL / 4,
    )
    return math.exp(log_root + NOISE_MULTIPLIER_RTOL / 2)  # above the root, so within the target
