"""From the ONNX files that PyTorch's two exporters really write."""

import io
import warnings

import numpy as np
import pytest

import rnnkit
from rnnkit.convert import from_onnx, from_torch
from tests.support.convert_helpers import IN, LENGTHS, WIDTH, XS, run
from tests.support.helpers import assert_close, assert_equal

torch = pytest.importorskip("torch")
pytest.importorskip("onnx")
pytest.importorskip("onnxscript")
nn = torch.nn
pytestmark = pytest.mark.slow

EXPORTERS = {
    "script": {"dynamo": False},
    "script_unfolded": {"dynamo": False, "do_constant_folding": False, "keep_initializers_as_inputs": True},
    "script_dynamic": {"dynamo": False, "input_names": ["xs"], "dynamic_axes": {"xs": {0: "a", 1: "b"}}},
    "script_opset_7": {"dynamo": False, "opset_version": 7},
    "dynamo": {},
    "dynamo_unfolded": {"optimize": False},
    "dynamo_dynamic": {"dynamic_shapes": ({0: "a", 1: "b"},)},
}
MODULES = {
    # Wide enough that the newer exporter leaves weights behind Slice and Concat, in an external file.
    "lstm": lambda: nn.LSTM(IN, 64, num_layers=2, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(IN, WIDTH, num_layers=3),
    "relu": lambda: nn.RNN(IN, WIDTH, num_layers=2, nonlinearity="relu", bias=False, bidirectional=True),
}


@pytest.fixture
def export(tmp_path):
    def export(module, *args, **options):
        args = tuple(map(torch.tensor, args or [XS]))
        # The exporters warn freely: of their own deprecation, of batch sizes, and of each RNN's weights.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module.eval(), args, tmp_path / "model.onnx", verbose=False, **options)
        return tmp_path / "model.onnx"

    torch.manual_seed(0)
    return export


def assert_same(converted, module):
    """The other tests hold `from_torch` to PyTorch's results."""
    rnn, params = from_torch(module)
    assert converted[0] == rnn
    assert_equal(converted[1], params)


@pytest.mark.parametrize(
    ("kind", "exporter"),
    [
        *((kind, name) for kind in MODULES for name in EXPORTERS if name.startswith("script")),
        ("lstm", "dynamo"),
        ("lstm", "dynamo_unfolded"),
        ("gru", "dynamo_dynamic"),
    ],
)
def test_an_exported_stack_is_the_module(export, kind, exporter):
    module = MODULES[kind]()
    assert_same(from_onnx(export(module, **EXPORTERS[exporter])), module)


def test_exports_that_never_reach_a_file():
    module, args, buffer = nn.GRU(IN, WIDTH).eval(), (torch.tensor(XS[:2]),), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, args, buffer, dynamo=False)
        program = torch.onnx.export(module, args, verbose=False)
    assert_same(from_onnx(buffer), module)
    assert_same(from_onnx(program), module)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, IN)
        self.rnn = nn.LSTM(IN, WIDTH, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(2 * WIDTH, 2)
        self.start = None

    def forward(self, tokens, lengths=None):
        if lengths is None:
            return self.head(self.rnn(self.embed(tokens))[0])
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(tokens), lengths, True, enforce_sorted=False)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.rnn(packed, self.start)[0], True)[0])


def test_a_stack_within_a_whole_model(export):
    model, tokens = Tagger(), np.ones(XS.shape[:2], np.int64)
    assert_same(from_onnx(export(model, tokens, LENGTHS, dynamo=False)), model.rnn)
    assert_same(from_onnx(export(model, tokens[:, :2], dynamic_shapes=({0: "batch"},))), model.rnn)
    # Packing sorts the state by the lengths, which does not make it an input.
    model.start = (torch.ones(4, len(tokens), WIDTH),) * 2
    with pytest.raises(ValueError, match="initial_h that is stored"):
        from_onnx(export(model, tokens, LENGTHS, dynamo=False))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.GRU(IN, WIDTH, 2), nn.GRU(IN, WIDTH, 2)
        self.start = nn.Parameter(torch.randn(2, 1, WIDTH))

    def forward(self, xs):
        return self.decoder(xs, self.encoder(xs, self.start.expand(-1, xs.shape[1], -1))[1])[0]


def test_two_stacks_and_a_learned_initial_state(export):
    model = Translator()
    path = export(model, **EXPORTERS["script_dynamic"])
    with pytest.raises(ValueError, match=r"\['/encoder/GRU', '/encoder/GRU_1'\], \['/decoder/GRU', '/dec"):
        from_onnx(path)
    with pytest.raises(ValueError, match="initial_h that is stored"):
        from_onnx(path, [0, 1])
    assert_same(from_onnx(path, [0, 1], ignore_initial_state=True), model.encoder)
    assert_same(from_onnx(path, ["/decoder/GRU", "/decoder/GRU_1"]), model.decoder)


class Conditioned(nn.Module):
    def __init__(self, through_encoder):
        super().__init__()
        self.embed, self.decoder = nn.Embedding(9, WIDTH), nn.GRU(IN, WIDTH)
        self.encoder = nn.GRU(WIDTH, WIDTH) if through_encoder else lambda embedded: (None, embedded[:1])

    def forward(self, xs, tokens):
        return self.decoder(xs, self.encoder(self.embed(tokens))[1])[0]


@pytest.mark.parametrize("through_encoder", [True, False])
def test_a_state_that_comes_from_an_embedding_is_not_stored(export, through_encoder):
    model = Conditioned(through_encoder)
    path = export(model, XS, np.ones(XS.shape[:2], np.int64), dynamo=False)
    assert_same(from_onnx(path, "/decoder/GRU"), model.decoder)


class Chain(nn.Module):
    def __init__(self, lower, upper):
        super().__init__()
        self.lower, self.upper = lower, upper

    def forward(self, xs):
        return self.upper(self.lower(xs)[0])[0]


@pytest.mark.parametrize("directions", [1, 2])
def test_chained_layers_with_dynamic_axes_are_one_stack(export, directions):
    both = {"bidirectional": directions == 2}
    model = Chain(*(nn.LSTM(width, WIDTH, batch_first=True, **both) for width in (IN, directions * WIDTH)))
    rnn, params = from_onnx(export(model, **EXPORTERS["script_dynamic"]))
    assert rnn == rnnkit.LSTM(WIDTH, num_layers=2, **both)
    assert_close(run(rnn, params, lengths=None)[1], model(torch.tensor(XS)).numpy(force=True))


def test_chained_layers_of_two_kinds_and_widths_are_one_stack(export):
    model = Chain(nn.LSTM(IN, WIDTH, 2, dropout=0.5, batch_first=True), nn.GRU(WIDTH, 2, batch_first=True))
    converted = [
        from_onnx(export(model, **EXPORTERS["script_dynamic"])),
        from_torch(model.state_dict(), ["lower", "upper"]),
        from_torch([model.lower, model.upper]),
    ]
    assert converted[2][0].dropout_rate == (0.5, 0)
    for rnn, params in converted:
        assert_close(rnn.apply(params, XS, deterministic=True)[1], model(torch.tensor(XS)).numpy(force=True))


class Streamer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.cell = nn.LSTM(IN, WIDTH), nn.GRUCell(WIDTH, WIDTH)

    def forward(self, xs, h):
        return self.cell(self.encoder(xs)[0][-1], h)


def test_one_step_of_a_cell_is_named_and_never_left_out(export):
    path = export(Streamer(), XS, np.zeros((XS.shape[1], WIDTH), np.float32), dynamo=False)
    with pytest.raises(ValueError, match="one step of a cell"):
        from_onnx(path)


@pytest.mark.parametrize("quantised", [["/LSTM"], ["/LSTM_1"], ["/LSTM", "/LSTM_1"]], ids=str)
def test_a_quantised_layer_is_named_and_never_left_out(export, quantised):
    quantization = pytest.importorskip("onnxruntime.quantization")
    path = export(nn.LSTM(IN, WIDTH, num_layers=2), dynamo=False)
    quantization.quantize_dynamic(path, path, nodes_to_quantize=quantised)
    for node in (None, f"{quantised[0]}_quant"):
        with pytest.raises(ValueError, match=f"DynamicQuantizeLSTM node '{quantised[0]}_quant' is quantised"):
            from_onnx(path, node)
    if len(quantised) == 1:
        assert from_onnx(path, 0)[0] == rnnkit.LSTM(WIDTH)


def test_normalized_weights_are_computed(export):
    module = nn.utils.parametrizations.weight_norm(nn.GRU(IN, WIDTH, batch_first=True), "weight_hh_l0")
    module.parametrizations.weight_hh_l0.original0.data *= 2
    converted = from_onnx(export(module, **EXPORTERS["script_unfolded"]))
    assert_close(run(*converted, lengths=None)[1], module(torch.tensor(XS))[0].numpy(force=True))


def test_what_the_newer_exporter_breaks_or_unrolls_is_refused(export):
    with pytest.raises(ValueError, match="proj_size"):
        from_onnx(export(nn.LSTM(IN, WIDTH, proj_size=2)))
    with pytest.raises(ValueError, match="dynamo=False"):
        from_onnx(export(nn.RNN(IN, WIDTH)))
    with pytest.raises(ValueError, match=r"not every layer.*unrolled.*dynamo=False"):
        from_onnx(export(Chain(nn.GRU(IN, WIDTH), nn.RNN(WIDTH, WIDTH))))
