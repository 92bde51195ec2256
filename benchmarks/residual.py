"""Training speed on residual networks. Run it with `python -m benchmarks.residual`."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import optax

import jaxnn
from benchmarks import common

INPUT_SIZE, CLASS_COUNT = 32, 10
EPSILON = 1e-5


class ResidualShape(NamedTuple):
    """A dense layer, pre-norm blocks of two dense layers with a GELU, and a softmax output."""

    block_count: int
    width: int
    hidden_size: int
    norm: str
    batch: int
    rows: int = 4096

    @property
    def sizes(self):
        return INPUT_SIZE, CLASS_COUNT

    def __str__(self):
        blocks = f"{self.block_count} of {self.width}-{self.hidden_size}"
        return f"{blocks}, {self.norm} norm × {self.batch}"


TUNED_SHAPES = [
    ResidualShape(3, 32, 64, "layer", 32),
    ResidualShape(3, 64, 128, "batch", 64),
    ResidualShape(8, 128, 256, "layer", 128),
    ResidualShape(8, 128, 128, "batch", 256),
    ResidualShape(40, 64, 128, "layer", 64, 1024),
    ResidualShape(40, 64, 64, "batch", 128, 1024),
    ResidualShape(4, 512, 1024, "layer", 256, 1024),
]
HELD_OUT_SHAPES = [
    ResidualShape(5, 48, 96, "batch", 100, 4000),
    ResidualShape(20, 96, 192, "layer", 48, 960),
]


def build_network(shape):
    norm = jaxnn.LayerNorm() if shape.norm == "layer" else jaxnn.BatchNorm()
    block = jaxnn.Residual([norm, jaxnn.Dense(shape.hidden_size, "gelu"), jaxnn.Dense(shape.width)])
    output_layer = jaxnn.Dense(CLASS_COUNT, "softmax")
    layers = [jaxnn.Dense(shape.width), *[block] * shape.block_count, output_layer]
    return jaxnn.Network(INPUT_SIZE, layers, "cross_entropy")


def make_jaxnn_trainer(shape, x, y, gradient="backprop"):
    net = build_network(shape)
    params = jaxnn.init(net, jax.random.key(0))
    options = {"optimizer": optax.adam(1e-3), "batch_size": shape.batch, "gradient": gradient}
    return lambda epoch_count: jaxnn.train(net, params, x, y, epochs=epoch_count, **options)


def make_scan_trainer(shape, x, y):
    """Return a trainer in plain JAX. Its batch normalization keeps no running statistics."""
    first, *blocks, last = jaxnn.init(build_network(shape), jax.random.key(0))
    if shape.norm == "batch":
        blocks = [[affine_params, *dense_params] for (affine_params, _), *dense_params in blocks]
    axis = 1 if shape.norm == "layer" else 0

    def compute_cost(params, x, y, key):
        (W_first, b_first), blocks, (W_last, b_last) = params
        x = x @ W_first + b_first
        for (gain, shift), (W, b), (V, c) in blocks:
            normalized = jax.nn.standardize(x, axis, epsilon=EPSILON) * gain + shift
            x = x + jax.nn.gelu(normalized @ W + b) @ V + c
        return optax.softmax_cross_entropy_with_integer_labels(x @ W_last + b_last, y).mean()

    return common.make_scan_trainer(compute_cost, (first, blocks, last), x, y, shape.batch)


def build_torch_model(shape):
    from torch import nn

    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    norm_type = nn.LayerNorm if shape.norm == "layer" else nn.BatchNorm1d
    width, hidden_size = shape.width, shape.hidden_size
    blocks = [
        Block(
            norm_type(width),
            nn.Linear(width, hidden_size),
            nn.GELU("tanh"),
            nn.Linear(hidden_size, width),
        )
        for _ in range(shape.block_count)
    ]
    return nn.Sequential(nn.Linear(INPUT_SIZE, width), *blocks, nn.Linear(width, CLASS_COUNT))


def make_torch_trainer(shape, x, y, compiled=False):
    model = build_torch_model(shape).to(common.get_torch_device())
    return common.make_torch_trainer(model, x, y, shape.batch, compiled)


def make_equinox_trainer(shape, x, y):
    import equinox as eqx

    class Block(eqx.Module):
        norm: eqx.Module
        mlp: eqx.nn.MLP

        def __init__(self, key):
            width = shape.width
            self.mlp = eqx.nn.MLP(width, width, shape.hidden_size, 1, jax.nn.gelu, key=key)
            batch_norm = partial(eqx.nn.BatchNorm, axis_name="rows", mode="batch")
            self.norm = (eqx.nn.LayerNorm if shape.norm == "layer" else batch_norm)(width)

    class Model(eqx.Module):
        first: eqx.nn.Linear
        blocks: list
        last: eqx.nn.Linear

        def __init__(self, key):
            first_key, last_key, *block_keys = jax.random.split(key, shape.block_count + 2)
            self.first = eqx.nn.Linear(INPUT_SIZE, shape.width, key=first_key)
            self.blocks = list(map(Block, block_keys))
            self.last = eqx.nn.Linear(shape.width, CLASS_COUNT, key=last_key)

        def __call__(self, x, state):
            x = self.first(x)
            for block in self.blocks:
                normalized, state = block.norm(x, state)
                x = x + block.mlp(normalized)
            return self.last(x), state

    def compute_cost(model, state, x, y):
        logits, state = jax.vmap(model, (0, None), (0, None), "rows")(x, state)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), state

    # The model is flattened once, as Equinox's guide to low-overhead training loops advises.
    model, state = eqx.nn.make_with_state(Model)(jax.random.key(0))
    arrays, static = eqx.partition(model, eqx.is_array)
    adam, rng = optax.adam(1e-3), np.random.default_rng(0)
    leaves, structure = jax.tree.flatten((arrays, state, adam.init(arrays)))

    @partial(jax.jit, donate_argnums=0)
    def take_step(leaves, x, y):
        arrays, state, opt_state = jax.tree.unflatten(structure, leaves)
        model = eqx.combine(arrays, static)
        grads, state = eqx.filter_grad(compute_cost, has_aux=True)(model, state, x, y)
        updates, opt_state = adam.update(grads, opt_state)
        return jax.tree.leaves((eqx.apply_updates(arrays, updates), state, opt_state))

    def train_epochs(epoch_count):
        for _ in range(epoch_count):
            for row_indices in rng.permutation(len(x)).reshape(-1, shape.batch):
                leaves[:] = take_step(leaves, x[row_indices], y[row_indices])
        jax.block_until_ready(leaves)

    return train_epochs


TRAINERS = {
    "jaxnn": make_jaxnn_trainer,
    "autodiff": partial(make_jaxnn_trainer, gradient="autodiff"),
    "lax.scan": make_scan_trainer,
    "PyTorch": make_torch_trainer,
    "compiled": partial(make_torch_trainer, compiled=True),
    "Equinox": make_equinox_trainer,
}


def main(trainers=TRAINERS, shapes=(*TUNED_SHAPES, *HELD_OUT_SHAPES)):
    common.print_header("Blocks × batch", "First call (s)", "µs a step", *list(trainers)[1:])
    ratios = []
    for shape in shapes:
        step_seconds, first_call_seconds = common.measure_step_seconds(shape, trainers)
        jaxnn_seconds = step_seconds.pop("jaxnn")
        ratios.append([seconds / jaxnn_seconds for seconds in step_seconds.values()])
        label = f"{shape} †" if shape in HELD_OUT_SHAPES else str(shape)
        common.print_row(label, first_call_seconds, jaxnn_seconds * 1e6, *ratios[-1])
    common.print_row("**Geometric mean**", None, None, *np.exp(np.log(ratios).mean(axis=0)))


if __name__ == "__main__":
    main()
