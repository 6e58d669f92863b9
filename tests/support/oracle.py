"""NumPy oracles in float64. They import nothing from rnnkit or JAX.

Derivatives come from the complex step, `Im f(x + ih v) / h`, which is exact to rounding.
"""

import hashlib
from typing import NamedTuple

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def norm(p, scale, a, part=slice(None)):
    """Layer normalisation, if the parameters have this scale."""
    if scale not in p:
        return a
    return (a - a.mean()) / np.sqrt(((a - a.mean()) ** 2).mean() + 1e-5) * p[scale][part]


# In each cell, `kept` is the recurrent dropout's factor.
def lstm(p, state, x, kept):
    a = norm(p, "input_scale", x @ p["kernel"]) + p.get("bias", 0)
    i, f, g, o = np.split(a + norm(p, "recurrent_scale", (kept * state["h"]) @ p["recurrent_kernel"]), 4)
    p_i, p_f, p_o = np.split(p["peepholes"], 3) if "peepholes" in p else (0, 0, 0)
    c = sigmoid(f + p_f * state["c"]) * state["c"] + sigmoid(i + p_i * state["c"]) * np.tanh(g)
    h = sigmoid(o + p_o * c) * np.tanh(norm(p, "cell_scale", c) + p.get("cell_bias", 0))
    return {"h": h @ p["projection_kernel"] if "projection_kernel" in p else h, "c": c}


def gru(p, state, x, kept, reset_after=True):
    h, bias = state["h"], p.get("bias", np.zeros(p["kernel"].shape[1]))
    gates, candidate = slice(2 * len(h)), slice(2 * len(h), None)

    def from_x(part):
        return norm(p, "input_scale", x @ p["kernel"][:, part], part) + bias[part]

    def from_h(rows, part):
        return norm(p, "recurrent_scale", (kept * rows) @ p["recurrent_kernel"][:, part], part)

    r, z = np.split(sigmoid(from_x(gates) + from_h(h, gates)), 2)
    h_n = r * (from_h(h, candidate) + p.get("candidate_bias", 0)) if reset_after else from_h(r * h, candidate)
    n = np.tanh(from_x(candidate) + h_n)
    return {"h": n + z * (h - n)}


def elman(p, state, x, kept, activation=np.tanh):
    a = norm(p, "input_scale", x @ p["kernel"])
    a = a + norm(p, "recurrent_scale", (kept * state["h"]) @ p["recurrent_kernel"])
    return {"h": activation(a + p.get("bias", 0))}


def slstm(p, state, x, kept):
    """Beck et al. (2024), with an exponential forget gate. The maximum is chosen by real parts."""
    i, f, z, o = np.split(x @ p["kernel"] + (kept * state["h"]) @ p["recurrent_kernel"] + p.get("bias", 0), 4)
    m = np.where((f + state["m"]).real > i.real, f + state["m"], i)
    c = np.exp(f + state["m"] - m) * state["c"] + np.exp(i - m) * np.tanh(z)
    n = np.exp(f + state["m"] - m) * state["n"] + np.exp(i - m)
    return {"h": sigmoid(o) * c / n, "c": c, "n": n, "m": m}


CELLS = {
    "lstm": lstm,
    "gru": gru,
    "gru_before": lambda *args: gru(*args, reset_after=False),
    "tanh": elman,
    "relu": lambda *args: elman(*args, activation=lambda a: a * (a.real > 0)),
    "slstm": slstm,
}


class Options(NamedTuple):
    """A layer's options of these names. With no key, the call is deterministic."""

    key: object = None
    reverse: bool = False
    dropout_rate: float = 0
    input_dropout_rate: float = 0
    dropout_mode: str = "step"
    recurrent_dropout_rate: float = 0
    weight_dropout_rate: float = 0
    zoneout_rate: float = 0
    truncate_every: int | None = None


def run_row(cell, p, xs, state, reset_to, mask, resets, backwards, kept, renewed, every):
    """The final state, and the state after each step. Dropping the imaginary part stops a derivative."""
    history, previous = [None] * len(xs), None  # The group of the step that made the state, if one did.
    for t in reversed(range(len(xs))) if backwards else range(len(xs)):
        if resets[t] and not backwards:
            state, previous = reset_to, None
        if mask[t]:
            group = mask[:t].sum() // (every or len(xs))
            if previous not in (None, group):
                state = {k: v.real for k, v in state.items()}
            new, previous = cell(p, state, xs[t], kept[t]), group
            state = {k: renewed[k][t] * new[k] + (1 - renewed[k][t]) * state[k] for k in state}
        history[t] = state
        if resets[t] and backwards and mask[:t].any():
            state, previous = reset_to, None
    return state, history


def run(cell, params, xs, state, reset_to, mask, resets, options=None, ids=None):
    """Returns `(state, ys, history)`.

    States are dicts of `[layers * directions, B, H]`, to which `history` adds time. `xs` is `[B, T, F]`.
    """
    options = options or Options()
    key, ids = options.key, ids or range(len(xs))
    positions, segments = np.cumsum(mask, axis=1) - mask, np.cumsum(resets, axis=1)

    def factor(rate, layer, counters, units, *address):
        if key is None:
            return np.ones((*mask.shape, units))
        return keep(key, rate, layer, ids, counters, units, *address) / ((1 - rate) or 1)

    finals, histories = [], []
    for layer in range(len(params)):
        counters, kind = (positions, 0x726E0001) if options.dropout_mode == "step" else (segments, 0x726E0003)
        rate = options.dropout_rate if layer else options.input_dropout_rate
        xs = xs * factor(rate, layer, counters, xs.shape[-1], kind)
        outputs = []
        for direction, name in enumerate(("forward", "backward")):
            if (p := params[f"layer_{layer}"].get(name)) is None:
                continue
            widths, rate = {k: v.shape[-1] for k, v in state.items()}, options.zoneout_rate
            kept = factor(options.recurrent_dropout_rate, layer, segments, widths["h"], 0x726E0004, direction)
            renewed = {k: np.full((*mask.shape, 1), 1 - rate) for k in state}
            if key is not None:
                renewed = {
                    k: keep(key, rate, layer, ids, positions, widths[k], 0x726E0006, direction, k)
                    for k in state
                }
                kernel, rate = p["recurrent_kernel"], options.weight_dropout_rate
                kernel = kernel * keep_weights(key, rate, layer, direction, kernel.shape) / ((1 - rate) or 1)
                p = p | {"recurrent_kernel": kernel}
            rows = []
            for b in range(len(xs)):
                start, restart = ({k: v[len(finals), b] for k, v in s.items()} for s in (state, reset_to))
                flags = mask[b], resets[b], options.reverse or name == "backward"
                masks = kept[b], {k: v[b] for k, v in renewed.items()}
                rows.append(
                    run_row(CELLS[cell], p, xs[b], start, restart, *flags, *masks, options.truncate_every)
                )
            finals.append({k: [final[k] for final, _ in rows] for k in state})
            histories.append({k: [[s[k] for s in history] for _, history in rows] for k in state})
            outputs.append(np.array(histories[-1]["h"]) * mask[..., None])
        xs = np.concatenate(outputs, axis=-1)
    final, history = ({k: np.array([s[k] for s in states]) for k in state} for states in (finals, histories))
    return final, xs, history


def slope(function, x, direction):
    """The derivative of a scalar function of one array along `direction`."""
    return function(x + 1e-30j * direction).imag / 1e-30


def threefry(key, first, second):
    """Threefry-2x32 with 20 rounds, from Salmon et al. (2011), on integers held in uint64."""
    mask = np.uint64(0xFFFFFFFF)
    k = [np.asarray(word, np.uint64) for word in key]
    k.append(k[0] ^ k[1] ^ np.uint64(0x1BD11BDA))
    x, y = (np.asarray(first, np.uint64) + k[0]) & mask, (np.asarray(second, np.uint64) + k[1]) & mask
    for n in range(20):
        r = np.uint64([13, 15, 26, 6, 17, 29, 16, 24][n % 8])
        x = (x + y) & mask
        y = (((y << r) | (y >> (np.uint64(32) - r))) & mask) ^ x
        if n % 4 == 3:
            s = n // 4 + 1
            x, y = (x + k[s % 3]) & mask, (y + k[(s + 1) % 3] + np.uint64(s)) & mask
    return x, y


def named(key, name):
    digest = hashlib.sha256(name.encode()).digest()
    return threefry(key, int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little"))


def keep(key, rate, layer, ids, positions, units, kind=0x726E0001, direction=0, name=None):
    """The mask `[B, T, units]` as docs/randomness.md defines it, for `ids [B]` and `positions [B, T]`."""
    site = threefry(key, kind, 2 * layer + direction)
    rows = threefry(named(site, name) if name else site, 0x726E0000, np.asarray(ids)[:, None, None])
    return threefry(rows, np.asarray(positions)[:, :, None], np.arange(units))[0] >= round(rate * 2**32)


def keep_weights(key, rate, layer, direction, shape):
    site = named(threefry(key, 0x726E0005, 2 * layer + direction), "recurrent_kernel")
    return threefry(site, np.arange(shape[0])[:, None], np.arange(shape[1]))[0] >= round(rate * 2**32)


def draw(seed, step, site, count):
    """The words of a stream's key, as docs/randomness.md defines them."""
    root = threefry(divmod(seed, 2**32), 0x726E0100, step)
    return [int(word) for word in threefry(named(root, site), 0x726E0101, count)]
