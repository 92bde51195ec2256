"""Users and checkpoints see separate layers, even when the loop holds them in fewer arrays."""

from functools import partial

import jax
import optax
import pytest

import jaxnn
from jaxnn.training.config import StepConfig
from jaxnn.training.models import layout, stacking
from jaxnn.training.models.base import select_layout
from tests.training.common import X, Y, assert_trees_close, train_network

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]
BLOCK = jaxnn.Residual([jaxnn.Dense(4, "tanh"), jaxnn.Dense(3)])
NET = jaxnn.Network(3, [*[BLOCK] * 3, jaxnn.Dense(2, "softmax")], "cross_entropy")
RECORD = {
    "grads": lambda grads: grads,
    "cost": lambda params, net: jaxnn.cost(net, params, X, Y),
}
train_blocks = partial(
    train_network, NET, optimizer=optax.adam(0.01), record=RECORD, validation=(X, Y), patience=9
)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(("ema_decay", "has_mesh"), [(None, False), (0.5, False), (0.5, True)])
def test_records_callbacks_and_checkpoints_match_unpacked_training(
    is_flat, ema_decay, has_mesh, monkeypatch, tmp_path
):
    def train_to_end(**options):
        epochs = []
        run = train_blocks(epochs=4, ema_decay=ema_decay, callback=epochs.append, **options)
        return run.params, run.records, run.state.optimizer, epochs[-1].params

    monkeypatch.setattr(layout, "MAX_FLAT_PARAMETER_COUNT", 0)
    expected = train_to_end()
    train_blocks(epochs=1, ema_decay=ema_decay, checkpoint=tmp_path)

    monkeypatch.undo()
    if not is_flat:
        monkeypatch.setattr(stacking, "MIN_STACKED_LAYER_COUNT", 3)
    selected = select_layout(StepConfig(NET, optax.adam(0.01)), expected[0])
    assert selected.is_flat if is_flat else selected.net is not None
    mesh = jax.make_mesh((jax.device_count(),), ("rows",)) if has_mesh else None
    packed = train_blocks(epochs=2, ema_decay=ema_decay, checkpoint=tmp_path, mesh=mesh)
    loaded = jaxnn.load_run(tmp_path)
    assert_trees_close(train_to_end(checkpoint=tmp_path, mesh=mesh), expected, 1e-9)
    for run in packed, loaded:
        continued = train_blocks(
            run.params, epochs=2, ema_decay=ema_decay, state=run.state, mesh=mesh
        )
        assert_trees_close(continued.params, jax.device_get(expected[0]), 1e-9)
