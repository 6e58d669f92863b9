"""The "peers" suite compares rnnkit with other libraries, and its own interfaces with each other."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import rnnkit.linen
from benchmarks import timing
from benchmarks.other_libraries import (
    FLAX_CELLS,
    FLAX_UNROLLS,
    with_flax,
    with_keras,
    with_onnxruntime,
    with_torch,
)
from benchmarks.report import Measurement
from benchmarks.workloads import (
    KEY,
    LAYERS,
    Compiled,
    Form,
    Shape,
    compile_work,
    random_weights,
    with_rnnkit,
)

Variants = dict[str, Callable[[], object] | None]


def measure(shapes: list[Shape], rounds: int) -> Iterator[Measurement]:
    """Times each cell at each shape with one layer and no padding, and in one further way.

    The further ways alternate. One compares rnnkit's interfaces. The other compares a padded, bidirectional
    layer with the peers', or two stacked layers where the batch is too small to pad.
    """
    rate = _matmul_rate()
    for index, shape in enumerate(shapes):
        for number, cell in enumerate(LAYERS):
            yield from _against_peers(cell, shape, Form(), rounds, rate)
            if (index + number) % 2:
                yield from _interfaces(cell, shape, rounds)
                yield from _one_step(cell, shape, rounds)
            else:
                ragged = Form(bidirectional=True, lengths=shape.lengths())
                yield from _against_peers(
                    cell, shape, ragged if shape.batch > 4 else Form(layers=2), rounds, rate
                )


def _against_peers(cell: str, shape: Shape, form: Form, rounds: int, rate: float) -> Iterator[Measurement]:
    rnn = LAYERS[cell](shape.width, num_layers=form.layers, bidirectional=form.bidirectional)
    case = f"{form.name} {cell} {shape}"
    for work, train in (("Training", True), ("Forward", False)):
        ours = with_rnnkit(rnn, shape, train, seq_lengths=form.lengths)
        flax = {f"Flax {n}": with_flax(cell, shape, train, n, form=form) for n in FLAX_UNROLLS}
        others: Variants = {
            "Keras": with_keras(cell, shape, train, form),
            "PyTorch": with_torch(cell, shape, train, form=form),
            "onnxruntime": None if train else with_onnxruntime(cell, shape, form),
        }
        times = _time({"ours": ours, **flax, **others}, rounds)
        seconds = statistics.median(times["ours"])
        ratios = {name: timing.ratio(samples, times["ours"]) for name, samples in times.items()}
        yield Measurement(work, "Flax", case, min(ratios[name] for name in flax), seconds)
        # The peers have their own kernels for some cases, so those are reported apart.
        kinds = {
            "PyTorch": ", LSTM without padding"
            if cell == "LSTM" and form.lengths is None
            else ", GRU or ragged",
            "onnxruntime": ", without padding" if form.lengths is None else ", ragged",
        }
        for peer in (name for name in others if name in ratios):
            yield Measurement(work + kinds.get(peer, ""), peer, case, ratios[peer], seconds)
        if form.name == "dense":
            flops = (
                2 * shape.steps * shape.batch * (shape.inputs + shape.width) * shape.width * rnn.cell.gates
            )
            share = flops * (3 if train else 1) / seconds / rate
            yield Measurement(f"{work}, share of the matmul rate", "A large matmul", case, share, seconds)
        if train:
            least = min(variant.temporary_bytes for variant in flax.values())
            yield Measurement("Temporary memory of training", "Flax", case, least / ours.temporary_bytes)
            compiling = flax["Flax 1"].compile_seconds / ours.compile_seconds
            yield Measurement("Compiling training", "Flax", case, compiling, ours.compile_seconds)
            longer = shape._replace(steps=shape.steps + 1)
            again = with_rnnkit(rnn, longer, train, seq_lengths=form.lengths).compile_seconds
            theirs = with_flax(cell, longer, train, 1, form=form).compile_seconds
            yield Measurement("Compiling training for a new length", "Flax", case, theirs / again, again)


def _interfaces(cell: str, shape: Shape, rounds: int) -> Iterator[Measurement]:
    rnn, module = LAYERS[cell](shape.width), getattr(rnnkit.linen, cell)(shape.width)
    params, xs, case = rnn.init(KEY, shape.inputs), jnp.asarray(shape.data()), f"dense {cell} {shape}"
    training: Variants = {
        "plain": compile_work(lambda params, xs: rnn.apply(params, xs)[1], params, shape, True),
        "Training through Linen": compile_work(module.apply, {"params": params}, shape, True),
        "Training through NNX": _with_nnx(rnn, params, shape),
        "Training in bfloat16": with_rnnkit(LAYERS[cell](shape.width, dtype="bfloat16"), shape, True),
    }
    forward: Variants = {
        "plain": Compiled(rnn.apply, params, xs),
        "Forward in bfloat16": Compiled(LAYERS[cell](shape.width, dtype="bfloat16").apply, params, xs),
        "Forward without `jit`": lambda: jax.block_until_ready(rnn.apply(params, xs)),
    }
    for variants in (training, forward):
        times = _time(variants, 2 * rounds)  # These ratios are near 1, so they need more rounds.
        plain = times.pop("plain")
        for work, samples in times.items():
            ratio = timing.ratio(plain, samples)
            yield Measurement(work, "Functional, float32, jitted", case, ratio, statistics.median(samples))


def _with_nnx(rnn: rnnkit.RNN, params: Any, shape: Shape) -> Compiled | None:
    try:
        layer = rnnkit.nnx.RNN.from_functional(rnn, params)
    except ImportError:  # Some pairs of Flax and JAX have no NNX.
        return None
    return compile_work(lambda layer, xs: layer(xs), layer, shape, True)


def _one_step(cell: str, shape: Shape, rounds: int) -> Iterator[Measurement]:
    rnn, x = LAYERS[cell](shape.width), shape.data()[:1, 0]
    variants: Variants = {}
    # OptimizedLSTMCell joins its kernels at every call, so for one step the plain cell may be faster.
    for make_cell in [FLAX_CELLS[cell], *[nn.LSTMCell] * (cell == "LSTM")]:
        theirs = make_cell(shape.width)
        carry = theirs.initialize_carry(KEY, x.shape)
        weights = random_weights(functools.partial(theirs.init, KEY, carry, x))
        variants[make_cell.__name__] = Compiled(theirs.apply, weights, carry, x)
    ours = Compiled(rnn.step, random_weights(lambda: rnn.init(KEY, shape.inputs)), rnn.initialize_carry(1), x)
    times, case = (
        _time(variants | {"ours": ours}, 2 * rounds),
        f"{cell} 1, 1, {shape.inputs}, {shape.width}",
    )
    ratio = min(timing.ratio(times[name], times["ours"]) for name in variants)
    yield Measurement(
        "One jitted `step` at B=1", "Flax's cell", case, ratio, statistics.median(times["ours"])
    )


def _time(variants: Variants, rounds: int) -> dict[str, list[float]]:
    return timing.race({name: run for name, run in variants.items() if run}, rounds)


def _matmul_rate(size: int = 1024) -> float:
    """The best FLOP/s of a float32 matmul on the default device."""
    run, best = Compiled(jnp.matmul, *np.ones((2, size, size), np.float32)), float("inf")
    for _ in range(20):
        start = time.perf_counter()
        run()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
