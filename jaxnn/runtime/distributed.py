"""Initialization of a job that runs in several processes, on one or more machines."""

import ipaddress
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn.runtime.sharding import MESH_AXIS

HEARTBEAT_TIMEOUT_SECONDS = 8  # a process that misses heartbeats for this long ends the job
DEFAULT_ROUTE_HOST = "192.0.2.1"  # reserved for documentation, so only the default route matches it


def connect(
    coordinator: str | None = None,
    processes: int | None = None,
    process: int | None = None,
    devices: Sequence[int] | None = None,
) -> Mesh:
    """Join this process to a job. Call it before anything else uses JAX.

    Unlike the defaults of `jax.distributed`, SIGTERM reaches the program, and a dead peer ends it
    within seconds.

    Args:
        coordinator: The "host:port" of process 0. It listens on that host's address alone, unless
            `JAX_COORDINATOR_BIND_ADDRESS` is set.
        processes: The number of processes. Under Slurm, it is detected.
        process: The index of this process, from 0. Under Slurm, it is detected.
        devices: The indices of this process's GPUs. The default is all visible GPUs, or one per
            process if Slurm runs several tasks on a node without assigning GPUs to them.

    Returns:
        A mesh of all the job's devices, for `train` and `sweep`.

    >>> mesh = jaxnn.connect("first:7700", 2, 0)  # doctest: +SKIP
    """
    coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    if coordinator and not bind_address:
        coordinator = bind_address = _resolve_coordinator(coordinator)
    was_preemption_enabled = jax.config.jax_enable_preemption_service  # type: ignore[attr-defined]
    jax.config.update("jax_enable_preemption_service", False)  # read once, by `initialize`
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            local_device_ids=_get_slurm_gpu_ids() if devices is None else list(devices),
            coordinator_bind_address=bind_address,
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
        )
    finally:
        jax.config.update("jax_enable_preemption_service", was_preemption_enabled)
    return Mesh(np.array(_start_backends(coordinator)), (MESH_AXIS,))


def _start_backends(coordinator: str | None) -> list[jax.Device]:
    """Return all devices, with CPU collectives bound to the interface that reaches `coordinator`.

    By default they use the address of the host name, which may be a loopback address. JAX has no
    setting for this, so a private factory is patched. If jaxlib removes it, the default applies.
    """
    jaxlib: Any = sys.modules.get("jaxlib._jax")
    factory = getattr(jaxlib, "make_gloo_tcp_collectives", None)
    if not (factory and coordinator and _is_loopback(socket.gethostname())):
        return jax.devices()
    jaxlib.make_gloo_tcp_collectives = partial(factory, hostname=_get_source_address(coordinator))
    try:
        return jax.devices()
    finally:
        jaxlib.make_gloo_tcp_collectives = factory


def _is_loopback(host: str) -> bool:
    with suppress(OSError):  # JAX waits for a host name that does not resolve yet
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    return False


def _get_source_address(destination: str) -> str | None:
    """Return the local address on the route to "host:port". Connecting by UDP sends no packet."""
    host, _, port = destination.rpartition(":")
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((host, int(port)))
        return udp_socket.getsockname()[0]
    return None


def _resolve_coordinator(coordinator: str) -> str:
    """Return an address that peers can reach. Debian maps the local host name to loopback."""
    host, _, port = coordinator.rpartition(":")
    with suppress(ValueError):
        ipaddress.ip_address(host.strip("[]"))
        return coordinator
    if "localhost" in host or not _is_loopback(host):
        return coordinator
    addresses = _list_external_addresses()
    if len(addresses) > 1 and (default := _get_source_address(f"{DEFAULT_ROUTE_HOST}:{port}")):
        addresses = [default]
    if len(addresses) > 1:
        raise ValueError(
            f"The coordinator's host {host} resolves to a loopback address, and this machine has "
            f"several external addresses: {', '.join(addresses)}. Pass one that peers can reach."
        )
    return f"{addresses[0]}:{port}" if addresses else coordinator


def _list_external_addresses() -> list[str]:
    import ifaddr

    ips = [ip.ip for adapter in ifaddr.get_adapters() for ip in adapter.ips if ip.is_IPv4]
    addresses = map(ipaddress.IPv4Address, ips)
    return [str(ip) for ip in addresses if not (ip.is_loopback or ip.is_link_local)]


def _get_slurm_gpu_ids() -> list[int] | None:
    """Return the GPUs that Slurm assigned to this process. By default JAX would use only one."""
    env = os.environ
    node_count = env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES"))
    has_one_task_per_node = env.get("SLURM_NTASKS", "") == node_count
    owns_visible_devices = has_one_task_per_node or env.get("SLURM_GPUS_PER_TASK")
    visible_devices = env.get("CUDA_VISIBLE_DEVICES")
    if visible_devices and owns_visible_devices and not env.get("JAX_LOCAL_DEVICE_IDS"):
        return list(range(len(visible_devices.split(","))))
    return None
