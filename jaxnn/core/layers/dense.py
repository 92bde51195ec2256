"""The dense layer."""

from dataclasses import dataclass, field

import numpy as np
from jax import Array

from jaxnn.core.activations import ActivationLike
from jaxnn.core.factors import Outer
from jaxnn.core.layers.activated import ActivatedCache, ActivatedLayer
from jaxnn.core.layers.base import LayerSpec
from jaxnn.core.layers.initializers import (
    VARIANCES,
    Initializer,
    get_default_initializer,
    sample_weight_matrix,
)
from jaxnn.core.matmul import matmul, transposed_matmul
from jaxnn.core.types import ParameterPair, validate_integer
from jaxnn.runtime.types import PyTree


@dataclass(frozen=True)
class Dense(ActivatedLayer):
    """Computes `activation(x @ W + b)`, followed by dropout. Its parameters are `(W, b)`.

    Args:
        outputs: The number of units. `W` has shape (inputs, outputs), and `b` has shape (outputs,).
        activation: A name, a function, or a custom `Activation`.
        bias: If False, `b` is None.
        dropout: The fraction of the outputs that is set to zero in training.
        initializer: "he", "glorot", "lecun", or a function of `(key, shape, dtype)` such as those
            in `jax.nn.initializers`. The default depends on the activation.

    >>> W, b = np.ones((2, 1)), np.ones(1)
    >>> print(jaxnn.Dense(1, "relu").forward((W, b), np.array([[1.0, 2.0]]), None)[0])
    [[4.]]
    """

    outputs: int
    activation: ActivationLike = "identity"
    bias: bool = True
    dropout: float = 0.0
    initializer: Initializer | None = field(default=None, compare=False)

    def forward(
        self, params: ParameterPair, x: Array, key: Array | None
    ) -> tuple[Array, ActivatedCache]:
        W, b = params
        z = matmul(x, W) if b is None else matmul(x, W) + b[None]
        return self._apply_activation(x, z, key)

    def backward(
        self, params: ParameterPair, cache: ActivatedCache, dy: Array
    ) -> tuple[Array, ParameterPair]:
        W, b = params
        delta = self._compute_delta(cache, dy)
        dW = transposed_matmul(cache.x, delta)  # x.T @ delta
        db = None if b is None else delta.sum(axis=0)
        dx = matmul(delta, W.T)
        return dx, (dW, db)

    def row_gradients(self, params: ParameterPair, cache: ActivatedCache, dy: Array) -> PyTree:
        delta = self._compute_delta(cache, dy)
        return Outer(cache.x, delta), None if params[1] is None else delta

    def init(self, key: Array | None, input_size: int) -> tuple[PyTree, int]:
        initializer = self.initializer or get_default_initializer(self.activation)
        W = sample_weight_matrix(initializer, key, (input_size, self.outputs))
        return (W, np.zeros(self.outputs, np.float32) if self.bias else None), self.outputs

    @property
    def spec(self) -> LayerSpec:
        return self._build_spec(show_identity=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "outputs", validate_integer(self.outputs, "outputs"))
        if self.bias not in (True, False, None):
            raise ValueError(f"bias must be True or False; got {self.bias!r}.")
        object.__setattr__(self, "bias", bool(self.bias))
        if not (callable(self.initializer) or self.initializer in (None, *VARIANCES)):
            raise ValueError(
                "initializer must be a function of (key, shape, dtype) or one of "
                f"{', '.join(VARIANCES)}; got {self.initializer!r}."
            )
