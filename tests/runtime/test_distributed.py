"""The arguments that `connect` passes to JAX. No test here opens a socket."""

import os
import socket

import jax
import pytest
from jaxlib import _jax

import jaxnn
from jaxnn.runtime import distributed


@pytest.fixture
def initialize_arguments(monkeypatch):
    """What `connect` passes to JAX, on a host named `first` that resolves to a loopback address."""
    arguments = {}

    def record_arguments(coordinator, *_, **keywords):
        arguments.update(keywords, coordinator=coordinator)

    def resolve_host(name):
        return "10.0.0.2" if name in ("second", "10.0.0.2") else "127.0.1.1"

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(socket, "gethostbyname", resolve_host)
    monkeypatch.setattr(distributed, "_get_source_address", lambda destination: "10.0.0.1")
    monkeypatch.setattr(distributed, "_list_external_addresses", lambda: ["10.0.0.7", "10.0.0.1"])
    monkeypatch.setattr(jax.distributed, "initialize", record_arguments)
    return arguments


@pytest.mark.parametrize(
    ("coordinator", "expected"),
    [
        ("first:7700", "10.0.0.1:7700"),
        ("second:7700", "second:7700"),
        ("localhost:7700", "localhost:7700"),
        ("127.0.0.1:7700", "127.0.0.1:7700"),
    ],
)
def test_coordinator_binds_only_to_the_named_address(initialize_arguments, coordinator, expected):
    jaxnn.connect(coordinator, 2, 0)
    assert initialize_arguments["coordinator"] == expected
    assert initialize_arguments["coordinator_bind_address"] == expected
    os.environ["JAX_COORDINATOR_BIND_ADDRESS"] = "10.9.9.9:7700"
    jaxnn.connect(coordinator, 2, 0)
    assert initialize_arguments["coordinator_bind_address"] == "10.9.9.9:7700"


def test_host_without_a_default_route_uses_its_only_address(initialize_arguments, monkeypatch):
    monkeypatch.setattr(distributed, "_get_source_address", lambda destination: None)
    with pytest.raises(ValueError, match=r"several external addresses: 10\.0\.0\.7, 10\.0\.0\.1"):
        jaxnn.connect("first:7700", 2, 0)
    for addresses, expected in (["10.0.0.7"], "10.0.0.7:7700"), ([], "first:7700"):
        monkeypatch.setattr(distributed, "_list_external_addresses", addresses.copy)
        jaxnn.connect("first:7700", 2, 0)
        assert initialize_arguments["coordinator"] == expected


@pytest.mark.parametrize(
    ("task_count", "devices", "expected"),
    [("2", None, [0, 1, 2]), ("6", None, None), ("6", [2], [2])],
)
def test_process_uses_the_gpus_that_slurm_assigned(
    initialize_arguments, task_count, devices, expected
):
    os.environ.update(SLURM_NTASKS=task_count, SLURM_NNODES="2", CUDA_VISIBLE_DEVICES="1,2,5")
    jaxnn.connect("first:7700", devices=devices)
    assert initialize_arguments["local_device_ids"] == expected


@pytest.mark.usefixtures("initialize_arguments")
def test_private_collectives_factory_exists_and_is_optional(monkeypatch):
    factory = _jax.make_gloo_tcp_collectives
    assert "hostname" in factory.__doc__
    with monkeypatch.context() as patch:
        patch.setattr(jax, "devices", lambda: _jax.make_gloo_tcp_collectives.keywords)
        assert distributed._start_backends("second:7700") == {"hostname": "10.0.0.1"}
    assert _jax.make_gloo_tcp_collectives is factory
    monkeypatch.delattr(_jax, "make_gloo_tcp_collectives")
    assert jaxnn.connect("second:7700", 2, 0).size == jax.device_count()
