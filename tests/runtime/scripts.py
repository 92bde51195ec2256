"""Runs a script in a new interpreter, for tests that need their own JAX runtime."""

import os
import subprocess
import sys

SCRIPT_PREAMBLE = """
import jax, numpy as np, optax, jaxnn
jax.config.update("jax_num_cpu_devices", 2)
net = jaxnn.mlp([3, 4, 2], norm="layer", dropout=0.1)
params, key = jaxnn.init(net, jax.random.key(0)), jax.random.key(1)
x, y = np.random.default_rng(0).normal(size=(20, 3)).astype("f4"), np.arange(20) % 2
options = {"optimizer": optax.adam(0.01), "epochs": 2, "batch_size": 8}
"""


def run_script(script):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", SCRIPT_PREAMBLE + script]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout
