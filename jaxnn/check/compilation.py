"""Compiles the functions under test. A check calls each a few thousand times on small arrays."""

from collections.abc import Callable
from functools import partial

import jax

from jaxnn.core.layers import Layer
from jaxnn.core.layers.structure import is_static_layer
from jaxnn.runtime.compilation import CompilationCache, jit_with_options
from jaxnn.runtime.compiler_options import UNOPTIMIZED_OPTIONS
from jaxnn.runtime.tracing import trace_function
from jaxnn.runtime.types import PyTree

type TreeFunction = Callable[..., PyTree]

# These are raised when code that needs concrete values, such as NumPy code, is traced.
TRACING_ERRORS = jax.errors.JAXTypeError, jax.errors.JAXIndexError, jax.errors.UnexpectedTracerError

# Compiling is most of the cost of a check, so XLA's optimizations are off.
_CACHE = CompilationCache(
    256, lambda function, static: jit_with_options(partial(function, static), UNOPTIMIZED_OPTIONS)
)


def compile_once(function: TreeFunction, *arguments: PyTree) -> TreeFunction:
    """Return `function`, compiled for arguments like `arguments`."""
    return jit_with_options(function, UNOPTIMIZED_OPTIONS).trace(*arguments).lower().compile()  # type: ignore[attr-defined]


def compile_with_cache(function: TreeFunction, *arguments: PyTree) -> TreeFunction:
    """Return `function` for arguments like `arguments`. Equal traces share one executable."""
    return partial(_CACHE.call_traced, trace_function(function, *arguments))


def compile_method(
    function: TreeFunction, component: PyTree, tree: PyTree, *data: PyTree
) -> TreeFunction:
    """Return `function(component, ·, *data)`, where `component` is a network or one of its parts.

    A component with user-defined code is traced again, since that code may have been edited.
    """
    if is_static_layer(component) if isinstance(component, Layer) else component.is_static:
        return lambda tree: _CACHE.call(function, component, tree, *data)
    compiled = compile_with_cache(partial(function, component), tree, *data)
    return lambda tree: compiled(tree, *data)


def call_method(function: TreeFunction, component: PyTree, tree: PyTree, *data: PyTree) -> PyTree:
    """Return `function(component, tree, *data)`, compiled if it can be traced."""
    try:
        return compile_method(function, component, tree, *data)(tree)
    except TRACING_ERRORS:
        return function(component, tree, *data)
