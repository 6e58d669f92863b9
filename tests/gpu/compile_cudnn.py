"""Compiles "cudnn" for an H100, and reads which buffers its custom calls get. Nothing is run."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rnnkit
from tests.gpu.h100 import RESERVE_SIZE, compile_for_h100
from tests.support.helpers import normal, random_params, score

pytestmark = pytest.mark.usefixtures("cudnn")

RNN = rnnkit.LSTM(8, implementation="cudnn")
STACK = rnnkit.LSTM(8, num_layers=2, bidirectional=True, implementation="cudnn")
PARAMS, XS = random_params(RNN, 6), normal(0, 4, 10, 6)


def instructions(program):
    """For each name in the HLO: its type, its operation, its operands, and the rest of its line."""
    found = re.findall(r"(%[\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", program)
    return {name: (kind, op, re.findall(r"%[\w.-]+", args), rest) for name, kind, op, args, rest in found}


def cudnn_calls(program):
    return [call for call in instructions(program).values() if 'custom_call_target="cudnn_rnn' in call[3]]


def time_major(params, xs):
    carry, ys = RNN.apply(params, xs, time_major=True)
    return carry.h, ys


def transposed(params, xs):
    """Every argument and result is next to a transpose, which XLA would like to fold into a layout."""
    start = RNN.initialize_carry(4, h=xs[:1, :8].swapaxes(1, 2), c=xs[1:2, :8].swapaxes(1, 2))
    carry, ys = RNN.apply(params, xs.T, initial_carry=start)
    return carry.h.T, carry.c.T, ys.swapaxes(1, 2)


def stacked_and_ragged(params, xs):
    return STACK.apply(params, xs, seq_lengths=np.arange(10) % 5, time_major=True)[1]


def in_a_scan(params, xs):
    """One loop stacks the residuals and another reads them, and XLA may lay them out anew in between."""
    return jax.lax.map(lambda xs: time_major(params, xs)[1].T, jnp.stack([xs, 2 * xs]))


def with_cotangents(function):
    def both_passes(params, xs):
        results, pullback = jax.vjp(function, params, xs)
        return results, pullback(jax.tree.map(jnp.cos, results))

    return both_passes


@pytest.mark.parametrize(
    ("function", "train", "calls"),
    [
        (time_major, False, 1),
        (transposed, False, 1),
        (time_major, True, 2),
        (transposed, True, 2),
        (stacked_and_ragged, True, 8),
        (in_a_scan, True, 2),
    ],
)
def test_every_operand_result_and_cotangent_is_row_major(function, train, calls):
    params = random_params(STACK, 6) if function is stacked_and_ragged else PARAMS
    xs = XS.T if function is transposed else XS
    program = compile_for_h100(with_cotangents(function) if train else function, params, xs)
    found, named = cudnn_calls(program), instructions(program)
    assert len(found) == calls
    for results, _, operands, _ in found:
        types = " ".join([results, *(named[operand][0] for operand in operands)])
        layouts = re.findall(r"\[[\d,]+\]\{([\d,]+)", types)
        assert len(layouts) >= 9
        assert set(layouts) == {"0", "2,1,0"}, types


def reserve_copies(program):
    """How many instructions write the whole reserve space into a buffer of their own."""
    found = instructions(program).values()
    return sum(op in ("copy", "copy-start") and str(RESERVE_SIZE) in kind for kind, op, _, _ in found)


def pullback(params, xs):
    return jax.vjp(lambda xs: RNN.apply(params, xs)[1], xs)[1]


def called_twice(params, xs, d_ys):
    function = pullback(params, xs)
    return function(d_ys[0]), function(d_ys[1])


def called_in_a_loop(params, xs, d_ys):
    return jax.lax.map(pullback(params, xs), d_ys)


@pytest.mark.parametrize("function", [called_twice, called_in_a_loop])
def test_a_backward_pass_that_is_repeated_gets_a_copy_of_the_reserve_space(function):
    program = compile_for_h100(function, PARAMS, XS, normal(1, 2, 4, 10, 8))
    assert reserve_copies(program) >= 1


def test_a_pullback_that_the_caller_keeps_is_not_overwritten():
    kept = jax.eval_shape(pullback, PARAMS, XS)
    program = compile_for_h100(lambda function, d_ys: function(d_ys), kept, normal(1, 4, 10, 8))
    assert reserve_copies(program) == 1


def test_a_plain_gradient_copies_no_reserve_space():
    program = compile_for_h100(jax.grad(lambda params, xs: score(RNN.apply(params, xs))), PARAMS, XS)
    assert len(cudnn_calls(program)) == 2
    assert reserve_copies(program) == 0
