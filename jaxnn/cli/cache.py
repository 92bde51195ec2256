"""JAX's persistent compilation cache, in a directory that is private to the user."""

import os
import shutil
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from jaxnn.cli.console import print_notes

DEFAULT_SETTINGS = {
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(64 << 20),  # JAX evicts the least recently used entries.
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}


def enable_compilation_cache() -> None:
    """Configure the cache before JAX is imported, unless the user has chosen its directory."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with suppress(OSError, RuntimeError):  # The home directory is missing or read-only.
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxnn")
        directory.mkdir(0o700, parents=True, exist_ok=True)
        status, cache_directory = directory.stat(), str(directory.resolve() / "compiled")
        # Anyone who can write to the directory can run code as the user, so it must be private.
        if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            print_notes([f"compiled code is not cached, since another user can write {directory}"])
        else:
            directory.chmod(0o700)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory
            for name, value in DEFAULT_SETTINGS.items():
                os.environ.setdefault(name, value)
            warnings.showwarning = partial(_handle_warning, cache_directory, warnings.showwarning)


def _handle_warning(
    cache_directory: str,
    show_warning: Callable[..., None],
    warning: Warning | str,
    category: type[Warning],
    filename: str,
    *details: object,
) -> None:
    """Clear the cache if JAX cannot use an entry, since it never overwrites a corrupt one.

    That warning has no class of its own, so it is recognized by the module that emits it.
    """
    if Path(filename).full_match("**/jax/**/compiler.py"):
        shutil.rmtree(cache_directory, ignore_errors=True)
    else:
        show_warning(warning, category, filename, *details)
