"""`Model`, which is all that the loop knows about what it trains, and that of a plain network."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Number
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import api, backpropagation, prng
from jaxnn.core.backpropagation import Batch, GradientResult
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.core.validation import validate_clip
from jaxnn.runtime.jaxpr import is_prng_key
from jaxnn.runtime.pytrees import is_array, is_float_array
from jaxnn.runtime.signatures import get_signature, select_keywords
from jaxnn.runtime.types import PyTree
from jaxnn.training.config import Dataset, Networks, StepConfig
from jaxnn.training.models import layout
from jaxnn.training.models.params import get_networks
from jaxnn.training.models.stacking import create_stacked_layout

TRANSFORM_STREAM = 2**30  # folded into a step's key; far above the indices that layers fold in


class StepInputs(NamedTuple):
    """What the loop passes to one step."""

    batch: Batch
    is_padded: Array | bool = False  # whether the batch ends in rows of zero weight
    step: Array | int = 0  # the number of completed steps, as the user counts them
    run_key_data: Array | np.ndarray = prng.ZERO_KEY_DATA


class Model(ABC):
    """A model whose `params` hold only floating-point arrays.

    Attributes:
        config: The definition of the step.
        networks: The networks in `config.net`, from `get_networks`.
        trainable: For each leaf of `params`, whether the optimizer updates it.
        has_statistics: Whether `compute_gradient` updates running statistics.
    """

    def __init__(self, config: StepConfig) -> None:
        self.config, self.networks = config, get_networks(config.net)
        self.has_statistics = any(net.has_statistics for net in self.networks.values())
        self.trainable = [not is_fixed for net in self.networks.values() for is_fixed in net.fixed]

    @abstractmethod
    def compute_gradient(self, params: PyTree, inputs: StepInputs) -> tuple[GradientResult, PyTree]:
        """Return the gradient on one batch before its transform, and the auxiliary values."""

    @abstractmethod
    def compute_validation_cost(self, params: PyTree, data: Dataset, step: Array) -> Array:
        """Return the cost in inference mode."""

    def compute_outputs(self, params: PyTree, x: Array) -> Array:
        """Return what a metric receives, which requires a single network."""
        return api.forward(self.networks[None], params, x)

    def replace_frozen(self, params: PyTree, source: PyTree) -> PyTree:
        """Return `params` with each leaf that is not trainable taken from `source`."""
        choices = zip(self.trainable, jax.tree.leaves(params), jax.tree.leaves(source), strict=True)
        leaves = [leaf if is_trainable else other for is_trainable, leaf, other in choices]
        return jax.tree.unflatten(jax.tree.structure(params), leaves)


class NetworkModel(Model):
    """Minimises the cost of a single network."""

    def compute_gradient(self, params: Params, inputs: StepInputs) -> tuple[GradientResult, PyTree]:
        batch = transform_batch(self.config, inputs.batch)
        dtype = inputs.batch.normalized_weights.dtype
        arguments = self.networks[None], dtype, params, batch._replace(x=batch.x.astype(dtype))
        # `call_compiled` reuses the trace of a network that contains no user-defined code.
        if self.config.gradient == "autodiff":
            return api.call_compiled(backpropagation.compute_autodiff_gradient, *arguments), {}
        clip = validate_clip(self.config.clip)
        return api.call_compiled(api.compute_batch_gradient, *arguments, clip), {}

    def compute_validation_cost(self, params: Params, data: Dataset, step: Array) -> Array:
        return api.call_compiled(
            _compute_validation_loss, self.networks[None], data.x.dtype, params, data
        )


def _compute_validation_loss(net: Network, params: Params, data: Dataset) -> Array:
    """Return the mean loss in inference mode, without the penalties."""
    logits = backpropagation.compute_logits(net, params, data.x)
    weights = backpropagation.normalize_weights(data.x, data.weights)
    return backpropagation.compute_mean_loss(net, logits, data.y, weights)


class FlatModel(NetworkModel):
    """A network without fixed arrays, whose parameters are in a flat layout."""

    def __init__(self, config: StepConfig, flat_layout: layout.Layout) -> None:
        super().__init__(config)
        self.layout, self.trainable = flat_layout, [True]

    def compute_gradient(self, params: PyTree, inputs: StepInputs) -> tuple[GradientResult, PyTree]:
        result, auxiliary = super().compute_gradient(self.layout.unpack(params), inputs)
        return GradientResult(result.cost, self.layout.pack(result.grads), params), auxiliary

    def compute_validation_cost(self, params: PyTree, data: Dataset, step: Array) -> Array:
        return super().compute_validation_cost(self.layout.unpack(params), data, step)

    def compute_outputs(self, params: PyTree, x: Array) -> Array:
        return super().compute_outputs(self.layout.unpack(params), x)


def select_layout(config: StepConfig, params: PyTree, can_stack: bool = True) -> layout.Layout:
    """Return the fastest layout that the step allows. Only a single run `can_stack`."""
    net = config.net
    is_plain_step = config.objective is None and config.clip is None
    if not (isinstance(net, Network) and is_plain_step and layout.is_elementwise(config.optimizer)):
        return layout.UNPACKED_LAYOUT
    if can_stack and (stacked_layout := create_stacked_layout(net, params)):
        return stacked_layout
    can_flatten = net.size <= layout.MAX_FLAT_PARAMETER_COUNT and not any(net.fixed)
    return layout.create_flat_layout(params) if can_flatten else layout.UNPACKED_LAYOUT


def transform_batch(config: StepConfig, batch: Batch) -> Batch:
    """Apply any transform, and check that it keeps the rows and gives a network its shapes."""
    if config.transform is None:
        return batch
    result = config.transform(batch.x, batch.y, prng.fold_in(batch.key, TRANSFORM_STREAM))  # type: ignore[arg-type]
    net, row_count = config.net, len(batch.x)
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(result)]
    is_valid = all(shape[:1] == (row_count,) for shape in shapes)
    expected = f"{row_count} rows"
    if isinstance(net, Network) and config.objective is None:
        x_shape, y_shape = (row_count, net.inputs), (row_count, net.loss.target_width(net.outputs))
        is_valid = shapes in ([x_shape, batch.y.shape], [x_shape, y_shape])
        expected = f"shapes {x_shape} and {batch.y.shape}"
    if not (is_valid and isinstance(result, tuple | list) and len(result) == 2):
        raise ValueError(f"transform must return (x, y) with {expected}; got shapes {shapes}.")
    dtype = batch.normalized_weights.dtype
    x, y = jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float_array(leaf) else leaf, result)
    return batch._replace(x=x, y=y)


def bind_network(function: Callable[..., PyTree], net: Networks) -> Callable[..., PyTree]:
    """Return `function` with `net` bound to its parameter named `net`, if it has one."""
    parameter = get_signature(function).parameters.get("net")
    if parameter is None or net is None:
        return function
    if parameter.default not in (parameter.empty, None, net):
        raise ValueError(
            "A parameter named net receives the run's network; got one whose default is a "
            "different network. Remove the default, or rename the parameter to keep it."
        )
    return partial(function, net=net)


def select_arguments[T](candidates: Iterable[object], values: Mapping[str, T]) -> dict[str, T]:
    """Return the `values` that any function among `candidates` has a parameter for."""
    functions = filter(callable, candidates)
    return {name: values[name] for item in functions for name in select_keywords(item, values)}


def compute_records(config: StepConfig, params: PyTree, **step_values: PyTree) -> dict[str, PyTree]:
    """Call each record with the `step_values` that it names, and `params` as any other first."""
    records: dict[str, PyTree] = OrderedDict()  # JAX would sort the keys of a dict
    for name, record in (config.record or {}).items():
        function = bind_network(record, config.net)
        first_names = list(get_signature(function).parameters)[:1]
        try:
            if set(first_names) - set(step_values):
                records[name] = function(params, **select_keywords(function, step_values))
            else:
                records[name] = function(
                    **select_keywords(function, step_values | {"params": params})
                )
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                f"record[{name!r}] runs on the device, so it must be JAX code, without NumPy or "
                f"float(); got {type(error).__name__}."
            ) from error
    return jax.tree.map(_convert_to_array, records)


def _convert_to_array(leaf: PyTree) -> Array | None:
    """Return a number as an array, and None for any other leaf, such as a function."""
    is_numeric = isinstance(leaf, Number) or (is_array(leaf) and not is_prng_key(leaf))
    return jnp.asarray(leaf) if is_numeric else None
