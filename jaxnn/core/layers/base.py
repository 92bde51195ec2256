"""The layer interface: ten methods, `sublayers`, and a declared specification."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxnn.core.activations import Activation
from jaxnn.runtime.types import PyTree

type Cache = PyTree  # the values that `forward` saves for `backward`


class LayerLike(Protocol):
    """The minimal interface of a custom layer, which may also define any member of `Layer`."""

    def init(self, key: Array, input_size: int, /) -> tuple[PyTree, int]: ...

    def forward(self, params: PyTree, x: Array, key: Array | None, /) -> tuple[Array, Cache]: ...


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Declared properties of a layer, assigned to its `spec` attribute.

    Custom layers need at most `label` and `batch_dependent`. The other fields describe the
    built-in layers.

    Args:
        label: The name in the network's table. The default is the class name.
        batch_dependent: Whether the outputs for one row depend on its batch, in which case there
            are no per-example gradients. By default the layer is tested on sample rows.
        activation: The activation that the layer applies last.
        is_static: Whether the class reads only its fields and arguments, and its `backward` is the
            exact gradient. It is then compiled once, without being traced again on each call.
            Its `init` also accepts None as the key, and then needs to return only shapes.
            Subclasses do not inherit these guarantees.
        is_sequential: Whether `sublayers` run in order on the input and produce the last columns
            of the output. The layer's parameters and cache are then those of that forward pass.
        uses_autodiff: Whether autodiff computes the backward pass.
        split_grads: Maps the layer's gradients to the `dW` and `db` that `trace` returns.
        remove_activation: Returns a copy of the layer without `activation`.
        freeze_statistics: Returns a copy of the layer that always uses its stored statistics.

    >>> class Center:
    ...     spec = jaxnn.LayerSpec(label="Batch centering", batch_dependent=True)
    ...     def init(self, key, input_size):
    ...         return (None, None), input_size
    ...     def forward(self, params, x, key):
    ...         return x - x.mean(axis=0, keepdims=True), None
    >>> "Batch centering" in str(jaxnn.Network(2, [Center()], "squared_error"))
    True
    """

    label: str = ""
    batch_dependent: bool | None = None
    activation: Activation | None = None
    is_static: bool = False
    is_sequential: bool = False
    uses_autodiff: bool = False
    split_grads: Callable[[PyTree], tuple[PyTree, PyTree]] | None = None
    remove_activation: Callable[[], LayerLike] | None = None
    freeze_statistics: Callable[[], LayerLike] | None = None


class Layer:
    """One layer of a network. It must be hashable, for example a `@dataclass(frozen=True)`.

    Define `init` and `forward`, and `backward` unless autodiff should compute it. The other members
    have defaults, which also apply to classes that do not inherit from `Layer`. The first axis of
    `x` is the batch axis.

    Attributes:
        sublayers: The child layers of a container. Their fixed arrays, penalties and running
            statistics then apply inside the container.
        spec: A `LayerSpec` with the layer's declared properties.

    >>> from dataclasses import dataclass
    >>> @dataclass(frozen=True)
    ... class Shift(jaxnn.Layer):
    ...     def init(self, key, input_size):
    ...         return (np.zeros(input_size), None), input_size
    ...     def forward(self, params, x, key):
    ...         return x + params[0][None], None
    ...     def backward(self, params, cache, dy):
    ...         return dy, (dy.sum(axis=0), None)
    >>> jaxnn.check_layer(Shift(), np.eye(3)).ok
    True
    """

    if TYPE_CHECKING:

        @property
        def sublayers(self) -> Sequence[LayerLike]: ...

        @property
        def spec(self) -> LayerSpec: ...
    else:  # Unlike properties, class attributes can be overridden by dataclass fields.
        sublayers, spec = (), LayerSpec()

    def init(self, key: Array, input_size: int, /) -> tuple[PyTree, int]:
        """Return the initial parameters for rows of `input_size` values, and the output size."""
        raise NotImplementedError

    def forward(self, params: PyTree, x: Array, key: Array | None, /) -> tuple[Array, Cache]:
        """Return the outputs and a cache for `backward`. `key` is None outside training."""
        raise NotImplementedError

    def backward(self, params: PyTree, cache: Cache, dy: Array, /) -> tuple[Array, PyTree]:
        """Return the gradients of the inputs and of `params`, given the output gradient `dy`."""
        raise NotImplementedError

    def penalised_arrays(self, params: PyTree, /) -> PyTree:
        """Return a mask like `params` of the arrays that `l1` and `l2` regularize.

        The default selects the matrices.
        """
        return jax.tree.map(lambda array: len(array.shape) > 1, params)

    def fixed_arrays(self, params: PyTree, /) -> PyTree:
        """Return a mask like `params` of the non-trainable arrays.

        If a layer does not define this method, the arrays that no gradient can reach are fixed.
        """
        return jax.tree.map(lambda array: False, params)

    def after_batch(self, params: PyTree, cache: Cache, /) -> PyTree:
        """Return `params` with the running statistics, which are fixed arrays, updated."""
        return params

    def shown_in_trace(self, cache: Cache, y: Array, dy: Array, /) -> tuple[Array, Array]:
        """Return the pre-activation `z` and its gradient `delta`, which `trace` reports."""
        return y, dy

    def row_gradients(self, params: PyTree, cache: Cache, dy: Array, /) -> PyTree:
        """Return the per-example gradients: per array, an `Outer` or an array with a batch axis.

        The default returns None, and they are computed by applying `vmap` to `backward`.
        """
        return None

    def saved_settings(self) -> dict[str, Any] | None:
        """Return the constructor arguments as JSON, so that `load` needs only the class."""
        return None

    def check_inputs(self, x: np.ndarray, /) -> None:
        """Raise a ValueError if `x` is invalid. This is called on a network's first layer."""


def copy_with_field[T](layer: T, name: str, value: object) -> T:
    """Copy a frozen `layer` and set one field, without calling a subclass's custom constructor."""
    result = copy.copy(layer)
    object.__setattr__(result, name, value)
    return result


def make_abstract_array(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, np.float32)
