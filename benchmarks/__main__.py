"""`python -m benchmarks [NAME ...]` prints the tables of the named benchmarks, or of all."""

import argparse
import platform
import subprocess
import sys
from importlib.metadata import version

import jax

from jaxnn.runtime.process.thread_pool import get_thread_count

BENCHMARK_NAMES = [
    "experiments",
    "training",
    "residual",
    "trials",
    "sweeps",
    "analysis",
    "curvature",
    "privacy",
    "tables",
    "intervals",
    "confidence_intervals",
    "distillation",
    "prediction",
    "interfaces",
    "features",
    "reading",
    "checker",
    "vjp",
    "fused",
]
REPORTED_PACKAGES = [
    "jax",
    "optax",
    "torch",
    "opacus",
    "backpack-for-pytorch",
    "curvlinops-for-pytorch",
    "equinox",
    "keras",
    "scikit-learn",
    "lightgbm",
    "catboost",
    "mapie",
    "pandas",
    "numpy",
]

parser = argparse.ArgumentParser(description=__doc__, suggest_on_error=True)
parser.add_argument("names", nargs="*", choices=BENCHMARK_NAMES)
names = parser.parse_args().names or BENCHMARK_NAMES
print(f"{platform.machine()}, {get_thread_count(None)} cores, {jax.devices()[0].device_kind}")
print(", ".join(f"{package} {version(package)}" for package in REPORTED_PACKAGES))
for name in names:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
