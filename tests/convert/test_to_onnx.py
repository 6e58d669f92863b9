"""To ONNX, against onnxruntime."""

import functools

import jax
import numpy as np
import pytest

import rnnkit
from rnnkit import Activation
from rnnkit.convert import from_onnx, to_onnx
from tests.support.convert_helpers import (
    IN,
    LENGTHS,
    WIDTH,
    XS,
    dtypes,
    random_layer,
    run,
    serve,
)
from tests.support.helpers import (
    LAYERS,
    assert_close,
    assert_equal,
    normal,
    random_like,
    random_params,
    random_parts,
)

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow

CELLS = [*LAYERS.values(), functools.partial(rnnkit.LSTM, peepholes=True)]


@pytest.mark.parametrize("seed", range(3 * len(CELLS)))
def test_onnxruntime_serves_an_export_and_it_reads_back(seed):
    assert_served(*random_layer(seed, CELLS, [{}, {"reverse": True}, {"bidirectional": True}]), seed)


@pytest.mark.parametrize(
    "cell",
    [
        rnnkit.LSTMCell(WIDTH, activation="relu", gate_activation="hard_sigmoid", clip=0.7),
        rnnkit.LSTMCell(WIDTH, activation="elu", output_activation=Activation("scaled_tanh", 1.5, 0.7)),
        rnnkit.GRUCell(WIDTH, activation="leaky_relu", gate_activation=Activation("hard_sigmoid", 0.2, 0.5)),
        rnnkit.ElmanCell(WIDTH, activation="identity", clip=0.7),
        rnnkit.ElmanCell(WIDTH, activation=Activation("leaky_relu", 0.3)),
    ],
    ids=lambda cell: type(cell).__name__,
)
def test_activations_and_clipping_are_exported(cell):
    assert_served(rnnkit.RNN(cell, bidirectional=True), IN)


@pytest.mark.parametrize("option", ["activation", "gate_activation", "output_activation"])
@pytest.mark.parametrize("value", ["gelu", jax.numpy.sin], ids=["name", "function"])
def test_an_activation_that_onnx_lacks_is_refused(option, value):
    rnn = rnnkit.LSTM(WIDTH, **{option: value})
    with pytest.raises(ValueError, match=f"no equivalent of {option}=.*(gelu|sin)"):
        to_onnx(rnn, random_params(rnn, IN))


@pytest.mark.parametrize("num_layers", [1, 2])
@pytest.mark.parametrize("merge", ["sum", "mean"])
def test_merges_are_exported(merge, num_layers):
    rnn = rnnkit.LSTM(WIDTH, num_layers=num_layers, bidirectional=True, merge=merge)
    assert_served(rnn, IN)
    session = serve(to_onnx(rnn, random_params(rnn, IN), seq_lengths=False))
    assert session.run(["ys"], {"xs": XS[:, :0]})[0].shape == (len(XS), 0, WIDTH)


def test_residual_connections_are_exported_and_not_read_back_as_a_plain_stack():
    rnn = rnnkit.GRU(WIDTH, num_layers=3, bidirectional=True, residual=True)
    model = to_onnx(rnn, params := random_params(rnn, IN))
    assert_close(serve(model).run(["ys"], {"xs": XS, "seq_lengths": LENGTHS})[0], run(rnn, params)[1])
    with pytest.raises(ValueError, match="not one stack"):
        from_onnx(model)


def test_each_layer_of_an_uneven_stack_has_its_own_state():
    rnn = rnnkit.RNN([rnnkit.LSTMCell(WIDTH), rnnkit.GRUCell(2)], bidirectional=True)
    model = to_onnx(rnn, params := random_params(rnn, IN), initial_state=True)
    onnx.checker.check_model(model, full_check=True)

    def by_name(carry):
        pairs = enumerate([carry.states[:2], carry.states[2:]])
        return {f"{k}_{n}": np.stack([a[k], b[k]]) for n, (a, b) in pairs for k in a}

    lengths, start = np.int32([4, 0, 6, 1]), rnn.initialize_carry(len(XS))
    start = start.replace(states=random_like(start.states))
    carry, ys = rnn.apply(params, XS, seq_lengths=lengths, initial_carry=start)
    feeds = {"xs": XS, "seq_lengths": lengths} | {f"initial_{k}": v for k, v in by_name(start).items()}
    assert_close(serve(model).run(["ys", *by_name(carry)], feeds), [ys, *by_name(carry).values()])
    assert from_onnx(model)[0] == rnn
    assert_equal(from_onnx(model)[1], params)


def assert_served(rnn, in_features, seed=0):
    params = random_params(rnn, in_features, seed)
    model = to_onnx(rnn, params, initial_state=True)
    onnx.checker.check_model(model, full_check=True)
    lengths, state = np.int32([3, 0, 7, 1]), random_parts(rnn, 4)
    xs = np.where(np.arange(7)[:, None] < lengths[:, None, None], normal(seed, 4, 7, in_features), np.nan)
    feeds = {"xs": xs, "seq_lengths": lengths} | {f"initial_{name}": part for name, part in state.items()}
    ys, *finals = serve(model).run(["ys", *state], feeds)
    assert_close((dict(zip(state, finals, strict=True)), ys), run(rnn, params, state, xs, lengths))
    back = from_onnx(model)
    assert back[0] == rnn
    assert_equal(back[1], params)


@pytest.mark.parametrize("initial_state", [False, True])
@pytest.mark.parametrize("seq_lengths", [False, True])
def test_one_session_serves_every_batch_size_and_length(seq_lengths, initial_state):
    rnn = rnnkit.LSTM(WIDTH, num_layers=2, bidirectional=True, dropout_rate=0.5)
    params = random_params(rnn, IN)
    session = serve(to_onnx(rnn, params, seq_lengths=seq_lengths, initial_state=initial_state))
    assert [output.name for output in session.get_outputs()] == ["ys", "h", "c"]
    for steps, lengths in [(9, [9]), (2, [0, 2, 1]), (2, [0, 0, 0]), (0, [0, 0])]:
        feeds = {"xs": (xs := normal(steps, len(lengths), steps, IN))}
        lengths = np.int32(lengths) if seq_lengths else np.full(len(xs), steps, np.int32)
        state = random_parts(rnn, len(xs)) if initial_state else {}
        feeds |= {f"initial_{name}": part for name, part in state.items()}
        ys, h, c = session.run(None, feeds | ({"seq_lengths": lengths} if seq_lengths else {}))
        assert_close(({"h": h, "c": c}, ys), run(rnn, params, state, xs, lengths))


@pytest.mark.parametrize(
    ("options", "served", "tolerance"),
    [
        ({"param_dtype": "float16"}, "float16", 2e-3),
        ({"param_dtype": "bfloat16"}, "float32", 1e-5),
        ({"dtype": "bfloat16"}, "float32", 1e-5),
    ],
)
def test_half_precision_is_served(options, served, tolerance):
    rnn = rnnkit.GRU(WIDTH, **options)
    params, xs = random_params(rnn, IN), XS.astype(served)
    model = to_onnx(rnn, params)
    (ys,) = serve(model).run(["ys"], {"xs": xs, "seq_lengths": LENGTHS})
    wide = jax.tree.map(lambda leaf: leaf.astype(np.float32), params)
    assert_close(ys, run(rnnkit.GRU(WIDTH), wide, xs=xs.astype(np.float32))[1], tolerance)
    assert dtypes(from_onnx(model)[1]) == {served}
    assert_equal(from_onnx(model)[1], params)
