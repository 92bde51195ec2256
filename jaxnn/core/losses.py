"""Loss functions and their derivatives. Both take the network outputs and then the targets."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, nn

from jaxnn.core.transformations.custom_derivatives import (
    attach_loss_derivative,
    custom_derivatives_enabled,
)
from jaxnn.core.types import WriteOnce, validate_float, validate_fraction, validate_integer

type LossFunction = Callable[[Array, Array], Array]


class Loss(WriteOnce):
    """A custom loss function.

    Args:
        name: The name in messages and model files.
        function: Maps outputs of shape (rows, outputs) and targets to one value per row, or to one
            value per element, in which case each row is summed.
        derivative: Maps the same arguments to the gradient with respect to the outputs. If omitted,
            autodiff computes it.
        link: "sigmoid" or "softmax" if the loss takes the logits of that output activation, which
            avoids the logarithm of a probability that has rounded to zero.
        targets: The number of targets per row, if it differs from the number of outputs.
        target_range: The lowest and the highest valid target, if other values are errors.

    >>> quartic = jaxnn.Loss("quartic", lambda a, y: (a - y) ** 4, lambda a, y: 4 * (a - y) ** 3)
    >>> quartic.function(np.array([[3]]), np.array([[1]]))
    array([[16]])
    """

    link: str | None = None
    targets: int | None = None
    target_range: tuple[float, float] | None = None

    # This is not a dataclass, so that the fields of a dataclass subclass are only its settings.
    def __init__(
        self,
        name: str,
        function: LossFunction,
        derivative: LossFunction | None = None,
        link: str | None = None,
        targets: int | None = None,
        target_range: tuple[float, float] | None = None,
    ) -> None:
        self.name, self.function, self.derivative, self.link = name, function, derivative, link
        self.target_range = target_range
        self.targets = None if targets is None else validate_integer(targets, "targets")

    def forward(self, outputs: Array, y: Array) -> Array:
        if custom_derivatives_enabled.value and self.derivative and not self.is_static:
            return attach_loss_derivative(self._compute_terms, self.derivative)(outputs, y)
        return self._compute_terms(outputs, y)

    def _compute_terms(self, outputs: Array, y: Array) -> Array:
        losses, row_count = self.function(outputs, y), len(outputs)
        if jnp.shape(losses) not in (outputs.shape, y.shape, (row_count,), (row_count, 1)):
            raise ValueError(
                f"The loss {self.name} must return one value per element, with shape "
                f"{outputs.shape}, or one value per row; got shape {jnp.shape(losses)}."
            )
        return losses.reshape(row_count, -1)  # each row sums to the loss of one example

    def backward(self, outputs: Array, y: Array) -> Array:
        if self.derivative is None:
            return jax.grad(lambda a: self.function(a, y).sum())(outputs)
        return self.derivative(outputs, y)

    def target_width(self, outputs: int) -> int:
        """Return the number of targets per row. Raise a ValueError if `outputs` is unsupported."""
        return self.targets or outputs

    def label(self) -> str:
        """Return the name of the loss, or its repr if it has non-default settings."""
        return self.name if type(self) is Loss or LOSSES.get(self.name) == self else repr(self)

    @property
    def is_static(self) -> bool:
        return type(self) in PARAMETERIZED_LOSSES.values() or LOSSES.get(self.name) == self

    @staticmethod
    def named(name: str) -> Loss:
        """Return the built-in loss called `name`."""
        return resolve_loss(name)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self.name, self.function, self.derivative))

    def __repr__(self) -> str:
        return f"Loss({self.name!r})"


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss, which is minimal when a fraction `q` of the targets is below the output.

    Args:
        q: One quantile level for all outputs, or one level per output for a single target.

    >>> print(jaxnn.losses.Quantile(0.75).function(np.array([[0.0, 4.0]]), np.array([[2.0, 2.0]])))
    [[1.5 0.5]]
    """

    q: float | Sequence[float]
    name = "quantile"

    def function(self, a: Array, y: Array) -> Array:
        q = np.array(self.q, a.dtype, ndmin=2)
        return q * nn.relu(y - a) + (1 - q) * nn.relu(a - y)

    def derivative(self, a: Array, y: Array) -> Array:
        """Return the derivative with respect to `a`, which is zero where `a == y`."""
        q = np.array(self.q, a.dtype, ndmin=2)
        return (a > y) * (1 - q) - (a < y) * q

    def __post_init__(self) -> None:
        levels = np.asarray(self.q, float)
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q must be greater than 0 and less than 1; got {self.q!r}.")
        object.__setattr__(self, "q", tuple(levels.tolist()) if levels.ndim else float(levels))

    def target_width(self, outputs: int) -> int:
        if not isinstance(self.q, Sequence):
            return outputs
        if outputs != len(self.q):
            raise ValueError(f"{self} requires one output per quantile; got {outputs} outputs.")
        return 1


@dataclass(frozen=True)
class Huber(Loss):
    """Half the squared error where the absolute error is at most `delta`, and linear above that.

    Args:
        delta: The absolute error at which the loss changes from quadratic to linear.

    >>> print(jaxnn.losses.Huber(2.0).function(np.array([[1.0, 10.0]]), np.zeros((1, 2))))
    [[ 0.5 18. ]]
    """

    delta: float = 1.0
    name = "huber"

    def function(self, a: Array, y: Array) -> Array:
        absolute_error = jnp.abs(a - y)
        linear = self.delta * (absolute_error - self.delta / 2)
        return jnp.where(absolute_error <= self.delta, 0.5 * (a - y) ** 2, linear)

    def derivative(self, a: Array, y: Array) -> Array:
        return jnp.clip(a - y, -self.delta, self.delta)

    def __post_init__(self) -> None:
        delta = validate_float(self.delta, "delta", lambda v: 0 < v < math.inf, "greater than 0")
        object.__setattr__(self, "delta", delta)


@dataclass(frozen=True)
class Poisson(Loss):
    """The Poisson loss `exp(a) - y * a` for counts, where the output `a` is the log of the rate.

    This is the negative log likelihood without the constant term `log(y!)`.

    >>> print(jaxnn.losses.Poisson().function(np.zeros((1, 1)), np.array([[3.0]])))
    [[1.]]
    """

    name = "poisson"
    target_range = (0, math.inf)

    def function(self, a: Array, y: Array) -> Array:
        return jnp.exp(a) - y * a

    def derivative(self, a: Array, y: Array) -> Array:
        return jnp.exp(a) - y


@dataclass(frozen=True)
class Gaussian(Loss):
    """The negative log likelihood of a normal distribution, without the constant `log(2π) / 2`.

    For k targets it takes 2k outputs: the k means, followed by the k log variances.

    >>> print(jaxnn.losses.Gaussian().function(np.array([[1.0, 0.0]]), np.array([[3.0]])))
    [[2.]]
    """

    name = "gaussian"

    def function(self, a: Array, y: Array) -> Array:
        mean, log_variance = jnp.split(a, 2, axis=1)
        return 0.5 * (log_variance + (mean - y) ** 2 * jnp.exp(-log_variance))

    def derivative(self, a: Array, y: Array) -> Array:
        mean, log_variance = jnp.split(a, 2, axis=1)
        dmean = (mean - y) * jnp.exp(-log_variance)
        return jnp.hstack([dmean, 0.5 * (1 - (mean - y) * dmean)])

    def target_width(self, outputs: int) -> int:
        if outputs % 2:
            raise ValueError(f"Gaussian() requires two outputs per target; got {outputs} outputs.")
        return outputs // 2


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """The cross-entropy of a softmax output, computed from its logits.

    Args:
        smoothing: Label smoothing: the fraction of each target that is distributed uniformly over
            all classes.

    >>> print(jaxnn.losses.CrossEntropy(0.5).derivative(np.zeros((1, 2)), np.array([[1.0, 0.0]])))
    [[-0.25  0.25]]
    """

    smoothing: float = 0.0
    name = "cross_entropy"
    link = "softmax"
    target_range = (0, 1)

    def function(self, z: Array, y: Array) -> Array:
        return -self._smooth_labels(y) * nn.log_softmax(z)

    def derivative(self, z: Array, y: Array) -> Array:
        y = self._smooth_labels(y)
        return nn.softmax(z) * y.sum(axis=-1, keepdims=True) - y

    def _smooth_labels(self, y: Array) -> Array:
        return (1 - self.smoothing) * y + self.smoothing / y.shape[1] if self.smoothing else y

    def __post_init__(self) -> None:
        object.__setattr__(self, "smoothing", validate_fraction(self.smoothing, "smoothing"))


def _compute_binary_cross_entropy(z: Array, y: Array) -> Array:
    return y * nn.softplus(-z) + (1 - y) * nn.softplus(z)


def _differentiate_binary_cross_entropy(z: Array, y: Array) -> Array:
    return nn.sigmoid(z) - y


def _compute_squared_error(a: Array, y: Array) -> Array:
    return 0.5 * (a - y) ** 2


def _compute_absolute_error(a: Array, y: Array) -> Array:
    # The derivative of jnp.abs at 0 is 1, which would move the output away from an exact fit.
    return (a - y) * jnp.sign(a - y)


def _differentiate_absolute_error(a: Array, y: Array) -> Array:
    return jnp.sign(a - y)


LOSSES = {
    loss.name: loss
    for loss in (
        Loss("squared_error", _compute_squared_error, operator.sub),
        Loss("absolute_error", _compute_absolute_error, _differentiate_absolute_error),
        Huber(),
        Loss(
            "binary_cross_entropy",
            _compute_binary_cross_entropy,
            _differentiate_binary_cross_entropy,
            link="sigmoid",
            target_range=(0, 1),
        ),
        CrossEntropy(),
        Poisson(),  # type: ignore[call-arg]
    )
}
# Model files identify these losses by name and store their settings.
PARAMETERIZED_LOSSES: dict[str, type[Loss]] = {
    loss_type.name: loss_type for loss_type in (Quantile, Huber, Poisson, Gaussian, CrossEntropy)
}


def resolve_loss(loss: object) -> Loss:
    """Convert the name of a built-in loss to a `Loss`."""
    if isinstance(loss, Loss) and isinstance(loss.name, str):
        return loss
    if isinstance(loss, str) and loss in LOSSES:
        return LOSSES[loss]
    raise ValueError(
        "loss must be a jaxnn.Loss(name, function, derivative) or "
        f"one of {', '.join(LOSSES)}; got {loss!r}."
    )
