"""Four devices give the results of one."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import rnnkit
from tests.support.helpers import KEY, assert_close, normal, random_params, score, with_gradients

XS, LENGTHS, IDS = normal(0, 8, 40, 3), np.array([40, 3, 0, 17, 40, 9, 1, 22]), np.arange(8)
PARAMS = random_params(rnnkit.LSTM(4), 3)
ROWS = P("data")


def make_mesh(axis_type):
    return jax.make_mesh((4,), ("data",), axis_types=(axis_type,))


@functools.cache
def on_one_device(implementation):
    """A function with dropout and the default carry, and its gradients and results without sharding."""
    rnn = rnnkit.LSTM(4, input_dropout_rate=0.3, implementation=implementation)

    def run(params, xs, lengths, ids=None):
        return rnn.apply(params, xs, seq_lengths=lengths, resets=xs[..., 0] > 1.5, key=KEY, example_ids=ids)

    return run, with_gradients(run, (0, 1))(PARAMS, XS, LENGTHS)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_with_the_default_carry(implementation, check_vma):
    run, expected = on_one_device(implementation)
    mesh = make_mesh(AxisType.Auto)
    sharded = jax.shard_map(
        run, mesh=mesh, in_specs=(P(), ROWS, ROWS, ROWS), out_specs=ROWS, check_vma=check_vma
    )
    assert_close(with_gradients(sharded, (0, 1))(PARAMS, XS, LENGTHS, IDS), expected)


def test_derivatives_inside_shard_map():
    rnn = rnnkit.Elman(4)
    params = random_params(rnn, 3)

    def derivatives(xs):
        def loss(xs):
            return score(rnn.apply(params, xs))

        return jax.jvp(lambda xs: rnn.apply(params, xs)[1], (xs,), (xs,))[1], jax.jvp(
            jax.grad(loss), (xs,), (xs,)
        )

    sharded = jax.shard_map(derivatives, mesh=make_mesh(AxisType.Auto), in_specs=ROWS, out_specs=ROWS)
    assert_close(jax.jit(sharded)(XS), jax.jit(derivatives)(XS))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("implementation", [None, "reference", "xla"])
def test_sharded_jit_with_the_default_carry_and_ids(implementation, axis_type):
    run, expected = on_one_device(implementation)
    with jax.set_mesh(make_mesh(axis_type)):
        xs, lengths = jax.device_put((XS, LENGTHS), ROWS)
        actual = with_gradients(run, (0, 1))(jax.device_put(PARAMS, P()), xs, lengths)
        program = jax.jit(run).lower(PARAMS, xs, lengths).compile().as_text()
    assert_close(actual, expected)
    assert actual[1][1].sharding.shard_shape((8, 40, 4)) == (2, 40, 4)
    assert not any(collective in program for collective in ("all-gather", "all-reduce", "all-to-all"))


def test_explicitly_sharded_inputs_need_no_mesh_context():
    rnn = rnnkit.LSTM(4)
    params = random_params(rnn, 3)
    xs = jax.device_put(XS, NamedSharding(make_mesh(AxisType.Explicit), ROWS))
    start = rnn.initialize_carry(8)
    assert_close(rnn.apply(params, xs, initial_carry=start), rnn.apply(params, XS))


@pytest.mark.parametrize(("ids", "message"), [(None, "needs example_ids"), (np.arange(2), "neither")])
def test_dropout_under_shard_map_needs_ids_that_vary(ids, message):
    rnn = rnnkit.GRU(4, input_dropout_rate=0.5)
    params = random_params(rnn, 3)
    mesh = make_mesh(AxisType.Auto)
    run = jax.shard_map(
        lambda xs: rnn.apply(params, xs, key=KEY, example_ids=ids), mesh=mesh, in_specs=ROWS, out_specs=ROWS
    )
    with pytest.raises(ValueError, match=message):
        jax.jit(run)(XS)


def test_pmap_needs_ids_and_then_equals_one_device():
    rnn = rnnkit.GRU(4, input_dropout_rate=0.5)
    params = random_params(rnn, 3)

    def run(xs, ids):
        return rnn.apply(params, xs, key=KEY, example_ids=ids)[1]

    with pytest.raises(ValueError, match="needs example_ids"):
        jax.pmap(run)(XS.reshape(4, 2, 40, 3), None)
    assert_close(
        np.reshape(jax.pmap(run)(XS.reshape(4, 2, 40, 3), IDS.reshape(4, 2)), (8, 40, 4)), run(XS, None)
    )


def test_pmap_refuses_constant_ids_with_a_constant_key():
    rnn = rnnkit.GRU(4, input_dropout_rate=0.5)
    params = random_params(rnn, 3)
    with pytest.raises(ValueError, match="neither"):
        jax.pmap(lambda xs: rnn.apply(params, xs, key=KEY, example_ids=[0, 1]))(XS.reshape(4, 2, 40, 3))


@pytest.mark.parametrize("how", ["shard_map", "shard_map on two axes", "explicit", "explicit, from h"])
def test_a_scan_of_steps_from_initialize_carry(how):
    rnn = rnnkit.LSTM(4)
    params = random_params(rnn, 3)

    def run(xs):
        keywords = {"shard_map": {}, "explicit, from h": {"h": jax.numpy.tile(0 * xs[None, :, 0, :1], 4)}}
        start = rnn.initialize_carry(len(xs), **keywords.get(how, {"like": xs}))
        carry, ys = jax.lax.scan(lambda carry, x: rnn.step(params, carry, x), start, xs.swapaxes(0, 1))
        return carry, ys.swapaxes(0, 1)

    mesh = jax.make_mesh((2, 2), ("data", "model")) if "two" in how else make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        function = jax.shard_map(run, in_specs=ROWS, out_specs=ROWS) if "shard_map" in how else run
        actual = jax.jit(function)(jax.device_put(XS, ROWS))
    assert_close(actual, rnn.apply(params, XS))


def test_gradients_by_example_and_through_a_partly_manual_mesh():
    rnn = rnnkit.Elman(4)
    params = jax.tree.map(jax.numpy.asarray, random_params(rnn, 3))

    def outputs(params, xs):
        return rnn.apply(params, xs)[1]

    def gradient(function):
        return jax.grad(lambda *args: (function(*args) ** 2).sum())

    by_example = jax.jit(jax.vmap(gradient(outputs), (None, 0)))
    expected = by_example(params, XS), jax.jit(gradient(outputs))(params, XS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        xs = jax.device_put(XS, ROWS)
        mapped = jax.shard_map(outputs, in_specs=(P(), ROWS), out_specs=ROWS, axis_names={"data"})
        actual = by_example(params, xs), jax.jit(gradient(mapped))(jax.device_put(params, P()), xs)
    assert_close(actual, expected)


class CellWithAConstant(rnnkit.Cell):
    gates = 1

    def state_features(self):
        return {"h": self.features, "one": self.features}

    def update(self, state, inputs, vectors, ops):
        h = inputs[0] + ops.dot("recurrent_kernel", state["h"], 1)[0]
        return {"h": h, "one": jax.numpy.ones(h.shape)}


def test_a_constant_part_of_the_state_runs_under_shard_map():
    rnn = rnnkit.RNN(CellWithAConstant(4))
    gradient = jax.grad(lambda xs: score(rnn.apply(random_params(rnn, 3), xs)))
    sharded = jax.shard_map(gradient, mesh=make_mesh(AxisType.Auto), in_specs=ROWS, out_specs=ROWS)
    assert_close(jax.jit(sharded)(XS[:, :6]), jax.jit(gradient)(XS[:, :6]))


def test_a_carry_keeps_the_sharding_of_its_rows_through_its_methods():
    rnn = rnnkit.RNN([rnnkit.GRUCell(4), rnnkit.LRUCell(2)])

    def methods(xs):
        carry = rnn.initialize_carry(()).broadcast(8, like=xs)
        return carry, carry.take(IDS[::-1]), rnn.initialize_carry(8).where(IDS < 3, carry)

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        types = jax.make_jaxpr(methods)(jax.device_put(XS, ROWS)).out_avals
    assert {leaf.sharding.spec[0] for leaf in types} == {"data"}
