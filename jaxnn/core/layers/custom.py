"""The adapter that gives a custom layer the complete `Layer` interface."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partialmethod
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.core import prng
from jaxnn.core.layers.base import Cache, Layer, LayerLike, LayerSpec
from jaxnn.core.transformations.custom_derivatives import (
    attach_layer_backward,
    custom_derivatives_enabled,
)
from jaxnn.runtime.types import PyTree

# A container must apply these methods of its sublayers, or their arrays are trained incorrectly.
STATE_METHODS = ("fixed_arrays", "penalised_arrays", "after_batch")


class AdapterCache(NamedTuple):
    x: Array
    key: Array | None
    layer_cache: Cache


@dataclass(frozen=True)
class LayerWrapper(Layer):
    """A layer that delegates each method that it does not override to `layer`."""

    layer: LayerLike

    def _delegate(self, name: str, *arguments: object) -> Any:
        """Call the method `name` of `layer`, or else the default of `Layer`."""
        method = getattr(self.layer if defines_method(self.layer, name) else super(), name)
        return method(*(a.layer_cache if isinstance(a, AdapterCache) else a for a in arguments))


for _name in [name for name, member in vars(Layer).items() if callable(member) and name[0] != "_"]:
    setattr(LayerWrapper, _name, partialmethod(LayerWrapper._delegate, _name))


class CustomLayerAdapter(LayerWrapper):
    """Supplies the defaults of `Layer`, an autodiff backward pass, and support for `sublayers`."""

    def init(self, key: Array | None, input_size: int) -> tuple[PyTree, int]:
        if key is not None:
            return self.layer.init(key, input_size)
        with jax.ensure_compile_time_eval():  # `layer` may convert the key to a NumPy seed
            return self.layer.init(prng.wrap_key_data(prng.ZERO_KEY_DATA), input_size)

    def _run_forward(self, params: PyTree, x: Array, key: Array | None) -> tuple[Array, Cache]:
        result = self.layer.forward(params, x, key)
        y, cache = result if isinstance(result, tuple | list) else (result, None)
        return y, AdapterCache(x, key, cache)

    def forward(self, params: PyTree, x: Array, key: Array | None) -> tuple[Array, Cache]:
        y, cache = self._run_forward(params, x, key)
        if custom_derivatives_enabled.value and defines_current_method(self.layer, "backward"):
            y = attach_layer_backward(self._run_forward, self.backward)(params, x, key)
        return y, cache

    def backward(self, params: PyTree, cache: AdapterCache, dy: Array) -> tuple[Array, PyTree]:
        if defines_method(self.layer, "backward"):
            return self._delegate("backward", params, cache, dy)
        _, vjp = jax.vjp(lambda x, p: self._run_forward(p, x, cache.key)[0], cache.x, params)
        return vjp(dy)

    def row_gradients(self, params: PyTree, cache: AdapterCache, dy: Array) -> PyTree:
        is_defined = defines_current_method(self.layer, "row_gradients")
        return self._delegate("row_gradients", params, cache, dy) if is_defined else None

    def after_batch(self, params: PyTree, cache: AdapterCache) -> PyTree:
        has_statistics = any("after_batch" in list_state_methods(s) for s in self.sublayers)
        if not has_statistics or defines_current_method(self.layer, "after_batch"):
            return self._delegate("after_batch", params, cache)
        leaves, structure = jax.tree.flatten(params)
        # XLA eliminates the repeated forward passes as common subexpressions.
        for child, indices, x, key in record_sublayer_calls(self.layer, params, cache.x, cache.key):
            child_params = jax.tree.map(leaves.__getitem__, indices)
            updated = child.after_batch(child_params, child.forward(child_params, x, key)[1])
            for index, leaf in zip(jax.tree.leaves(indices), jax.tree.leaves(updated), strict=True):
                leaves[index] = leaf
        return jax.tree.unflatten(structure, leaves)

    @property
    def sublayers(self) -> Sequence[LayerLike]:
        return getattr(self.layer, "sublayers", ())

    @property
    def spec(self) -> LayerSpec:
        declared = getattr(self.layer, "spec", None)
        spec = declared if isinstance(declared, LayerSpec) else LayerSpec()
        return replace(
            spec,
            label=spec.label or type(self.layer).__name__,
            is_static=False,
            is_sequential=spec.is_sequential and not _is_outdated(self.layer, "spec"),
            uses_autodiff=spec.uses_autodiff or not defines_method(self.layer, "backward"),
        )


def adapt_layer(layer: LayerLike, name: str = "layer") -> Layer:
    """Validate `layer` and return it with every member of `Layer`. Errors refer to it as `name`."""
    if (
        isinstance(layer, Layer)
        and "spec" in vars(type(layer))  # a subclass does not inherit the guarantees of a spec
        and (isinstance(layer, LayerWrapper) or getattr(layer.spec, "is_static", False))
    ):
        return layer
    if not _is_layer(layer):
        raise ValueError(
            f"{name} must be a layer instance, which must define init and forward; got {layer!r}."
        )
    try:
        hash(layer)
    except TypeError as error:
        raise ValueError(
            f"{name} must be hashable, for example a @dataclass(frozen=True); got {error}."
        ) from None
    _validate_sublayers(layer, name)
    return CustomLayerAdapter(layer)


def unwrap_layer(layer: Any) -> Any:
    """Return the object that was passed to `adapt_layer`."""
    return layer.layer if isinstance(layer, CustomLayerAdapter) else layer


def defines_method(layer: object, name: str) -> bool:
    """Return whether `layer` has a method `name` other than the default of `Layer`."""
    method = getattr(unwrap_layer(layer), name, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(Layer, name)


def defines_current_method(layer: object, name: str) -> bool:
    """Like `defines_method`, but exclude a method that was written for overridden passes."""
    return defines_method(layer, name) and not _is_outdated(layer, name)


def _is_outdated(layer: object, name: str) -> bool:
    """Return whether `name` comes from a base class whose passes a subclass overrides."""
    subclasses = takewhile(lambda cls: name not in vars(cls), type(layer).__mro__)
    return any("forward" in vars(cls) or "backward" in vars(cls) for cls in subclasses)


def list_state_methods(layer: LayerLike) -> set[str]:
    """Return the names in `STATE_METHODS` that `layer` or a layer inside it defines."""
    adapted = adapt_layer(layer)
    names = () if adapted.spec.is_sequential else STATE_METHODS
    defined = {name for name in names if defines_method(layer, name)}
    return defined.union(*map(list_state_methods, adapted.sublayers))


def freeze_statistics(layer: LayerLike) -> LayerLike:
    """Return a copy of `layer` that uses its stored statistics in training too."""
    adapted = adapt_layer(layer)
    if adapted.spec.freeze_statistics:
        return adapted.spec.freeze_statistics()
    is_container = adapted.sublayers and "after_batch" in list_state_methods(layer)
    return _substitute_sublayers(layer, freeze_statistics) if is_container else layer


def _is_layer(value: object) -> bool:
    is_instance = not isinstance(value, type)
    return is_instance and defines_method(value, "init") and defines_method(value, "forward")


def _list_layers_in(attribute: str, value: object) -> list[LayerLike]:
    """Return the layers in the `value` of an attribute, which may nest tuples, lists and dicts."""
    leaves = [] if attribute.startswith("__") else jax.tree.leaves(value, is_leaf=_is_layer)
    return list(filter(_is_layer, leaves))


def _iterate_attribute_layers(layer: LayerLike) -> Iterator[tuple[str, LayerLike]]:
    """Yield the name of each attribute of `layer` with each layer in that attribute."""
    for attribute in dir(layer):
        # A property may raise any exception, and a dict with unsortable keys is not a pytree.
        with suppress(Exception):
            children = _list_layers_in(attribute, getattr(layer, attribute))
            yield from ((attribute, child) for child in children)


def _validate_sublayers(layer: LayerLike, name: str) -> None:
    """Raise a ValueError if an attribute of `layer` is an undeclared sublayer that has state."""
    sublayers = getattr(layer, "sublayers", ())
    if not isinstance(sublayers, Sequence) or not all(map(_is_layer, sublayers)):
        raise ValueError(f"{name}.sublayers must be a sequence of layers; got {sublayers!r}.")
    for attribute, child in _iterate_attribute_layers(layer):
        ignored = [m for m in list_state_methods(child) if not defines_method(layer, m)]
        if ignored and not (isinstance(layer, LayerWrapper) or unwrap_layer(child) in sublayers):
            raise ValueError(
                f"{name} ({type(layer).__name__}) has a {type(child).__name__} in attribute "
                f"{attribute!r}, whose {' and '.join(sorted(ignored))} would be ignored. "
                "Add a `sublayers` property that returns its child layers."
            )


def _substitute_sublayers(container: Any, convert: Callable[[LayerLike], LayerLike]) -> LayerLike:
    """Return a copy of `container` whose attributes have `convert(child)` for each sublayer."""

    def substitute_layer(value: Any) -> object:
        return convert(value) if _is_layer(value) and value in container.sublayers else value

    # Intercepting attribute access covers fields, class attributes and properties alike.
    class SubstitutedContainer(type(container)):  # type: ignore[misc]
        __slots__ = ()

        def __getattribute__(self, name: str) -> object:
            value = super().__getattribute__(name)
            has_layers = _list_layers_in(name, value)
            return jax.tree.map(substitute_layer, value, is_leaf=_is_layer) if has_layers else value

    result = copy.copy(container)
    object.__setattr__(result, "__class__", SubstitutedContainer)
    return result


def record_sublayer_calls(
    container: Any, params: PyTree, x: Array, key: Array | None
) -> list[tuple[Layer, PyTree, Array, Array | None]]:
    """Run `container.forward`, and return `(sublayer, indices, x, key)` for each call it makes.

    `indices` is like the sublayer's parameters, with the index of each array among the leaves of
    `params`. Arrays are matched by identity, so the container may nest them in any way.
    """
    params = jax.tree.map(jnp.copy, params)  # makes every leaf a distinct object
    leaf_indices = {id(leaf): index for index, leaf in enumerate(jax.tree.leaves(params))}
    calls = []

    class CallRecorder(CustomLayerAdapter):
        def forward(self, params: PyTree, x: Array, key: Array | None) -> tuple[Array, Cache]:
            if all(id(leaf) in leaf_indices for leaf in jax.tree.leaves(params)):
                indices = jax.tree.map(lambda leaf: leaf_indices[id(leaf)], params)
                calls.append((adapt_layer(self.layer), indices, x, key))
            return self.layer.forward(params, x, key)

        def __getattr__(self, name: str) -> object:
            return getattr(self.layer, name)

    _substitute_sublayers(container, CallRecorder).forward(params, x, key)
    for child in container.sublayers:
        if list_state_methods(child) and adapt_layer(child) not in [layer for layer, *_ in calls]:
            raise ValueError(
                f"{type(container).__name__}.forward must call the forward method of its sublayer "
                f"{child!r} through an attribute of self, with unmodified arrays from params."
            )
    return calls
