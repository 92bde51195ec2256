"""Use of JAX in a forked process."""

import os

import jax
import pytest

from jaxnn.runtime.process.fork_guard import is_jax_initialized
from tests.runtime.scripts import run_script


def test_private_backend_registry_still_exists():
    jax.devices()
    assert is_jax_initialized()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="os.fork is unavailable")
def test_forked_child_raises_instead_of_deadlocking():
    stdout = run_script("""
import os
model = jaxnn.MLPClassifier(4, n_members=1, max_iter=1).fit(x, y)
if not os.fork():
    for call in (
        lambda: jaxnn.train(net, params, x, y, **options),
        lambda: jaxnn.sweep(net, x, y, **options),
        lambda: jaxnn.forward(net, params, x),
        lambda: jaxnn.check_gradients(net, params, x, y),
        lambda: model.predict(x),
        lambda: model.fit(x, y),
    ):
        try:
            call()
        except RuntimeError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
""")
    assert stdout.count("get_context('spawn')") == 6
