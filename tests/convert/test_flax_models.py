"""Whole Flax models: stacks, the listing of their layers, their optimiser's state, and the way back."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rnnkit
from rnnkit.convert import from_flax, to_flax
from tests.support.convert_helpers import IN, LENGTHS, WIDTH, XS, OwnCell, real_steps
from tests.support.helpers import KEY, assert_close, assert_equal, normal, random_like, random_params


def random_variables(module, xs=XS):
    return random_like(jax.eval_shape(module.init, KEY, xs), scale=0.4)


def both_ways(cell, features, **options):
    return nn.Bidirectional(nn.RNN(cell(features)), nn.RNN(cell(features)), **options)


def test_a_list_of_uneven_layers_is_one_stack():
    modules = [both_ways(nn.LSTMCell, WIDTH), nn.Dropout(0.25), both_ways(nn.GRUCell, 2)]
    variables = [random_variables(modules[0]), None, random_variables(modules[2], np.ones((1, 1, 2 * WIDTH)))]
    rnn, params = from_flax(modules, variables)
    assert rnn == rnnkit.RNN(
        [rnnkit.LSTMCell(WIDTH), rnnkit.GRUCell(2)], bidirectional=True, dropout_rate=0.25
    )
    ys = XS
    for index in (0, 2):
        ys = modules[index].apply(variables[index], ys, seq_lengths=LENGTHS)
    assert_close(rnn.apply(params, XS, seq_lengths=LENGTHS, deterministic=True)[1], real_steps(ys))


def test_an_nnx_sequential_is_one_stack():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    options = {"rngs": nnx.Rngs(0), "recurrent_kernel_init": nn.initializers.normal(0.5)}
    module = nnx.Sequential(*(nnx.RNN(nnx.GRUCell(width, WIDTH, **options)) for width in (IN, WIDTH)))
    rnn, params = from_flax(module)
    assert rnn == rnnkit.GRU(WIDTH, num_layers=2)
    assert_close(rnn.apply(params, XS)[1], module(XS))
    assert_equal(from_flax(module, nnx.state(module))[1], params)


GRU = nn.RNN(nn.GRUCell(IN))


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([nn.RNN(nn.GRUCell(IN), reverse=True)] * 2, "layer 0.*reverse=True.*keep_order=True"),
        ([GRU, nn.RNN(nn.GRUCell(IN), reverse=True)], "same reverse"),
        ([GRU, nn.RNN(nn.GRUCell(IN), time_major=True)], "same time_major"),
        ([GRU, both_ways(nn.GRUCell, IN)], "same number of directions"),
        ([nn.RNN(nn.GRUCell(2)), GRU], r"kernel of the GRUCell of layer 1 must have shape \(2, 9\)"),
        ([GRU, nn.Dense(IN), GRU], "cannot convert a Dense"),
        ([GRU, nn.Dropout(0.5, deterministic=False)], "cannot convert a Dropout"),
        ([nn.Dropout(0.5, (1,), deterministic=False), GRU], "broadcast_dims"),
    ],
)
def test_layers_that_make_no_stack_are_refused(modules, message):
    with pytest.raises(ValueError, match=message):
        from_flax(modules, [random_variables(module) for module in modules])


class Model(nn.Module):
    def setup(self):
        self.encoder = both_ways(nn.GRUCell, 2)

    @nn.compact
    def __call__(self, xs):
        boxed = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
        xs = nn.RNN(nn.remat(nn.LSTMCell)(WIDTH, recurrent_kernel_init=boxed))(self.encoder(xs))
        return nn.Dense(1)(nn.RNN(nn.MGUCell(2))(xs))


def test_each_call_that_is_listed_for_a_whole_model_works():
    variables = random_variables(Model())
    for arguments in [
        (Model(), variables),
        (Model().bind(variables),),
        (variables,),
        (GRU, variables),
        ([GRU], variables),
    ]:
        with pytest.raises(ValueError, match=r"\['MGUCell_0'\] is an MGUCell") as raised:
            from_flax(*arguments)
        names = {"from_flax": from_flax, "nn": nn, "variables": variables}
        listed = [eval(call, names)[0] for call in re.findall(r"^ +(from_flax.*)", str(raised.value), re.M)]
        assert set(listed) == {rnnkit.LSTM(WIDTH), rnnkit.GRU(2, bidirectional=True)}


def test_each_call_that_is_listed_for_an_nnx_model_works():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    cell = functools.partial(nnx.GRUCell, IN, rngs=nnx.Rngs(0), recurrent_kernel_init=nn.initializers.zeros)
    model = nnx.Dict(head=nnx.Linear(1, 1, rngs=nnx.Rngs(0)), parts=nnx.Sequential(nnx.RNN(cell(2)), cell(3)))
    with pytest.raises(ValueError, match="Found these recurrent layers") as raised:
        from_flax(model)
    names = {"from_flax": from_flax, "model": model}
    listed = [eval(call, names)[0] for call in re.findall(r"^ +(from_flax.*)", str(raised.value), re.M)]
    assert listed == [rnnkit.GRU(2), rnnkit.GRU(3)]


def trainer(apply, xs=XS):
    optimizer = optax.adam(0.01)

    @jax.jit
    def train(params, state):
        def step(_, both):
            gradients = jax.grad(lambda params: jnp.sin(apply(params, xs) + 0.3).sum())(both[0])
            updates, state = optimizer.update(gradients, both[1])
            return optax.apply_updates(both[0], updates), state

        return jax.lax.fori_loop(0, 3, step, (params, state))

    return train, optimizer.init


def assert_resumes(module, apply, start):
    def convert(tree, moments=False):
        return from_flax(module, tree, moments=moments)[1]

    train, init = trainer(apply)
    params, (adam, rest) = train(start, init(start))
    rnn = from_flax(module, params)[0]
    moved = adam._replace(mu=convert(adam.mu, moments=True), nu=convert(adam.nu, moments=True))
    ours, _ = trainer(lambda params, xs: rnn.apply(params, xs)[1])[0](convert(params), (moved, rest))
    assert_close(ours, convert(train(params, (adam, rest))[0]))


@pytest.mark.slow
def test_training_resumes_where_it_stopped_in_linen():
    cells = nn.LSTMCell(WIDTH), nn.GRUCell(2), nn.SimpleCell(3, residual=True)
    module = nn.Sequential([nn.RNN(cell) for cell in cells])
    assert_resumes(module, module.apply, random_variables(module))


@pytest.mark.slow
def test_training_resumes_where_it_stopped_in_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    module = nnx.RNN(nnx.OptimizedLSTMCell(IN, WIDTH, rngs=nnx.Rngs(0)))
    graph, params, rest = nnx.split(module, nnx.Param, ...)
    assert_resumes(module, lambda params, xs: nnx.merge(graph, params, rest, copy=True)(xs), params)


def test_gradients_convert_as_moments_where_two_biases_become_one():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    cell = nnx.GRUCell(IN, WIDTH, rngs=nnx.Rngs(0), recurrent_kernel_init=nn.initializers.zeros)
    cell.dense_h = nnx.Linear(WIDTH, 3 * WIDTH, rngs=nnx.Rngs(1))
    rnn, params = from_flax(cell)
    h = np.ones((len(XS), WIDTH), np.float32)
    theirs = nnx.jit(nnx.grad(lambda cell: cell(h, XS[:, 0])[1].sum()))(cell)
    carry = rnn.initialize_carry(len(XS), h=h[None])
    ours = jax.jit(jax.grad(lambda params: rnn.step(params, carry, XS[:, 0])[1].sum()))(params)
    assert_close(from_flax(cell, theirs, moments=True)[1], ours)


@pytest.mark.parametrize(
    "make",
    [
        lambda: rnnkit.LSTM(WIDTH, activation="relu", gate_activation="hard_sigmoid", reverse=True),
        lambda: rnnkit.GRU(WIDTH, bidirectional=True, merge="sum"),
        lambda: rnnkit.RNN([rnnkit.GRUCell(WIDTH), rnnkit.ElmanCell(2, activation=jnp.sin)]),
        lambda: rnnkit.Elman([WIDTH, 2], bidirectional=True, merge="mean"),
    ],
    ids=["reverse", "sum", "mixed", "mean"],
)
def test_stock_linen_runs_an_export_and_it_reads_back(make):
    rnn = make()
    params = random_params(rnn, IN)
    module, variables = to_flax(rnn, params)
    assert "rnnkit" not in type(module).__module__
    assert jax.eval_shape(module.init, KEY, XS) == jax.eval_shape(lambda: variables)
    if rnn.num_layers > 1 and rnn.bidirectional:
        with pytest.raises(TypeError, match="seq_lengths"):
            module.apply(variables, XS, seq_lengths=LENGTHS)
        assert_close(module.apply(variables, XS), rnn.apply(params, XS)[1])
    else:
        ys = module.apply(variables, XS, seq_lengths=LENGTHS)
        assert_close(real_steps(ys), rnn.apply(params, XS, seq_lengths=LENGTHS)[1])
    back = from_flax(module, variables)
    assert back[0] == rnn
    assert_equal(back[1], params)


FRAMES = normal(0, 2, 3, 4, 3, IN)


@pytest.mark.slow
def test_a_convolutional_layer_and_its_gradients_match_in_both_ways():
    def gradients(apply, params):
        return jax.jit(jax.grad(lambda p: (jnp.sin(ys := apply(p)).sum(), ys), has_aux=True))(params)

    module = nn.RNN(nn.ConvLSTMCell(2, (3, 2)))
    variables = random_variables(module, FRAMES)
    rnn, params = from_flax(module, variables)
    theirs, ys = gradients(lambda variables: module.apply(variables, FRAMES), variables)
    ours = gradients(lambda params: rnn.apply(params, FRAMES)[1], params)
    assert_close(ours, (from_flax(module, theirs, moments=True)[1], ys))
    assert_close(to_flax(rnn, ours[0], moments=True)[1], theirs)
    module, variables = to_flax(rnn, params)
    assert_close(module.apply(variables, FRAMES), ys)


def test_a_convolutional_layer_without_biases_is_listed_and_keeps_its_open_forget_gate():
    module = nn.RNN(nn.ConvLSTMCell(2, (3, 2), use_bias=False))
    variables = random_variables(module, FRAMES)
    with pytest.raises(ValueError, match=r"nn.RNN\(nn.ConvLSTMCell\(2, \(3, 2\), use_bias=False\)\)"):
        from_flax(variables)
    rnn, params = from_flax(module, variables)
    assert_close(rnn.apply(params, FRAMES)[1], module.apply(variables, FRAMES))
    for option, value in {"strides": (2, 2), "padding": "CIRCULAR"}.items():
        with pytest.raises(ValueError, match=f"it has {option}="):
            from_flax(nn.RNN(module.cell.clone(**{option: value})), variables)
    with pytest.raises(ValueError, match="no equivalent of another activation"):
        to_flax(rnnkit.ConvLSTM(2, (3, 2), activation="relu"), params)


def test_absent_biases_are_exported_as_zeros():
    rnn = rnnkit.GRU(WIDTH, use_bias=False)
    module, variables = to_flax(rnn, params := random_params(rnn, IN))
    assert_close(module.apply(variables, XS), rnn.apply(params, XS)[1])


@pytest.mark.parametrize("make", [rnnkit.LSTM, rnnkit.Elman])
@pytest.mark.parametrize("option", ["dtype", "param_dtype"])
def test_flax_can_scan_a_half_precision_export(make, option):
    rnn = make(WIDTH, **{option: "bfloat16"})
    module, variables = to_flax(rnn, random_params(rnn, IN))
    assert jax.eval_shape(module.apply, variables, XS).shape == (*XS.shape[:2], WIDTH)
    assert from_flax(module, variables)[0] == rnn


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (rnnkit.GRU, {"reset_after": False}),
        (rnnkit.GRU, {"layer_norm": True}),
        (rnnkit.GRU, {"zoneout_rate": 0.1}),
        (rnnkit.GRU, {"clip": 2}),
        (functools.partial(rnnkit.GRU, num_layers=2), {"residual": True}),
        (rnnkit.LSTM, {"peepholes": True}),
        (rnnkit.LSTM, {"projection_features": 2}),
        (rnnkit.LSTM, {"output_activation": "relu"}),
        (lambda features: rnnkit.RNN([rnnkit.GRUCell(features), OwnCell(features)]), {}),
    ],
)
def test_what_flax_lacks_is_refused(make, options):
    rnn = make(4, **options)
    with pytest.raises(ValueError, match=f"Flax has no equivalent of {next(iter(options), 'OwnCell')}"):
        to_flax(rnn, random_params(rnn, IN))
