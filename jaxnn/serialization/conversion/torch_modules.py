"""PyTorch modules for the layers and activations of jaxnn."""

from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "identity": nn.Identity,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": partial(nn.GELU, approximate="tanh"),
    "gelu_exact": nn.GELU,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "mish": nn.Mish,
    "softmax": partial(nn.Softmax, dim=-1),
}


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Concatenate(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], dim=1)


class GatedLinearUnit(nn.ModuleDict):
    """A gated linear unit of the modules `gate`, `value` and `activation`."""

    def forward(self, x: Tensor) -> Tensor:
        return self["activation"](self["gate"](x)) * self["value"](x)


class Scale(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class FlatEmbedding(nn.Embedding):
    """An embedding that also accepts floating-point indices and concatenates the vectors."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.long()).flatten(1)


class FrozenBatchNorm(nn.BatchNorm1d):
    """Batch normalization that uses its stored statistics in training mode too."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)
