import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import jaxnn
from jaxnn.runtime.signatures import get_signature

ROOT = Path(__file__).parents[1]


def test_all_exports_import():
    assert len(jaxnn.__all__) > 40 and all(getattr(jaxnn, name) for name in jaxnn.__all__)


@pytest.mark.slow
def test_training_imports_no_table_library_and_changes_no_global_config():
    program = """
import sys, jaxnn
assert "jax" not in sys.modules
import os, jax, optax
before = dict(os.environ), dict(jax.config.values)
net = jaxnn.mlp([1, 2, 1])
params = jaxnn.init(net, jax.random.key(0))
run = jaxnn.train(net, params, [[1]], [1], optimizer=optax.sgd(0.1), epochs=1)
assert "scipy.special" not in sys.modules
jaxnn.check_gradients(net, run.params, [[1]], [1])
jaxnn.load
assert not {"sklearn", "pandas", "matplotlib"} & set(sys.modules)
assert before == (dict(os.environ), dict(jax.config.values))
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_thread_pools_work_after_main_thread_exits(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{i},{2 * i}\n" for i in range(600)))
    script = """
import threading, jaxnn
read, model = jaxnn.read_table, jaxnn.MLPRegressor(8, quick=True, random_state=0)

def serve():
    threading.main_thread().join()
    table = read("t.csv")
    print(model.fit(table[["x"]], table["y"]).score(table[["x"]], table["y"]))

threading.Thread(target=serve).start()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=tmp_path)
    assert float(process.stdout or 0) > 0.99, process.stderr.decode()


@pytest.mark.slow
def test_help_and_star_import_work_without_optional_dependencies():
    program = """
import pydoc, sys
sys.modules.update(onnx=None, python_calamine=None, polars=None)
from jaxnn import *
import jaxnn
assert "MLPRegressor" in pydoc.render_doc(jaxnn) and jaxnn.__version__
try:
    export(None, "model.onnx")
except ImportError as error:
    print(error)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install onnx" in process.stdout, process.stderr


def iterate_public_objects():
    for module in jaxnn, jaxnn.analysis, jaxnn.losses, jaxnn.plot:
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def test_public_names_have_reference_entries_and_complete_docstrings():
    reference = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    for name, value in iterate_public_objects():
        assert f"::: {name}\n" in reference and ">>>" in value.__doc__, name
        if inspect.isfunction(value):
            signature = get_signature(value)
            text = value.__doc__ + (jaxnn.train.__doc__ if value is jaxnn.sweep else "")
            assert all(f"{parameter}:" in text for parameter in signature.parameters), name
            assert str(signature.return_annotation) == "None" or "Returns:" in value.__doc__, name
