"""Masks, streams, the audit, `rnnkit.testing` and NNX's metadata on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

import rnnkit
from rnnkit import rng, testing
from tests.support import oracle
from tests.support.helpers import (
    KEY,
    SHOW,
    assert_close,
    assert_equal,
    identity_params,
    normal,
    random_params,
)

RNN = rnnkit.Elman(3, input_dropout_rate=0.5)
PARAMS, XS = random_params(RNN, 3), normal(0, 4, 6, 3)


def model(xs, ids=None, key=KEY):
    return {"steady": 2 * xs, "noisy": RNN.apply(PARAMS, xs, key=key, example_ids=ids)[1]}


def noise(stream, x):
    return x + jax.random.uniform(stream.next("noise"), jnp.shape(x))


def on_mesh(function, **options):
    mesh, rows = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model")), jax.P("data")
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows, **options))


def with_stock_dropout(xs, ids):
    return {"steady": 2 * xs, "noisy": xs * jax.random.bernoulli(KEY, 0.5, xs.shape)}


@pytest.mark.parametrize(
    ("devices", "how"), [(2, "shard_map"), (4, "shard_map"), (2, "auto"), (4, "explicit")]
)
def test_masks_are_the_same_on_any_number_of_devices(devices, how):
    rnn = rnnkit.Elman(32, **SHOW)
    params, args = identity_params(rnn, 32), (np.ones((8, 3, 32), "f"), np.arange(8))

    def run(xs, ids):
        stream = rng.Stream(1, 2)
        layer = rng.jit(lambda stream, xs: rnn.apply(params, xs, key=stream.next("a"), example_ids=ids)[1])
        return layer(stream, xs), rng.dropout(stream.next("a"), xs, 0.5, example_ids=ids)

    expected = tuple(
        2 * oracle.keep(oracle.draw(1, 2, "a", count), 0.5, 0, range(8), [range(3)] * 8, 32, kind)
        for count, kind in enumerate([0x726E0001, 0x726E0002])
    )
    axis_type, rows = AxisType.Explicit if how == "explicit" else AxisType.Auto, jax.P("data")
    with jax.set_mesh(jax.make_mesh((devices,), ("data",), (axis_type,), devices=jax.devices()[:devices])):
        function = jax.shard_map(run, in_specs=rows, out_specs=rows) if how == "shard_map" else run
        assert_equal(jax.jit(function)(*jax.device_put(args, rows)), expected)


def test_the_audit_tells_replicas_from_shards():
    with rng.audit() as sound:
        on_mesh(model)(XS, jnp.arange(4))
    with rng.audit() as faulty:
        on_mesh(lambda xs: model(xs, jnp.arange(2)), check_vma=False)(XS)
    assert str(sound) == "24 masks, none reused"
    assert sum(reuse.masks for reuse in faulty.reuses) == 12


@pytest.mark.parametrize("batch_axis", [True, False])
def test_a_key_for_each_shard_needs_no_ids(batch_axis):
    def run(xs, key):
        return model(xs, key=key)["noisy"] if batch_axis else model(xs[0], key=key)["noisy"][None]

    keys, xs = jax.random.split(KEY), XS[:2]
    expected = np.concatenate([model(xs[i : i + 1], key=keys[i])["noisy"] for i in range(2)])
    assert_close(on_mesh(lambda xs, keys: run(xs, keys[0]))(xs, keys), expected)
    with pytest.raises(ValueError, match="neither example_ids nor key"):
        jax.jit(lambda key: on_mesh(lambda xs: run(xs, key))(xs))(KEY)
    with pytest.raises(ValueError, match="needs example_ids"):
        on_mesh(lambda xs, keys: run(xs, keys[0]), check_vma=False)(xs, keys)


@pytest.mark.parametrize("how", ["shard_map", "explicit"])
def test_a_bad_traced_flag_spoils_only_its_row_of_a_sharded_batch(how):
    def run(xs, mask, ids):
        ys = RNN.apply(PARAMS, xs, mask=mask, key=KEY, example_ids=ids)[1]
        return ys, rng.dropout(KEY, xs, 0.5, mask=mask, example_ids=ids, start=ids)

    arguments = XS, np.ones((4, 6), "f") + np.eye(4, 6, 4, "f"), np.array([0, 1, 2, -1], np.int32)
    if how == "explicit":
        with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
            results = jax.jit(run)(*jax.device_put(arguments, jax.P("data")))
    else:
        results = on_mesh(run)(*arguments)
    # The last row's -1 is a bad `start`, but as an id it stands for 2**32 - 1.
    spoiled = np.isnan(np.array(results)).all(axis=(2, 3)).tolist()
    assert spoiled == [[True, True, False, False], [True, True, False, True]]


@pytest.mark.parametrize("form", ["one for all", "without the stream", "with the stream"])
def test_jit_takes_shardings_and_donation(form):
    rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), jax.P("data"))
    given = {"one for all": rows, "without the stream": (rows,), "with the stream": (None, rows)}[form]
    block = rng.jit(
        lambda stream, scale, x: {"y": scale * noise(stream, x)},
        static_argnums=1,
        donate_argnums=2,
        in_shardings=given,
        out_shardings={"y": rows},
        compiler_options={"xla_cpu_enable_fast_math": False},
    )
    stream, plain = rng.Stream(0), rng.Stream(0)
    for _ in range(2):
        x = jax.device_put(np.zeros(8, "f"), rows)
        y = block(stream, 2, x)["y"]
        assert_equal(y, 2 * noise(plain, jnp.zeros(8)))
        assert (y.sharding, x.is_deleted()) == (rows, True)


def test_a_stream_made_inside_vmap_or_shard_map_works():
    def run(step):
        return rng.scan(lambda s, x, _: (noise(s, x), None), rng.Stream(0, step), step * 0.0, length=3)[0]

    expected = np.array([run(jnp.int32(step)) for step in range(4)])
    assert_equal(jax.vmap(run)(jnp.arange(4)), expected)
    mesh, spec = Mesh(np.array(jax.devices()), ("data",)), jax.P("data")
    sharded = jax.shard_map(lambda step: run(step[0])[None], mesh=mesh, in_specs=spec, out_specs=spec)
    assert_equal(jax.jit(sharded)(jnp.arange(4)), expected)


def test_the_assertion_across_devices():
    testing.assert_same_across_devices(model, XS)
    with pytest.raises(AssertionError, match=r"result\['noisy'\] differs under shard_map on 2 devices"):
        testing.assert_same_across_devices(with_stock_dropout, XS)
    with pytest.raises(ValueError, match="jax_num_cpu_devices"):
        testing.assert_same_across_devices(model, XS, devices=jax.devices()[:1])


def test_the_assertion_across_devices_inside_the_callers_own_mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        testing.assert_same_across_devices(model, XS)


def test_partitioning_metadata_survives_in_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    initializer = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
    with jax.set_mesh(jax.make_mesh((4,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))):
        layer = rnnkit.nnx.LSTM(3, 4, kernel_init=initializer, rngs=nnx.Rngs(0))
        ys = np.asarray(layer(XS))
    specs = nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(layer)))
    assert specs["layer_0"]["forward"]["kernel"] == jax.P(None, "model")
    assert_close(ys, rnnkit.nnx.LSTM(3, 4, rngs=nnx.Rngs(0))(XS))
