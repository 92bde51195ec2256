"""The estimators' optimizer, against the unfused layers that it is equivalent to."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import linalg

import jaxnn
from jaxnn.tabular.training import optimizer

LEARNING_RATE, WEIGHT_DECAY, STEP_COUNT = 0.01, 0.3, 40
LAYERS = [jaxnn.Dense(6, "gelu"), jaxnn.Dense(4, "tanh"), jaxnn.Dense(3, "softmax")]
FUSED = jaxnn.Network(5, LAYERS, "cross_entropy")
UNFUSED = jaxnn.Network(5, [jaxnn.Scale(), *LAYERS], "cross_entropy")
MOMENTUM = optax.trace(optimizer.MOMENTUM, nesterov=True)


def get_learning_rate(count):
    progress = (count + 1) / STEP_COUNT
    warmup = jnp.minimum(progress / optimizer.WARMUP_FRACTION, 1)
    return LEARNING_RATE * warmup * jnp.cos(jnp.pi * progress / 2) ** 2


def build_reference_optimizer():
    def get_scale_learning_rate(count):
        return optimizer.SCALE_LEARNING_RATE_RATIO * get_learning_rate(count)

    b2 = optimizer.ADAM_BETA2
    transforms = {
        "scale": optax.adam(get_scale_learning_rate, b2=b2),
        "weights": optax.adamw(get_learning_rate, b2=b2, weight_decay=WEIGHT_DECAY),
        "bias": optax.adam(get_learning_rate, b2=b2),
    }
    return optax.partition(transforms, [("scale", None), *[("weights", "bias")] * 3])


def compute_whitened_step(whitening, grads, momentum, params):
    """Return the step of V. Its gradient is `scale * dW`, and the step is defined by dW."""
    scale = params[0][0][:, None]
    step, momentum = MOMENTUM.update(grads[1][0] / scale, momentum)
    step = scale * ((np.eye(5) - whitening @ whitening.T) @ step)
    step = optimizer.WHITENED_STEP_RMS * step / jnp.sqrt((step**2).mean(axis=0, keepdims=True))
    return step + WEIGHT_DECAY * params[1][0], momentum


@pytest.mark.slow
@pytest.mark.parametrize("is_whitened", [False, True])
def test_fused_optimizer_matches_a_separate_scale_layer(x64, rng, is_whitened):
    x, y = rng.normal(size=(32, 5)) @ rng.normal(size=(5, 5)), rng.integers(3, size=32)
    fused = jaxnn.init(FUSED, jax.random.key(0), np.float64)
    unfused = [(np.ones(5), None), *fused]
    whitening = rng.normal(size=(5, 2)) / 3 if is_whitened else None
    transform = optimizer.build_optimizer(LEARNING_RATE, WEIGHT_DECAY, STEP_COUNT, whitening)
    reference = build_reference_optimizer()

    @jax.jit
    def take_fused_step(params, state):
        updates, state = transform.update(jaxnn.backprop(FUSED, params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def take_reference_step(count, params, state, momentum):
        grads = jax.grad(lambda params: jaxnn.cost(UNFUSED, params, x, y))(params)
        updates, state = reference.update(grads, state, params)
        if is_whitened:
            step, momentum = compute_whitened_step(whitening, grads, momentum, params)
            updates[1] = -get_learning_rate(count) * step, updates[1][1]
        return optax.apply_updates(params, updates), state, momentum

    state, reference_states = transform.init(fused), [reference.init(unfused)]
    reference_states.append(MOMENTUM.init(unfused[1][0]))
    for count in range(8):
        fused, state = take_fused_step(fused, state)
        unfused, *reference_states = take_reference_step(count, unfused, *reference_states)
    (scale, _), (V, b), *later = jax.device_get(unfused)
    assert abs(scale - 1).max() > 0.5
    np.testing.assert_allclose(state.scale, scale, atol=1e-6)
    expected = [(scale[:, None] * V, b), *later]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), fused, expected)


def test_whitening_clips_the_largest_second_moments(rng):
    x = np.c_[rng.normal(size=(200, 10)).cumsum(axis=1), np.zeros((200, 14))]
    moments = x.T @ x / 200
    damping = optimizer.WHITENING_DAMPING * np.median(linalg.eigvalsh(moments[:10, :10]))
    damped = moments + damping * np.eye(24)
    directions = optimizer.compute_whitening(x)
    whitening, eigenvalues = np.eye(24) - directions @ directions.T, linalg.eigvalsh(damped)
    np.testing.assert_allclose(
        linalg.eigvalsh(whitening @ damped @ whitening), eigenvalues.clip(max=eigenvalues[-4])
    )
