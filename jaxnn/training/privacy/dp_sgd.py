"""The gradient of DP-SGD: Poisson sampling, per-example clipping and Gaussian noise.

Sampling and noise come from `jax.random`. The faster 32-bit hash in `core.prng` is not used for
either, because the privacy guarantee requires that they cannot be predicted.
"""

import copy
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxnn.core import backpropagation, prng
from jaxnn.core.backpropagation import Batch, GradientResult
from jaxnn.core.network import Network
from jaxnn.core.transformations import per_example_gradients
from jaxnn.core.types import Params
from jaxnn.runtime.types import PyTree
from jaxnn.training.config import StepConfig
from jaxnn.training.models.base import NetworkModel, StepInputs, transform_batch

# A batch of random size is processed in chunks of a fixed size, this many standard deviations
# above the mean. About 2% of steps need a second chunk, and no batch is ever truncated.
CHUNK_SIZE_DEVIATIONS = 2


class PrivateModel(NetworkModel):
    """A network whose gradient function takes all rows, and samples `batch_size` on average."""

    def __init__(self, config: StepConfig, batch_size: int) -> None:
        super().__init__(config)
        self.batch_size = batch_size
        if self.has_statistics:
            raise ValueError(
                "noise_multiplier cannot be used with a network that has batch statistics, because "
                "they are neither clipped nor noised. Use LayerNorm instead of BatchNorm."
            )
        per_example_gradients.require_independent_examples(self.networks[None], training=True)

    def compute_gradient(self, params: Params, inputs: StepInputs) -> tuple[GradientResult, PyTree]:
        config, net, rows = self.config, self.networks[None], inputs.batch
        row_count, dtype = len(rows.x), rows.normalized_weights.dtype
        sampling_rate = self.batch_size / row_count
        size_deviation = math.sqrt(self.batch_size * (1 - sampling_rate))
        chunk_size = math.ceil(self.batch_size + CHUNK_SIZE_DEVIATIONS * size_deviation)
        # As a traced value, the norm is not compiled in.
        clip: PyTree = jnp.multiply(config.clip, jnp.ones((), dtype))  # type: ignore[arg-type]
        unpenalised_net = Network(net.inputs, net.layers, net.loss)
        chunk_model = NetworkModel(
            copy.replace(config, net=unpenalised_net, clip=clip, transform=None)
        )

        def add_chunk(carry: tuple[Array, Array, PyTree]) -> tuple[Array, Array, PyTree]:
            first_row, key, totals = carry
            next_key, sampling_key, batch_key = jax.random.split(key, 3)
            skip_counts = sample_geometric(sampling_key, sampling_rate, chunk_size, row_count)
            row_indices = first_row + jnp.cumsum(skip_counts + 1) - 1
            weights = (row_indices < row_count).astype(dtype) / self.batch_size
            x, y = [array.at[row_indices].get(mode="clip") for array in (rows.x, rows.y)]
            if config.transform is not None:
                x, y = jax.vmap(transform_row)(x, y, jax.random.split(batch_key, chunk_size))
            result, _ = chunk_model.compute_gradient(
                params, StepInputs(Batch(x, y, weights, batch_key))
            )
            return (
                row_indices[-1] + 1,
                next_key,
                optax.tree.add(totals, (result.cost, result.grads)),
            )

        def transform_row(x: Array, y: Array, key: Array) -> tuple[Array, Array]:
            """Transform a row as a batch of one, so that it cannot affect another row."""
            row = transform_batch(config, rows._replace(x=x[None], y=y[None], key=key))
            return row.x[0], row.y[0]

        step_key = jax.random.fold_in(prng.wrap_key_data(inputs.run_key_data), inputs.step)
        noise_key, chunk_key = jax.random.split(step_key)
        # On a CPU, the 128-bit Threefry takes a third less time for each sample than the default.
        noise_words = jax.random.bits(noise_key, (4,), jnp.uint32)
        noise_key = jax.random.wrap_key_data(noise_words, impl="threefry4x32")
        flat_params, unravel = ravel_pytree(params)
        noise_deviation = config.noise_multiplier * clip / self.batch_size
        noise = unravel(noise_deviation * jax.random.normal(noise_key, flat_params.shape, dtype))
        initial = jnp.zeros((), int), chunk_key, (jnp.zeros((), dtype), noise)
        *_, (loss, grads) = lax.while_loop(lambda carry: carry[0] < row_count, add_chunk, initial)
        cost = loss + backpropagation.compute_penalty(net, params)
        grads = backpropagation.add_penalty_gradient(net, params, grads)
        return GradientResult(cost, grads, params), {}


def sample_geometric(key: Array, rate: float, count: int, limit: int) -> Array:
    """Sample `count` times the number of failures before a success that has probability `rate`.

    These are the distances between the rows of a Poisson sample, so a batch costs time in
    proportion to its own size. Values are exact below `limit`. The binary digits of a geometric
    variable are independent, and drawing each from 32 random bits avoids the coarse tail that
    inverting the distribution function has in float32.
    """
    digit_values = 2 ** np.arange(limit.bit_length() + 1)
    survival = (1 - rate) ** digit_values
    probabilities = survival / (1 + survival)
    probabilities[-1] = survival[-1]  # the last digit stands for all higher digits
    thresholds = np.floor(probabilities * 2**32).astype(np.uint32)
    digits = jax.random.bits(key, (count, len(digit_values)), jnp.uint32) < thresholds[None]
    return jnp.where(digits, digit_values[None], 0).sum(axis=1)
