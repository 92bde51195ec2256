import jax
import numpy as np
import pytest

from jaxnn.runtime import compiler_options
from jaxnn.runtime.jaxpr import count_operations


def collect_declared_options():
    """Return every `(name, value)` pair in a constant of the module, however it is nested."""

    def is_option(node):
        return isinstance(node, tuple) and len(node) == 2 and isinstance(node[0], str)

    constants = [value for name, value in vars(compiler_options).items() if name.isupper()]
    return sorted(set(filter(is_option, jax.tree.leaves(constants, is_option))), key=str)


def compile_with_options(options):
    return jax.jit(lambda x: 2 * x, compiler_options=options)(3)


def test_installed_jaxlib_accepts_every_declared_option():
    options = collect_declared_options()
    assert set(options) >= set(compiler_options.get_compiler_options(0))
    for name, value in options:
        assert compile_with_options({name: value}) == 6


def test_unsupported_option_is_dropped(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    options = ("xla_cpu_removed_option", True), ("xla_cpu_enable_fast_math", False)
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_cpu_removed_option"):
        compile_with_options(dict(options))
    assert compiler_options.resolve_compiler_options(options) == dict(options[1:])


def test_cpu_options_are_not_passed_to_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    resolved = compiler_options.resolve_compiler_options(compiler_options.UNOPTIMIZED_OPTIONS)
    assert resolved == {}


def test_operations_are_counted_through_nested_calls():
    x, W = np.ones((5, 3), np.float32), np.ones((3, 7), np.float32)
    jaxpr = jax.make_jaxpr(lambda x, W: jax.lax.tanh(jax.jit(jax.lax.dot)(x, W)))(x, W)
    assert count_operations(jaxpr) == 5 * 3 * 7 + 5 * 7


def test_operations_of_a_scan_are_counted_for_each_iteration():
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.map(jax.lax.tanh, x))(np.ones((4, 3), np.float32))
    assert count_operations(jaxpr) == 4 * 3
