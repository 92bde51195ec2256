"""Model files and ONNX export of `(net, params)` pairs."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
from jaxnn import Dense, Network
from jaxnn.core.activations import ACTIVATIONS
from jaxnn.core.layers import LAYERS
from jaxnn.core.losses import PARAMETERIZED_LOSSES
from jaxnn.storage.networks import STORED_KEYS, deserialize_network, serialize_network
from tests.layers import EXAMPLES, assert_trees_close, build_problem
from tests.onnx_session import open_onnx_session

KEY = jax.random.key(0)


@dataclass(frozen=True)
class Sine:
    frequency: float = 1.0

    def init(self, key, input_size):
        return (None, None), input_size

    def forward(self, params, x, key):
        return jnp.sin(self.frequency * x), None


class SineWithSettings(Sine):
    def saved_settings(self):
        return {"frequency": self.frequency}


def save_and_load(net, path, custom=()):
    jaxnn.save((net, jaxnn.init(net, KEY)), path / "model")
    return jaxnn.load(path / "model", custom)[0]


def run_onnx(net, params, x, path):
    jaxnn.export((net, params), path / "model.onnx")
    return open_onnx_session(path / "model.onnx").run(None, {"x": np.float32(x)})[0]


def test_stored_keys_cover_every_constructor_argument():
    for kind, component_type in (LAYERS | PARAMETERIZED_LOSSES).items():
        assert set(STORED_KEYS[kind]) == {f.name for f in dataclasses.fields(component_type)}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_save_load_round_trip(name, dtype, tmp_path):
    net, params, *_ = build_problem(name, dtype=dtype, l2=0.5)
    params = jax.tree.map(np.asfortranarray, params)
    jaxnn.save((net, params), tmp_path / "model")
    loaded_net, loaded_params = jaxnn.load(tmp_path / "model")
    assert loaded_net == net and hash(loaded_net) == hash(net)
    assert_trees_close(loaded_params, params, rtol=0, strict=True)


@pytest.mark.parametrize("name", EXAMPLES)
def test_onnx_outputs_match_forward(name, tmp_path):
    net, params, x, _ = build_problem(name)
    outputs = run_onnx(net, params, x, tmp_path)
    np.testing.assert_allclose(outputs, jaxnn.forward(net, params, x), atol=1e-5)


def test_every_activation_exports_to_onnx(tmp_path):
    layers = [jaxnn.Concatenate([Dense(2, name)]) for name in ACTIVATIONS if name != "softmax"]
    net, x = Network(2, layers, "squared_error"), np.random.default_rng(0).normal(size=(20, 2))
    params = jaxnn.init(net, KEY)
    outputs = run_onnx(net, params, x, tmp_path)
    np.testing.assert_allclose(outputs, jaxnn.forward(net, params, x), atol=1e-5)


@pytest.mark.parametrize("index", [5, -1, 0.5])
def test_onnx_rejects_an_invalid_embedding_index(index, tmp_path):
    net = Network(2, [jaxnn.Embedding(5, 3)], "squared_error")
    with pytest.raises(Exception, match="out of data bounds"):
        run_onnx(net, jaxnn.init(net, KEY), [[1, index]], tmp_path)


def test_load_requires_a_list_of_custom_components(tmp_path):
    net = Network(2, [Sine()], "squared_error")
    jaxnn.save((net, jaxnn.init(net, KEY)), tmp_path / "model")
    with pytest.raises(ValueError, match="custom must be a list"):
        jaxnn.load(tmp_path / "model", custom=Sine())


def test_export_names_a_custom_layer(tmp_path):
    net = Network(2, [jaxnn.Residual([Sine()])], "squared_error")
    with pytest.raises(ValueError, match="custom layer 'Sine'"):
        jaxnn.export((net, jaxnn.init(net, KEY)), tmp_path / "model.onnx")


def test_load_names_each_missing_custom_component(tmp_path):
    class Gain(jaxnn.Scale):
        pass

    activation = jaxnn.Activation("relu", jnp.sin, jnp.cos)
    loss = jaxnn.Loss("quartic", lambda a, y: (a - y) ** 4)
    net = Network(3, [Gain(), Dense(2, activation), jaxnn.Frozen(SineWithSettings(3.0))], loss)
    components = {
        "layer 'Gain'": Gain,
        "activation 'relu'": activation,
        "loss 'quartic'": loss,
        "layer 'SineWithSettings'": SineWithSettings,
    }
    assert save_and_load(net, tmp_path, list(components.values())) == net
    for description in components:
        others = [component for key, component in components.items() if key != description]
        with pytest.raises(ValueError, match=f"model requires the custom {description}. Pass"):
            jaxnn.load(tmp_path / "model", custom=others)


@pytest.mark.parametrize(
    ("layer", "substitute"),
    [
        (Sine(30.0), Sine(30.000001)),
        (jaxnn.Frozen(jaxnn.Residual([Sine(30.0)])), Sine(30.000001)),
        (jaxnn.Residual([Sine()]), type("Sine", (Sine,), {"forward": lambda _, p, x, k: x})()),
        (Dense(2, lambda z: jnp.tanh(z)), lambda z: jnp.clip(z, -1, 1)),
        (jaxnn.GatedLinearUnit(2, jnp.sin), jaxnn.Activation("sin", lambda z: jnp.sin(1.01 * z))),
    ],
)
def test_load_rejects_a_different_component_with_the_same_name(layer, substitute, tmp_path):
    with pytest.raises(ValueError, match="other settings or computes other values"):
        save_and_load(Network(2, [layer], "huber"), tmp_path, [substitute])


def test_load_takes_components_with_equal_names_in_order_and_reuses_the_last(tmp_path):
    square, cube = (lambda z: z**2), (lambda z: z**3)
    net = Network(2, [Sine(30.0), Dense(2, square), Sine(), Dense(2, cube), Sine()], "huber")
    assert save_and_load(net, tmp_path, [Sine(30.0), Sine(), square, cube]) == net
    with pytest.raises(ValueError, match=r"layer 1 \(Dense <lambda>\).*other values"):
        jaxnn.load(tmp_path / "model", [Sine(30.0), Sine(), cube, square])


def test_file_without_probes_takes_custom_layers_in_order():
    net = Network(2, [Sine(30.0), Sine()], "huber")
    stored = serialize_network(net, include_probes=False)
    assert stored["layers"] == [{"own": "Sine"}] * 2
    assert deserialize_network(stored, [Sine(30.0), Sine()]) == net
    with pytest.raises(LookupError, match="custom layer 'Sine'"):
        deserialize_network(stored, [Sine(30.0)])
