"""The command line: it parses arguments, calls the library and prints the results."""

import atexit
import gc
import warnings
from collections.abc import Sequence
from importlib import import_module

from jaxnn.cli.arguments import build_parser, format_flag
from jaxnn.cli.cache import enable_compilation_cache
from jaxnn.cli.console import print_to_stderr
from jaxnn.cli.signals import raise_on_termination
from jaxnn.schema.errors import OptionError, TableWarning


def run_program() -> int:
    """Run `main` as the entry point of a process, and return its exit status."""
    # Importing JAX, pandas and scikit-learn creates a million long-lived objects. The garbage
    # collector would traverse them repeatedly during the imports, and once more at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    raise_on_termination()
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return its exit status."""
    args = build_parser().parse_args(argv)
    try:
        # Commands print the reader's warnings themselves, as notes.
        with warnings.catch_warnings(action="ignore", category=TableWarning):
            if args.command != "inspect":  # It compiles nothing.
                enable_compilation_cache()
            # A command is imported on demand, so that it loads only the libraries that it needs.
            import_module(f"jaxnn.cli.commands.{args.command}").run_command(args)
    except KeyboardInterrupt:
        print_to_stderr("jaxnn: interrupted")
        return 130
    except BrokenPipeError:
        return 141
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print_to_stderr(*f"jaxnn: {_format_error(error)}".split("\n", 1))
        return 1
    return 0


def _format_error(error: Exception) -> str:
    match error:
        case OptionError():
            return error.format_message(format_flag)
        case MemoryError():
            return "out of memory; try fewer rows or columns"
        case OSError(strerror=str(reason)):
            return f"{error.filename or 'output'}: {reason}"
    return str(error)
