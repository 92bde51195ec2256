"""`jaxnn export`: write a saved model as ONNX."""

from argparse import Namespace

import jaxnn
from jaxnn.cli.console import print_to_stderr
from jaxnn.cli.outputs import validate_output_paths


def run_command(args: Namespace) -> None:
    validate_output_paths([args.output], [args.model])
    jaxnn.export(jaxnn.load(args.model), args.output)
    print_to_stderr(f"Wrote {args.output}.")
