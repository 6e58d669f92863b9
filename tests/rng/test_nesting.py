"""Nestings of the rng transforms give the keys of plain Python loops, here written with the NumPy oracle."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rnnkit import rng
from tests.support import oracle

SEED, SLOTS = 11, 96
# Each transform runs directly inside each, and outermost. Those with a while loop have no gradient.
NESTINGS = [
    "scan scan jit",
    "jit scan remat",
    "remat scan cond",
    "cond jit jit",
    "jit remat jit",
    "jit cond remat",
    "remat remat cond",
    "cond cond scan",
    "while while scan",
    "scan while cond",
    "jit while remat",
    "cond while jit",
    "remat while",
]


def generate(kinds, random):
    """A program: a list of sites to draw at, and of `(kind, number, program, other program)`."""

    def sites(least):
        return [str(site) for site in random.choice(["a", "b"], random.integers(least, 3))]

    if not kinds:
        return sites(1)
    return [
        *sites(0),
        (kinds[0], int(random.integers(2, 4)), generate(kinds[1:], random), sites(0)),
        *sites(0)[:1],
    ]


def expected_keys(program, step, flag, counters):
    """The keys in the order that they are drawn. It advances `counters` as the docs say."""
    keys = []
    for item in program:
        if isinstance(item, str):
            keys.append(oracle.draw(SEED, step, item, counters[item]))
            counters[item] += 1
            continue
        kind, number, inner, other = item
        if kind == "cond":
            after_inner, after_other = counters.copy(), counters.copy()
            both = (
                expected_keys(inner, step, flag, after_inner),
                expected_keys(other, step, flag, after_other),
            )
            keys += both[0] if flag == (number == 2) else both[1]
            counters |= after_inner | after_other
        elif kind == "while":
            rounds = [expected_keys(inner, step, flag, counters) for _ in range(number)]
            keys += itertools.chain(*(rounds if flag else rounds[:1]))
        else:
            for _ in range(number if kind == "scan" else 1):
                keys += expected_keys(inner, step, flag, counters)
    return keys


def build(program):
    """The program as `(stream, state) -> state`. The state logs each key, and weighs a slot by its draw."""

    def draw(stream, state, site):
        data, slot = jax.random.key_data(stream.next(site)), state["count"]
        # The sine needs the key again in the backward pass, so a recomputation with another key would show.
        term = jnp.sin(state["weights"][slot] * (data[0] >> 8).astype("float32"))
        return state | {
            "keys": state["keys"].at[slot].set(data),
            "count": slot + 1,
            "total": state["total"] + term,
        }

    def transformed(kind, number, inner, other):
        inner, other = build(inner), build(other)

        def scan_body(stream, state, _):
            return inner(stream, state), None

        def while_body(stream, pair):
            return pair[0] + 1, inner(stream, pair[1])

        def goes_on(pair):
            return pair[1]["flag"] | (pair[0] < 1)

        return {
            "jit": lambda stream, state: rng.jit(inner)(stream, state),
            "remat": lambda stream, state: rng.remat(inner)(stream, state),
            "scan": lambda stream, state: rng.scan(
                scan_body, stream, state, length=number, reverse=number == 3
            )[0],
            "cond": lambda stream, state: rng.cond(
                state["flag"] == (number == 2), inner, other, stream, state
            ),
            "while": lambda stream, state: rng.while_loop(
                goes_on, while_body, stream, (0, state), max_steps=number
            )[1],
        }[kind]

    parts = [item if isinstance(item, str) else transformed(*item) for item in program]

    def run(stream, state):
        for part in parts:
            state = draw(stream, state, part) if isinstance(part, str) else part(stream, state)
        return state

    return run


def start(flag, weights=None):
    weights = jnp.zeros(SLOTS) if weights is None else weights
    keys = jnp.zeros((SLOTS, 2), np.uint32)
    return {
        "keys": keys,
        "count": np.int32(0),
        "total": np.float32(0),
        "weights": weights,
        "flag": np.bool(flag),
    }


def logged(state):
    return np.asarray(state["keys"])[: int(state["count"])].tolist()


@pytest.mark.parametrize("kinds", NESTINGS)
def test_keys_equal_the_python_loop(kinds, caplog):
    program = generate(kinds.split(), np.random.default_rng(NESTINGS.index(kinds)))
    run, everything = build(program), []

    def check(step, flags):
        stream, counters = rng.Stream(SEED, step), collections.Counter()
        for flag in flags:
            keys = logged(run(stream, start(flag)))
            assert keys == expected_keys(program, step, flag, counters)
            assert stream.ledger == counters
            everything.extend(map(tuple, keys))

    once = collections.Counter()
    keys = expected_keys(program, 4, True, once)
    assert rng.eval_shape(run, rng.Stream(SEED), start(True))[1] == once
    check(0, [True])
    with jax.log_compiles():
        check(1, [False, True, False])
    assert "Compiling" not in caplog.text
    assert len(set(everything)) == len(everything)

    if "while" not in kinds:  # JAX has no reverse-mode derivative of a while loop.

        def loss(weights, step):
            state = run(rng.Stream(SEED, step), start(True, weights))
            return state["total"], state

        gradient, state = jax.jit(jax.grad(loss, has_aux=True))(jnp.zeros(SLOTS), 4)
        assert logged(state) == keys
        assert gradient.tolist()[: len(keys)] == [first >> 8 for first, _ in keys]


@pytest.mark.parametrize("kinds", [("scan", "cond", "jit"), ("while", "remat", "scan")], ids="-".join)
def test_keys_are_the_same_with_jit_disabled(kinds):
    program = generate(kinds, np.random.default_rng(0))
    stream, counters = rng.Stream(SEED), collections.Counter()
    with jax.disable_jit():
        state = build(program)(stream, jax.tree.map(jnp.asarray, start(False)))
    assert logged(state) == expected_keys(program, 0, False, counters)
    assert stream.ledger == counters


def test_nested_scans_trace_the_innermost_body_once_for_each_level():
    traces = []

    def nest(depth):
        def body(stream, carry, _):
            if depth:
                return rng.scan(nest(depth - 1), stream, carry, jnp.zeros(2))[0], None
            traces.append(stream.next("a"))
            return carry, None

        return body

    stream = rng.Stream(0)
    nest(5)(stream, jnp.float32(0), None)
    assert (len(traces), stream.ledger) == (6, {"a": 32})
