"""Configuration for the tests and for the doctests, which run in a temporary directory."""

import sys
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxnn

DOCTEST_GLOBALS = {"jax": jax, "jnp": jax.numpy, "np": np, "optax": optax, "jaxnn": jaxnn}

# Doctest collection imports every module, and these import PyTorch, which is optional.
collect_ignore_glob = [] if find_spec("torch") else ["jaxnn/*torch*.py"]
collect_ignore = ["tests/triton_swiglu.py"]  # only the GPU tests import it

# Workers and later runs share compiled programs through JAX's persistent compilation cache.
if jax.config.jax_compilation_cache_dir is None:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def isolate_doctest(request, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem):
        # An example must run without the globals of the module that defines it.
        request.node.dtest.globs = {"__name__": "example", **DOCTEST_GLOBALS}
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
        yield
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")
    else:
        yield
