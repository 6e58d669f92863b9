"""The suites of the "peers" table. Each figure is a peer's cost over ours, so above 1 is a win."""

import functools
import importlib.util
import statistics
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
from jax import Array, lax

from benchmarks import onnx_runtimes, peak, timing
from benchmarks.cases import Case, Suite
from benchmarks.other_libraries import FLAX_CELLS, with_flax, with_keras, with_torch
from benchmarks.report import Measurement
from benchmarks.timing import Run
from benchmarks.workloads import KEY, PASSES, Compiled, compile_work, random_weights, with_rnnkit, with_step


def against(case: Case, work: str, ours: Run, peers: Mapping[str, Run | list[Run]]) -> Iterator[Measurement]:
    if peers:
        times = timing.race({"ours": ours, **peers}, case.rounds)
        seconds = statistics.median(times["ours"])
        for peer in peers:
            yield Measurement(work, peer, str(case), timing.ratio(times[peer], times["ours"]), seconds)


def sequences(case: Case) -> Iterator[Measurement]:
    """Training and the forward pass against every peer, and memory and compile time against Flax."""
    cell, shape, form = case.cell, case.shape, case.form
    for work, train in PASSES.items():
        if train and "Flax" in case.peers:
            ours, flax = yield from _compiling(case, "Compiling training")
            if case.layer == cell:  # A few cases are enough for this row.
                longer = case._replace(shape=shape._replace(steps=shape.steps + 1))
                yield from _compiling(longer, "Compiling training for a new length")
        else:
            ours, flax = with_rnnkit(case.rnn(), shape, train, seq_lengths=form.lengths), None
        peers: dict[str, Any] = {}
        if "Flax" in case.peers:
            way = functools.partial(with_flax, cell, shape, train, form=form)
            peers["Flax"] = [flax or way(1), way(1, time_major=True), way(4, time_major=True)]
        if "Keras" in case.peers:
            peers["Keras"] = with_keras(cell, shape, train, form)
        if "PyTorch" in case.peers and (ways := with_torch(cell, shape, train, form=form)):
            peers["PyTorch"] = ways
        runtimes = {"onnxruntime": onnx_runtimes.with_onnxruntime, "OpenVINO": onnx_runtimes.with_openvino}
        if not train and case.peers & runtimes.keys():
            model = onnx_runtimes.of_sequences(case.rnn(), ours.args[0], shape.data(), form.lengths, ours())
            peers |= {name: set_up(model) for name, set_up in runtimes.items() if name in case.peers}
        # These peers have kernels of their own for some cases, so those are reported apart.
        padding = ", without padding" if form.lengths is None else ", ragged"
        fused = ", LSTM without padding" if cell == "LSTM" and form.lengths is None else ", GRU or ragged"
        kinds = {"PyTorch": fused, "OpenVINO": padding}
        for result in against(case, work, ours, peers):
            yield result._replace(work=work + kinds.get(result.baseline, ""))
        if train and "Flax" in peers:
            ratio = min(way.temporary_bytes for way in peers["Flax"]) / ours.temporary_bytes
            yield Measurement("Temporary memory of training", "Flax", str(case), ratio)


def _compiling(case: Case, work: str) -> Generator[Measurement, None, tuple[Compiled, Compiled]]:
    """Compiles our training and then Flax's, and returns both."""
    ours = with_rnnkit(case.rnn(), case.shape, True, seq_lengths=case.form.lengths)
    seconds = ours.compile_seconds()
    flax = with_flax(case.cell, case.shape, True, 1, form=case.form)
    yield Measurement(work, "Flax", str(case), flax.compile_seconds() / seconds, seconds)
    return ours, flax


def one_step(case: Case) -> Iterator[Measurement]:
    ours = with_step(case.rnn(), case.shape)
    params, carry, x = ours.args
    peers: dict[str, list[Run]] = {}
    if "Flax" in case.peers:
        peers["Flax"] = [Compiled(*cell, x) for cell in _flax_cells(case)]
    if "onnxruntime" in case.peers:
        model = onnx_runtimes.of_step(case.rnn(), params, carry, x, ours()[1])
        peers["onnxruntime"] = onnx_runtimes.with_onnxruntime(model)
        peers["onnxruntime, with bound buffers"] = onnx_runtimes.with_onnxruntime(model, bound=True)
    yield from against(case, "One jitted `step`, B = 1", ours, peers)


def scan_of_steps(case: Case) -> Iterator[Measurement]:
    def scanned(step: Callable[..., Any], params: Any, carry: Any, train: bool) -> Compiled:
        def outputs(params: Any, xs: Array) -> Array:
            return lax.scan(functools.partial(step, params), carry, xs)[1]

        return compile_work(outputs, params, case.shape.data(time_major=True), train)

    rnn = case.rnn()
    params, carry = random_weights(rnn, case.shape.inputs), rnn.initialize_carry(case.shape.batch)
    for work, train in PASSES.items() if "Flax" in case.peers else ():
        ours = scanned(rnn.step, params, carry, train)
        flax: list[Run] = [scanned(*cell, train) for cell in _flax_cells(case)]
        yield from against(case, f"{work}, a `lax.scan` of `step`", ours, {"Flax": flax})


def _flax_cells(case: Case) -> Iterator[tuple[Callable[..., Any], Any, Any]]:
    """Each cell's step, weights and carry. `OptimizedLSTMCell` joins its kernels, which may not pay."""
    x = case.shape.data(time_major=True)[0]
    for make_cell in [FLAX_CELLS[case.cell], *[nn.LSTMCell] * (case.cell == "LSTM")]:
        cell = make_cell(case.shape.width)
        carry = cell.initialize_carry(KEY, x.shape)
        yield cell.apply, random_weights(cell, carry, x), carry


def share_of_peak(case: Case) -> Iterator[Measurement]:
    """Only the matmuls count as work, and training has three for each one of the forward pass."""
    if jax.default_backend() != "cpu" or not importlib.util.find_spec("llvmlite"):
        return
    rnn, (steps, batch, inputs, width) = case.rnn(), case.shape
    flops = 2 * steps * batch * (inputs + width) * width * rnn.cells[0].gates
    runs = {work: with_rnnkit(rnn, case.shape, train) for work, train in PASSES.items()}
    times, rate = timing.race(runs, case.rounds), peak.flops_per_second()
    for work, train in PASSES.items():
        seconds = statistics.median(times[work])
        share = flops * (3 if train else 1) / seconds / rate
        where = f"{case}, of {rate / 1e9:.0f} GFLOP/s"
        yield Measurement(f"{work}, H ≥ 256 and B ≥ 16", "The cores' FMA peak", where, share, seconds)


_LAYERS = "LSTM", "GRU", "ragged LSTM", "stacked GRU", "LSTM", "GRU", "stacked LSTM", "ragged GRU"
SUITES = {
    "sequences": Suite(sequences, 24, _LAYERS),
    "step": Suite(one_step, 12, steps=(1, 1), batch=(1, 1), width=(64, 512)),
    "scan": Suite(scan_of_steps, 8, cost=2),
    "peak": Suite(share_of_peak, 8, batch=(16, 128), width=(256, 1024), cost=0.5),
}
