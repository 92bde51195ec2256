"""The built-in layers. `base.py` defines the interface, and docs/backprop.md derives each layer."""

from jaxnn.core.layers.base import Layer, LayerLike, LayerSpec
from jaxnn.core.layers.containers import Concatenate, Frozen, Residual
from jaxnn.core.layers.custom import adapt_layer
from jaxnn.core.layers.dense import Dense
from jaxnn.core.layers.elementwise import ActivationLayer, Dropout, Scale
from jaxnn.core.layers.embedding import Embedding
from jaxnn.core.layers.gated import GatedLinearUnit
from jaxnn.core.layers.normalization import BatchNorm, LayerNorm, RMSNorm
from jaxnn.core.layers.structure import (
    LayerNode,
    describe_layer,
    get_sequential_sublayers,
    list_autodiff_parts,
)

# The keys identify the layers in model files. The property tests cover every entry.
LAYERS: dict[str, type[Layer]] = {
    "dense": Dense,
    "gated_linear_unit": GatedLinearUnit,
    "scale": Scale,
    "dropout": Dropout,
    "activation": ActivationLayer,
    "layer_norm": LayerNorm,
    "rms_norm": RMSNorm,
    "batch_norm": BatchNorm,
    "embedding": Embedding,
    "residual": Residual,
    "concatenate": Concatenate,
    "frozen": Frozen,
}

__all__ = [
    "LAYERS", "ActivationLayer", "BatchNorm", "Concatenate", "Dense", "Dropout", "Embedding",
    "Frozen", "GatedLinearUnit", "Layer", "LayerLike", "LayerNode", "LayerNorm", "LayerSpec",
    "RMSNorm", "Residual", "Scale", "adapt_layer", "describe_layer", "get_sequential_sublayers",
    "list_autodiff_parts",
]  # fmt: skip
