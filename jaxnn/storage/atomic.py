"""Atomic file replacement: a reader sees either the old file or the complete new one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

TEMPORARY_SUFFIX = ".partial"  # marks a file that is still being written


def _make_temporary_path(target: Path) -> Path:
    # `tempfile` is not used because on Windows it retries indefinitely in a read-only directory.
    return target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")


def check_writable(path: Path) -> None:
    """Raise the OSError that `open_atomic(path)` would raise, without leaving a file behind."""
    temporary_path = _make_temporary_path(path.resolve())
    temporary_path.touch(exist_ok=False)
    temporary_path.unlink()


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` if the `with` block exits without an error."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device cannot be replaced
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    temporary_path = _make_temporary_path(target)
    try:
        with temporary_path.open("xb") as file:
            if target.exists():  # preserve the permissions
                temporary_path.chmod(target.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
