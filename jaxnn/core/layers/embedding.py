"""The embedding layer: a lookup table of learned vectors."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import prng
from jaxnn.core.factors import EmbeddingPerExampleGradient
from jaxnn.core.layers.base import Layer, LayerSpec, make_abstract_array
from jaxnn.core.types import ParameterPair, validate_integer
from jaxnn.runtime.types import HostOrDeviceArray, PyTree

MAX_EMBEDDING_COUNT = 2**24  # indices are passed as floats, and float32 is exact up to this value


@dataclass(frozen=True)
class Embedding(Layer):
    """Treats each input as an index into a table, and concatenates the selected vectors.

    Its parameters are `(table, None)`, and the table is initialized with unit variance. An index
    that is out of range or not an integer raises an error, or gives NaN if it is traced by `jit`.

    Args:
        count: The number of vectors. Indices range from 0 to `count - 1`.
        width: The length of each vector. The outputs have shape (rows, inputs * width).

    >>> table = np.array([[0.0, 1.0], [2.0, 3.0]])
    >>> print(jaxnn.Embedding(2, 2).forward((table, None), np.array([[1, 0]]), None)[0])
    [[2. 3. 0. 1.]]
    """

    count: int
    width: int

    def forward(self, params: ParameterPair, x: Array, key: Array | None) -> tuple[Array, Array]:
        index = jnp.where(self._is_valid_index(x), x, self.count).astype(np.int32)
        y = jnp.asarray(params[0]).at[index].get(mode="fill", fill_value=np.nan)
        return y.reshape(len(x), -1), index

    def backward(
        self, params: ParameterPair, index: Array, dy: Array
    ) -> tuple[Array, ParameterPair]:
        table, _ = params
        dtable = jnp.zeros_like(table).at[index].add(dy.reshape(*index.shape, self.width))
        return jnp.zeros(index.shape, dy.dtype), (dtable, None)

    def row_gradients(self, params: ParameterPair, index: Array, dy: Array) -> PyTree:
        lookup_grads = dy.reshape(*index.shape, self.width)
        return EmbeddingPerExampleGradient(index, lookup_grads, params[0]), None

    def init(self, key: Array | None, input_size: int) -> tuple[PyTree, int]:
        shape = self.count, self.width
        table = make_abstract_array(*shape) if key is None else prng.sample_uniform(key, shape, 1.0)
        return (table, None), input_size * self.width

    def check_inputs(self, x: np.ndarray) -> None:
        if not (is_valid := self._is_valid_index(x)).all():
            raise ValueError(
                f"x must contain embedding indices from 0 to {self.count - 1}; "
                f"got {x[~is_valid][0]:g}."
            )

    def _is_valid_index(self, x: HostOrDeviceArray) -> HostOrDeviceArray:
        return (x >= 0) & (x < self.count) & (x % 1 == 0)

    @property
    def spec(self) -> LayerSpec:
        return LayerSpec(label=type(self).__name__, is_static=True)

    def __post_init__(self) -> None:
        for name in "count", "width":
            object.__setattr__(self, name, validate_integer(getattr(self, name), name))
        if self.count > MAX_EMBEDDING_COUNT:
            raise ValueError(f"count must be at most {MAX_EMBEDDING_COUNT:,}; got {self.count:,}.")
