"""The compilation cache runs the current code, compiles once per trace and frees executables."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnn.runtime.compilation import CompilationCache
from jaxnn.runtime.tracing import trace_function

X = np.array([-1.5, 0.5, 2.0], np.float32)


def call_current(cache, function, x=X):
    return cache.retrace_and_call(lambda _, x: function(x), None, x)


@pytest.mark.parametrize(
    "build",
    [
        lambda value: lambda x: value * jax.nn.relu(x),
        lambda value: lambda x: x + np.arange(3, dtype=np.float32) * np.float32(value),
        lambda value: lambda x: jnp.arange(3) < int(value),
        lambda value: lambda x: jax.lax.cond(x[0] < 0, lambda: value * x, lambda: x - value),
        lambda value: lambda x: jax.lax.cond(x[0] > 0, lambda: value * x, lambda: x - value),
    ],
    ids=["float", "array", "integer", "true branch", "false branch"],
)
def test_new_constants_are_used_without_compiling(build, compilations):
    cache = CompilationCache(4)
    call_current(cache, build(1.0))
    expected = build(2.0)(X)
    compilations.clear()
    np.testing.assert_array_equal(call_current(cache, build(2.0)), expected)
    assert not compilations


@pytest.mark.parametrize(
    "build",
    [
        lambda value: lambda x: x**value,
        lambda value: lambda x: abs(x) ** (value + 0.5),
        lambda value: lambda x: (jnp.sin if value == 2 else jnp.cos)(x),
        lambda value: lambda x: jnp.roll(x, value),
        lambda value: lambda x: (x - 2 * x) if value == 2 else (2 * x - x),
        lambda value: lambda x: jnp.float32(value),
        lambda value: jax.jit(lambda x: value * x),
        lambda value: jax.jit(lambda x: np.full(3, value, np.float32) * x),
        lambda value: lambda x: jax.lax.scan(lambda total, x: (total + value * x,) * 2, 0.0, x)[1],
        lambda value: lambda x: jax.pure_callback(lambda x: value * x, x, x),
    ],
    ids=[
        "integer power", "float power", "primitive", "static parameter", "operand order",
        "literal output", "nested literal", "nested array", "scan body", "callback",
    ],
)  # fmt: skip
def test_changed_operations_are_recompiled(build):
    cache = CompilationCache(4)
    for value in 2, 3:
        np.testing.assert_allclose(call_current(cache, build(value)), build(value)(X), rtol=1e-6)


def test_changed_custom_derivative_is_used_under_grad():
    cache = CompilationCache(4)
    for factor in 2.0, 3.0:
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvps(lambda tangent, *_, factor=factor: factor * tangent)
        assert jax.grad(lambda x, f=identity: call_current(cache, f, x))(1.0) == factor
        closure_gradient = jax.grad(lambda x, f=identity: call_current(cache, lambda _: f(x)))
        assert closure_gradient(1.0) == factor


def test_evicted_entries_free_their_executables():
    def scale_array(factor, x):
        return factor * x

    cache, executable_counts = CompilationCache(2), []
    for length in range(1, 7):
        assert cache.call(scale_array, 2, np.ones(length, np.float32)).shape == (length,)
        if length in (3, 6):
            gc.collect()
            executable_counts.append(len(jax.devices()[0].client.live_executables()))
    assert executable_counts[1] <= executable_counts[0]


def test_traced_function_preserves_output_structure():
    traced = trace_function(lambda x: {"sum": x.sum(), "pair": (x, None)}, X)
    assert traced(X)["sum"] == 1 and traced.output_shapes["pair"][0].shape == (3,)


def test_function_with_a_nested_constant_key_is_traced_inside_another_trace():
    key, x = jax.random.key(0), np.ones(2, np.float32)

    def add_noise(x):
        return jax.jit(lambda x: x + jax.random.normal(key, x.shape, x.dtype))(x)

    actual = jax.jit(lambda argument: trace_function(add_noise, x)(argument))(x)
    np.testing.assert_allclose(actual, add_noise(x), rtol=1e-6)
