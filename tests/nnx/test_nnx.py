import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support.helpers import KEY, ONES, SHOW, assert_close, assert_equal, normal, random_params

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

XS = normal(0, 2, 5, 3)


def with_dropout(rngs):
    return rnnkit.nnx.GRU(3, 8, num_layers=2, dropout_rate=0.5, rngs=rngs)


@pytest.mark.parametrize(
    ("name", "first", "options"),
    [
        ("LSTM", 4, {"forget_bias": 3, "bidirectional": True}),
        ("GRU", 4, {"reset_after": False, "num_layers": 2, "dropout_rate": 0.5}),
        ("Elman", 4, {"activation": "relu", "param_dtype": jnp.bfloat16}),
        ("RNN", rnnkit.GRUCell(4), {}),
    ],
)
def test_modules_run_the_functional_layer_on_the_same_tree(name, first, options):
    layer = getattr(rnnkit.nnx, name)(3, first, rngs=nnx.Rngs(0), **options)
    rnn = getattr(rnnkit, name)(first, **options)
    assert layer.functional == rnn
    assert_equal(nnx.to_pure_dict(nnx.state(layer, nnx.Param)), layer.params)
    params = jax.tree.map(jnp.asarray, random_params(rnn, 3))
    nnx.update(layer, params)
    expected = rnn.apply(params, XS, seq_lengths=[5, 2], key=KEY)
    assert_equal(layer(XS, seq_lengths=[5, 2], key=KEY, return_carry=True), expected)
    assert_equal(layer(XS, seq_lengths=[5, 2], key=KEY), expected[1])


def test_without_dropout_a_layer_holds_only_floats_and_can_be_closed_over():
    layer = rnnkit.nnx.LSTM(3, 4, num_layers=2, rngs=nnx.Rngs(0))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(nnx.state(layer))} == {"float32"}
    ys = layer(XS)
    assert_close(jax.jit(lambda xs: layer(xs))(XS), ys)
    assert_close(
        jax.lax.scan(layer.step, layer.initialize_carry((2,)), XS.swapaxes(0, 1))[1].swapaxes(0, 1), ys
    )
    d_params, d_xs = jax.grad(lambda *args: layer.functional.apply(*args)[1].sum(), (0, 1))(layer.params, XS)
    assert_close(jax.grad(lambda xs: layer(xs).sum())(XS), d_xs)
    assert_close(jax.grad(lambda layer: layer(XS).sum())(layer).params, d_params)
    assert_close(nnx.to_pure_dict(nnx.grad(lambda layer: layer(XS).sum())(layer)), d_params)


def test_train_and_eval():
    layer = with_dropout(nnx.Rngs(0))
    plain = layer.functional.apply(layer.params, XS, deterministic=True)[1]
    first, second = layer(XS), layer(XS)
    assert (first != second).any()
    assert_equal(nnx.view(layer, deterministic=True)(XS), plain)
    layer.eval()
    assert_close(jax.jit(lambda: layer(XS))(), plain)
    layer.train()
    twin = with_dropout(nnx.Rngs(0))
    assert_equal([twin(XS) for _ in range(3)], [first, second, layer(XS)])  # Eval calls drew nothing.


def test_jit_advances_the_stream_as_eager_calls_do():
    layer, twin = with_dropout(nnx.Rngs(0)), with_dropout(nnx.Rngs(0))
    run = nnx.jit(lambda layer: layer(XS))
    assert_close([run(layer), run(layer)], [twin(XS), twin(XS)])


def test_siblings_get_their_own_weights_and_masks():
    rngs = nnx.Rngs(0)
    first, second = with_dropout(rngs), with_dropout(rngs)
    assert (first(XS, deterministic=True) != second(XS, deterministic=True)).all()
    nnx.update(second, first.params)
    assert (first(XS) != second(XS)).any()
    assert_equal(first(XS, rngs=nnx.Rngs(dropout=1)), second(XS, rngs=nnx.Rngs(dropout=1)))


def test_a_refused_call_names_its_cause_and_moves_no_mask():
    layer, twin = with_dropout(nnx.Rngs(0)), with_dropout(nnx.Rngs(0))
    with pytest.raises(ValueError, match="seq_lengths"):
        layer(XS, seq_lengths=[1])
    with pytest.raises(TypeError, match="key="):
        layer(XS, rngs=KEY)
    with pytest.raises(ValueError, match="'dropout' or a default"):
        with_dropout(nnx.Rngs(params=0))
    assert_equal(layer(XS), twin(XS))


class Model(nnx.Module):
    def __init__(self, rngs, names=("encoder", "decoder")):
        for name in names:
            setattr(self, name, rnnkit.nnx.Elman(32, 32, **SHOW, rngs=rngs))
        self.stock = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self):
        return {name: module(ONES) for name, module in nnx.iter_children(self)}


def distinct(masks):
    rows = np.concatenate([np.reshape(leaf, (-1, 32)) for leaf in jax.tree.leaves(masks)])
    return len(np.unique(rows, axis=0)) == len(rows)


def test_after_reseed_masks_depend_on_seed_step_and_path_alone():
    def run(model, step):
        rnnkit.nnx.reseed(model, rnnkit.rng.Stream(3, step))
        return model(), model()

    model = Model(nnx.Rngs(params=0, dropout=1))
    expected = run(model, 5)
    assert distinct((expected, run(model, 6)))
    assert_equal(nnx.jit(run)(model, 5), expected)
    with pytest.raises(TypeError, match=r"nnx\.merge"):
        run(nnx.state(model), 5)
    grown = run(Model(nnx.Rngs(params=8, dropout=9), ("added", "decoder", "encoder")), 5)
    assert_equal(tuple({name: masks[name] for name in expected[0]} for masks in grown), expected)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_reseed_gives_stacked_modules_their_own_keys_of_the_same_type(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 3)
    stacked = nnx.vmap(lambda key: Model(nnx.Rngs(key)))(keys)
    rnnkit.nnx.reseed(stacked, rnnkit.rng.Stream(0))
    assert (stacked.encoder.rngs.key.shape, stacked.encoder.rngs.key.dtype) == ((3,), keys.dtype)
    assert distinct(nnx.vmap(lambda model: model())(stacked))


def test_steps_under_scan_of_jit_and_remat_equal_the_python_loop():
    def step(model, carries, x, key):
        results = [
            layer.step(c, x, key=key)
            for layer, c in zip((model.encoder, model.decoder), carries, strict=True)
        ]
        return [carry for carry, _ in results], [y for _, y in results]

    def scanned(model, carries, key):
        def body(state, x):
            carries, ys = nnx.jit(nnx.remat(step))(*state, x, key)
            return (state[0], carries), ys

        return nnx.scan(body, in_axes=(nnx.Carry, 1), out_axes=(nnx.Carry, 1))((model, carries), ONES)[1]

    def looped(model, carries, key):
        outputs = []
        for t in range(5):
            carries, ys = step(model, carries, ONES[:, t], key)
            outputs.append(ys)
        return jax.tree.map(lambda *ys: np.stack(ys, axis=1), *outputs)

    def two_calls(run, key):
        model = Model(nnx.Rngs(0))
        return [run(model, [model.encoder.initialize_carry(2)] * 2, key) for _ in range(2)]

    assert distinct(two_calls(scanned, None))
    for key in (None, KEY):
        assert_equal(two_calls(scanned, key), two_calls(looped, key))
