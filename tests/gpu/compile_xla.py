"""Compiles the "xla" path for an H100, and reads its matmuls and its launches. Nothing is run."""

import dataclasses
import re

import jax
import pytest

import rnnkit
from tests.gpu.h100 import compile_for_h100
from tests.support.helpers import KEY, LAYERS, score

STEPS, UNROLL = 64, 8
HLO_NAMES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def compiled(rnn, train, options=None):
    rnn = dataclasses.replace(rnn, implementation="xla")  # The default follows this machine's own device.

    def outputs(params, xs, lengths):
        return rnn.apply(params, xs, seq_lengths=lengths, key=KEY)

    args = jax.eval_shape(
        lambda: (rnn.init(KEY, 128), jax.numpy.zeros((32, STEPS, 128)), jax.numpy.zeros(32, int))
    )
    function = jax.grad(lambda *args: score(outputs(*args)), (0, 1)) if train else outputs
    return compile_for_h100(function, *args, options=options)


def matmuls(program):
    """`(operand types, result type)` of each dot, fused or not, and of each call to cuBLAS."""
    types = dict(re.findall(r"(%[\w.-]+) = \(?(\w+)\[", program))
    found = re.findall(
        r"(%[\w.-]+) = .*? (?:dot\((.*?)\)|custom-call\((.*?)\), custom_call_target=\"__cublas)", program
    )
    return [
        ({types[name] for name in re.findall(r"%[\w.-]+", dot + call)[:2]}, types[result])
        for result, dot, call in found
    ]


def launches_in_each_loop(program):
    bodies = [
        re.search(rf"^{re.escape(name)} .*?^}}", program, re.DOTALL | re.MULTILINE)[0]
        for name in re.findall(r"body=(%[\w.-]+)", program)
    ]
    return [len(re.findall(r" (?:fusion|custom-call|copy)\(", body)) for body in bodies]


@pytest.mark.parametrize(
    ("cell", "dtype", "train"),  # Each cell and each type has both passes.
    [
        ("lstm", "bfloat16", True),
        ("lstm", "float16", False),
        ("gru", "float16", True),
        ("gru", "float32", False),
        ("gru_before", "bfloat16", True),
        ("gru_before", "float16", False),
        ("tanh", "float32", True),
        ("tanh", "bfloat16", False),
    ],
)
def test_matmuls_take_the_layers_dtype_and_accumulate_in_float32(cell, dtype, train):
    program = compiled(LAYERS[cell](256, dtype=dtype), train)
    found, products = matmuls(program), 2 if cell == "gru_before" else 1
    assert {result for _, result in found} == {"f32"}
    narrow = [operands for operands, _ in found if operands == {HLO_NAMES[dtype]}]
    assert len(narrow) >= 1 + products * UNROLL
    if not (train and dtype == "float16"):  # Its cotangents stay float32.
        assert len(narrow) == len(found)
    launches = launches_in_each_loop(program)
    assert len(launches) == 1 + train
    assert max(launches) / UNROLL <= 1.5 + 2 * products


# compile_checks.py covers deterministic=True.
@pytest.mark.parametrize(
    "option", [{"autotune": False}, {"capture_loops": True}, {"cudnn_matmuls": True}], ids=str
)
def test_training_with_dropout_compiles_with_each_option(option):
    rnn = rnnkit.GRU(128, input_dropout_rate=0.1, dtype="bfloat16")
    program = compiled(rnn, True, rnnkit.compiler_options(**option))
    assert {result for _, result in matmuls(program)} == {"f32"}
