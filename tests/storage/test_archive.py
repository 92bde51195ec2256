"""Archives and atomic writes."""

import os

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxnn.storage import archive

METADATA, ARRAYS = {"activation": "gelu"}, {"weights": np.arange(12.0).reshape(3, 4)}


@pytest.mark.parametrize("dtype", archive.DTYPES.values())
def test_array_round_trip(dtype, tmp_path):
    arrays = {"matrix": np.array([[1, 2], [4, 8]]).astype(dtype).T, "scalar": np.ones((), dtype)}
    archive.write_archive(tmp_path / "file", "checkpoint", METADATA, arrays | ARRAYS)
    actual = archive.read_archive(tmp_path / "file", "checkpoint")
    assert (actual.metadata, actual.version) == (METADATA, archive.FORMAT_VERSIONS["checkpoint"])
    for name, expected in (arrays | ARRAYS).items():
        np.testing.assert_array_equal(actual.arrays[name], expected, strict=True)


@pytest.mark.parametrize("array", [np.array(["a"]), np.array([None]), np.ones(2, jnp.int4)])
def test_unsupported_dtype_raises_value_error(array, tmp_path):
    with pytest.raises(ValueError, match="Cannot write the arrays of the model"):
        archive.write_archive(tmp_path / "file", "model", {}, {"array": array})
    assert not os.listdir(tmp_path)


def test_error_names_the_invalid_file_and_the_cause(tmp_path, monkeypatch):
    path = tmp_path / "invalid.safetensors"

    def serialize_archive(kind):
        archive.write_archive(path, kind, METADATA, ARRAYS)
        return path.read_bytes()

    valid_content = serialize_archive("model")
    with monkeypatch.context() as patch:
        patch.setitem(archive.FORMAT_VERSIONS, "model", 99)
        newer_content = serialize_archive("model")
    for content, cause in [
        (newer_content, "version 99, newer"),
        (serialize_archive("checkpoint"), "it is a checkpoint"),
        (valid_content[:-5], "truncated"),
        (valid_content[:40], "truncated"),
        (valid_content[:-1] + bytes([valid_content[-1] ^ 1]), "altered"),
        (valid_content.replace(b"gelu", b"relu"), "altered"),
        (b"", "not a jaxnn model"),
        (b"a,b,c\n1,2,3\n", "not a jaxnn model"),
        (safetensors.numpy.save(ARRAYS), "another program"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"invalid.safetensors.*{cause}"):
            archive.read_archive(path, "model")


def test_failed_write_keeps_the_old_file_and_replacement_keeps_permissions(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model"
    path.write_text("old")
    path.chmod(0o600)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*model'"):
        patch.setattr(os, "fsync", raise_disk_full)
        archive.write_archive(path, "model", METADATA, ARRAYS)
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["model"]
    archive.write_archive(path, "model", METADATA, ARRAYS)
    assert path.stat().st_mode & 0o777 == 0o600
