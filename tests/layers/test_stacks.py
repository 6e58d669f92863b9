"""Stacks with a width, a cell and a dropout rate for each layer, residual connections and merges."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.support import oracle
from tests.support.helpers import KEY, assert_close, assert_equal, normal, random_like, random_params

XS = normal(0, 2, 5, 3)
MASK, RESETS = np.array([[1, 1, 0, 1, 1], [1, 1, 1, 0, 0]], bool), np.eye(2, 5, 1, dtype=bool)
STEPS = {rnnkit.LSTMCell: oracle.lstm, rnnkit.GRUCell: oracle.gru, rnnkit.ElmanCell: oracle.elman}
JOINS = {"concat": lambda ys: np.concatenate(ys, -1), "sum": sum, "mean": lambda ys: sum(ys) / len(ys)}
RATES = {"input_dropout_rate": 0.2, "dropout_rate": [0.5, 0.25], "recurrent_dropout_rate": 0.3}
MIXED = [rnnkit.LSTMCell(4), rnnkit.GRUCell(4), rnnkit.ElmanCell(4)]


@dataclasses.dataclass(frozen=True)
class GatedBySide(rnnkit.Cell):
    """It has no kernel, and reads one side input."""

    side: str = "gap"

    def side_features(self):
        return {self.side: 1}

    def weights(self, in_features):
        return {"gain": rnnkit.Weight("ones", (self.features,))}

    def update(self, state, inputs, vectors, ops):
        x, side = inputs
        return {"h": side * state["h"] + vectors["gain"] * x}


def expected(rnn, params, xs):
    """The final states and the outputs in NumPy, with the masks that the manual defines."""
    key, positions, segments = jax.random.key_data(KEY), MASK.cumsum(1) - MASK, RESETS.cumsum(1)
    finals = []
    for layer, (cell, rate) in enumerate(zip(rnn.cells, [0.2, 0.5, 0.25], strict=True)):
        dropped = xs * oracle.keep(key, rate, layer, [0, 1], positions, xs.shape[-1]) / (1 - rate)
        zeros, outputs = {name: np.zeros(n) for name, n in cell.state_features().items()}, []
        renewed = dict.fromkeys(zeros, np.ones(5))
        for way, name in enumerate(["forward", "backward"][: 1 + rnn.bidirectional]):
            kept = oracle.keep(key, 0.3, layer, [0, 1], segments, cell.features, 0x726E0004, way) / 0.7
            step, p = STEPS[type(cell)], params[f"layer_{layer}"][name]
            rows = [
                oracle.run_row(step, p, x, zeros, zeros, mask, resets, way, keep, renewed, None)
                for x, mask, resets, keep in zip(dropped, MASK, RESETS, kept, strict=True)
            ]
            finals.append({part: np.array([final[part] for final, _ in rows]) for part in zeros})
            outputs.append(np.array([[s["h"] for s in history] for _, history in rows]) * MASK[..., None])
        xs = JOINS[rnn.merge](outputs) + (xs if rnn.residual and layer else 0)
    return tuple(finals), xs


@pytest.mark.parametrize(
    "rnn",
    [
        rnnkit.GRU([4, 5, 2], **RATES),
        rnnkit.RNN(MIXED, residual=True, checkpoint_every=3, **RATES),
        rnnkit.Elman([4, 5, 2], bidirectional=True, merge="mean", **RATES),
        rnnkit.Elman([4] * 3, bidirectional=True, residual=True, **RATES),
        rnnkit.Elman([4] * 3, bidirectional=True, merge="sum", residual=True, checkpoint_every=3, **RATES),
    ],
    ids=["uneven", "mixed residual", "mean", "residual concat", "checkpointed sum"],
)
def test_a_stack_matches_the_oracle_under_dropout(rnn):
    params, weights = random_params(rnn, 3), normal(1, 2, 5, rnn.out_features)

    def loss(params):
        carry, ys = rnn.apply(params, XS, mask=MASK, resets=RESETS, key=KEY)
        return (ys * weights).sum(), (carry.states, ys)

    gradients, results = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert_close(results, expected(rnn, params, XS))
    direction = random_like(params, 5)
    moved = jax.tree.map(lambda p, d: p.astype(float) + 1e-30j * d.astype(float), params, direction)
    slope = (expected(rnn, moved, XS)[1] * weights).sum().imag / 1e-30
    assert_close(sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, direction))), slope, 1e-4)


def test_a_list_of_equal_widths_and_rates_changes_no_weight_and_no_mask():
    rates = {"weight_dropout_rate": 0.2, "zoneout_rate": 0.2}
    old = rnnkit.Elman(4, num_layers=2, dropout_rate=0.5, **rates)
    new = rnnkit.Elman([4, 4], dropout_rate=[0.5], **rates)
    assert (old.cell, old.cells) == (rnnkit.ElmanCell(4), new.cell) == (new.cells[0], new.cells)
    assert_equal(params := new.init(KEY, 3), old.init(KEY, 3))
    assert_equal(new.apply(params, XS, key=KEY), old.apply(params, XS, key=KEY))


def test_steps_of_a_mixed_stack_repeat_its_states_under_every_dropout():
    cells = [rnnkit.LSTMCell(4), rnnkit.LRUCell(2, state_size=3), rnnkit.MinGRUCell(3)]
    rnn = rnnkit.RNN(cells, weight_dropout_rate=0.2, zoneout_rate=0.2, **RATES)
    params = random_params(rnn, 3)
    _, ys, history = rnn.apply(params, XS, mask=MASK, resets=RESETS, key=KEY, return_states=True)
    carry = rnn.initialize_carry(2)
    for t in range(5):
        carry, y = rnn.step(params, carry, XS[:, t], mask=MASK[:, t], reset=RESETS[:, t], key=KEY)
        assert_close(y, ys[:, t])
    last = jax.tree.map(lambda steps: steps[:, -1], history)
    assert_close(*(jax.tree.map(lambda a: [a.real, a.imag], each) for each in (carry, last)))


def test_each_layer_gets_the_side_inputs_that_its_cell_declares():
    cells = [GatedBySide(3, "b"), rnnkit.ElmanCell(3), GatedBySide(3, "a")]
    rnn, sides = rnnkit.RNN(cells), {"a": normal(1, 2, 5), "b": normal(2, 2, 5)}
    params, ys = random_params(rnn, 3), XS
    for cell, layer in zip(cells, params.values(), strict=True):
        own = {name: sides[name] for name in cell.side_features()}
        _, ys = rnnkit.RNN(cell).apply({"layer_0": layer}, ys, side_inputs=own)
    assert_close(rnn.apply(params, XS, side_inputs=sides)[1], ys)


@pytest.mark.parametrize(("merge", "every"), [("concat", 2), ("sum", None)])
def test_a_spatial_stack_joins_its_directions_channel_by_channel(merge, every):
    rnn = rnnkit.ConvLSTM(
        [2, 2], (3,), bidirectional=True, merge=merge, residual=True, checkpoint_every=every
    )
    params, xs, single = random_params(rnn, 3), normal(0, 2, 4, 5, 3), rnnkit.ConvLSTM(2, kernel_size=[3])

    def layer(weights, xs):
        forward, backward = ({"layer_0": {"forward": weights[name]}} for name in ("forward", "backward"))
        return JOINS[merge]([single.apply(forward, xs)[1], single.apply(backward, xs[:, ::-1])[1][:, ::-1]])

    first = layer(params["layer_0"], xs)
    assert_close(rnn.apply(params, xs)[1], first + layer(params["layer_1"], first))


def test_side_inputs_that_vary_need_masks_that_vary():
    rnn = rnnkit.RNN(GatedBySide(3), zoneout_rate=0.5)
    run = jax.vmap(lambda gap: rnn.apply(random_params(rnn, 3), XS, side_inputs={"gap": gap}, key=KEY))
    with pytest.raises(ValueError, match="same dropout masks"):
        jax.eval_shape(run, normal(0, 4, 2, 5))


def test_a_spatial_stack_takes_no_rows_and_no_steps_but_needs_pixels():
    rnn = rnnkit.ConvLSTM([2, 4], (3,), bidirectional=True)

    def shape(*sizes):
        return jax.eval_shape(rnn.apply, random_params(rnn, 3), normal(0, *sizes, 3))[1].shape

    assert [shape(0, 4, 5), shape(2, 0, 5)] == [(0, 4, 5, 8), (2, 0, 5, 8)]
    with pytest.raises(ValueError, match="spatial axes must not be empty"):
        shape(2, 4, 0)


def test_explain_lists_the_layers_of_a_stack_only_if_their_paths_differ():
    class Sorting(rnnkit.ElmanCell):
        def update(self, state, inputs, vectors, ops):
            return {"h": jnp.sort(super().update(state, inputs, vectors, ops)["h"])}

    def paths(rnn):
        return [choice.implementation for choice in rnnkit.explain(rnn.apply, random_params(rnn, 3), XS)]

    assert paths(rnnkit.RNN(MIXED)) == ["native"]
    assert paths(rnnkit.RNN([MIXED[0], Sorting(2), MIXED[1]])) == ["native", "xla", "native"]


def test_only_the_layers_with_layer_norm_start_with_noisy_biases():
    params = rnnkit.RNN([rnnkit.ElmanCell(4), rnnkit.ElmanCell(4, layer_norm=True)]).init(KEY, 3)
    assert [np.count_nonzero(layer["forward"]["bias"]) for layer in params.values()] == [0, 4]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: rnnkit.LSTM([]), ValueError, "empty"),
        (lambda: rnnkit.LSTM([4, 0]), ValueError, "features"),
        (lambda: rnnkit.RNN([MIXED[0], 4]), TypeError, "cell"),
        (lambda: rnnkit.LSTM([4, 4], num_layers=3), ValueError, "num_layers=3"),
        (lambda: rnnkit.LSTM([4, 4], num_layers=1), ValueError, "num_layers=1"),
        (lambda: rnnkit.linen.LSTM([4, 4], num_layers=1), ValueError, "num_layers=1"),
        (lambda: rnnkit.LSTM([4, 4], dropout_rate=[0.1, 0.1]), ValueError, "each gap.*is 1, but has 2"),
        (lambda: rnnkit.LSTM([4, 4], dropout_rate=[2]), ValueError, r"dropout_rate\[0\]"),
        (lambda: rnnkit.LSTM([4, 5], residual=True), ValueError, r"residual.*\[4, 5\]"),
        (lambda: rnnkit.LSTM(4, bidirectional=True, merge="max"), ValueError, "merge"),
        (lambda: rnnkit.RNN([rnnkit.ConvLSTMCell(4, (3,)), MIXED[0]]), ValueError, "spatial axes"),
        (lambda: rnnkit.MinGRU([4, 4], weight_dropout_rate=0.1), ValueError, "recurrent_kernel"),
    ],
)
def test_a_stack_that_cannot_run_is_refused_when_it_is_made(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("GRU", ([4, 4, 4],), {"dropout_rate": [0.5, 0], "residual": True}),
        ("MinGRU", ([4, 2],), {"positive": True, "bidirectional": True, "merge": "sum"}),
        ("LRU", (4,), {"state_size": 2}),
        ("SLSTM", (4,), {"num_heads": 2}),
        ("ConvLSTM", ([4, 2], [3]), {}),
        ("ConvLSTM", ([4, 2],), {"kernel_size": (3,)}),
    ],
)
def test_all_three_interfaces_make_the_same_layer(name, args, options):
    rnn, module = (getattr(api, name)(*args, **options) for api in (rnnkit, rnnkit.linen))
    assert {module.functional()} == {rnnkit.linen.RNN.from_functional(rnn).functional()} == {rnn}
    assert {module} == {module.clone()}
    assert module.num_layers == len(rnn.cells)
    params = random_params(rnn, 3)
    _, ys = rnn.apply(params, XS, key=KEY)
    assert_equal(module.apply({"params": params}, XS, key=KEY), ys)
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    assert getattr(rnnkit.nnx, name)(3, *args, params=params, **options).functional == rnn
    assert_equal(rnnkit.nnx.RNN.from_functional(rnn, params)(XS, key=KEY), ys)


def test_an_nnx_stack_shows_and_sets_the_options_of_all_its_cells():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    rnn = rnnkit.Elman([4, 2])
    layer = rnnkit.nnx.RNN.from_functional(rnn, random_params(rnn, 3))
    assert (layer.features, layer.activation, layer.num_layers) == ((4, 2), "tanh", 2)
    layer.activation, layer.dropout_rate, layer.features = "relu", [0.5], (4, 2)
    assert layer.functional == rnnkit.Elman([4, 2], activation="relu", dropout_rate=[0.5])
    for features in (4, [2, 4]):
        with pytest.raises(AttributeError, match="features cannot change"):
            layer.features = features
    rnn = rnnkit.RNN(GatedBySide(3))
    assert rnnkit.nnx.RNN.from_functional(rnn, random_params(rnn, 3)).in_features == 3


def test_an_nnx_layer_refuses_to_change_what_a_weights_own_initialiser_has_read():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    rnn = rnnkit.RNN([rnnkit.LRUCell(4), rnnkit.ElmanCell(4)])
    layer = rnnkit.nnx.RNN.from_functional(rnn, random_params(rnn, 3))
    layer.r_min, layer.activation = 0.0, "relu"
    with pytest.raises(AttributeError, match="r_min cannot change"):
        layer.r_min = 0.9


@pytest.mark.slow
def test_an_awd_lstm_matches_pytorch_with_dropout_off():
    torch = pytest.importorskip("torch")
    rates = {"input_dropout_rate": 0.4, "dropout_rate": 0.25, "weight_dropout_rate": 0.5}
    rnn, params = rnnkit.LSTM([12, 12, 3], dropout_mode="sequence", **rates), {}
    torch.manual_seed(0)
    theirs, finals = torch.from_numpy(XS), []
    for index, sizes in enumerate([(3, 12), (12, 12), (12, 3)]):
        lstm = torch.nn.LSTM(*sizes, batch_first=True).requires_grad_(False)
        theirs, (h, c) = lstm(theirs)
        finals.append({"h": h[0].numpy(), "c": c[0].numpy()})
        weights = lstm.weight_ih_l0.T, lstm.weight_hh_l0.T, lstm.bias_ih_l0 + lstm.bias_hh_l0
        names = "kernel", "recurrent_kernel", "bias"
        params[f"layer_{index}"] = {"forward": {n: w.numpy() for n, w in zip(names, weights, strict=True)}}
    carry, ys = rnn.apply(params, XS, deterministic=True)
    ys = rnnkit.rng.dropout(None, ys, 0.4, mode="sequence", deterministic=True)
    assert_close((carry.states, ys), (tuple(finals), theirs.numpy()))
