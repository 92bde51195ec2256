"""The gated linear unit: the elementwise product of two dense layers."""

from dataclasses import dataclass, field

from jax import Array

from jaxnn.core.activations import ActivationLike, resolve_activation
from jaxnn.core.backpropagation import get_layer_key
from jaxnn.core.layers.base import Cache, Layer, LayerSpec
from jaxnn.core.layers.dense import Dense
from jaxnn.core.layers.initializers import Initializer
from jaxnn.core.types import Params
from jaxnn.runtime.types import PyTree


@dataclass(frozen=True)
class GatedLinearUnit(Layer):
    """Computes `activation(x @ W + b) * (x @ V + c)`. Its parameters are `[(W, b), (V, c)]`.

    The default activation gives SwiGLU, "gelu" gives GEGLU, and "sigmoid" gives the original GLU.

    Args:
        outputs: The number of units. `W` and `V` have shape (inputs, outputs).
        activation: The activation of the gate: a name, a function, or a custom `Activation`.
        bias: If False, `b` and `c` are None.
        initializer: As in `Dense`, for both matrices.

    >>> params = [(np.array([[2.0]]), None), (np.array([[5.0]]), None)]
    >>> print(jaxnn.GatedLinearUnit(1, "relu").forward(params, np.array([[1.0]]), None)[0])
    [[10.]]
    """

    outputs: int
    activation: ActivationLike = "silu"
    bias: bool = True
    initializer: Initializer | None = field(default=None, compare=False)

    def forward(self, params: Params, x: Array, key: Array | None) -> tuple[Array, Cache]:
        gate, gate_cache = self.sublayers[0].forward(params[0], x, None)
        value, value_cache = self.sublayers[1].forward(params[1], x, None)
        return gate * value, (gate, value, gate_cache, value_cache)

    def backward(self, params: Params, cache: Cache, dy: Array) -> tuple[Array, Params]:
        gate, value, gate_cache, value_cache = cache
        dx_gate, gate_grads = self.sublayers[0].backward(params[0], gate_cache, dy * value)
        dx_value, value_grads = self.sublayers[1].backward(params[1], value_cache, dy * gate)
        return dx_gate + dx_value, [gate_grads, value_grads]

    def row_gradients(self, params: Params, cache: Cache, dy: Array) -> PyTree:
        gate, value, gate_cache, value_cache = cache
        return [
            self.sublayers[0].row_gradients(params[0], gate_cache, dy * value),
            self.sublayers[1].row_gradients(params[1], value_cache, dy * gate),
        ]

    def shown_in_trace(self, cache: Cache, y: Array, dy: Array) -> tuple[Array, Array]:
        gate, value, gate_cache, _ = cache
        return self.sublayers[0].shown_in_trace(gate_cache, gate, dy * value)

    def init(self, key: Array | None, input_size: int) -> tuple[Params, int]:
        return [
            layer.init(get_layer_key(index, key), input_size)[0]
            for index, layer in enumerate(self.sublayers)
        ], self.outputs

    @property
    def sublayers(self) -> tuple[Dense, Dense]:
        gate_layer = Dense(self.outputs, self.activation, self.bias, initializer=self.initializer)
        return gate_layer, Dense(self.outputs, bias=self.bias, initializer=self.initializer)

    @property
    def spec(self) -> LayerSpec:
        return LayerSpec(
            label=f"{type(self).__name__} {resolve_activation(self.activation).name}",
            is_static=True,
            split_grads=lambda grads: ((grads[0][0], grads[1][0]), (grads[0][1], grads[1][1])),
        )

    def __post_init__(self) -> None:
        for name in "outputs", "activation", "bias":  # `Dense` validates and normalizes these.
            object.__setattr__(self, name, getattr(self.sublayers[0], name))
