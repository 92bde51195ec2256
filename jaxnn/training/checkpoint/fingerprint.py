"""The identity of a training job, in a form that a checkpoint can store.

Code is identified by its probes. Under the same releases of the libraries, the constants in the
optimizer's trace are compared too, since some act too late for any probe.
"""

import json
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
import optax

import jaxnn
from jaxnn.runtime.compilation import CompilationCache
from jaxnn.runtime.jaxpr import compute_digest, iterate_constants
from jaxnn.runtime.sharding import all_gather
from jaxnn.runtime.tracing import trace_function
from jaxnn.storage.archive import FORMAT_VERSIONS, Archive
from jaxnn.storage.networks import flatten_pytree, serialize_network
from jaxnn.training.checkpoint.probes import (
    compute_probes,
    gather_probe_rows,
    probe_metric,
    probe_optimizer,
)
from jaxnn.training.config import RunConfig
from jaxnn.training.models.params import get_networks

PROBE_RTOL = 1e-4
# A difference in a key also changes those that it lists, which are then not reported.
CONSEQUENCES = {
    "network": (
        "initial parameters",
        "optimizer",
        "probe.optimizer",
        "probe.objective",
        "probe.record",
    ),
    "initial parameters": ("probe.network", "probe.objective", "probe.record"),
    "data": ("probe.transform", "probe.objective"),
    "validation data": ("probe.metric",),
}
DESCRIPTIONS = {
    "data": "other data",
    "validation data": "other validation data",
    "network": "another network",
}

_probe_cache = CompilationCache(16)


def compute_fingerprint(runs: Sequence[RunConfig]) -> Archive:
    """Return JSON values that must be equal, and arrays that must be close, in a saved checkpoint.

    None and an empty array are the same as an absent key. The keys appear in error messages.
    """
    first_run = runs[0]
    steps = [run.job.build_step(**run.settings) for run in runs]
    source, config, state = first_run.job.source, first_run.job.loop_config, first_run.state
    probe_functions, optimizer_digests = {}, []
    # Lower precisions round differently on each kind of device, by more than `PROBE_RTOL`.
    with jax.default_matmul_precision("highest"):
        for job, run in {run.job: run for run in runs}.items():
            arguments = run.settings, run.initial_iterate
            probe_functions[job] = trace_function(
                partial(compute_probes, run, gather_probe_rows(run)), *arguments
            )
            optimizer_jaxpr = jax.make_jaxpr(partial(probe_optimizer, run))(*arguments)
            optimizer_digests.append(compute_digest(iterate_constants(optimizer_jaxpr)))
    results = [
        _probe_cache.call_traced(probe_functions[run.job], run.settings, run.initial_iterate)
        for run in runs
    ]
    if config.metric is not None:
        results[0]["metric"] = probe_metric(first_run, steps[0].net)  # type: ignore[arg-type]
    probes = {
        f"probe.{name}": np.concatenate([np.ravel(result.get(name, [])) for result in results])
        for name in (
            "optimizer",
            "transform",
            "network",
            "objective",
            "record",
            "ema_decay",
            "metric",
        )
    }

    local_digest = np.frombuffer(compute_digest(source.iterate_host_windows()).encode(), np.uint8)
    versions = [module.__version__ for module in (jaxnn, jax, optax)]
    environment = [*versions, FORMAT_VERSIONS["checkpoint"], jax.dtypes.canonicalize_dtype(float)]
    networks = dict.fromkeys(net for step in steps for net in get_networks(step.net).values())
    metadata = {
        "data": compute_digest(all_gather(local_digest, source.mesh)),
        "validation data": compute_digest([first_run.validation]),
        "network": [serialize_network(net, include_probes=False) for net in networks],
        "initial parameters": compute_digest(run.initial_iterate for run in runs),
        "key": [run.metadata["key"] for run in runs],
        "shuffle": config.shuffle,
        "patience": config.patience,
        "every": config.record_interval,
        "record_at": config.record_steps,
        "state": None
        if state is None
        else [compute_digest(flatten_pytree("", state.optimizer).values()), config.start_step],
        "optimizer": {"by": " ".join(map(str, environment)), "numbers": optimizer_digests},
        "batch_size": _collapse_equal([run.job.loop_config.batch_size for run in runs]),
        "gradient": steps[0].gradient,
        "precision": steps[0].precision,
        "clip": _collapse_equal([step.clip and float(step.clip) for step in steps]),
        "noise_multiplier": _collapse_equal([run.privacy_phases or None for run in runs]),
        "record": list(steps[0].record or ()) or None,
    }
    return Archive(json.loads(json.dumps(metadata)), probes, FORMAT_VERSIONS["checkpoint"])


def _collapse_equal(values: list[object]) -> object:
    """Return the value that all runs share, and otherwise the value of each."""
    return values[0] if values.count(values[0]) == len(values) else values


def describe_differences(stored: Archive, current: Archive, is_streamed: bool) -> str:
    """Return what differs in `stored`, except for what follows from another difference."""
    saved = stored.metadata["facts"]
    keys = [key for key, value in current.metadata.items() if saved.get(key) != value]
    for key, probe in current.arrays.items():
        saved_probe = stored.arrays.get(key, np.array([]))
        if saved_probe.shape != probe.shape or not np.allclose(
            saved_probe, probe, PROBE_RTOL, 1e-30, equal_nan=True
        ):
            keys.append(key)
    ignored = {consequence for key in keys for consequence in CONSEQUENCES.get(key, ())}
    if saved.get("optimizer", {}).get("by") != current.metadata["optimizer"]["by"]:
        ignored.add("optimizer")  # another release may trace it with different constants
    if is_streamed and "batch_size" in keys:
        ignored.add("data")  # it is hashed by windows, whose size depends on the batch size
    names = dict.fromkeys(key.removeprefix("probe.") for key in keys if key not in ignored)
    parts = [text for name, text in DESCRIPTIONS.items() if name in names]
    settings = ", ".join(name for name in names if name not in DESCRIPTIONS)
    return " and ".join([*parts, f"other settings ({settings})"] if settings else parts)
