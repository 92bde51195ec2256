import numpy as np

import jaxnn
from tests.onnx_session import open_onnx_session


def test_exported_estimator_matches_predict(cli, regressor, shops_path, shops, tmp_path):
    result = cli("export", regressor.model_path, "-o", tmp_path / "model.onnx")
    assert result.status == 0, result.err
    session = open_onnx_session(tmp_path / "model.onnx")
    dtypes = {"tensor(string)": object, "tensor(float)": np.float32, "tensor(double)": float}
    inputs = {
        node.name: shops[[node.name]].to_numpy(dtypes[node.type]) for node in session.get_inputs()
    }
    expected = cli("predict", regressor.model_path, shops_path).csv()["prediction"].astype(float)
    np.testing.assert_allclose(session.run(None, inputs)[0].ravel(), expected, atol=1e-4)


def test_exported_network_matches_forward(cli, tmp_path):
    net = jaxnn.mlp([3, 4, 2], norm="batch")
    params, x = jaxnn.init(net, np.zeros(2, np.uint32)), np.eye(3, dtype=np.float32)
    jaxnn.save((net, params), tmp_path / "model")
    assert not cli("export", tmp_path / "model", "-o", tmp_path / "model.onnx").status
    [outputs] = open_onnx_session(tmp_path / "model.onnx").run(None, {"x": x})
    np.testing.assert_allclose(outputs, jaxnn.forward(net, params, x), atol=1e-6)
