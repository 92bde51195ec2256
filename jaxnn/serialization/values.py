"""JSON encoding of labels and estimator arguments, which preserves their Python types."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from jaxnn.core.activations import Activation, resolve_activation
from jaxnn.storage.networks import CustomComponent, identify_component


def to_json(value: object) -> Any:
    """Encode `value`. Anything but a JSON scalar or a list becomes `{type tag: contents}`."""
    value = value.item() if isinstance(value, np.generic) else value
    match value:
        case None | bool() | int() | float() | str():
            return value
        case np.ndarray():
            cells = value.astype(np.int64) if value.dtype.kind in "mM" else value
            return {"array": [value.dtype.str, to_json(cells.tolist())]}
        case list():
            return list(map(to_json, value))
        case tuple() | range():
            return {"tuple": to_json(list(value))}
        case Mapping():
            return {"dict": [to_json(list(pair)) for pair in value.items()]}
        case bytes():
            return {"bytes": value.hex()}
        case _ if isinstance(value, Activation) or callable(value):
            return {"activation": resolve_activation(value).name}
        case np.random.RandomState():  # Its state no longer reproduces the fit.
            return None
        case datetime.date():
            return {"datetime" if isinstance(value, datetime.datetime) else "date": str(value)}
        case Decimal():
            return {"Decimal": str(value)}
    raise ValueError(
        "Labels and estimator arguments must be strings, numbers or dates to be saved; got "
        f"{value!r}, a {type(value).__name__}."
    )


def from_json(value: Any, custom: Sequence[CustomComponent] = ()) -> Any:
    """Decode the result of `to_json`. An activation is looked up by name in `custom`."""
    match value:
        case list():
            return [from_json(item, custom) for item in value]
        case {"activation": name}:
            matches = (item for item in custom if identify_component(item) == ("activation", name))
            return next(matches, name)
        case dict():
            [(type_tag, contents)] = value.items()
            return _DECODERS[type_tag](from_json(contents, custom))
    return value


_DECODERS: dict[str, Callable[..., object]] = {
    "array": lambda pair: np.fromiter(pair[1], pair[0]),
    "tuple": tuple,
    "dict": dict,
    "bytes": bytes.fromhex,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "Decimal": Decimal,
}
