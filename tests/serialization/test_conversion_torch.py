"""Conversion from and to PyTorch, which also serves as the reference for every layer."""

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn.core.activations import ACTIVATIONS
from tests.layers import EXAMPLES, assert_trees_close, build_problem

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
nn = torch.nn


def randomize_module(module):
    generator = torch.Generator().manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand(tensor.shape, generator=generator) + 0.1)
            tensor -= 0.6 * (tensor.ndim > 1)
    return module.double().eval()


def run_module(module, x):
    return module(torch.as_tensor(x)).detach().numpy()


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_layer_outputs_and_gradients_match_pytorch(name):
    net, params, x, y = build_problem(name, dtype=np.float64)
    module = jaxnn.to_torch(net, params)
    probabilities = module(torch.tensor(x))
    nn.functional.nll_loss(probabilities.log(), torch.tensor(y)).backward()
    np.testing.assert_allclose(jaxnn.forward(net, params, x), probabilities.detach(), atol=1e-13)

    grads = zip(jax.tree.leaves(jaxnn.backprop(net, params, x, y)), net.fixed, strict=True)
    expected = [
        parameter.grad.T if isinstance(child, nn.Linear) and parameter.ndim > 1 else parameter.grad
        for child in module.modules()
        for parameter in child.parameters(recurse=False)
        if parameter.requires_grad
    ]
    assert_trees_close([grad for grad, is_fixed in grads if not is_fixed], expected, atol=1e-13)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "embedding"])
def test_round_trip_preserves_params_outputs_and_fixed_arrays(name):
    net, params, x, _ = build_problem(name, dtype=np.float64)
    converted, converted_params = jaxnn.from_torch(jaxnn.to_torch(net, params))
    assert converted.fixed == net.fixed
    assert_trees_close(converted_params, params, rtol=0)
    assert_trees_close(jaxnn.forward(converted, params, x), jaxnn.forward(net, params, x))


@pytest.mark.parametrize(
    ("layer", "module"),
    [
        (jaxnn.LayerNorm(epsilon=0.1), nn.LayerNorm(5, eps=0.1)),
        (jaxnn.RMSNorm(epsilon=0.1), nn.RMSNorm(5, eps=0.1)),
        (jaxnn.BatchNorm(momentum=0.3, epsilon=0.1), nn.BatchNorm1d(5, eps=0.1, momentum=0.3)),
    ],
)
def test_norms_match_pytorch_in_training_mode(layer, module, x64):
    x, dy = 3 + 2 * np.random.default_rng(0).normal(size=(2, 7, 5))
    net, [params] = jaxnn.from_torch(randomize_module(module))
    assert net.layers == (layer,)
    inputs = torch.tensor(x, requires_grad=True)
    outputs = module.train()(inputs)
    outputs.backward(torch.tensor(dy))

    @jax.jit
    def run_layer(params):
        y, cache = layer.forward(params, x, jax.random.key(0))
        return y, *layer.backward(params, cache, dy), layer.after_batch(params, cache)

    y, dx, grads, updated = run_layer(params)
    assert_trees_close([y, dx], [outputs.detach(), inputs.grad], atol=1e-12)
    expected_grads = [parameter.grad for parameter in module.parameters()]
    assert_trees_close(jax.tree.leaves(grads)[: len(expected_grads)], expected_grads)
    expected_state = [t for t in module.state_dict().values() if t.is_floating_point()]
    assert_trees_close(jax.tree.leaves(updated), expected_state)


def test_to_torch_appends_the_link_after_a_layer_that_returns_logits(rng):
    net = jaxnn.Network(3, [jaxnn.Residual([jaxnn.Dense(3)])], "cross_entropy")
    params, x = jaxnn.init(net, jax.random.key(0), np.float64), rng.normal(size=(4, 3))
    actual = run_module(jaxnn.to_torch(net, params), x)
    np.testing.assert_allclose(actual, jaxnn.forward(net, params, x), atol=1e-13)


def test_every_activation_matches_pytorch():
    layers = [
        jaxnn.Concatenate([jaxnn.Dense(2, name)]) for name in ACTIVATIONS if name != "softmax"
    ]
    net = jaxnn.Network(2, layers, "squared_error")
    params = jaxnn.init(net, jax.random.key(0), np.float64)
    x = np.random.default_rng(0).normal(size=(20, 2))
    module = jaxnn.to_torch(net, params)
    np.testing.assert_allclose(jaxnn.forward(net, params, x), run_module(module, x), atol=1e-12)
    assert jaxnn.from_torch(module)[0] == net


def test_from_torch_handles_square_matrices_and_any_module_order(rng):
    shared_activation = nn.Tanh()
    module = nn.Sequential(
        nn.Flatten(), nn.Dropout(0.1), shared_activation, nn.Linear(4, 4), nn.Dropout(0.5),
        nn.GELU(), nn.Sequential(nn.BatchNorm1d(4, eps=0.2, affine=False), nn.LeakyReLU(0.2)),
        nn.Identity(), nn.Linear(4, 4, bias=False), shared_activation, nn.SiLU(),
        nn.LayerNorm(4, bias=False), nn.RMSNorm(4), nn.LayerNorm(4, elementwise_affine=False),
    )  # fmt: skip
    module, x = randomize_module(module), rng.normal(size=(6, 4))
    net, params = jaxnn.from_torch(module)
    np.testing.assert_allclose(jaxnn.forward(net, params, x), run_module(module, x), atol=1e-12)


def test_from_torch_adds_the_link_of_the_loss():
    module = randomize_module(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)))
    net, params = jaxnn.from_torch(module, loss="cross_entropy")
    x = np.array([[4.0, -1.0]])
    logits = jaxnn.forward(net, params, x, logits=True)
    np.testing.assert_allclose(logits, run_module(module, x), atol=1e-12)
    assert net == jaxnn.mlp([2, 3, 2], "tanh")


def test_from_torch_rejects_a_model_without_parameters():
    with pytest.raises(ValueError, match="must contain a Linear or a norm"):
        jaxnn.from_torch(nn.Sequential(nn.ReLU()))


def test_conversion_copies_arrays_and_preserves_the_random_state():
    module = nn.Linear(3, 3)
    net, params = jaxnn.from_torch(module)
    expected, random_state = module.weight.detach().clone(), torch.get_rng_state()
    nn.init.zeros_(module.weight)
    assert torch.equal(jaxnn.to_torch(net, params)[0].weight, expected)
    assert torch.equal(torch.get_rng_state(), random_state)


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def build_hooked_linear():
    module = nn.Linear(3, 3)
    module.register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    return module


def build_patched_linear():
    module = nn.Linear(3, 3)
    module.forward = torch.sin
    return module


def build_gated_unit_with_frozen_gate():
    net = jaxnn.Network(3, [jaxnn.GatedLinearUnit(3)], "squared_error")
    [module] = jaxnn.to_torch(net, jaxnn.init(net, jax.random.key(0))).float()
    module.gate.requires_grad_(False)
    return module


def build_linear_with_frozen_weight():
    module = nn.Linear(3, 3)
    module.weight.requires_grad = False
    return module


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Conv1d(3, 3, 1), r"module\[1\], Conv1d"),
        (DoubledLinear(3, 3), "DoubledLinear"),
        (nn.ELU(alpha=2), r"ELU\(alpha=2"),
        (nn.Softmax(dim=0), r"Softmax\(dim=0"),
        (nn.BatchNorm1d(3, track_running_stats=False), "running statistics"),
        (nn.Embedding(3, 3), r"Embedding\(3, 3"),
        (build_hooked_linear(), "forward hook"),
        (build_patched_linear(), "replaced forward method"),
        (build_linear_with_frozen_weight(), "only some parameters are frozen"),
        (build_gated_unit_with_frozen_gate(), "only some parameters are frozen"),
        (nn.Sequential(*[nn.Linear(3, 3)] * 2), "share a parameter"),
    ],
)
def test_from_torch_names_an_unsupported_module(module, message):
    with pytest.raises(ValueError, match=message):
        jaxnn.from_torch(nn.Sequential(nn.Linear(3, 3), module))


def test_to_torch_names_a_custom_activation():
    net = jaxnn.mlp([2, 2, 1], jax.numpy.sin)
    with pytest.raises(ValueError, match=r"to_torch supports only .* activation 'sin'"):
        jaxnn.to_torch(net, jaxnn.init(net, jax.random.key(0)))


def test_tensors_as_params_are_rejected():
    with pytest.raises(ValueError, match=r"torch\.float32.*from_torch"):
        jaxnn.cost(jaxnn.mlp([2, 1], bias=False), [(torch.ones(2, 1), None)], [[1, 2]], [1])
