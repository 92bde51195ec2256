"""Layers that contain other layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.core.backpropagation import (
    ForwardPass,
    get_layer_key,
    run_backward_pass,
    run_forward_pass,
    update_statistics,
)
from jaxnn.core.layers.base import Cache, Layer, LayerLike, LayerSpec, copy_with_field
from jaxnn.core.layers.custom import LayerWrapper, adapt_layer, freeze_statistics
from jaxnn.core.types import Params
from jaxnn.runtime.types import PyTree


def init_layers(layers: Sequence[Layer], key: Array | None, input_size: int) -> tuple[Params, int]:
    """Return the initial parameters of `layers`, which run in order, and their output size."""
    params, size = [], input_size
    for index, layer in enumerate(layers):
        layer_params, size = layer.init(get_layer_key(index, key), size)  # type: ignore[arg-type]
        params.append(layer_params)
    return params, size


@dataclass(frozen=True)
class SkipConnection(Layer):
    """A layer that combines its input with the output of a branch, which is a list of layers."""

    layers: Sequence[LayerLike]

    @property
    def sublayers(self) -> Sequence[LayerLike]:
        return self.layers

    @property
    def _branch(self) -> list[Layer]:
        return [adapt_layer(layer, f"layers[{index}]") for index, layer in enumerate(self.layers)]

    def fixed_arrays(self, params: Params) -> PyTree:
        return [layer.fixed_arrays(p) for layer, p in zip(self._branch, params, strict=True)]

    def penalised_arrays(self, params: Params) -> PyTree:
        return [layer.penalised_arrays(p) for layer, p in zip(self._branch, params, strict=True)]

    def after_batch(self, params: Params, cache: ForwardPass) -> Params:
        return update_statistics(self._branch, params, cache)

    def check_inputs(self, x: np.ndarray) -> None:
        adapt_layer(self.layers[0]).check_inputs(x)

    def _build_spec(self) -> LayerSpec:
        return LayerSpec(
            label=type(self).__name__,
            is_static=True,
            is_sequential=True,
            freeze_statistics=lambda: copy_with_field(
                self, "layers", tuple(map(freeze_statistics, self.layers))
            ),
        )

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Sequence) or not self._branch:
            raise ValueError(f"layers must be a list of one or more layers; got {self.layers!r}.")
        object.__setattr__(self, "layers", tuple(self.layers))


@dataclass(frozen=True)
class Residual(SkipConnection):
    """Adds the output of `layers` to their input. Its parameters are the list of theirs.

    Args:
        layers: The layers of the branch, which may include containers. The output size of the last
            must equal the input size of the first.

    >>> block = jaxnn.Residual([jaxnn.Scale()])
    >>> print(block.forward([(np.array([2]), None)], np.array([[5]]), None)[0])
    [[15]]
    """

    def forward(self, params: Params, x: Array, key: Array | None) -> tuple[Array, ForwardPass]:
        branch = run_forward_pass(self._branch, params, x, key)
        return x + branch.activations[-1], branch

    def backward(self, params: Params, cache: ForwardPass, dy: Array) -> tuple[Array, Params]:
        branch = run_backward_pass(self._branch, params, cache, dy)
        return dy + branch.activation_grads[0], branch.grads

    def init(self, key: Array | None, input_size: int) -> tuple[Params, int]:
        params, branch_size = init_layers(self._branch, key, input_size)
        if branch_size != input_size:
            raise ValueError(
                f"The output size of the layers in a Residual must equal their input size, "
                f"{input_size}; got {branch_size}."
            )
        return params, input_size

    spec = property(SkipConnection._build_spec)


@dataclass(frozen=True)
class Concatenate(SkipConnection):
    """Appends the output of `layers` to their input. Its parameters are the list of theirs.

    This is the skip connection of NeRF and DenseNet.

    Args:
        layers: The layers of the branch, which may include containers.

    >>> block = jaxnn.Concatenate([jaxnn.Scale()])
    >>> print(block.forward([(np.array([2]), None)], np.array([[5]]), None)[0])
    [[ 5 10]]
    """

    def forward(self, params: Params, x: Array, key: Array | None) -> tuple[Array, ForwardPass]:
        branch = run_forward_pass(self._branch, params, x, key)
        return jnp.concatenate([x, branch.activations[-1]], axis=1), branch

    def backward(self, params: Params, cache: ForwardPass, dy: Array) -> tuple[Array, Params]:
        input_size = cache.activations[0].shape[1]
        branch = run_backward_pass(self._branch, params, cache, dy[:, input_size:])
        return dy[:, :input_size] + branch.activation_grads[0], branch.grads

    def init(self, key: Array | None, input_size: int) -> tuple[Params, int]:
        params, branch_size = init_layers(self._branch, key, input_size)
        return params, input_size + branch_size

    spec = property(SkipConnection._build_spec)


@dataclass(frozen=True)
class Frozen(LayerWrapper):
    """Makes a layer non-trainable: no optimizer, weight decay or penalty changes its arrays.

    Its parameters are those of `layer`, and their gradient is zero. A frozen batch normalization
    layer uses its stored statistics in training too.

    Args:
        layer: Any layer or container.

    >>> net = jaxnn.Network(2, [jaxnn.Frozen(jaxnn.Dense(1))], "squared_error")
    >>> print(jaxnn.backprop(net, jaxnn.init(net, jax.random.key(0)), [[1, 2]], [3])[0][1])
    [0.]
    """

    after_batch, penalised_arrays = Layer.after_batch, Layer.penalised_arrays
    row_gradients, saved_settings = Layer.row_gradients, Layer.saved_settings

    def forward(self, params: PyTree, x: Array, key: Array | None) -> tuple[Array, Cache]:
        return adapt_layer(freeze_statistics(self.layer)).forward(lax.stop_gradient(params), x, key)

    def backward(self, params: PyTree, cache: Cache, dy: Array) -> tuple[Array, PyTree]:
        dx, _ = adapt_layer(freeze_statistics(self.layer)).backward(params, cache, dy)
        return dx, jax.tree.map(jnp.zeros_like, params)

    def init(self, key: Array, input_size: int) -> tuple[PyTree, int]:
        return adapt_layer(self.layer).init(key, input_size)

    def fixed_arrays(self, params: PyTree) -> bool:
        return True

    @property
    def sublayers(self) -> Sequence[LayerLike]:
        return tuple(map(Frozen, adapt_layer(self.layer).sublayers))

    @property
    def spec(self) -> LayerSpec:
        spec = adapt_layer(self.layer).spec
        remove = spec.remove_activation
        return replace(
            spec,
            label=f"Frozen {spec.label}",
            remove_activation=remove and (lambda: copy_with_field(self, "layer", remove())),
            freeze_statistics=None,
        )

    def __post_init__(self) -> None:
        adapt_layer(self.layer)
