"""The suites of the "options" table. Each figure is a time over its baseline's, so below 1 is faster."""

import functools
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rnnkit
import rnnkit.linen
from benchmarks import timing
from benchmarks.cases import Case, Suite
from benchmarks.report import Measurement
from benchmarks.timing import Run
from benchmarks.workloads import (
    KEY,
    PASSES,
    Compiled,
    compile_work,
    differentiated,
    random_weights,
    with_rnnkit,
    with_step,
)
from rnnkit import rng
from rnnkit.cells import Gates, State, Weights

OPTIONS: dict[str, dict[str, Any]] = {
    "Input dropout by step": {"input_dropout_rate": 0.2},
    "Input dropout by sequence": {"input_dropout_rate": 0.2, "dropout_mode": "sequence"},
    "Recurrent dropout": {"recurrent_dropout_rate": 0.2},
    "Weight dropout": {"weight_dropout_rate": 0.2},
    "Zoneout": {"zoneout_rate": 0.2},
    "Truncation": {"truncate_every": 8},
    "LayerNorm": {"layer_norm": True},
    "Training in bfloat16": {"dtype": "bfloat16"},
}
MEMBERS = 8


class UsersLSTMCell(rnnkit.Cell):
    gates = 4

    def state_features(self) -> dict[str, int]:
        return {"h": self.features, "c": self.features}

    def update(self, state: State, inputs: Gates, vectors: Weights, ops: rnnkit.Ops) -> State:
        i, f, g, o = map(jnp.add, inputs, ops.dot("recurrent_kernel", state["h"], 4))
        c = ops.sigmoid(f) * state["c"] + ops.sigmoid(i) * ops.tanh(g)
        return {"h": ops.sigmoid(o) * ops.tanh(c), "c": c}


def _over(case: Case, baseline: str, plain: Run, variants: Mapping[str, Run]) -> Iterator[Measurement]:
    times = timing.race({baseline: plain, **variants}, case.rounds)
    for work in variants:
        ratio = timing.ratio(times[work], times[baseline])
        yield Measurement(work, baseline, str(case), ratio, statistics.median(times[work]))


def one_layer(case: Case) -> Iterator[Measurement]:
    """Training with each option. About 5% of the steps are masked or reset."""
    rnn, shape = case.rnn(), case.shape
    plain = with_rnnkit(rnn, shape, True)
    chance = np.random.default_rng(0).random((shape.batch, shape.steps))
    variants = {
        "Mask": with_rnnkit(rnn, shape, True, mask=chance > 0.05),
        "Resets": with_rnnkit(rnn, shape, True, resets=chance < 0.05),
    }
    # Windows of the square root of T steps need the least memory.
    for name, options in (OPTIONS | {"Checkpointing": {"checkpoint_every": round(shape.steps**0.5)}}).items():
        variant = case.rnn(**options)
        variants[name] = with_rnnkit(variant, shape, True, key=KEY if variant.has_dropout else None)
    if case.cell == "LSTM":
        variants["Peepholes"] = with_rnnkit(case.rnn(peepholes=True), shape, True)
        variants["A user's LSTM"] = with_rnnkit(rnnkit.RNN(UsersLSTMCell(shape.width)), shape, True)
    yield from _over(case, "Training the plain layer", plain, variants)


def two_layers(case: Case) -> Iterator[Measurement]:
    """Training with a residual connection, and with dropout whose key is from `fold_in` or a stream."""
    rnn, plain = case.rnn(dropout_rate=0.2), with_rnnkit(case.rnn(), case.shape, True)

    def with_key(params: Any, xs: Array, step: Array) -> Array:
        return rnn.apply(params, xs, key=jax.random.fold_in(KEY, step))[1]

    @rng.jit
    def block(stream: rng.Stream, params: Any, xs: Array) -> Array:
        return rnn.apply(params, xs, key=stream.next("layers"))[1]

    def with_stream(params: Any, xs: Array, step: Array) -> Array:
        return block(rng.Stream(0, step), params, xs)

    dropout, ledger = (compile_work(outputs, *plain.args[:2], True, 1) for outputs in (with_key, with_stream))
    residual = with_rnnkit(case.rnn(residual=True), case.shape, True)
    variants = {"Dropout between layers": dropout, "A residual connection": residual}
    yield from _over(case, "Training two plain layers", plain, variants)
    yield from _over(case, "That dropout, keyed by `fold_in`", dropout, {"The ledger": ledger})


def interfaces(case: Case) -> Iterator[Measurement]:
    """Linen, NNX, bfloat16 and no `jit`. The baseline also races itself, which shows the noise."""
    rnn, plain = case.rnn(), with_rnnkit(case.rnn(), case.shape, True)
    params, xs, _ = plain.args
    variants = {
        "The same again, to show the noise": with_rnnkit(rnn, case.shape, True),
        "Linen": compile_work(rnnkit.linen.RNN.from_functional(rnn).apply, {"params": params}, xs, True),
        **_with_nnx(rnn, params, xs),
    }
    # These ratios are within a few percent of 1, so they need more rounds.
    yield from _over(case._replace(rounds=2 * case.rounds), "Training the plain layer", plain, variants)
    forward: dict[str, Run] = {
        "Forward in bfloat16": with_rnnkit(case.rnn(dtype="bfloat16"), case.shape, False),
        "`apply` without `jit`": lambda: rnn.apply(params, xs)[1].block_until_ready(),
    }
    yield from _over(case, "The jitted forward pass", with_rnnkit(rnn, case.shape, False), forward)


def _with_nnx(rnn: rnnkit.RNN, params: Any, xs: Array) -> dict[str, Compiled]:
    """Flax's advice for speed is to split a module once, and to merge it inside `jax.jit`."""
    try:
        layer = rnnkit.nnx.RNN.from_functional(rnn, params)
    except ImportError:  # Some pairs of Flax and JAX have no NNX.
        return {}
    from flax import nnx

    graph, state = nnx.split(layer)
    arrays = nnx.to_pure_dict(state)
    return {
        "NNX, split once": compile_work(lambda arrays, xs: nnx.merge(graph, arrays)(xs), arrays, xs, True),
        "NNX, with the module as an argument": compile_work(lambda layer, xs: layer(xs), layer, xs, True),
    }


def inference(case: Case) -> Iterator[Measurement]:
    """`apply` and `step` on one row, with parameters and inputs that are stored in bfloat16."""
    rnn, halved = case.rnn(), case.rnn(param_dtype="bfloat16")
    for name, make in (("apply", functools.partial(with_rnnkit, train=False)), ("step", with_step)):
        work = f"`{name}` with bfloat16 parameters, B = 1 and H ≥ 256"
        yield from _over(case, "float32", make(rnn, case.shape), {work: make(halved, case.shape)})


def ensemble(case: Case) -> Iterator[Measurement]:
    """A `vmap` over sets of parameters. The separate calls are all dispatched before any is waited for."""
    rnn = case.rnn()
    params, xs = random_weights(rnn, case.shape.inputs), case.shape.data()
    members = [jax.tree.map(jnp.copy, params) for _ in range(MEMBERS)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *members)
    for work, train in PASSES.items():
        function = differentiated(lambda params, xs: rnn.apply(params, xs)[1], train)
        mapped, jitted = Compiled(jax.vmap(function, (0, None)), stacked, xs), jax.jit(function)

        def calls(jitted: Any = jitted) -> object:
            return jax.block_until_ready([jitted(member, xs) for member in members])

        name = f"{work}, `vmap` over {MEMBERS} parameter sets"
        yield from _over(case, f"{MEMBERS} calls", calls, {name: mapped})


def eager_step(case: Case) -> Iterator[Measurement]:
    rnn, jitted = case.rnn(), with_step(case.rnn(), case.shape)
    runs: dict[str, Run] = {"jitted": jitted, "eager": lambda: rnn.step(*jitted.args)[1].block_until_ready()}
    times = timing.race(runs, case.rounds)
    extra = statistics.median(np.subtract(times["eager"], times["jitted"]).tolist())
    seconds = statistics.median(times["eager"])
    yield Measurement(
        "`step` without `jit`, extra time", "The jitted `step`", str(case), 1e6 * extra, seconds, "µs"
    )


SUITES = {
    "layer": Suite(one_layer, 10, cost=2),
    "stack": Suite(two_layers, 6, ("stacked LSTM", "stacked GRU"), cost=4),
    "interfaces": Suite(interfaces, 8, cost=2),
    "inference": Suite(inference, 8, batch=(1, 1), width=(256, 1024), cost=0.25),
    "vmap": Suite(ensemble, 6, cost=MEMBERS),
    "eager": Suite(eager_step, 6, steps=(1, 1), batch=(1, 1), width=(64, 512)),
}
