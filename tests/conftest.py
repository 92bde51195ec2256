import contextlib
import io
import json
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest

from jaxnn.cli import main

matplotlib.use("Agg")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session")
def data():
    """The directory of public data sets."""
    if not os.environ.get("JAXNN_DATA"):
        pytest.skip("JAXNN_DATA is not set to the directory of public data sets")
    return Path(os.environ["JAXNN_DATA"])


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def unoptimized_xla():
    """Compile without most optimizations, for tests whose time is mostly compilation."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def compilations():
    """A list that gains an entry each time XLA compiles."""
    events = []

    def record_event(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    def csv(self):
        assert self.status == 0, self.err
        return pd.read_csv(io.StringIO(self.out), dtype=str, keep_default_na=False)


@pytest.fixture(scope="session")
def cli(tmp_path_factory):
    """Runs a command in this process. JAX is imported already, so its settings stay as they are."""
    cache = str(tmp_path_factory.mktemp("cache"))

    def run_command(*arguments):
        out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
        with (
            mock.patch.dict(os.environ, XDG_CACHE_HOME=cache),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            try:
                status = main(list(map(str, arguments)))
            except SystemExit as error:
                status = error.code
        return Result(status, out.buffer.getvalue().decode(), err.getvalue())

    return run_command


@pytest.fixture
def rng():
    return np.random.default_rng(0)
