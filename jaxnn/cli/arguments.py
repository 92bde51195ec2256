"""The argument parser. It imports only the standard library, so that `--help` is fast."""

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn


def format_flag(option_name: str) -> str:
    return "--" + option_name.replace("_", "-")


def _parse_assignment(text: str, expected: str) -> tuple[str, str]:
    name, separator, value = text.rpartition("=")
    if not separator:
        raise ArgumentTypeError(f"expected {expected}; got {text!r}")
    return name, value


def _parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise ArgumentTypeError(f"expected an integer from 0 to {2**32 - 1}; got {text!r}")
    return int(text)


def _parse_positive_float(text: str, upper_bound: float, expected: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < upper_bound:
            return float(text)
    raise ArgumentTypeError(f"expected {expected}; got {text!r}")


def _parse_class_weight(text: str) -> tuple[str, float] | str:
    if text == "balanced":
        return text
    expected = "balanced, or LABEL=WEIGHT with a positive weight, such as yes=5"
    label, weight = _parse_assignment(text, expected)
    return label, _parse_positive_float(weight, math.inf, expected)


_parse_kind = partial(_parse_assignment, expected="COLUMN=KIND, such as zip=text")
_parse_coverage = partial(
    _parse_positive_float, upper_bound=1, expected="a fraction above 0 and below 1, such as 0.9"
)

type Arguments = dict[str, dict[str, Any]]  # `add_argument` settings by name or flags.

_LIST_OPTION: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

# The options of `read_table`, by their names there.
READER_OPTIONS: Arguments = {
    "delimiter": {"metavar": "CHAR", "help": "one character, tab, or space for aligned text"},
    "header": {"action": BooleanOptionalAction, "help": "whether the first row names the columns"},
    "skip": {"type": int, "metavar": "N", "help": "the number of lines above the table"},
    "decimal": {"metavar": "MARK", "help": "the decimal mark: . or ,"},
    "encoding": {"metavar": "NAME", "help": "the text encoding, such as utf-8 or cp1250"},
    "day_first": {"action": BooleanOptionalAction, "help": "whether 01/02/2024 is in February"},
    "date_format": {"metavar": "FORMAT", "help": "a strptime format, such as %%y/%%m/%%d"},
    "sheet": {"metavar": "NAME", "help": "a workbook's sheet, by name or by index from 0"},
    "missing": {**_LIST_OPTION, "metavar": "WORD", "help": "more missing values, such as -999"},
    "kinds": {
        **_LIST_OPTION,
        "type": _parse_kind,
        "metavar": "COLUMN=KIND",
        "help": "read a column as number, boolean, date, time, text or raw",
    },
}

_MODEL: Arguments = {"model": {"metavar": "MODEL", "help": "a file from fit or jaxnn.save"}}
_DATA: Arguments = {"data": {"metavar": "DATA", "help": "delimited text, xlsx, Parquet or libsvm"}}
_JSON: Arguments = {"--json": {"action": "store_true", "help": "print the result as JSON"}}

_FIT_OPTIONS: Arguments = {
    "--target": {"required": True, "metavar": "COLUMN", "help": "what to predict: a name or index"},
    "-o --output": {"required": True, "metavar": "MODEL", "help": "the model file to write"},
    "--task": {"choices": ["classification", "regression"], "help": "inferred from the target"},
    "--ignore": {**_LIST_OPTION, "metavar": "COLUMN", "help": "columns not to train on"},
    "--report": {"metavar": "FILE.html", "help": "also write a report with plots"},
    "--seed": {"type": _parse_seed, "default": 0, "metavar": "N", "help": "the random seed (0)"},
    "--quick": {"action": "store_true", "help": "trade some accuracy for a much shorter fit"},
    "--distill": {"action": "store_true", "help": "save one network that imitates the ensemble"},
    "--loss": {
        "choices": ["squared_error", "absolute_error", "poisson"],
        "help": "predict the mean, the median, or the mean of counts and amounts",
    },
    "--weight": {"metavar": "COLUMN", "help": "sample weights, for training and the metrics"},
    "--class-weight": {
        **_LIST_OPTION,
        "type": _parse_class_weight,
        "metavar": "LABEL=WEIGHT",
        "help": "class weights for training, or the word balanced",
    },
    "--group": {"metavar": "COLUMN", "help": "keep rows with one value on one side of each split"},
    "--test": {"metavar": "FILE", "help": "train on all of DATA, and test on this file"},
}
_ROW_ORDER_OPTIONS: Arguments = {
    "--time": {"metavar": "COLUMN", "help": "test on the latest rows by these dates or numbers"},
    "--random-split": {"action": "store_true", "help": "ignore the time order of DATA"},
}
_PREDICT_OPTIONS: Arguments = {
    "-o --output": {"metavar": "OUT.csv", "help": "by default, standard output"},
    "--keep --id": {**_LIST_OPTION, "metavar": "COLUMN", "help": "columns to copy, such as ids"},
    "--interval": {
        "nargs": "?",
        "const": 0.9,
        "type": _parse_coverage,
        "metavar": "COVERAGE",
        "help": "add the bounds of a prediction interval with this coverage (0.9)",
    },
}
_EVALUATE_OPTIONS: Arguments = {
    "--target": {"metavar": "COLUMN", "help": "by default, the target of fit"},
    "--group": {"metavar": "COLUMN", "help": "groups for the bootstrap; by default, those of fit"},
}
_EXPORT_OPTIONS: Arguments = {
    "-o --output": {"required": True, "metavar": "OUT.onnx", "help": "the file to write"}
}

# The summary and the arguments of each command.
_COMMANDS: dict[str, tuple[str, Arguments]] = {
    "demo": ("check a gradient, train on digits and draw cost.png", {}),
    "inspect": ("show how a file is read", _DATA | _JSON),
    "fit": ("train a model and estimate its quality", _DATA | _FIT_OPTIONS | _JSON),
    "predict": ("write a prediction for each row, as CSV", _MODEL | _DATA | _PREDICT_OPTIONS),
    "evaluate": ("score a model on a labelled file", _MODEL | _DATA | _EVALUATE_OPTIONS | _JSON),
    "export": ("write a model as ONNX", _MODEL | _EXPORT_OPTIONS),
}


class _ConciseErrorParser(ArgumentParser):
    """A parser that refers to `--help` in an error instead of printing the whole usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee '{self.prog} --help'.\n")


def build_parser() -> ArgumentParser:
    parser = _ConciseErrorParser(
        prog="jaxnn",
        description="From a table to a trained network, its predictions and an ONNX file.",
        epilog="'jaxnn COMMAND --help' lists a command's options.",
        suggest_on_error=True,
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, arguments) in _COMMANDS.items():
        command = subparsers.add_parser(
            name, help=summary, description=summary, suggest_on_error=True
        )
        for flags, settings in arguments.items():
            command.add_argument(*flags.split(), **settings)
        if "data" in arguments:
            reader_group = command.add_argument_group("reading DATA (detected by default)")
            for option_name, settings in READER_OPTIONS.items():
                reader_group.add_argument(format_flag(option_name), **settings)
    row_order_group = subparsers.choices["fit"].add_mutually_exclusive_group()
    for flag, settings in _ROW_ORDER_OPTIONS.items():
        row_order_group.add_argument(flag, **settings)
    return parser
