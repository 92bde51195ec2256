"""Detects use of JAX in a forked process, where its threads are gone and it would deadlock."""

import os
import sys

_is_forked_after_initialization = False


def is_jax_initialized() -> bool:
    """Return whether JAX has started a backend, or False if its private registry has moved."""
    xla_bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(xla_bridge, "_backends", False))


def _record_fork() -> None:
    global _is_forked_after_initialization
    _is_forked_after_initialization = is_jax_initialized()


def check_not_forked() -> None:
    """Raise RuntimeError in a process that was forked after JAX was initialized."""
    if _is_forked_after_initialization:
        raise RuntimeError(
            "JAX cannot run in a process that was forked after JAX had started. Start workers with "
            "multiprocessing.get_context('spawn') or with joblib, or use jaxnn.sweep for many runs."
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
