import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import KEY, assert_close, assert_equal, identity_params, normal

import rnnkit
from rnnkit import linen

XS, ONES = normal(0, 2, 5, 3), np.ones((2, 5, 32), np.float32)
SHOW = {
    "activation": "relu",
    "input_dropout_rate": 0.5,
    "kernel_init": lambda key, shape, dtype: jnp.eye(*shape),
    "recurrent_kernel_init": nn.initializers.zeros,
}
"""Options of an Elman layer whose outputs on `ONES` are its mask."""


@pytest.mark.parametrize(
    ("module", "rnn"),
    [
        (linen.LSTM(4, forget_bias=3, bidirectional=True), rnnkit.LSTM(4, forget_bias=3, bidirectional=True)),
        (linen.GRU(4, reset_after=False, num_layers=2), rnnkit.GRU(4, reset_after=False, num_layers=2)),
        (
            linen.Elman(4, activation="relu", dtype="bfloat16"),
            rnnkit.Elman(4, activation="relu", dtype="bfloat16"),
        ),
        (linen.RNN(rnnkit.GRUCell(4), input_dropout_rate=0.5), rnnkit.GRU(4, input_dropout_rate=0.5)),
    ],
)
def test_modules_run_the_functional_layer_on_the_same_tree(module, rnn):
    assert module.functional() == rnn
    variables = module.init(KEY, XS)
    assert jax.tree.structure(variables) == jax.tree.structure({"params": rnn.init(KEY, 3)})
    expected = rnn.apply(variables["params"], XS, seq_lengths=[5, 2], key=KEY)
    assert_equal(module.apply(variables, XS, seq_lengths=[5, 2], key=KEY, return_carry=True), expected)
    assert_equal(module.apply(flax.core.freeze(variables), XS, seq_lengths=[5, 2], key=KEY), expected[1])


def test_steps_under_nn_scan_equal_one_call():
    class Stepper(nn.Module):
        @nn.compact
        def __call__(self, xs):
            layer = linen.LSTM(4, num_layers=2, dropout_rate=0.5, name="rnn")
            scan = nn.scan(
                lambda layer, carry, x: layer.step(carry, x, key=KEY),
                variable_broadcast="params",
                split_rngs={"params": False},
                in_axes=1,
                out_axes=1,
            )
            return scan(layer, layer.initialize_carry((2,)), xs)

    result, variables = Stepper().init_with_output(KEY, XS)
    assert_close(
        result, rnnkit.LSTM(4, num_layers=2, dropout_rate=0.5).apply(variables["params"]["rnn"], XS, key=KEY)
    )


def test_each_call_draws_new_masks_and_the_stream_repeats_them():
    layer = linen.Elman(32, **SHOW)
    variables = layer.init(KEY, ONES)

    def two_calls(seed):
        return layer.apply(
            variables, rngs={"dropout": jax.random.key(seed)}, method=lambda m: (m(ONES), m(ONES))
        )

    first, second = two_calls(0)
    assert (first != second).any()
    assert (first != two_calls(1)[0]).any()
    assert_equal(two_calls(0), (first, second))


def test_the_layers_key_is_flaxs_key_with_the_module_path():
    class Parent(nn.Module):
        @nn.compact
        def __call__(self, take_key=False):
            layer = linen.Elman(32, **SHOW, name="encoder")
            return layer.make_rng("dropout") if take_key else layer(ONES)

    variables = Parent().init(KEY)
    drawn = jax.random.key_data(Parent().apply(variables, True, rngs={"dropout": KEY}))
    expected = oracle.keep(oracle.named(np.asarray(drawn), "encoder"), 0.5, 0, [0, 1], [range(5)] * 2, 32)
    assert_equal(Parent().apply(variables, rngs={"dropout": KEY}), 2 * expected)


def test_dropout_needs_a_stream_or_deterministic():
    layer = linen.Elman(32, **SHOW)
    variables = {"params": identity_params(layer.functional(), 32)}
    with pytest.raises(ValueError, match=r"rngs=.*deterministic=True"):
        layer.apply(variables, ONES)
    assert_equal(layer.apply(variables, ONES, deterministic=True), ONES)
    assert_equal(layer.clone(deterministic=True).apply(variables, ONES), ONES)


def test_siblings_passed_to_an_nn_jit_module_differ_in_masks_and_weights():
    class Pair(nn.Module):
        first: nn.Module
        second: nn.Module

        def __call__(self, xs):
            return self.first(xs), self.second(xs)

    class Model(nn.Module):
        options: dict

        @nn.compact
        def __call__(self, xs):
            return nn.jit(Pair)(linen.Elman(32, **self.options), linen.Elman(32, **self.options))(xs)

    rngs = {"params": KEY, "dropout": KEY}
    first, second = Model(SHOW).init_with_output(rngs, ONES)[0]
    assert (first != second).any()
    first, second = Model({}).init_with_output(rngs, ONES)[0]
    assert (first != second).all()


@pytest.mark.parametrize("earlier", ["eval", "eval without the stream", "eval_shape"])
def test_earlier_calls_under_nn_jit_do_not_change_training_masks(earlier):
    def training_masks(earlier):
        class Block(nn.Module):  # A new class has an empty replay cache.
            @nn.compact
            def __call__(self, xs, deterministic):
                return linen.Elman(32, **SHOW, name="rnn")(xs, deterministic=deterministic)

        class Model(nn.Module):
            @nn.compact
            def __call__(self, xs, deterministic):
                block = nn.jit(Block, static_argnums=2)(name="block")
                return [block(xs, deterministic) for _ in range(3)]

        variables = {"params": {"block": {"rnn": identity_params(rnnkit.Elman(32), 32)}}}
        if earlier == "eval_shape":
            jax.eval_shape(lambda: Model().apply(variables, ONES[:, :3], False, rngs={"dropout": KEY}))
        elif earlier:
            Model().apply(variables, ONES, True, rngs={"dropout": KEY} if earlier == "eval" else None)
        return [Model().apply(variables, ONES, False, rngs={"dropout": KEY}) for _ in range(2)]

    expected, again = training_masks(None)
    assert len({mask.tobytes() for mask in expected}) == 3
    assert_equal([again, *training_masks(earlier)], [expected] * 3)


def test_partitioning_metadata_survives():
    layer = linen.LSTM(
        4,
        kernel_init=nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model")),
        bias_init=nn.with_partitioning(nn.initializers.zeros, ("model",)),
    )
    variables = layer.init(KEY, XS)
    specs = nn.get_partition_spec(variables)["params"]["layer_0"]["forward"]
    assert specs == {"kernel": jax.P(None, "model"), "bias": jax.P("model"), "recurrent_kernel": jax.P()}
    assert_equal(nn.meta.unbox(variables), linen.LSTM(4).init(KEY, XS))
    assert_equal(layer.apply(variables, XS), layer.apply(nn.meta.unbox(variables), XS))


def test_a_carry_survives_flax_serialization():
    layer = linen.LSTM(4, num_layers=2)
    (carry, _), _ = layer.init_with_output(KEY, XS, return_carry=True)
    stored = flax.serialization.to_bytes(carry)
    assert_equal(flax.serialization.from_bytes(layer.initialize_carry(2), stored), carry)


def test_initial_weights_do_not_depend_on_dropout():
    expected = linen.GRU(4).init(KEY, XS)
    assert_equal(linen.GRU(4, input_dropout_rate=0.5).init(KEY, XS), expected)
    assert_equal(linen.GRU(4).init({"params": KEY, "dropout": KEY}, XS), expected)


def test_bad_options_fail_at_construction():
    with pytest.raises(ValueError, match="num_layers"):
        linen.GRU(4, num_layers=0)
