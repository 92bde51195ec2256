"""Writing results to standard output, and progress and notes to standard error."""

import json
import sys
from collections.abc import Iterable, Mapping

from jaxnn.evaluation.formatting import escape_control_characters, format_note


def print_to_stderr(*lines: str) -> None:
    sys.stderr.writelines(f"{escape_control_characters(line)}\n" for line in lines)


def print_notes(notes: Iterable[str]) -> None:
    print_to_stderr(*map(format_note, notes))


def write_to_stdout(data: bytes) -> None:
    """Write all of `data`, or raise an OSError.

    The buffer is bypassed, so that Python has nothing left to flush, and to fail on, at exit. A raw
    stream reports a short write only by its return value; writing the remainder raises the error.
    """
    stream, remaining = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer), memoryview(data)
    try:
        while remaining:
            remaining = remaining[stream.write(remaining) :]
    except OSError as error:
        raise OSError(error.errno, error.strerror, "standard output") from None


def print_result(lines: Iterable[str], document: Mapping[str, object] | None = None) -> None:
    """Print `document` as JSON, with null for a non-finite number, or else print `lines`."""
    if document is not None:
        finite_document = json.loads(json.dumps(document), parse_constant=lambda _: None)
        lines = json.dumps(finite_document, indent=2).split("\n")
    text = "".join(f"{escape_control_characters(line)}\n" for line in lines)
    write_to_stdout(text.encode(sys.stdout.encoding, "backslashreplace"))
