"""A builder for ONNX graphs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, ValueInfoProto, helper, numpy_helper


class Graph:
    """`graph("Add", a, b)` adds a node and returns the name of its first output.

    An argument that is not a string becomes a constant. A Python float becomes a float32.
    """

    def __init__(self, reserved_names: Iterable[str]) -> None:
        self.used_names = set(reserved_names)
        self.proto = GraphProto(name="jaxnn")

    def _reserve_name(self, name: str) -> str:
        while name in self.used_names:
            name += "_"
        self.used_names.add(name)
        return name

    def __call__(
        self,
        operator: str,
        *arguments: ArrayLike,
        name: str = "",
        output_count: int = 1,
        **attributes: Any,
    ) -> str:
        input_names = []
        for value in arguments:
            if not isinstance(value, str):
                array = np.asarray(value, np.float32 if type(value) is float else None)
                value = self._reserve_name(f"constant/{len(self.proto.initializer)}")
                self.proto.initializer.append(numpy_helper.from_array(array, value))
            input_names.append(value)
        prefix = name or f"{operator}/{len(self.proto.node)}"
        output_names = [self._reserve_name(prefix) for _ in range(output_count)]
        self.proto.node.append(helper.make_node(operator, input_names, output_names, **attributes))
        return output_names[0]

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_input(self, name: str, dtype: DTypeLike, width: int = 1) -> None:
        self.proto.input.append(_make_value_info(name, dtype, (width,)))

    def add_output(
        self, name: str, value: str, dtype: DTypeLike, row_shape: tuple[int, ...]
    ) -> None:
        self.proto.output.append(
            _make_value_info(self("Identity", value, name=name), dtype, row_shape)
        )

    def serialize(self, metadata: dict[str, str]) -> bytes:
        # Every maintained onnxruntime supports opset 20, the first with the string operators.
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 3)]
        model = helper.make_model(
            self.proto, opset_imports=opsets, ir_version=9, producer_name="jaxnn"
        )
        helper.set_model_props(model, metadata)
        return model.SerializeToString()


def _make_value_info(name: str, dtype: DTypeLike, row_shape: tuple[int, ...]) -> ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, ["rows", *row_shape])
