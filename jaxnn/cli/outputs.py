"""Validation of output paths before a command starts its work."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxnn.storage.atomic import check_writable


def validate_output_paths(outputs: Sequence[str | None], inputs: Sequence[str | None]) -> None:
    """Raise a ValueError if an output is not writable, is an input, or is given twice."""
    output_paths = [output for output in outputs if output is not None]
    if len(set(map(os.path.realpath, output_paths))) < len(output_paths):
        raise ValueError(f"two outputs would both be written to {output_paths[0]}; rename one")
    input_paths = [os.path.expanduser(path) for path in inputs if path is not None]
    for output in output_paths:
        path = Path(output)
        if path.is_dir() or output.endswith(os.sep):
            raise ValueError(f"cannot write {output}: it is a directory")
        if path.exists():
            if any(map(path.samefile, filter(os.path.exists, input_paths))):
                raise ValueError(f"cannot write {output}: it is an input of this command")
            if not os.access(path, os.W_OK):
                raise ValueError(f"cannot write {output}: it is read-only")
            if not path.is_file():  # A pipe or a device is written directly.
                continue
        try:
            check_writable(path)
        except OSError as error:
            raise ValueError(f"cannot write {output}: {error.strerror}") from None
