"""Checkpoints and meshes, with real processes that are killed and connected."""

import json
import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxnn
from tests.training import worker

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]


@pytest.fixture(autouse=True)
def use_cpu():
    """The workers run on the CPU, and results are compared bit for bit."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def start_worker(**options):
    command = [sys.executable, worker.__file__, json.dumps(options, default=str)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=environment)


def wait_for_exit(process):
    try:
        return process.communicate(timeout=240)
    finally:
        process.kill()


def assert_worker_results(process, expected_results):
    stdout, stderr = wait_for_exit(process)
    assert process.returncode == 0, stderr
    for actual, expected in zip(json.loads(stdout.splitlines()[-1]), expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


def test_run_resumes_bit_for_bit_after_each_kind_of_failure(tmp_path):
    for failure, epoch, save_interval, saved_epochs, signal_number in [
        ("SIGKILL", 10, 0, 9, signal.SIGKILL),
        ("partial write", 20, 0, 19, signal.SIGKILL),
        ("SIGTERM", 30, 1000, 30, signal.SIGTERM),
        ("SIGINT", 40, 1000, 40, signal.SIGINT),
    ]:
        options = {"failure": failure, "epoch": epoch, "save_interval": save_interval}
        process = start_worker(directory=tmp_path, **options)
        _, stderr = wait_for_exit(process)
        assert process.returncode == -signal_number, stderr
        assert jaxnn.load_run(tmp_path).epochs == saved_epochs
    assert worker.train_network(checkpoint=tmp_path) == worker.train_network()
    assert set(os.listdir(tmp_path)) - {".lock"} == {"group-0.safetensors"}


def test_four_devices_match_one_device():
    process = start_worker(device_count=4)
    results = [worker.train_network(), worker.run_sweep(), worker.train_with_objective_and_clip()]
    results += [worker.train_network(slice(row_count), batch_size=None) for row_count in (100, 101)]
    assert_worker_results(process, results)


def test_two_processes_fail_together_and_resume_to_the_one_device_result(tmp_path):
    def start_pair(**second_options):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        return [
            start_worker(port=port, process=0, directory=tmp_path / "first"),
            start_worker(port=port, process=1, directory=tmp_path / "unused", **second_options),
        ]

    for process in start_pair(failure="SIGKILL", epoch=20):
        wait_for_exit(process)
        assert process.returncode != 0
    assert 15 < jaxnn.load_run(tmp_path / "first").epochs < 25
    for process in start_pair():
        assert_worker_results(process, [worker.train_network(), worker.run_sweep()])
