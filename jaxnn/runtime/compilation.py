"""`jax.jit` with compiler options, and with a cache that holds a bounded number of executables."""

import threading
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import jax

from jaxnn.runtime.compiler_options import CompilerOptions, resolve_compiler_options
from jaxnn.runtime.precision import is_traced
from jaxnn.runtime.tracing import TracedFunction, trace_function
from jaxnn.runtime.types import PyTree

type JitBuilder = Callable[[Callable[..., PyTree], Any], Callable[..., PyTree]]


def jit_with_options(
    function: Callable[..., PyTree], options: CompilerOptions, **jit_arguments: Any
) -> Callable[..., PyTree]:
    """Return `jax.jit(function)` with `options`. It cannot be called inside another `jit`."""
    return jax.jit(function, compiler_options=resolve_compiler_options(options), **jit_arguments)


def _jit_partial(function: Callable[..., PyTree], static: Hashable) -> Callable[..., PyTree]:
    return jax.jit(partial(function, static))


class CompilationCache:
    """A least-recently-used cache of at most `max_size` compiled functions.

    A jitted function keeps an executable for every shape that it has been called with. Here each
    combination of shapes has its own jitted function, so evicting an entry frees its executable.
    `build(function, static)` creates that jitted function.
    """

    def __init__(self, max_size: int, build: JitBuilder = _jit_partial) -> None:
        self._lock = threading.Lock()  # without it, two threads could compile the same function
        self._get_jitted = lru_cache(max_size)(lambda function, static, *_: build(function, static))

    def call(self, function: Callable[..., PyTree], static: Hashable, *arguments: PyTree) -> PyTree:
        """Return `function(static, *arguments)`, compiled.

        `function` and `static` are the cache key, so they must not read any variable that can
        change. User-defined code goes through `retrace_and_call`, or is a `TracedFunction` in
        `arguments`.
        """
        leaves, structure = jax.tree_util.tree_flatten(arguments)
        shapes = [getattr(leaf, "shape", None) for leaf in leaves]
        with self._lock:
            jitted = self._get_jitted(function, static, structure, *shapes)
        return jitted(*arguments)

    def retrace_and_call(
        self, function: Callable[..., PyTree], static: object, *arguments: PyTree
    ) -> PyTree:
        """Return `function(static, *arguments)`, retraced, and compiled if the trace is new.

        Under a JAX transformation the function is called directly. The enclosing trace then sees
        the current code, including its custom derivative rules.
        """
        if is_traced(arguments):
            return function(static, *arguments)
        traced = trace_function(partial(function, static), *arguments)
        if is_traced(traced):
            return function(static, *arguments)
        return self.call_traced(traced, *arguments)

    def call_traced(self, function: TracedFunction, *arguments: PyTree) -> PyTree:
        """Return `function(*arguments)`, compiled once for all traces with the same program."""
        return self.call(_call_traced, None, function, *arguments)


def _call_traced(_: None, function: TracedFunction, *arguments: PyTree) -> PyTree:
    return function(*arguments)
