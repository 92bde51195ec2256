"""Tests that need an NVIDIA GPU. They skip on other machines, and `make gpu` runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU")

ROW_COUNT, LEVEL_COUNT = 8192, 5


def make_embedding_problem():
    """Return a problem whose backward pass scatter-adds many rows into a few table entries."""
    rng = np.random.default_rng(0)
    x = rng.integers(LEVEL_COUNT, size=(ROW_COUNT, 3))
    layers = [
        jaxnn.Embedding(LEVEL_COUNT, 32),
        jaxnn.Dense(256, "gelu", dropout=0.1),
        jaxnn.BatchNorm(),
        jaxnn.Dense(1),
    ]
    net = jaxnn.Network(3, layers, "squared_error")
    return net, jaxnn.init(net, jax.random.key(0)), x, np.sin(x).sum(axis=1)


def train_embedding_problem(epochs, **options):
    problem = make_embedding_problem()
    return jaxnn.train(
        *problem, optimizer=optax.adam(0.01), epochs=epochs, batch_size=2048, **options
    )


def test_training_is_bitwise_reproducible():
    first, second = train_embedding_problem(6), train_embedding_problem(6)
    jax.tree.map(np.testing.assert_array_equal, first.params, second.params)


def test_resumed_training_is_bitwise_identical(tmp_path):
    train_embedding_problem(3, checkpoint=tmp_path)
    resumed = train_embedding_problem(6, checkpoint=tmp_path)
    jax.tree.map(np.testing.assert_array_equal, resumed.params, train_embedding_problem(6).params)


def test_objective_uses_full_float32_in_validation_and_records():
    """TF32 would give a relative error of about 1e-4 in each product."""
    rng = np.random.default_rng(0)
    x, W = rng.normal(size=(256, 256)).astype("f4"), rng.normal(size=(256, 256)).astype("f4")
    y = x.astype("f8") @ W

    def compute_error(params, x, y, key):
        return jnp.abs(x @ params["W"] - y).max()

    run = jaxnn.train(
        None,
        {"W": W},
        x,
        y,
        objective=compute_error,
        optimizer=optax.sgd(0.0),
        epochs=1,
        validation=(x, y),
        record={"error": lambda params: compute_error(params, x, y.astype("f4"), None)},
    )
    assert max(run.costs[0], run.validation_costs[0], run.records["error"][-1]) < 1e-3


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    torch.manual_seed(0)
    return torch


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION"])
def test_check_vjp_accepts_fused_attention_and_finds_a_planted_error(torch, backend, dtype):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend_fused(query, key, value):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, is_causal=True
            )

    def attend_plain(query, key, value):
        scores = query @ key.mT / query.shape[-1] ** 0.5
        is_future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return scores.masked_fill(is_future, -torch.inf).softmax(-1) @ value

    class ScaleGradient(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, upstream: upstream * 1.01)

    def attend_with_error(query, key, value):
        return attend_fused(query, ScaleGradient.apply(key), value)

    arguments = [
        torch.randn(2, 4, 200, 64, device="cuda", dtype=getattr(torch, dtype), requires_grad=True)
        for _ in range(3)
    ]
    jaxnn.check_vjp(attend_fused, *arguments, reference=attend_plain).assert_ok()
    report = jaxnn.check_vjp(attend_with_error, *arguments, reference=attend_plain)
    print(report)
    assert not report.ok and "key" in report.cause


def test_check_vjp_accepts_cudnn_attention_in_jax():
    def attend_fused(query, key, value):
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")

    def attend_plain(query, key, value):
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value)

    arguments = jax.random.normal(jax.random.key(0), (3, 2, 128, 4, 64), jnp.bfloat16)
    jaxnn.check_vjp(attend_fused, *arguments, reference=attend_plain).assert_ok()


@pytest.mark.parametrize("planted_error", [None, "scale", "last block", "contiguous upstream"])
def test_check_vjp_finds_planted_errors_in_a_triton_kernel(torch, planted_error):
    triton = pytest.importorskip("triton")
    from tests.triton_swiglu import BLOCK_SIZE, swiglu_backward_kernel

    class SwiGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, value):
            ctx.save_for_backward(gate.contiguous(), value.contiguous())
            return (torch.nn.functional.silu(gate.float()) * value).to(gate.dtype)

        @staticmethod
        def backward(ctx, upstream):
            gate, value = ctx.saved_tensors
            # A kernel that ignored the strides of a broadcast buffer would read out of bounds.
            if planted_error != "contiguous upstream" or 0 in upstream.stride():
                upstream = upstream.contiguous()
            grads = torch.zeros_like(gate), torch.zeros_like(value)
            block_count = triton.cdiv(gate.numel(), BLOCK_SIZE) - (planted_error == "last block")
            scale = 1.01 if planted_error == "scale" else 1.0
            swiglu_backward_kernel[(block_count,)](
                gate, value, upstream, *grads, gate.numel(), scale, BLOCK_SIZE
            )
            return grads

    def compute_swiglu(gate, value):
        return torch.nn.functional.silu(gate) * value

    arguments = [
        torch.randn(37, 333, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for _ in range(2)
    ]
    report = jaxnn.check_vjp(SwiGLU.apply, *arguments, reference=compute_swiglu)
    print(report)
    assert report.ok == (planted_error is None)
