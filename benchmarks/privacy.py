"""The time of one DP-SGD step, with sampling and noise, relative to Opacus.

Opacus gets the fastest of its modes. Its batches come from its own Poisson sampler, indexing
tensors that are already on the device, which is faster than its `DataLoader`.
"""

import warnings
from functools import partial
from typing import NamedTuple

import jax
import optax

import jaxnn
from benchmarks import common

CLIP, NOISE_MULTIPLIER = 1.0, 1.0
OPACUS_MODES = ["ghost", "hooks"]


class Shape(NamedTuple):
    sizes: list[int]
    rows: int
    batch: int


SHAPES = [
    Shape([64, 128, 128, 10], 8192, 256),
    Shape([128, 256, 256, 10], 8192, 256),
    Shape([784, 512, 512, 10], 8192, 512),
]


def make_jaxnn_trainer(shape, x, y):
    net = jaxnn.mlp(shape.sizes)
    params, adam = jaxnn.init(net, jax.random.key(0)), optax.adam(common.LEARNING_RATE)
    options = {"batch_size": shape.batch, "clip": CLIP, "noise_multiplier": NOISE_MULTIPLIER}
    return lambda epochs: jaxnn.train(net, params, x, y, optimizer=adam, epochs=epochs, **options)


def make_opacus_trainer(mode, shape, x, y):
    import opacus
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    warnings.simplefilter("ignore", UserWarning)  # about secure mode and backward hooks
    x, y = (torch.tensor(array, device=common.get_torch_device()) for array in (x, y))
    model, criterion = common.build_torch_mlp(shape.sizes), torch.nn.CrossEntropyLoss()
    model, optimizer, *wrapped_criterion, loader = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.Adam(model.parameters(), common.LEARNING_RATE, fused=True),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(x, y), shape.batch),
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=CLIP,
        grad_sample_mode=mode,
    )
    criterion = wrapped_criterion[0] if wrapped_criterion else criterion

    def train_epochs(epoch_count):
        for _ in range(epoch_count):
            for row_indices in map(torch.tensor, loader.batch_sampler):
                optimizer.zero_grad()
                loss = criterion(model(x[row_indices]), y[row_indices])
                loss.backward()
                optimizer.step()
        return loss.item()

    return train_epochs


if __name__ == "__main__":
    peers = {f"Opacus, {mode}": partial(make_opacus_trainer, mode) for mode in OPACUS_MODES}
    common.print_header("Network × batch", "jaxnn (ms)", *peers)
    for shape in SHAPES:
        # The hooks mode stores every per-example gradient, so it runs only on the first shape.
        trainers = peers if shape is SHAPES[0] else {"Opacus, ghost": peers["Opacus, ghost"]}
        seconds, _ = common.measure_step_seconds(
            shape, {"jaxnn": make_jaxnn_trainer, **trainers}, 3
        )
        ratios = [seconds[name] / seconds["jaxnn"] if name in seconds else None for name in peers]
        label = f"{'-'.join(map(str, shape.sizes))} × {shape.batch}"
        common.print_row(label, 1000 * seconds["jaxnn"], *ratios)
