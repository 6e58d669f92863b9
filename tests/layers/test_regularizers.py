"""With every regulariser on, one key gives one result however the work is cut up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from rnnkit import rng, testing
from tests.support.helpers import (
    KEY,
    REGULARIZED,
    assert_close,
    assert_equal,
    normal,
    random_params,
    score,
    with_gradients,
)

INPUTS = {"xs": normal(0, 4, 7, 3), "mask": normal(1, 4, 7) > -0.8, "resets": normal(2, 4, 7) > 0.8}
XS = INPUTS["xs"]


@pytest.fixture(params=["step", "sequence"])
def layer(request):
    options = {"num_layers": 1, "dropout_rate": 0, "layer_norm": True} if request.param == "step" else {}
    rnn = rnnkit.LSTM(5, dropout_mode=request.param, **REGULARIZED | options)
    return rnn, random_params(rnn, 3)


def test_in_chunks_and_step_by_step(layer):
    rnn, params = layer
    start = rnn.initialize_carry(4)
    testing.assert_same_in_chunks(
        lambda carry, inputs: rnn.apply(params, **inputs, initial_carry=carry, key=KEY),
        start,
        INPUTS,
        sizes=[4],
    )

    def step(carry, now):
        return rnn.step(params, carry, now["xs"], mask=now["mask"], reset=now["resets"], key=KEY)

    carry, ys = jax.lax.scan(step, start, jax.tree.map(lambda array: array.swapaxes(0, 1), INPUTS))
    assert_close((carry, ys.swapaxes(0, 1)), rnn.apply(params, **INPUTS, key=KEY))


def test_in_microbatches_and_under_vmap(layer):
    rnn, params = layer

    def run(inputs, ids):
        return rnn.apply(params, **inputs, key=KEY, example_ids=ids)

    testing.assert_same_in_microbatches(run, INPUTS, sizes=[2])
    assert_close(jax.jit(jax.vmap(run))(INPUTS, np.arange(4)), run(INPUTS, None))


def test_a_mask_for_a_sequence_lasts_until_the_next_reset():
    identity = lambda key, shape, dtype: jnp.eye(*shape)  # noqa: E731
    options = {"kernel_init": identity, "recurrent_kernel_init": jax.nn.initializers.zeros}
    rnn = rnnkit.Elman(64, activation="relu", input_dropout_rate=0.5, dropout_mode="sequence", **options)
    resets = np.tile(np.arange(6) == 4, (2, 1))
    ys = np.asarray(rnn.apply(rnn.init(KEY, 64), np.ones((2, 6, 64), "f"), resets=resets, key=KEY)[1])
    assert_equal(ys, ys[:, [0, 0, 0, 0, 4, 4]])
    assert len({mask.tobytes() for mask in ys.reshape(12, 64)}) == 4


def test_weight_dropout_changes_no_parameter_and_gives_dropped_entries_no_gradient():
    rnn = rnnkit.GRU(16, weight_dropout_rate=0.5)
    params = random_params(rnn, 3)
    gradients = with_gradients(lambda params: rnn.apply(params, XS, key=KEY))(params)[0]["layer_0"]["forward"]
    assert_equal(params, random_params(rnn, 3))
    kept = np.asarray(gradients["recurrent_kernel"] != 0)
    assert 0.4 < kept.mean() < 0.6
    assert gradients["kernel"].all()
    dropped = jax.tree.map(lambda weight: 2 * kept * weight if weight.shape == kept.shape else weight, params)
    assert_close(
        rnn.apply(params, XS, key=KEY), rnn.apply(jax.tree.map(np.float32, dropped), XS, deterministic=True)
    )


def test_weight_dropout_alone_needs_no_example_ids():
    rnn = rnnkit.GRU(4, weight_dropout_rate=0.5)
    params = random_params(rnn, 3)
    assert_close(jax.vmap(lambda xs: rnn.apply(params, xs, key=KEY))(XS), rnn.apply(params, XS, key=KEY))


@pytest.mark.parametrize("rate", ["recurrent_dropout_rate", "weight_dropout_rate", "zoneout_rate"])
def test_each_rate_needs_a_key_and_is_audited(rate):
    rnn = rnnkit.Elman(4, checkpoint_every=2 if rate == "zoneout_rate" else None, **{rate: 0.5})
    params = random_params(rnn, 3)
    with pytest.raises(ValueError, match="pass key= to train"):
        rnn.apply(params, XS)
    with rng.audit() as report:
        carry = jax.grad(lambda p: (score(out := rnn.apply(p, XS, key=KEY)), out[0]), has_aux=True)(params)[1]
        rnn.apply(params, XS, key=KEY, initial_carry=carry)
    assert (report.masks, report.reuses) == (56, [])
    with rng.audit() as report:
        [rnn.apply(params, XS, key=KEY) for _ in range(2)]
    assert f"{rate.removesuffix('_rate').replace('_', ' ')} of layer 0, forward (2 times)" in str(report)


@pytest.mark.parametrize(
    "options",
    [
        {"recurrent_dropout_rate": 0.5},
        {"weight_dropout_rate": 0.5},
        {"input_dropout_rate": 0.5, "dropout_mode": "sequence"},
    ],
    ids=str,
)
def test_a_modules_step_needs_a_key_where_a_mask_lasts(options):
    rnn = rnnkit.GRU(4, **options)
    params, start, x = random_params(rnn, 3), rnn.initialize_carry(4), XS[:, 0]
    layer, variables = rnnkit.linen.RNN.from_functional(rnn), {"params": params}
    with pytest.raises(ValueError, match="pass the same key= to every step"):
        layer.apply(variables, start, x, method="step", rngs={"dropout": KEY})
    for keywords in ({"key": KEY}, {"deterministic": True}):
        expected = rnn.step(params, start, x, **keywords)
        assert_equal(layer.apply(variables, start, x, method="step", **keywords), expected)

    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    module = rnnkit.nnx.RNN.from_functional(rnn, params, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="pass the same key= to every step"):
        module.step(start, x)
    assert_equal(module.step(start, x, key=KEY), rnn.step(params, start, x, key=KEY))
    module.eval()
    assert_equal(module.step(start, x), expected)


def test_the_flax_modules_take_every_option():
    options = REGULARIZED | {
        "layer_norm": True,
        "peepholes": True,
        "projection_features": 2,
        "truncate_every": 2,
    }
    rnn = rnnkit.LSTM(5, **options)
    layer = rnnkit.linen.LSTM(5, **options)
    variables = jax.jit(layer.init)(KEY, XS)
    expected = rnn.apply(variables["params"], XS, key=KEY, return_states=True)
    assert_equal(layer.apply(variables, XS, key=KEY, return_states=True), expected)

    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    module = rnnkit.nnx.LSTM(3, 5, rngs=nnx.Rngs(0), **options)
    nnx.update(module, variables["params"])
    assert_equal(module(XS, key=KEY, return_states=True), expected)
    bare = rnnkit.nnx.RNN.from_functional(rnn, variables["params"])
    assert_equal(nnx.state(bare), nnx.state(module, nnx.Param))
    with pytest.raises(ValueError, match="no RNG stream"):
        bare(XS)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8"])
def test_counters_that_would_stall_or_wrap_are_refused(dtype):
    rnn = rnnkit.GRU(4, input_dropout_rate=0.5)
    carry = jax.tree.map(lambda leaf: leaf.astype(dtype), rnn.initialize_carry(4))
    with pytest.raises(TypeError, match=f"carry.position must hold 32-bit integers, got dtype {dtype}"):
        rnn.step(random_params(rnn, 3), carry, XS[:, 0], key=KEY)


def test_every_option_traces_under_strict_promotion():
    options = {"bidirectional": True, "layer_norm": True, "truncate_every": 2, "checkpoint_every": 3}
    rnn = rnnkit.LSTM(4, dtype="bfloat16", **REGULARIZED, **options)
    params = random_params(rnn, 3)
    with jax.numpy_dtype_promotion("strict"):
        gradients = jax.eval_shape(jax.grad(lambda p: score(rnn.apply(p, **INPUTS, key=KEY))), params)
    assert jax.tree.map(jnp.shape, gradients) == jax.tree.map(jnp.shape, params)
