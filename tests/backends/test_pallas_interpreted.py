"""The kernels' results, from Pallas's interpreter. In clusters only the remote writes are swapped."""

import functools
import multiprocessing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit.backends import Refusal, pallas
from tests.support.conformance import compare
from tests.support.helpers import (
    KEY,
    LAYERS,
    assert_close,
    assert_equal,
    normal,
    random_params,
    random_parts,
    score,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2"),
]

# Of each array's largest value: about four roundings of an operand.
TOLERANCES = {"float32": 2e-3, "float16": 2e-3, "bfloat16": 1.6e-2}
SECONDS = 400


def _run(function, args):
    from tests.support.interpreter import interpreted

    with interpreted():
        function(*args)
    jax.clear_caches()


@pytest.fixture(scope="module")
def interpret():
    """Runs a function in a second process, which has a thread for each block and can be stopped."""
    pools = []

    def run(function, *args):
        if not pools:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("PJRT_NPROC", "32")
                for name in ("jax_platforms", "jax_disable_most_optimizations", "jax_numpy_rank_promotion"):
                    patch.setenv(name.upper(), str(jax.config.values[name]))
                pools.append(multiprocessing.get_context("spawn").Pool(1))
        try:
            pools[0].apply_async(_run, (function, args)).get(SECONDS)
        except BaseException:
            pools.pop().terminate()  # After an error the interpreter's state is unusable.
            raise

    yield run
    for pool in pools:
        pool.terminate()


def conform(cell, width, dtype, batch, schedule, options, tuning):
    steps = 6
    rnn = LAYERS[cell](width, dtype=dtype, implementation="pallas", **options)
    lengths = np.resize(np.array([6, 0, 3, 5], np.int32), batch) if "lengths" in schedule else None
    mask = normal(1, batch, steps) < 0.7 if "mask" in schedule else None
    resets = normal(2, batch, steps) > 0.7 if "resets" in schedule else None
    with pallas.tuned(**tuning):
        again = compare(
            cell, rnn, normal(0, batch, steps, 3), mask, resets, lengths, tolerance=TOLERANCES[dtype]
        )
        if width == 128:  # The blocks' threads interleave differently each time.
            assert_equal(again(), again())


ALL = "lengths mask resets"
STACK = {"num_layers": 2, "bidirectional": True, "dropout_rate": 0.3, "input_dropout_rate": 0.2}


@pytest.mark.parametrize(
    "case",
    [
        ("lstm", 64, "float32", 8, "", {}, {}),
        ("lstm", 5, "float16", 11, ALL, {"reverse": True}, {}),
        ("gru", 1, "float32", 3, "resets", {"use_bias": False, "checkpoint_every": 3}, {}),
        ("gru", 20, "bfloat16", 4, "lengths", STACK, {}),
        ("lstm", 128, "bfloat16", 11, ALL, {}, {"wide_rows": True}),
        ("gru", 70, "float16", 3, "mask", {}, {"approximate_tanh": True}),
        ("gru", 150, "float32", 9, ALL, {"reverse": True}, {}),
    ],
    ids=str,
)
def test_values_gradients_and_dropout_match_the_oracle(interpret, case):
    interpret(conform, *case)


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 2), reason="its interpreter takes no weights from registers"
)
def test_the_widest_layer_matches_the_oracle(interpret):
    interpret(conform, "lstm", 500, "float32", 3, ALL, {}, {})


def pair(cell, width=4, **options):
    return [LAYERS[cell](width, implementation=name, **options) for name in ("pallas", "reference")]


def agree(function, cell, width=4, tolerance=TOLERANCES["float32"], **options):
    ours, theirs = (jax.jit(functools.partial(function, rnn))() for rnn in pair(cell, width, **options))
    assert_close(ours, theirs, tolerance)


def any_axes(shape, time_major):
    mask = normal(1, *shape) < 0.5
    xs = np.where(mask[..., None], normal(0, *shape, 3), np.nan)

    def gradients(rnn):
        def loss(params, xs):
            result = rnn.apply(params, xs, mask=mask, time_major=time_major)
            return score(result), result

        return jax.grad(loss, (0, 1), has_aux=True)(random_params(rnn, 3), xs)

    agree(gradients, "gru")


@pytest.mark.parametrize(
    ("shape", "time_major"), [((2, 3, 5), False), ((5, 2, 3), True), ((1,), False), ((2, 0), False)]
)
def test_any_batch_axes_and_nan_padding(interpret, shape, time_major):
    interpret(any_axes, shape, time_major)


def wide_range(dtype):
    """Each row's gradients are judged against their own size, which differs by 1e50 between rows."""
    sizes = np.array([1e-25, 1e-8, 1, 1e25], np.float32)[:, None]
    weights = normal(1, 4, 70) * sizes

    def gradients(rnn):
        def loss(xs, state):
            carry, _ = rnn.apply(random_params(rnn, 3), xs, initial_carry=rnn.initialize_carry(4, **state))
            return (carry.h[0] * weights).sum()

        d_xs, d_state = jax.grad(loss, (0, 1))(normal(0, 4, 5, 3), random_parts(rnn, (4,)))
        return [*d_xs, *d_state["h"][0]]

    agree(gradients, "lstm", 70, 2 * TOLERANCES[dtype], dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_cotangents_far_outside_the_range_of_float16_keep_their_precision(interpret, dtype):
    interpret(wide_range, dtype)


def large_state_and_small_weights():
    def outputs(rnn):
        params = random_params(rnn, 3)
        params["layer_0"]["forward"]["recurrent_kernel"] *= 1e-9
        start, restart = (rnn.initialize_carry(2, h=h * normal(1, 1, 2, 4)) for h in (np.c_[[1e9, 1]], 1e9))
        carry, ys = rnn.apply(
            params, normal(0, 2, 3, 3), initial_carry=start, reset_to=restart, resets=np.eye(2, 3, 1)
        )
        return carry.c, ys

    agree(outputs, "lstm")


def test_float32_state_and_weights_outside_the_range_of_float16(interpret):
    interpret(large_state_and_small_weights)


def long_memory():
    """With only a forget bias of 7, `c` decays by sigmoid(7) a step, which needs a float32 gate."""
    rnn = rnnkit.LSTM(2, forget_bias=7, dtype="bfloat16", implementation="pallas")
    start = rnn.initialize_carry((), c=np.ones((1, 2), np.float32))
    params = rnn.init(KEY, 1)
    params["layer_0"]["forward"]["recurrent_kernel"] *= 0
    carry, _ = rnn.apply(params, np.zeros((40, 1), np.float32), initial_carry=start)
    np.testing.assert_allclose(carry.c, (1 + np.exp(-7)) ** -40, rtol=2e-5)


def test_gates_and_state_are_float32(interpret):
    interpret(long_memory)


def total(rnn, params, xs):
    return score(rnn.apply(params, xs))


def mapped(rnn):
    params = jax.tree.map(
        lambda *leaves: jnp.stack(leaves), *(random_params(rnn, 3, seed) for seed in (0, 1))
    )
    gradient = jax.grad(functools.partial(total, rnn), (0, 1))
    return jax.vmap(gradient, (0, None))(params, normal(0, 2, 3, 3))


def per_example(rnn):
    return jax.vmap(jax.grad(functools.partial(total, rnn)), (None, 0))(
        random_params(rnn, 3), normal(0, 2, 3, 3)
    )


def higher_derivatives(rnn):
    loss, xs = functools.partial(total, rnn, random_params(rnn, 3)), normal(0, 2, 3, 3)
    return (
        jax.jvp(loss, (xs,), (xs,)),
        jax.jvp(jax.grad(loss), (xs,), (xs,)),
        jax.grad(lambda xs: (jax.grad(loss)(xs) ** 2).sum())(xs),
    )


def stepped(rnn):
    def loss(params):
        return score(
            jax.lax.scan(functools.partial(rnn.step, params), rnn.initialize_carry(2), normal(0, 3, 2, 3))
        )

    return jax.grad(loss)(random_params(rnn, 3))


def sharded(rnn):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))  # The interpreter fails on two.

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def loss(params, xs):
        return jax.lax.psum(total(rnn, params, xs), "data")

    return jax.grad(loss, (0, 1))(random_params(rnn, 3), normal(0, 4, 3, 3))


@pytest.mark.parametrize(
    ("function", "width"),
    [(mapped, 70), (per_example, 4), (higher_derivatives, 4), (stepped, 4), (sharded, 4)],
)
def test_transforms_agree_with_the_reference(interpret, function, width):
    interpret(agree, function, "gru", width)


def penalty_through_a_scan():
    def gradient_of_penalty(rnn):
        def loss(params):
            step = functools.partial(rnn.step, params)
            return score(jax.lax.scan(step, rnn.initialize_carry(2), normal(0, 3, 2, 3)))

        def penalty(params):
            return sum((leaf**2).sum() for leaf in jax.tree.leaves(jax.grad(loss)(params)))

        return jax.grad(penalty)(random_params(rnn, 3))

    if jax.__version_info__ < (0, 12):  # Its scan drops the rule that leads to the reference.
        with pytest.raises(Refusal, match="higher derivative"):
            agree(gradient_of_penalty, "gru")
    else:
        agree(gradient_of_penalty, "gru")


def test_a_second_derivative_through_a_scan_is_right_or_refused(interpret):
    interpret(penalty_through_a_scan)
