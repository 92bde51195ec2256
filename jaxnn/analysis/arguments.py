"""The decorator that validates the arguments of an analysis function and compiles it."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

from jaxnn.core import api, validation
from jaxnn.core.network import Network
from jaxnn.core.types import Params
from jaxnn.runtime.signatures import get_signature
from jaxnn.runtime.types import PyTree

OPTIONAL_ARRAY_NAMES = ("x2", "y2")  # Passing None is the same as omitting them.


def validate_and_compile[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run `function(net, params, x, ...)` compiled, in the dtype of `params`.

    The arguments `x`, `x2` and `x_test` are validated as inputs, and `y`, `y2` and `y_test` as
    their targets. `kind` and `include_bias` are static, and all other arguments are traced.
    """
    signature = get_signature(function)
    _, _, *argument_names = signature.parameters  # those after `net` and `params`

    def call_with_keywords(net: Network, params: Params, arrays: PyTree, **static: Hashable) -> T:
        return function(net, params, **arrays, **static)  # type: ignore[arg-type]

    @wraps(function)
    def call_compiled(net: Network, params: Params, *args: Any, **kwargs: Any) -> T:
        named_args = zip(argument_names, args, strict=False)
        arguments = {
            name: value
            for name, value in [*named_args, *kwargs.items()]
            if value is not None or name not in OPTIONAL_ARRAY_NAMES
        }
        # `bind` rejects surplus and repeated arguments, but is too slow to run on every call.
        if len(arguments) < len(args) + len(kwargs):
            signature.bind(net, params, *args, **kwargs)
        static = {key: arguments.pop(key) for key in ("kind", "include_bias") if key in arguments}
        dtype = validation.validate_params(net, params, arguments)
        for x, y in ("x", "y"), ("x2", "y2"), ("x_test", "y_test"):
            if x in arguments:
                arguments[x] = validation.validate_inputs(net, arguments[x], dtype)
            if x in arguments and y in arguments:
                row_count = len(arguments[x])
                arguments[y] = validation.validate_targets(net, arguments[y], row_count, dtype)
        return api.call_compiled(call_with_keywords, net, dtype, params, arguments, **static)

    return call_compiled  # type: ignore[return-value]
