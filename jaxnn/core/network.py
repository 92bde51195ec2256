"""The immutable description of a network, and the initialization of its parameters."""

import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxnn.core import prng
from jaxnn.core.activations import ACTIVATIONS
from jaxnn.core.layers import structure
from jaxnn.core.layers.base import LayerLike
from jaxnn.core.layers.containers import init_layers
from jaxnn.core.layers.custom import adapt_layer, defines_method, list_state_methods
from jaxnn.core.layers.normalization import BATCH_STATISTIC_TAG
from jaxnn.core.layers.structure import LayerNode
from jaxnn.core.losses import Loss, resolve_loss
from jaxnn.core.transformations.liveness import has_tag, try_trace
from jaxnn.core.transformations.probes import returns_probabilities
from jaxnn.core.types import WriteOnce, validate_integer, validate_non_negative
from jaxnn.runtime.precision import is_traced, run_in_dtype
from jaxnn.runtime.types import HostOrDeviceArray, PyTree

type LayerPath = tuple[int, ...]  # (2, 0) is the first layer inside the container at index 2


@dataclass(init=False, repr=False)
class Network(WriteOnce):
    """An immutable, hashable description of a network. It prints as a table of its layers.

    Args:
        inputs: The number of input features.
        layers: Built-in or custom layers. If the loss has a link function and the last layer has no
            activation, that layer's outputs are the logits.
        loss: A name, a loss from `jaxnn.losses`, or a custom `Loss`.
        l1: Adds `l1 · Σ|W|` over the weight matrices to the cost. Biases and gains are excluded.
        l2: Adds `l2/2 · ΣW²` over the same matrices.

    Attributes:
        outputs: The number of outputs per row.
        output: The name of the output activation.
        size: The number of parameters, including non-trainable ones.
        shapes: The parameters, as `jax.ShapeDtypeStruct`s.
        fixed: For each leaf of the parameters, whether it is non-trainable.
        penalised: For each leaf of the parameters, whether `l1` and `l2` apply to it.

    >>> layers = [jaxnn.Dense(8, "tanh"), jaxnn.Dense(3, "softmax")]
    >>> jaxnn.Network(4, layers, "cross_entropy").outputs
    3
    """

    inputs: int
    layers: tuple[LayerLike, ...]
    loss: Loss
    l1: float
    l2: float

    def __init__(
        self,
        inputs: int,
        layers: Sequence[LayerLike],
        loss: Loss | str,
        l1: float = 0.0,
        l2: float = 0.0,
    ) -> None:
        self.inputs, self.layers = validate_integer(inputs, "inputs"), tuple(layers)
        self.loss = resolve_loss(loss)
        self.l1, self.l2 = validate_non_negative(l1, "l1"), validate_non_negative(l2, "l2")
        if not self.layers:
            raise ValueError("layers must contain at least one layer; got an empty sequence.")

        # `parts` are the layers with the complete interface. `body` computes the input of the loss.
        self.parts = [adapt_layer(layer, f"layers[{i}]") for i, layer in enumerate(self.layers)]
        *hidden_layers, last_layer = self.parts
        if self.loss.link and last_layer.spec.remove_activation:
            last_layer = adapt_layer(last_layer.spec.remove_activation())
        self.body = [*hidden_layers, last_layer]

        self.nodes = structure.describe_layers(self.parts, self.inputs)
        self.shapes = [node.shapes for node in self.nodes]
        self.declared_fixed = np.concatenate([node.declared_fixed for node in self.nodes]).tolist()
        self.fixed = np.concatenate([node.fixed for node in self.nodes]).tolist()
        self.penalised = np.concatenate([node.penalised for node in self.nodes]).tolist()
        self.outputs, self.size = self.nodes[-1].output_size, count_parameters(self.shapes)
        activation = self.parts[-1].spec.activation
        self.output = activation.name if activation else self.loss.link or "identity"
        self.is_static = self.loss.is_static and all(map(structure.is_static_layer, self.parts))
        self._hash = hash((self.inputs, self.layers, self.loss, self.l1, self.l2))
        _validate_output(self)
        for path, node in iterate_layers(self):
            _validate_layer(self, path, node)

    @cached_property
    def has_statistics(self) -> bool:
        """Whether a training batch may update running statistics, as in batch normalization."""
        return any(map(structure.has_statistics, set(self.nodes)))

    @cached_property
    def is_random(self) -> bool:
        """Whether the outputs in training may depend on the key, as they do with dropout."""
        return any(map(structure.is_random, set(self.nodes)))

    def autodiff_parts(self) -> list[str]:
        """Return the names of the components that have no hand-written derivative."""
        names = [name for layer in self.parts for name in structure.list_autodiff_parts(layer)]
        loss_names = [] if self.loss.derivative else [f"the loss {self.loss.name}"]
        return list(dict.fromkeys(names + loss_names))

    def __hash__(self) -> int:  # cached because each call looks up its compiled code by the hash
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Network, (self.inputs, self.layers, self.loss, self.l1, self.l2)

    def __repr__(self) -> str:
        penalties = [f"{n} {value:g}" for n, value in (("l1", self.l1), ("l2", self.l2)) if value]
        loss_label = self.loss.label() + ("" if self.loss.derivative else " (autodiff)")
        rows = [
            ("layer", "kind", "shapes", "parameters"),
            *(_format_row(path, node) for path, node in iterate_layers(self)),
            ("loss", ", ".join([loss_label, *penalties]), "", f"{self.size:,}"),
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        row_format = "{{:{}}}  {{:{}}}  {{:{}}}  {{:>{}}}".format(*widths)
        return "\n".join(row_format.format(*row).rstrip() for row in rows)


def _format_row(path: LayerPath, node: LayerNode) -> tuple[str, str, str, str]:
    label = "  " * (len(path) - 1) + node.layer.spec.label
    if node.children:
        return format_layer_path(path), label, "", ""
    label += " (autodiff)" if structure.list_autodiff_parts(node.layer) else ""
    shapes = " ".join(str(leaf.shape) for leaf in jax.tree.leaves(node.shapes))
    return format_layer_path(path), label, shapes, f"{count_parameters(node.shapes):,}"


def count_parameters(shapes: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def iterate_layers(net: Network) -> Iterator[tuple[LayerPath, LayerNode]]:
    """Yield the path and the node of every layer, each container before its sublayers."""

    def visit_nodes(parent: LayerPath, nodes: list[LayerNode]) -> Iterator:
        for index, node in enumerate(nodes):
            yield (*parent, index), node
            yield from visit_nodes((*parent, index), node.children)

    return visit_nodes((), net.nodes)


def format_layer_path(path: Sequence[int]) -> str:
    return ".".join(map(str, path))


def _validate_layer(net: Network, path: LayerPath, node: LayerNode) -> None:
    spec, is_last = node.layer.spec, path == (len(net.layers) - 1,)
    name = f"Layer {format_layer_path(path)} ({spec.label})"
    if spec.activation and spec.activation.name == "softmax" and not is_last:
        raise ValueError(
            "softmax is supported only as the output activation; "
            f"got it in hidden layer {format_layer_path(path)}."
        )
    is_built_in_container = spec.is_static and node.children  # each child is validated separately
    if is_built_in_container or structure.is_static_layer(node.layer):
        return
    jaxpr = try_trace(node.compute_outputs, *node.abstract_arguments)
    knows_fixed_arrays = spec.is_static or defines_method(node.layer, "fixed_arrays")
    if jaxpr is None and node.fixed.size and not knows_fixed_arrays:
        warnings.warn(
            f"{name} cannot be traced with {structure.ABSTRACT_ROW_COUNT} rows, so all of its "
            "arrays are trained, even those that no gradient reaches. Define fixed_arrays to "
            "declare which of them are non-trainable.",
            stacklevel=3,
        )
    ignores_statistics = "after_batch" not in list_state_methods(node.layer)
    if jaxpr and ignores_statistics and has_tag(jaxpr, BATCH_STATISTIC_TAG):
        raise ValueError(
            f"{name} calls a BatchNorm whose running statistics would never be updated. Add a "
            "`sublayers` property that returns its child layers, and call them through an "
            "attribute of self."
        )
    if jaxpr and is_last and jaxpr.out_avals[0].shape[1:] != (net.outputs,):
        raise ValueError(
            f"{name} must return {net.outputs} outputs per row, the size that its init returns; "
            f"got rows with shape {jaxpr.out_avals[0].shape[1:]}."
        )
    link = net.loss.link
    must_return_logits = is_last and not (spec.is_static or spec.activation)
    if link and must_return_logits and returns_probabilities(node, link):
        raise ValueError(
            f"The last layer, {spec.label}, already returns probabilities, and the loss "
            f"{net.loss.name} would apply {link} to them again. Return the logits instead."
        )


def _validate_output(net: Network) -> None:
    link = net.loss.link
    if link not in (None, "sigmoid", "softmax"):
        raise ValueError(f"The link of a loss must be 'sigmoid', 'softmax' or None; got {link!r}.")
    if link and net.parts[-1].spec.activation not in (None, ACTIVATIONS[link]):
        raise ValueError(
            f"The loss {net.loss.name} requires the built-in output activation {link!r}; "
            f"got {net.output!r}."
        )
    if net.output == "softmax" and net.outputs < 2:
        raise ValueError(
            "softmax requires two or more outputs; got 1. "
            "For two classes and one output, use sigmoid with binary_cross_entropy."
        )
    net.loss.target_width(net.outputs)


def init(
    net: Network | Mapping[str, Network], key: Array, dtype: DTypeLike | None = None
) -> PyTree:
    """Return the initial parameters of a network.

    Args:
        net: The network, or a dict of networks. Each entry's key is derived from its name.
        key: A JAX key, such as `jax.random.key(0)`.
        dtype: The dtype of the parameters. The default is float32, or float64 in 64-bit mode.

    Returns:
        A list with one entry per layer, which is `(W, b)` for a dense layer. For a dict of
        networks, a dict of such lists.

    >>> [(W, b)] = jaxnn.init(jaxnn.mlp([4, 3]), jax.random.key(0))
    >>> W.shape, b.shape
    ((4, 3), (3,))
    """
    if isinstance(net, Mapping):
        return {
            name: init(network, prng.fold_in(key, zlib.crc32(str(name).encode()) // 2), dtype)
            for name, network in net.items()
        }
    if not isinstance(net, Network):
        raise ValueError(f"net must be a Network or a dict of networks; got {type(net).__name__}.")
    dtype = np.dtype(dtype or jax.dtypes.canonicalize_dtype(float))
    key_data = prng.get_key_data(key)  # rejects None, for which layers would return only shapes
    params, _ = init_layers(net.parts, key_data, net.inputs)  # type: ignore[arg-type]

    def cast_array(leaf: Array) -> HostOrDeviceArray:
        return leaf.astype(dtype) if is_traced(leaf) else np.asarray(leaf, dtype)

    return run_in_dtype(dtype, lambda: jax.device_put(jax.tree.map(cast_array, params)))
