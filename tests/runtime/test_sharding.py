"""Training and backpropagation on sharded arrays and inside `jax.set_mesh`."""

import pytest

from tests.runtime.scripts import run_script


@pytest.mark.slow
def test_sharded_inputs_and_context_meshes_do_not_change_results():
    run_script("""
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

def compute_results(x, y, mesh=None):
    trained = jaxnn.train(net, params, x, y, validation=(x, y), mesh=mesh, **options).params
    swept = jaxnn.sweep(net, x, y, seeds=range(4), mesh=mesh, **options)[3].params
    jitted = jax.jit(lambda x, y: jaxnn.backprop(net, params, x, y, key=key, clip=1.0))(x, y)
    sgd = optax.sgd(0.1)
    stepped = jaxnn.update(net, sgd, params, sgd.init(params), x, y, key=key)[0]
    return jax.device_get([swept, jitted, stepped, jaxnn.backprop(net, trained, x, y)])

expected = compute_results(x, y)
for axis_type in AxisType.Explicit, AxisType.Auto:
    mesh = jax.make_mesh((2,), ("rows",), (axis_type,))
    sharded_data = jax.device_put((x, y), NamedSharding(mesh, P("rows")))
    actual_results = [compute_results(*sharded_data)]
    with jax.set_mesh(mesh):
        actual_results += [compute_results(*sharded_data, mesh), compute_results(x, y)]
    for actual in actual_results:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)
""")
