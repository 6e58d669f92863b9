import flax.linen as nn
import flax.serialization
import jax
import numpy as np
import pytest

import rnnkit
from rnnkit import linen
from tests.support import oracle
from tests.support.helpers import KEY, ONES, SHOW, assert_close, assert_equal, identity_params, normal

XS = normal(0, 2, 5, 3)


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


def test_the_layers_key_is_the_documented_function_of_flaxs():
    class Parent(nn.Module):
        @nn.compact
        def __call__(self, take_key=False):
            layer = linen.Elman(32, **SHOW, name="encoder")
            return layer.make_rng("dropout") if take_key else layer(ONES)

    variables = Parent().init(KEY)
    drawn = jax.random.key_data(Parent().apply(variables, True, rngs={"dropout": KEY}))
    expected = oracle.keep(oracle.named(np.asarray(drawn), ""), 0.5, 0, [0, 1], [range(5)] * 2, 32)
    assert_equal(Parent().apply(variables, rngs={"dropout": KEY}), 2 * expected)


def test_dropout_needs_a_stream_or_deterministic():
    layer = linen.Elman(32, **SHOW)
    variables = {"params": identity_params(layer.functional(), 32)}
    with pytest.raises(ValueError, match=r"rngs=.*deterministic=True"):
        layer.apply(variables, ONES)
    assert_equal(layer.apply(variables, ONES, deterministic=True), ONES)
    assert_equal(layer.clone(deterministic=True).apply(variables, ONES), ONES)


class Wrapper(nn.Module):
    options: dict

    @nn.compact
    def __call__(self, xs):
        return linen.Elman(32, **self.options, name="rnn")(xs)


class Pair(nn.Module):
    first: nn.Module
    second: nn.Module

    def __call__(self, xs):
        return self.first(xs), self.second(xs)


SIBLINGS = {
    "layers": lambda options: linen.Elman(32, **options),
    "wrapped": Wrapper,
    "wrapped in remat": lambda options: nn.remat(Wrapper)(options),
    "wrapped in jit": lambda options: nn.jit(Wrapper)(options),
}


@pytest.mark.parametrize("sibling", SIBLINGS)
@pytest.mark.parametrize(
    "pair", [Pair, nn.jit(Pair), nn.remat(nn.jit(Pair))], ids=["plain", "jit", "remat of jit"]
)
def test_siblings_differ_in_masks_and_weights(sibling, pair):
    class Model(nn.Module):
        options: dict

        @nn.compact
        def __call__(self, xs):
            return pair(SIBLINGS[sibling](self.options), SIBLINGS[sibling](self.options))(xs)

    rngs = {"params": KEY, "dropout": KEY}
    first, second = Model(SHOW).init_with_output(rngs, ONES)[0]
    assert (first != second).any()
    first, second = Model({}).init_with_output(rngs, ONES)[0]
    assert (first != second).all()


def test_siblings_passed_into_nn_jit_in_one_list_differ_in_masks():
    class Group(nn.Module):
        members: list

        def __call__(self):
            return [member(ONES) for member in self.members]

    class Model(nn.Module):
        @nn.compact
        def __call__(self):
            return nn.jit(Group)([linen.Elman(32, **SHOW) for _ in "ab"])()

    first, second = Model().init_with_output({"params": KEY, "dropout": KEY})[0]
    assert (first != second).any()


@pytest.mark.parametrize("sibling", ["layers", "wrapped", "wrapped in remat"])
def test_layers_passed_into_two_blocks_that_share_a_trace(sibling):
    def run(order, options):
        pair = nn.jit(Pair)

        class Model(nn.Module):
            @nn.compact
            def __call__(self):
                blocks = {name: pair(*(SIBLINGS[sibling](options) for _ in "ab"), name=name) for name in "pq"}
                return {name: blocks[name](ONES) for name in order}

        return Model().init_with_output({"params": KEY, "dropout": KEY})[0]

    for options in (SHOW, {}):  # The outputs show the masks, then the weights.
        expected = run("pq", options)
        assert len({ys.tobytes() for ys in jax.tree.leaves(expected)}) == 4
        assert_equal(run("qp", options), expected)


def test_masks_do_not_depend_on_which_instance_of_a_jitted_class_ran_first():
    def masks(order):
        block = nn.jit(Wrapper)

        class Model(nn.Module):
            @nn.compact
            def __call__(self, name):
                return block(SHOW, name=name)(ONES)

        weights = {"rnn": identity_params(rnnkit.Elman(32), 32)}
        return {
            name: Model().apply({"params": {name: weights}}, name, rngs={"dropout": KEY}) for name in order
        }

    expected = masks(["encoder", "decoder"])
    assert (expected["encoder"] != expected["decoder"]).any()
    assert_equal(masks(["decoder", "encoder"]), expected)


@pytest.mark.parametrize("split", [True, False])
def test_steps_under_nn_scan_of_nn_jit_repeat_and_share_no_mask(split):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, carries, x, key):
            results = [linen.Elman(32, **SHOW, name=name).step(carries[name], x, key=key) for name in "ab"]
            return dict(zip("ab", (carry for carry, _ in results), strict=True)), [y for _, y in results]

    rnn = rnnkit.Elman(32, **SHOW)
    params, zeros = identity_params(rnn, 32), rnn.initialize_carry(2)
    model = nn.scan(
        nn.jit(Step),
        variable_broadcast="params",
        split_rngs={"dropout": split},
        in_axes=(1, nn.broadcast),
        out_axes=1,
    )()

    def run(key=None):
        variables, carries = {"params": {"a": params, "b": params}}, {"a": zeros, "b": zeros}
        return np.array(model.apply(variables, carries, ONES, key, rngs={"dropout": KEY})[1])

    masks = run()
    assert len(np.unique(masks.reshape(-1, 32), axis=0)) == 2 * 2 * 5
    assert_equal([run(), run()], [masks, masks])
    carry, looped = zeros, []
    for t in range(5):
        carry, y = rnn.step(params, carry, ONES[:, t], key=KEY)
        looped.append(y)
    assert_equal(run(KEY)[0], np.stack(looped, axis=1))


def test_a_stream_feeds_a_whole_model():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, xs):
            return nn.Dropout(0.5, deterministic=False)(xs), linen.Elman(32, **SHOW)(xs)

    variables = Model().init(rnnkit.rng.Stream(0).rngs("params", "dropout"), ONES)
    run = jax.jit(lambda step: Model().apply(variables, ONES, rngs=rnnkit.rng.Stream(3, step).rngs()))
    assert_equal(run(5), Model().apply(variables, ONES, rngs={"dropout": rnnkit.rng.replay(3, 5, "dropout")}))
    assert all((now != later).any() for now, later in zip(run(5), run(6), strict=True))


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


def test_return_carry_as_a_field_passes_through_remat():
    layer = nn.remat(linen.GRU)(4, return_carry=True)
    result, variables = layer.init_with_output(KEY, XS)
    assert_close(result, rnnkit.GRU(4).apply(variables["params"], XS))


def test_variables_of_a_deeper_layer_are_refused():
    with pytest.raises(ValueError, match="num_layers=1"):
        linen.GRU(4).apply(linen.GRU(4, num_layers=2).init(KEY, XS), XS)


def test_bad_options_fail_at_construction():
    with pytest.raises(ValueError, match="num_layers"):
        linen.GRU(4, num_layers=0)
