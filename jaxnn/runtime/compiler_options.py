"""XLA compiler options, selected from the backend and the size of the computation."""

import re
from functools import cache

import jax
import numpy as np

type CompilerOption = tuple[str, int | str]
type CompilerOptions = tuple[CompilerOption, ...]

EIGEN_MATMUL: CompilerOption = ("xla_cpu_experimental_ynn_fusion_type", "")

# With these options XLA compiles a whole loop to one kernel, which makes a tiny step up to three
# times as fast. That kernel's matrix products are plain loops, which are slow for a larger step.
SINGLE_KERNEL_OPTIONS: CompilerOptions = (
    EIGEN_MATMUL,
    ("xla_cpu_multi_thread_eigen", False),
    # These two take up to a quarter off that kernel's compile time, and it runs as fast.
    ("xla_backend_optimization_level", 1),
    ("xla_llvm_disable_expensive_passes", True),
)
MAX_SINGLE_KERNEL_OPERATIONS = 50_000

# On AVX2, Eigen takes 7% to 24% less time than YNNPACK for a step of at least this size. Below it,
# Eigen can take 40% more.
MIN_EIGEN_OPERATIONS = 10_000_000

# For code that runs a few times on a few rows, where compilation takes most of the time.
UNOPTIMIZED_OPTIONS: CompilerOptions = (("xla_backend_optimization_level", 0),)

# For predictions, where jaxnn runs one thread per core. It saves 25% to 50% of the time.
SINGLE_THREAD_OPTIONS: CompilerOptions = (
    EIGEN_MATMUL,
    ("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),
)


def get_compiler_options(operation_count: int) -> CompilerOptions:
    """Return the CPU options for a training step with `operation_count` scalar operations."""
    if operation_count <= MAX_SINGLE_KERNEL_OPERATIONS:
        return SINGLE_KERNEL_OPTIONS
    return (EIGEN_MATMUL,) if operation_count >= MIN_EIGEN_OPERATIONS and _has_only_avx2() else ()


def resolve_compiler_options(cpu_options: CompilerOptions) -> dict[str, int | str]:
    """Return the `compiler_options` argument of `jax.jit`. Other backends keep XLA's defaults."""
    return dict(_filter_supported_options(cpu_options)) if jax.default_backend() == "cpu" else {}


@cache
def _filter_supported_options(options: CompilerOptions) -> CompilerOptions:
    """Drop each option that the installed jaxlib rejects.

    XLA removes options without deprecation, and that must not stop a user's program. A test fails
    when the installed jaxlib rejects an option in this module.
    """
    if not options:
        return ()
    try:
        jax.jit(lambda: None, compiler_options=dict(options)).lower().compile()
    except jax.errors.JaxRuntimeError:
        if len(options) == 1:
            return ()
        return tuple(option for option in options if _filter_supported_options((option,)))
    return options


@cache
def _has_only_avx2() -> bool:
    extensions = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", ()))
    return bool(re.search("AVX2|X86_V3", extensions)) and not re.search("AVX512|X86_V4", extensions)
