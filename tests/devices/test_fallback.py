"""A program that the compiler splits takes the portable scan. A `shard_map` stays on the kernels."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import rnnkit
from tests.support.helpers import assert_close, normal, random_params, with_gradients
from tests.support.programs import kernel_calls, loops

RNN = rnnkit.GRU(4)
PARAMS, XS = random_params(RNN, 3), normal(0, 8, 6, 3)


def rows(axis_type=AxisType.Auto):
    return NamedSharding(jax.make_mesh((4,), ("data",), axis_types=(axis_type,)), P("data"))


def by_shard(function):
    return jax.shard_map(function, mesh=rows().mesh, in_specs=P("data"), out_specs=P("data"))


def run(xs, rnn=RNN):
    return rnn.apply(PARAMS, xs)


SHARDED = {  # Each gives a function and its argument.
    "automatic mesh": lambda f: (f, jax.device_put(XS, rows())),
    "explicit mesh": lambda f: (f, jax.device_put(XS, rows(AxisType.Explicit))),
    "in_shardings": lambda f: (jax.jit(f, in_shardings=rows()), XS),
    "out_shardings": lambda f: (jax.jit(f, out_shardings=rows()), XS),
    "constraint": lambda f: (lambda xs: jax.lax.with_sharding_constraint(f(xs), rows()), XS),
}


@pytest.mark.parametrize("how", SHARDED)
def test_a_sharded_jit_takes_the_portable_scan(how):
    function, xs = SHARDED[how](run)
    for _ in range(2):
        (choice,) = rnnkit.explain(function, xs)
        assert choice.implementation == "xla"
        assert "several devices" in choice.passed_over["native"]
    lowered = with_gradients(function).lower(xs)
    assert not kernel_calls(lowered)
    assert_close(lowered.compile()(xs), with_gradients(run)(XS))
    function, xs = SHARDED[how](lambda xs: run(xs, rnnkit.GRU(4, implementation="native")))
    with pytest.raises(ValueError, match=r"'native' cannot run this call: .*several devices"):
        jax.jit(function)(xs)


def test_a_gradient_from_outside_a_sharded_jit():
    """Its two passes are separate programs, which must agree on their path."""

    def total(xs):
        return run(xs)[1].sum()

    assert_close(jax.grad(jax.jit(total, in_shardings=rows()))(XS), jax.grad(total)(XS))


def test_one_device_of_several_and_each_shard_run_the_kernels():
    for function, xs in (
        (run, jax.device_put(XS, jax.devices()[2])),
        (by_shard(run), jax.device_put(XS, rows())),
    ):
        lowered = with_gradients(function).lower(xs)
        assert (len(kernel_calls(lowered)), loops(lowered)) == (2, 0)
        assert rnnkit.explain(function, xs)[0].implementation == "native"
        assert_close(lowered.compile()(xs), with_gradients(run)(XS))


def test_explain_tells_a_layer_inside_a_shard_map_from_one_beside_it():
    def both(xs):
        return run(xs), by_shard(run)(xs)

    assert len(kernel_calls(jax.jit(both).lower(XS))) == 1
    assert [choice.implementation for choice in rnnkit.explain(both, XS)] == ["xla", "native"]


def test_masks_are_drawn_by_kernels_in_each_shard_but_not_in_a_sharded_jit():
    rnn = rnnkit.GRU(4, input_dropout_rate=0.3, weight_dropout_rate=0.3)

    def dropped(xs, ids):
        return rnn.apply(PARAMS, xs, key=jax.random.key(0), example_ids=ids)

    ids = jax.numpy.arange(8)
    expected = with_gradients(dropped)(XS, ids)
    # Each mask is drawn and applied, and that of the input is applied to its gradient too.
    for function, calls in (by_shard(dropped), 2 + 5), (jax.jit(dropped, in_shardings=rows()), 0):
        lowered = with_gradients(function).lower(XS, ids)
        assert len(kernel_calls(lowered)) == calls
        assert_close(lowered.compile()(XS, ids), expected)
