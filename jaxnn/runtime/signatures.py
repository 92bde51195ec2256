"""Signatures of user-defined functions."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature of `function`, even if its annotations cannot be evaluated.

    An annotation may refer to a name that is imported only under `TYPE_CHECKING`.
    """
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def select_keywords[T](function: Callable[..., object], values: Mapping[str, T]) -> dict[str, T]:
    """Return the items of `values` whose keys are parameter names of `function`."""
    parameters = get_signature(function).parameters
    return {name: value for name, value in values.items() if name in parameters}
