"""The estimators' optimizer: AdamW, with learned input scales and a whitened first-layer step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxnn.core.types import Params

WARMUP_FRACTION = 0.05
ADAM_BETA2 = 0.95
SCALE_LEARNING_RATE_RATIO = 25  # The learning rate of the input scales over that of the weights.
MOMENTUM = 0.9
WHITENED_STEP_RMS = 0.4  # Each unit's root mean square step, over the learning rate.
WHITENING_DAMPING = 3  # This multiple of the median eigenvalue is added to each eigenvalue.
INPUTS_PER_WHITENED_DIRECTION = 8
MAX_WHITENED_INPUTS = 768  # Wider tables have few bins, and their eigendecomposition is slow.


class OptimizerState(NamedTuple):
    scale: Array
    V: Array
    adam_state: optax.OptState
    V_state: optax.OptState


def compute_whitening(inputs: np.ndarray) -> np.ndarray:
    """Return a matrix A such that `I - A @ A.T` equalizes the largest second moments of `inputs`.

    A number's piecewise-linear features are strongly correlated, so Adam would learn their fine
    detail last. The full inverse square root of the moments is no better, at four times the cost.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(inputs.T @ inputs / len(inputs))
    nonzero = eigenvalues[eigenvalues > 1e-6 * eigenvalues.max()]
    damped = eigenvalues.clip(0) + (WHITENING_DAMPING * np.median(nonzero) if len(nonzero) else 1)
    start = len(eigenvalues) - len(eigenvalues) // INPUTS_PER_WHITENED_DIRECTION
    shrinkage = 1 - np.sqrt(damped[start - 1] / damped[start:])
    return eigenvectors[:, start:] * np.sqrt(shrinkage)


def build_optimizer(
    learning_rate: float | Array,
    weight_decay: float | Array,
    step_count: float | Array,
    whitening: np.ndarray | Array | None = None,
) -> optax.GradientTransformation:
    """Return an optimizer equivalent to training `[Scale(), Dense(V, b), ...]`.

    The first two layers are fused into one with `W = scale[:, None] * V`. By the chain rule,
    `dV = scale[:, None] * dW` and `dscale = (V * dW).sum(axis=1)`. This avoids backpropagating to
    the scales, which is a third of the work of the widest layer. The learning rate has a linear
    warmup and a cosine decay over `step_count` steps.
    """
    adam = optax.scale_by_adam(b2=ADAM_BETA2)
    V_transform = adam if whitening is None else optax.trace(MOMENTUM, nesterov=True)

    def init(params: Params) -> OptimizerState:
        (V, b), *later = params
        scale = jnp.ones(len(V), V.dtype)
        return OptimizerState(scale, V, adam.init((scale, b, later)), V_transform.init(V))

    def update(
        grads: Params, state: OptimizerState, params: Params
    ) -> tuple[Params, OptimizerState]:
        scale, V, adam_state, V_state = state
        (dW, db), *later_grads = grads
        adam_grads = (V * dW).sum(axis=1), db, later_grads
        (scale_step, b_step, later_steps), adam_state = adam.update(adam_grads, adam_state)
        # A whitened step is defined by dW, because the whitening is that of the unscaled inputs.
        V_grad = scale[:, None] * dW if whitening is None else dW
        V_step, V_state = V_transform.update(V_grad, V_state)
        if whitening is not None:
            V_step = scale[:, None] * (V_step - whitening @ (whitening.T @ V_step))
            V_step *= WHITENED_STEP_RMS * jax.lax.rsqrt((V_step**2).mean(0, keepdims=True) + 1e-30)
        progress = adam_state.count / step_count
        warmup = jnp.minimum(progress / WARMUP_FRACTION, 1)
        rate = learning_rate * warmup * (0.5 + 0.5 * jnp.cos(jnp.pi * progress))
        scale = scale - rate * SCALE_LEARNING_RATE_RATIO * scale_step
        V = V - rate * (V_step + weight_decay * V)
        later_updates = [
            (-rate * (weight_step + weight_decay * weight), -rate * bias_step)
            for (weight_step, bias_step), (weight, _) in zip(later_steps, params[1:], strict=True)
        ]
        updates = [(scale[:, None] * V - params[0][0], -rate * b_step), *later_updates]
        return updates, OptimizerState(scale, V, adam_state, V_state)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]
