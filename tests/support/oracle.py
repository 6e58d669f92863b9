"""NumPy oracles in float64. They import nothing from rnnkit or JAX.

Derivatives come from the complex step, `Im f(x + ih v) / h`, which is exact to rounding. So a complex
part of a state, such as "h", is held as two real ones, "h" and "h.imag".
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


def block_slstm(p, state, x, kept):
    """With a sigmoid forget gate and heads. The stabiliser starts at the first input gate."""
    size, width = len(p["recurrent_kernel"]), len(state["h"])
    dense = np.tile(p["recurrent_kernel"], (width // size, 1))
    dense = dense * np.tile(np.kron(np.eye(width // size), np.ones((size, size))), 4)
    i, f, z, o = np.split(x @ p["kernel"] + (kept * state["h"]) @ dense + p.get("bias", 0), 4)
    f = np.log(sigmoid(f)) + state["m"]
    m = np.where((f.real > i.real) & (state["n"].real != 0), f, i)
    c = np.exp(f - m) * state["c"] + np.exp(i - m) * np.tanh(z)
    n = np.exp(f - m) * state["n"] + np.exp(i - m)
    return {"h": sigmoid(o) * c / n, "c": c, "n": n, "m": m}


def mingru(p, state, x, kept, positive=False):
    z, new = np.split(x @ p["kernel"] + p.get("bias", 0), 2)
    new = np.where(new.real >= 0, new + 0.5, sigmoid(new)) if positive else new
    return {"h": state["h"] + sigmoid(z) * (new - state["h"])}


def minlstm(p, state, x, kept):
    f, i, new = np.split(x @ p["kernel"] + p.get("bias", 0), 3)
    return {"h": (sigmoid(f) * state["h"] + sigmoid(i) * new) / (sigmoid(f) + sigmoid(i))}


def lru(p, state, x, kept):
    radius, angle, gamma = np.exp(-np.exp(p["nu_log"])), np.exp(p["theta_log"]), np.exp(p["gamma_log"])
    re, im = radius * state["h"], radius * state["h.imag"]
    return {
        "h": np.cos(angle) * re - np.sin(angle) * im + gamma * (x @ p["B_re"]),
        "h.imag": np.sin(angle) * re + np.cos(angle) * im + gamma * (x @ p["B_im"]),
    }


def correlate(image, kernel):
    """Each place sums the window around it. An even window reaches further ahead than behind."""
    window, places = np.array(kernel.shape[:-2]), image.shape[:-1]
    padded = np.pad(image, [(size, size) for size in window] + [(0, 0)])
    corners = ((offset, window + offset - (window - 1) // 2) for offset in np.ndindex(*window))
    return sum(padded[tuple(map(slice, start, start + places))] @ kernel[offset] for offset, start in corners)


def convlstm(p, state, x, kept):
    a = correlate(x, p["kernel"]) + correlate(kept * state["h"], p["recurrent_kernel"]) + p.get("bias", 0)
    i, f, g, o = np.split(a, 4, axis=-1)
    c = sigmoid(f) * state["c"] + sigmoid(i) * np.tanh(g)
    return {"h": sigmoid(o) * np.tanh(c), "c": c}


def grud(p, state, inputs, kept):
    """Che et al. (2018), for variables whose mean is zero."""
    x, observed, gaps = inputs
    seen = observed.real > 0.5
    fades = gaps * p["x_rate"] + p.get("x_bias", 0), gaps @ p["h_rate"] + p.get("h_bias", 0)
    x_decay, h_decay = (np.exp(-a * (a.real > 0)) for a in fades)
    h, filled = h_decay * state["h"], np.where(seen, x, x_decay * state["last"])
    r, z, n = np.split(np.concatenate([filled, observed]) @ p["input_kernel"] + p.get("bias", 0), 3)
    r, z = np.split(sigmoid(np.concatenate([r, z]) + (kept * h) @ p["recurrent_kernel"]), 2)
    n = np.tanh(n + (r * h) @ p["candidate_kernel"])
    return {"h": h + z * (n - h), "last": np.where(seen, x, state["last"])}


def memory(p, state, inputs, kept):
    x, gap, keys = inputs
    values = np.split(x @ p["kernel"] + p.get("bias", 0), 2)[0]
    re, im = p["turn"] * state["wave"], p["turn"] * state["wave.imag"]
    return {
        "memory": sigmoid(p["rates"].sum(0)) / np.exp(gap**2) * state["memory"] + np.outer(keys, values),
        "wave": 0.5 * re - 0.3 * im + keys @ p["write"],
        "wave.imag": 0.3 * re + 0.5 * im,
    }


def memory_output(p, state, inputs):
    gate = np.split(inputs[0] @ p["kernel"] + p.get("bias", 0), 2)[1]
    return np.tanh(state["wave.imag"] @ p["read"]) + gate * state["memory"].sum(0)


OUTPUTS = {  # Where it is not the state's "h".
    "lru": lambda p, state, x: state["h"] @ p["C_re"] - state["h.imag"] @ p["C_im"] + x @ p["D"],
    "memory": memory_output,
}
CELLS = {
    "lstm": lstm,
    "gru": gru,
    "gru_before": lambda *args: gru(*args, reset_after=False),
    "tanh": elman,
    "relu": lambda *args: elman(*args, activation=lambda a: a * (a.real > 0)),
    "slstm": slstm,
    "positive_mingru": lambda *args: mingru(*args, positive=True),
    **{cell.__name__: cell for cell in (block_slstm, mingru, minlstm, lru, convlstm, grud, memory)},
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


def run(cell, params, xs, state, reset_to, mask, resets, options=None, ids=None, sides=()):
    """Returns `(state, ys, history)`.

    States are dicts of `[layers * directions, B, ...]`, to which `history` adds time. `xs` and each of
    `sides` are `[B, T, ...]`. With `sides`, a cell's `x` is a tuple that ends in those.
    """
    options = options or Options()
    key, ids = options.key, ids or range(len(xs))
    positions, segments = np.cumsum(mask, axis=1) - mask, np.cumsum(resets, axis=1)
    shapes, output = {k: v.shape[2:] for k, v in state.items()}, OUTPUTS.get(cell, lambda p, s, x: s["h"])

    def kept_units(rate, layer, counters, shape, *address):
        return keep(key, rate, layer, ids, counters, int(np.prod(shape)), *address).reshape(
            mask.shape + shape
        )

    def factor(rate, layer, counters, shape, *address):
        if key is None:
            return np.ones(mask.shape + shape)
        return kept_units(rate, layer, counters, shape, *address) / ((1 - rate) or 1)

    finals, histories = [], []
    for layer in range(len(params)):
        counters, kind = (positions, 0x726E0001) if options.dropout_mode == "step" else (segments, 0x726E0003)
        rate = options.dropout_rate if layer else options.input_dropout_rate
        xs = xs * factor(rate, layer, counters, xs.shape[2:], kind)
        inputs = [list(zip(*row, strict=True)) for row in zip(xs, *sides, strict=True)] if sides else xs
        outputs = []
        for direction, name in enumerate(("forward", "backward")):
            if (p := params[f"layer_{layer}"].get(name)) is None:
                continue
            rate = options.recurrent_dropout_rate
            kept = factor(rate, layer, segments, shapes.get("h", ()), 0x726E0004, direction)
            rate = options.zoneout_rate
            renewed = {k: np.full((*mask.shape, 1), 1 - rate) for k in state}
            if key is not None:
                renewed = {
                    k: kept_units(rate, layer, positions, shape, 0x726E0006, direction, k.split(".")[0])
                    for k, shape in shapes.items()
                }
            if key is not None and (rate := options.weight_dropout_rate):
                kernel = p["recurrent_kernel"]
                flags = keep_weights(key, rate, layer, direction, kernel.reshape(-1, kernel.shape[-1]).shape)
                p = p | {"recurrent_kernel": kernel * flags.reshape(kernel.shape) / ((1 - rate) or 1)}
            rows, ys = [], []
            for b in range(len(xs)):
                start, restart = ({k: v[len(finals), b] for k, v in s.items()} for s in (state, reset_to))
                flags = mask[b], resets[b], options.reverse or name == "backward"
                masks = kept[b], {k: v[b] for k, v in renewed.items()}
                rows.append(
                    run_row(CELLS[cell], p, inputs[b], start, restart, *flags, *masks, options.truncate_every)
                )
                ys.append([output(p, s, inputs[b][t]) * mask[b, t] for t, s in enumerate(rows[-1][1])])
            finals.append({k: [final[k] for final, _ in rows] for k in state})
            histories.append({k: [[s[k] for s in history] for _, history in rows] for k in state})
            outputs.append(np.array(ys))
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
