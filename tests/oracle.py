"""NumPy oracles in float64. They import nothing from rnnkit or JAX.

Derivatives come from the complex step, `Im f(x + ih v) / h`, which is exact to rounding.
"""

import hashlib

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(p, state, x):
    i, f, g, o = np.split(x @ p["kernel"] + state["h"] @ p["recurrent_kernel"] + p.get("bias", 0), 4)
    c = sigmoid(f) * state["c"] + sigmoid(i) * np.tanh(g)
    return {"h": sigmoid(o) * np.tanh(c), "c": c}


def gru(p, state, x, reset_after=True):
    h = state["h"]
    a_r, a_z, a_n = np.split(x @ p["kernel"] + p.get("bias", 0), 3)
    u_r, u_z, u_n = np.split(p["recurrent_kernel"], 3, axis=1)
    r, z = sigmoid(a_r + h @ u_r), sigmoid(a_z + h @ u_z)
    n = np.tanh(a_n + (r * (h @ u_n + p.get("candidate_bias", 0)) if reset_after else (r * h) @ u_n))
    return {"h": n + z * (h - n)}


def elman(p, state, x, activation=np.tanh):
    return {"h": activation(x @ p["kernel"] + state["h"] @ p["recurrent_kernel"] + p.get("bias", 0))}


CELLS = {
    "lstm": lstm,
    "gru": gru,
    "gru_before": lambda *args: gru(*args, reset_after=False),
    "tanh": elman,
    "relu": lambda *args: elman(*args, activation=lambda a: a * (a.real > 0)),
}


def run_row(cell, p, xs, state, reset_to, mask, resets, backwards):
    ys = [np.zeros_like(state["h"])] * len(xs)
    for t in reversed(range(len(xs))) if backwards else range(len(xs)):
        if resets[t] and not backwards:
            state = reset_to
        if mask[t]:
            state = cell(p, state, xs[t])
            ys[t] = state["h"]
        if resets[t] and backwards and t > 0:
            state = reset_to
    return state, ys


def run(cell, params, xs, state, reset_to, mask, resets, reverse=False, scales=None):
    """Returns `(state, ys)`. States are dicts of `[layers * directions, B, H]`; `xs` is `[B, T, F]`.

    `scales[layer]` multiplies that layer's input.
    """
    finals, index = [], 0
    for layer in range(len(params)):
        if scales is not None:
            xs = xs * scales[layer]
        outputs = []
        for direction in ("forward", "backward"):
            if (p := params[f"layer_{layer}"].get(direction)) is None:
                continue
            rows = []
            for b in range(len(xs)):
                start, restart = ({k: v[index, b] for k, v in s.items()} for s in (state, reset_to))
                backwards = reverse or direction == "backward"
                rows.append(run_row(CELLS[cell], p, xs[b], start, restart, mask[b], resets[b], backwards))
            finals.append({k: [final[k] for final, _ in rows] for k in state})
            outputs.append(np.array([ys for _, ys in rows]))
            index += 1
        xs = np.concatenate(outputs, axis=-1)
    return {k: np.array([final[k] for final in finals]) for k in state}, xs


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


def keep(key, rate, layer, ids, positions, units, kind=0x726E0001):
    """The mask `[B, T, units]` as docs/randomness.md defines it, for `ids [B]` and `positions [B, T]`."""
    rows = threefry(threefry(key, kind, 2 * layer), 0x726E0000, np.asarray(ids)[:, None, None])
    return threefry(rows, np.asarray(positions)[:, :, None], np.arange(units))[0] >= round(rate * 2**32)


def draw(seed, step, site, count):
    """The words of a stream's key, as docs/randomness.md defines them."""
    root = threefry(divmod(seed, 2**32), 0x726E0100, step)
    return [int(word) for word in threefry(named(root, site), 0x726E0101, count)]
