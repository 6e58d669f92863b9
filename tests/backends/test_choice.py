"""Asking which path a call takes; compiler options; the report for bugs."""

import os
import re
import runpy

import flax.linen as nn
import jax
import pytest

import rnnkit
from tests.support.helpers import KEY, assert_equal, normal, random_params

XS = normal(0, 2, 5, 3)


def test_explain_sees_every_layer_of_a_jitted_model_each_time():
    model = nn.Sequential([rnnkit.linen.LSTM(4), rnnkit.linen.GRU(4, implementation="reference")])
    run, variables = jax.jit(model.apply), model.init(KEY, XS)
    run(variables, XS)
    for _ in range(2):
        first, second = rnnkit.explain(run, variables, XS)
        assert (first.implementation, second.implementation) == ("native", "reference")
    assert str(first).startswith("native\n  not cudnn: it needs an NVIDIA GPU")
    assert first.passed_over["xla"] == "native is preferred"
    assert "slowest" in first.passed_over["reference"]
    assert "GRUCell" in second.passed_over["cudnn"]
    assert second.passed_over["xla"] == "the layer asks for reference"


def test_the_tuning_follows_the_platform_compiled_for():
    rnn = rnnkit.GRU(4, implementation="xla")
    traced = jax.jit(rnn.apply).trace(random_params(rnn, 3), normal(0, 2, 64, 3))
    cpu, cuda = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    # A CPU projects the 64 steps of 2 rows gate by gate, and a GPU all three gates at once.
    widths = [re.findall(r"dot_general.*-> tensor<64x2x(\d+)xf32>", program) for program in (cpu, cuda)]
    assert widths == [["4"] * 3, ["12"]]


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"deterministic": True}, {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}),
        ({"autotune": False}, {"xla_gpu_autotune_level": 0}),
        (
            {"autotune": True, "cudnn_matmuls": True},
            {"xla_gpu_autotune_level": 4, "xla_gpu_cudnn_gemm_fusion_level": 2},
        ),
        ({"capture_loops": True}, {"xla_gpu_command_buffer_unroll_loops": True}),
    ],
)
def test_xla_accepts_each_option_and_nothing_is_set_for_the_process(keywords, expected):
    before = dict(os.environ), dict(jax.config.values)
    options, rnn = rnnkit.compiler_options(**keywords), rnnkit.GRU(4)
    assert expected.items() <= options.items()
    args = random_params(rnn, 3), XS
    assert_equal(jax.jit(rnn.apply, compiler_options=options)(*args), rnn.apply(*args))
    assert (dict(os.environ), dict(jax.config.values)) == before


def test_no_arguments_change_no_default_and_contradictions_are_refused():
    assert rnnkit.compiler_options() == {}
    for keywords in (
        {"deterministic": True, "autotune": True},
        {"deterministic": True, "cudnn_matmuls": True},
        {"autotune": False, "cudnn_matmuls": True},
    ):
        with pytest.raises(ValueError, match="=True"):
            rnnkit.compiler_options(**keywords)


def test_the_report_for_bugs(capsys):
    runpy.run_module("rnnkit", run_name="__main__")
    report = capsys.readouterr().out
    for fragment in (
        f"jax {jax.__version__}",
        "llvmlite ",
        "platform='cpu'",
        "LSTMCell, float32: default native; usable native, xla, reference\n  not cudnn",
        "  not pallas: ",
    ):
        assert fragment in report
