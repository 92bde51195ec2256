import pytest


def open_onnx_session(path):
    """Load an exported model, or skip the test if onnxruntime is not installed."""
    reason = "onnxruntime is not installed; it has no build for Python 3.15"
    return pytest.importorskip("onnxruntime", reason=reason).InferenceSession(path)
