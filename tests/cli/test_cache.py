import os
import subprocess
import sys

import pytest

from jaxnn.cli.cache import enable_compilation_cache


@pytest.mark.parametrize("defect", [None, "group writable", "other owner", "no home"])
def test_cache_is_used_only_if_private(tmp_path, monkeypatch, defect):
    cache_home = tmp_path / "home"
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(cache_home)})
    if defect == "no home":
        cache_home.touch()
    else:
        (cache_home / "jaxnn").mkdir(parents=True)
        (cache_home / "jaxnn").chmod(0o775 if defect == "group writable" else 0o755)
    if defect == "other owner":
        monkeypatch.setattr(os, "geteuid", lambda: cache_home.stat().st_uid + 1)
    expected = None if defect else str(cache_home.resolve() / "jaxnn" / "compiled")
    enable_compilation_cache()
    assert os.environ.get("JAX_COMPILATION_CACHE_DIR") == expected


def test_cache_directory_of_the_user_gets_no_size_limit(tmp_path, monkeypatch):
    variables = {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": "custom"}
    monkeypatch.setattr(os, "environ", dict(variables))
    enable_compilation_cache()
    assert os.environ == variables and not any(tmp_path.iterdir())


def test_inspect_creates_no_cache(cli, shops_path, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    assert cli("inspect", shops_path).status == 0 and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_cache_evicts_entries_beyond_its_size_limit(classifier, shops_path, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    (tmp_path / "jaxnn").mkdir(0o700)
    old_entry = tmp_path / "jaxnn/compiled/old-cache"
    old_entry.parent.mkdir()
    old_entry.touch()
    os.truncate(old_entry, 64 << 20)
    old_entry.with_name("old-atime").write_bytes(bytes(8))
    command = [sys.executable, "-m", "jaxnn", "predict", classifier.model_path, shops_path]
    subprocess.run(command, capture_output=True, check=True)
    assert not old_entry.exists() and any(old_entry.parent.glob("*-cache"))


@pytest.mark.slow
def test_cache_is_reused_and_corrupt_entries_are_replaced(
    classifier, shops_path, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)

    def run_predict(**variables):
        command = [sys.executable, "-m", "jaxnn", "predict", classifier.model_path, shops_path]
        environment = os.environ | variables
        return subprocess.run(command, capture_output=True, text=True, env=environment, check=True)

    first = run_predict()
    assert (tmp_path / "jaxnn").stat().st_mode & 0o777 == 0o700
    cached = run_predict(JAX_LOG_COMPILES="1")
    assert "compilation cache hit" in cached.stderr and len(cached.stdout.splitlines()) == 201
    for entry in (tmp_path / "jaxnn").rglob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:20])
    corrupt = run_predict()
    assert (corrupt.stdout, corrupt.stderr) == (first.stdout, first.stderr)
    repaired = run_predict(JAX_LOG_COMPILES="1")
    assert repaired.stderr.count("cache hit") == cached.stderr.count("cache hit")
