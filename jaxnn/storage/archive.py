"""A safetensors file of named arrays, with JSON metadata, a format version and a checksum.

docs/formats.md specifies the format. Reading an archive executes no code from the file.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from jaxnn.runtime.types import ArrayLike
from jaxnn.storage.atomic import open_atomic

FORMAT_VERSIONS = {"model": 3, "checkpoint": 3}
HEADER_OFFSET = 8  # the JSON header of a safetensors file follows its length, a uint64
# The dtypes that safetensors writes. Its NumPy reader lacks the last six, which JAX registers.
DTYPES = {
    "BOOL": "bool", "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "F16": "float16", "F32": "float32", "F64": "float64", "C64": "complex64",
    "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip


class Archive(NamedTuple):
    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]
    version: int


def _compute_checksum(header_json: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header_json.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write_archive(
    path: str | os.PathLike[str], kind: str, metadata: object, arrays: Mapping[str, ArrayLike]
) -> None:
    """Atomically write `arrays` and the JSON value `metadata` to `path`."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    if unsupported := {array.dtype.name for array in contiguous.values()} - {*DTYPES.values()}:
        raise ValueError(
            f"Cannot write the arrays of the {kind} to {path}: safetensors does not support the "
            f"dtype {min(unsupported)}."
        )
    header_json = json.dumps({"kind": kind, "version": FORMAT_VERSIONS[kind], "about": metadata})
    entries = {"jaxnn": header_json, "sha256": _compute_checksum(header_json, contiguous)}
    with open_atomic(path) as file:
        file.write(safetensors.numpy.save(contiguous, entries))


def read_archive(path: str | os.PathLike[str], kind: str, content: bytes | None = None) -> Archive:
    """Read the file `path`, or its `content`. A ValueError names the file and its defect."""
    content = Path(path).read_bytes() if content is None else content
    if not content.startswith(b"{", HEADER_OFFSET):
        raise ValueError(f"{path} is not a jaxnn {kind}: it has no safetensors header.")
    try:
        header_end = HEADER_OFFSET + int.from_bytes(content[:HEADER_OFFSET], "little")
        entries = json.loads(content[HEADER_OFFSET:header_end]).get("__metadata__") or {}
        header = json.loads(entries.get("jaxnn", "{}"))
        if header.get("kind") != kind:
            actual = header.get("kind", "file that another program wrote")
            raise ValueError(f"{path} is not a jaxnn {kind}: it is a {actual}.")
        if header["version"] > FORMAT_VERSIONS[kind]:
            raise ValueError(
                f"{path} has format version {header['version']}, newer than the "
                f"{FORMAT_VERSIONS[kind]} that this jaxnn reads. Upgrade jaxnn."
            )
        arrays = {
            name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
            for name, tensor in safetensors.deserialize(content)
        }
    except (
        safetensors.SafetensorError, json.JSONDecodeError, UnicodeDecodeError,
        AttributeError, KeyError, TypeError,
    ) as error:  # fmt: skip
        raise ValueError(f"{path} is truncated or damaged: {error}.") from None
    if entries.get("sha256") != _compute_checksum(entries["jaxnn"], arrays):
        raise ValueError(f"{path} was altered or damaged after saving: its checksum is wrong.")
    return Archive(header["about"], arrays, header["version"])
