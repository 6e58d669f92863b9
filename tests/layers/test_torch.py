"""Against PyTorch's own layers: packed, stacked and bidirectional."""

import functools

import jax
import numpy as np
import pytest

from tests.support.helpers import (
    LAYERS,
    assert_close,
    normal,
    parts,
    random_like,
    random_params,
    random_parts,
)

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")

PEERS = {
    "lstm": torch.nn.LSTM,
    "projected": functools.partial(torch.nn.LSTM, proj_size=5),
    "gru": torch.nn.GRU,
    "tanh": torch.nn.RNN,
    "relu": functools.partial(torch.nn.RNN, nonlinearity="relu"),
}
OURS = LAYERS | {"projected": functools.partial(LAYERS["lstm"], projection_features=5)}


def torch_weights(params):
    """Not `to_torch`, because gradients must flow through it, and because an oracle should share no code."""
    weights = {}
    for layer, directions in params.items():
        for direction, p in directions.items():
            suffix = f"l{layer.removeprefix('layer_')}{'_reverse' * (direction == 'backward')}"
            candidate = p.get("candidate_bias", p["bias"][:0])
            weights |= {
                f"weight_ih_{suffix}": p["kernel"].T,
                f"weight_hh_{suffix}": p["recurrent_kernel"].T,
                f"bias_ih_{suffix}": p["bias"],
                f"bias_hh_{suffix}": torch.cat([torch.zeros(len(p["bias"]) - len(candidate)), candidate]),
            }
            if "projection_kernel" in p:
                weights[f"weight_hr_{suffix}"] = p["projection_kernel"].T
    return weights


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize("cell", PEERS)
def test_outputs_states_and_gradients_match(cell):
    batch, steps, features, width = 6, 50, 7, 16
    lengths = [50, 3, 27, 1, 50, 41]
    rnn = OURS[cell](width, num_layers=2, bidirectional=True)
    args = random_params(rnn, features), normal(0, batch, steps, features), random_parts(rnn, (batch,))

    def ours(params, xs, state):
        carry, ys = rnn.apply(
            params, xs, seq_lengths=lengths, initial_carry=rnn.initialize_carry(batch, **state)
        )
        return parts(carry), ys

    result, pull = jax.vjp(jax.jit(ours), *args)
    weights = random_like(result, 5)

    params, xs, state = tensors = jax.tree.map(
        lambda a: torch.tensor(a, dtype=torch.float64, requires_grad=True), args
    )
    peer = PEERS[cell](features, width, num_layers=2, bidirectional=True, batch_first=True).double()
    packed = torch.nn.utils.rnn.pack_padded_sequence(xs, lengths, batch_first=True, enforce_sorted=False)
    start = (state["h"], state["c"]) if "c" in state else state["h"]
    packed, final = torch.func.functional_call(peer, torch_weights(params), (packed, start))
    ys, _ = torch.nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
    theirs = dict(zip("hc", final, strict=True)) if "c" in state else {"h": final}, ys
    sum(jax.tree.leaves(jax.tree.map(lambda t, w: (t * torch.tensor(w)).sum(), theirs, weights))).backward()

    assert_close(result, jax.tree.map(lambda t: np.asarray(t.detach()), theirs))
    assert_close(pull(weights), jax.tree.map(lambda t: np.asarray(t.grad), tensors))
