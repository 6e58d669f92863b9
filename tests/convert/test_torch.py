"""To and from PyTorch, against PyTorch itself."""

import functools
import warnings

import jax
import numpy as np
import pytest

import rnnkit
from rnnkit.convert import from_torch, to_torch
from tests.support.convert_helpers import BATCH, IN, LENGTHS, WIDTH, XS, dtypes, run
from tests.support.helpers import assert_close, assert_equal, parts, random_params, random_parts

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")]

MODULES = {
    "lstm": nn.LSTM,
    "projected": functools.partial(nn.LSTM, proj_size=2),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}
FORMS = {
    "plain": {},
    "deep": {"num_layers": 3, "bidirectional": True, "dropout": 0.25, "batch_first": True},
    "unbiased": {"num_layers": 2, "bias": False},
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def to_hidden(state):
    return (torch.tensor(state["h"]), torch.tensor(state["c"])) if "c" in state else torch.tensor(state["h"])


def from_hidden(hidden):
    tensors = hidden if isinstance(hidden, tuple) else [hidden]
    return {name: tensor.numpy(force=True) for name, tensor in zip("hc", tensors, strict=False)}


def assert_matches(module, rnn, params):
    state = random_parts(rnn, BATCH)
    packed = nn.utils.rnn.pack_padded_sequence(torch.tensor(XS), LENGTHS, True, enforce_sorted=False)
    packed, hidden = module.eval()(packed, to_hidden(state))
    ys, _ = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
    assert_close(run(rnn, params, state), (from_hidden(hidden), ys.numpy(force=True)))


@pytest.mark.parametrize(
    ("kind", "form"),
    [*((kind, form) for kind in MODULES if kind != "relu" for form in FORMS), ("relu", "deep")],
)
def test_modules_match_both_ways(kind, form):
    module = MODULES[kind](IN, WIDTH, **FORMS[form])
    rnn, params = from_torch(module)
    assert_matches(module, rnn, params)
    assert rnn.dropout_rate == module.dropout

    options = {"activation": getattr(module, "nonlinearity", None), "dropout_rate": module.dropout}
    same = from_torch(module.state_dict(), **options)
    assert same[0] == rnn
    assert_equal(same[1], params)

    params = random_params(rnn, IN)
    module.load_state_dict(to_torch(rnn, params))
    assert_matches(module, rnn, params)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "make", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, functools.partial(nn.RNNCell, nonlinearity="relu")]
)
def test_cells_match(make, bias):
    cell = make(IN, WIDTH, bias=bias)
    rnn, params = from_torch(cell)
    state = random_parts(rnn, BATCH)
    carry, _ = rnn.step(params, rnn.initialize_carry(BATCH, **state), XS[:, 0])
    theirs = from_hidden(cell(torch.tensor(XS[:, 0]), to_hidden({k: v[0] for k, v in state.items()})))
    assert_close(parts(carry), {name: part[None] for name, part in theirs.items()})
    assert_equal(from_torch(cell.state_dict(), activation=getattr(cell, "nonlinearity", None))[1], params)


def test_layers_within_a_wrapped_model():
    model = nn.ModuleDict({"rnn": nn.RNN(IN, WIDTH, nonlinearity="relu"), "head": nn.Linear(WIDTH, 2)})
    for whole in (model, nn.DataParallel(model), torch.compile(model, backend="eager")):
        rnn, params = from_torch(whole, "rnn")
        assert_matches(model["rnn"], rnn, params)
    with pytest.raises(ValueError, match=r"'head\.weight'.*prefix='rnn\.'"):
        from_torch(model)
    result = model.load_state_dict(to_torch(rnn, params, "rnn"), strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["head.weight", "head.bias"], [])


def test_safetensors_files_both_ways(tmp_path):
    for_numpy, for_torch = (pytest.importorskip(f"safetensors.{name}") for name in ("numpy", "torch"))
    module, path = nn.GRU(IN, WIDTH), tmp_path / "gru.safetensors"
    for_torch.save_file(module.state_dict(), path)
    rnn, params = from_torch(for_numpy.load_file(path))
    assert_matches(module, rnn, params)
    params = random_params(rnn, IN)
    for_numpy.save_file(to_torch(rnn, params, as_numpy=True), path)
    module.load_state_dict(for_torch.load_file(path))
    assert_matches(module, rnn, params)
    for_torch.save_file(module.bfloat16().state_dict(), path)
    assert_equal(from_torch(for_numpy.load_file(path))[1], from_torch(module)[1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_dtypes_are_kept_both_ways(dtype):
    module = nn.LSTM(IN, WIDTH, dtype=getattr(torch, dtype))
    rnn, params = from_torch(module)
    assert (rnn.param_dtype.name, dtypes(params)) == (dtype, {dtype})
    back = to_torch(rnn, params)
    assert {tensor.dtype for tensor in back.values()} == {module.weight_hh_l0.dtype}
    assert torch.equal(back["weight_hh_l0"], module.weight_hh_l0)
    assert torch.equal(back["bias_ih_l0"], module.bias_ih_l0 + module.bias_hh_l0)


def prune(module, name):
    import torch.nn.utils.prune

    torch.nn.utils.prune.l1_unstructured(module, name, 0.5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        prune,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.parametrizations.orthogonal,
        lambda module, name: nn.utils.parametrize.register_parametrization(module, name, nn.Dropout(0.5)),
    ],
)
def test_reparametrized_modules_give_their_current_weights(change):
    module = nn.GRU(IN, WIDTH)
    change(module, "weight_hh_l0")
    with torch.no_grad():  # As an optimiser would, which leaves the weight that a hook computed stale.
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    before = jax.tree.map(torch.clone, dict(module.state_dict()))
    rnn, params = from_torch(module)
    assert all(part.training for part in module.modules())
    assert all(torch.equal(tensor, before[key]) for key, tensor in module.state_dict().items())
    assert_matches(module, rnn, params)
    with pytest.raises(ValueError, match="pass the module"):
        from_torch(module.state_dict())


def test_a_subclass_converts_unless_its_maths_may_differ():
    class Renamed(nn.GRU):
        pass

    class Doubled(nn.GRU):
        def forward(self, xs):
            return super().forward(2 * xs)

    class Wrapped(nn.GRU):
        def __call__(self, xs):
            return super().__call__(2 * xs)

    class Restarted(nn.GRU):
        def permute_hidden(self, hx, permutation):
            return 0 * hx

    class OwnCell(nn.RNNCellBase):
        pass

    assert from_torch(Renamed(IN, WIDTH))[0] == rnnkit.GRU(WIDTH)
    with pytest.raises(ValueError, match=r"Doubled.*GRU\.forward"):
        from_torch(Doubled(IN, WIDTH))
    with pytest.raises(ValueError, match=r"Wrapped.*GRU\.__call__"):
        from_torch(Wrapped(IN, WIDTH))
    with pytest.raises(ValueError, match=r"Restarted.*GRU\.permute_hidden"):
        from_torch(Restarted(IN, WIDTH))
    with pytest.raises(ValueError, match="cannot convert a OwnCell"):
        from_torch(OwnCell(IN, WIDTH, True, 4))
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, but its files live on.
        scripted = torch.jit.script(nn.Sequential(nn.GRUCell(IN, WIDTH)))
    with pytest.raises(ValueError, match=r"ScriptModule.*state_dict\(\)"):
        from_torch(scripted)
    hooked = nn.GRU(IN, WIDTH)
    hooked.register_forward_hook(lambda module, args, result: (2 * result[0], result[1]))
    with pytest.raises(ValueError, match="forward hooks"):
        from_torch(hooked)


def test_faulty_modules_are_refused():
    with pytest.raises(ValueError, match="meta device"):
        from_torch(nn.GRU(IN, WIDTH, device="meta"))
    with pytest.raises(ValueError, match="contradicts"):
        from_torch(nn.RNN(IN, WIDTH), activation="relu")
    with pytest.raises(ValueError, match="Found the keys 'weight', 'bias'"):
        from_torch(nn.Linear(IN, WIDTH))
    with pytest.raises(ValueError, match="float8_e4m3fn"):
        from_torch(nn.GRU(IN, WIDTH).to(torch.float8_e4m3fn))


def dynamic(layer):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))[0]


@pytest.mark.filterwarnings("ignore")  # PyTorch has deprecated its quantisation.
@pytest.mark.parametrize(
    "make",
    [
        lambda: dynamic(nn.LSTM(IN, WIDTH)),
        lambda: dynamic(nn.GRUCell(IN, WIDTH)),
        lambda: torch.ao.nn.quantizable.LSTM(IN, WIDTH),
        lambda: torch.ao.nn.quantized.reference.LSTM(IN, WIDTH),
    ],
)
def test_quantised_layers_are_refused_as_such_even_beside_a_plain_one(make):
    model = nn.ModuleDict({"lower": make(), "upper": nn.LSTM(WIDTH, WIDTH)})
    for source in (model, model.state_dict()):
        for prefix in ("", "lower"):
            with pytest.raises(ValueError, match=r"at 'lower\.' are quantised"):
                from_torch(source, prefix)
        assert from_torch(source, "upper")[0] == rnnkit.LSTM(WIDTH)


def test_dropout_that_does_nothing_in_pytorch_does_nothing_here():
    with pytest.warns(UserWarning, match="num_layers"):
        module = nn.GRU(IN, WIDTH, dropout=0.5)
    assert from_torch(module)[0] == rnnkit.GRU(WIDTH)


def test_later_training_of_the_module_leaves_the_parameters_alone():
    module = nn.RNN(1, 1)
    _, params = from_torch(module)
    before = jax.tree.map(np.array, params)
    module.reset_parameters()
    assert_equal(params, before)
