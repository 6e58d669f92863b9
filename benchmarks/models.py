"""The suites of the "models" table, for the linear recurrences, sLSTM and ConvLSTM, and of "lengths".

In "models", each figure is a peer's cost over ours, so above 1 is a win.
"""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import rnnkit
from benchmarks import timing
from benchmarks.cases import Case, Suite
from benchmarks.comparison import against
from benchmarks.other_libraries import with_xlstm
from benchmarks.report import Measurement
from benchmarks.timing import Run
from benchmarks.workloads import (
    PASSES,
    Compiled,
    Shape,
    check,
    compile_work,
    normal,
    random_weights,
    with_rnnkit,
)

HEADS, IMAGE, WINDOW = 4, (16, 16), (3, 3)

Scan = Callable[[Array, Array], Array]
"""Every `h' = a * h + b` from a zero state. Time is the first axis, which spares the peers a transpose."""


def associative(a: Array, b: Array) -> Array:
    def combine(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    return lax.associative_scan(combine, (a, b))[1]


def sequential(a: Array, b: Array, unroll: int = 1) -> Array:
    def step(h: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        h = inputs[0] * h + inputs[1]
        return h, h

    return lax.scan(step, jnp.zeros_like(b[0]), (a, b), unroll=unroll)[1]


def min_gru(scan: Scan, weights: dict[str, Array], xs: Array) -> Array:
    x_z, x_h = jnp.split(xs @ weights["kernel"] + weights["bias"], 2, axis=-1)
    z = jax.nn.sigmoid(x_z)
    return scan(1 - z, z * x_h)


def lru(scan: Scan, weights: dict[str, Array], xs: Array) -> Array:
    """The matmuls are real, which takes half the work of the usual complex ones."""
    decay = jnp.exp(-jnp.exp(weights["nu_log"]) + 1j * jnp.exp(weights["theta_log"]))
    drive = lax.complex(*(xs @ (weights[name] * jnp.exp(weights["gamma_log"])) for name in ("B_re", "B_im")))
    hs = scan(jnp.broadcast_to(decay, (len(xs), 1, len(decay))), drive)
    return hs.real @ weights["C_re"] - hs.imag @ weights["C_im"] + xs @ weights["D"]


def _against_scans(
    case: Case, work: str, build: Callable[[], Compiled], with_scan: Callable[[Scan], Compiled]
) -> Iterator[Measurement]:
    """Races us against a model that is written around each of JAX's scans, once it gives our results."""
    ours = build()
    seconds = ours.compile_seconds()
    peers: dict[str, list[Run]] = {}
    for peer, scan in {"`lax.associative_scan`": associative, "`lax.scan`": sequential}.items():
        theirs = with_scan(scan)
        if work.startswith("Training"):
            compiling = work.replace("Training", "Compiling training")
            yield Measurement(compiling, peer, str(case), theirs.compile_seconds() / seconds, seconds)
        # The last result is the outputs, or the gradient of the inputs.
        expected, actual = (jax.tree.leaves(run())[-1] for run in (ours, theirs))
        check(peer, np.asarray(actual).swapaxes(0, 1), expected)
        peers[peer] = [theirs]
    peers["`lax.scan`"].append(with_scan(functools.partial(sequential, unroll=4)))
    yield from against(case, work, ours, peers)


def linear_cell(case: Case) -> Iterator[Measurement]:
    """The peers project all steps at once, outside their scan."""
    rnn, model = case.rnn(), {"MinGRU": min_gru, "LRU": lru}[case.cell]
    params, xs = random_weights(rnn, case.shape.inputs), case.shape.data()
    weights, by_time = params["layer_0"]["forward"], xs.swapaxes(0, 1)
    return _against_scans(
        case,
        f"Training `{case.cell}`",
        lambda: with_rnnkit(rnn, case.shape, True),
        lambda scan: compile_work(functools.partial(model, scan), weights, by_time, True),
    )


def linear_scan(case: Case) -> Iterator[Measurement]:
    a, b = _coefficients(case.shape)

    def with_scan(scan: Scan, train: bool) -> Compiled:
        return compile_work(scan, a.swapaxes(0, 1), b.swapaxes(0, 1), train)

    for work, train in PASSES.items():
        ours = functools.partial(_with_linear_scan, a, b, train)
        yield from _against_scans(
            case, f"{work} `linear_scan`", ours, functools.partial(with_scan, train=train)
        )


def _coefficients(shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).random((2, shape.batch, shape.steps, shape.width), np.float32)


def _with_linear_scan(a: Any, b: Any, train: bool) -> Compiled:
    return compile_work(lambda a, b: rnnkit.linear_scan(a, b)[1], a, b, train)


def slstm(case: Case) -> Iterator[Measurement]:
    if "xlstm" in case.peers:
        case = case._replace(shape=case.shape._replace(width=case.shape.width + -case.shape.width % HEADS))
        ours = with_rnnkit(case.rnn(num_heads=HEADS), case.shape, True)
        params, xs, _ = ours.args
        theirs = with_xlstm(params["layer_0"]["forward"], xs, HEADS, input_gradient=ours()[1])
        yield from against(case, f"Training `SLSTM`, {HEADS} heads", ours, {"xlstm": theirs})


def conv_lstm(case: Case) -> Iterator[Measurement]:
    """The inputs and H count the channels of an image."""
    steps, batch, inputs, width = case.shape
    rnn, xs = rnnkit.ConvLSTM(width, WINDOW), normal((batch, steps, *IMAGE, inputs))
    for work, train in PASSES.items() if "Flax" in case.peers else ():
        ours = compile_work(
            lambda params, xs: rnn.apply(params, xs)[1], random_weights(rnn, inputs), xs, train
        )
        flax: list[Run] = []
        for time_major, data in ((False, xs), (True, normal((steps, batch, *IMAGE, inputs)))):
            module = nn.RNN(nn.ConvLSTMCell(width, WINDOW), time_major=time_major)
            flax.append(compile_work(module.apply, random_weights(module, data), data, train))
        yield from against(case, f"{work} `ConvLSTM`", ours, {"Flax": flax})


def length(case: Case) -> Iterator[Measurement]:
    """The time and the temporary memory of training, for each step."""
    steps, *sizes = case.shape
    if case.layer == "linear_scan":
        a, b = _coefficients(case.shape)
        run = _with_linear_scan(a, b, True)
    else:
        every = 100 if case.layer.startswith("checkpointed") else None
        run = with_rnnkit(case.rnn(checkpoint_every=every), case.shape, True)
    seconds = statistics.median(timing.race({"ours": run}, case.rounds)["ours"])
    where = "B, in, H = " + ", ".join(map(str, sizes))
    yield Measurement(case.layer, f"Time a step, T = {steps:,}", where, 1e9 * seconds / steps, seconds, "ns")
    yield Measurement(
        case.layer, f"Memory a step, T = {steps:,}", where, run.temporary_bytes / steps, unit="B"
    )


SUITES = {
    "mingru": Suite(linear_cell, 10, ("MinGRU",)),
    "lru": Suite(linear_cell, 4, ("LRU",), cost=2),
    "linear_scan": Suite(linear_scan, 6, ("linear_scan",), inputs=(1, 1), cost=0.5),
    # The time of xlstm's backward pass grows with the square of T.
    "slstm": Suite(slstm, 6, ("SLSTM",), steps=(10, 300), cost=8),
    "convlstm": Suite(conv_lstm, 4, ("ConvLSTM",), (10, 50), (1, 16), (1, 32), (8, 64), cost=1000),
}
_LONG_LAYERS = "LSTM", "checkpointed LSTM", "MinGRU", "LRU", "SLSTM", "linear_scan"
LENGTHS = {
    "long": Suite(length, layers=_LONG_LAYERS, shapes=tuple(Shape(10**n, 1, 16, 32) for n in (4, 5, 6)))
}
