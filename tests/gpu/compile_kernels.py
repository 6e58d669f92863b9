"""Compiles the Pallas kernels for an H100, reads the assembler's report, and runs the PTX in an emulator."""

import functools
import pathlib
import re

import jax
import numpy as np
import pytest

from rnnkit.backends import pallas
from rnnkit.backends.pallas import guard
from tests.backends.test_pallas_interpreted import TOLERANCES
from tests.gpu.h100 import compile_for_h100
from tests.support import ptx
from tests.support.conformance import compare
from tests.support.helpers import KEY, LAYERS, normal, parts, score

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2")

STEPS = 64


@pytest.fixture
def dumps(tmp_path, monkeypatch):
    """The folder that gets each kernel's PTX, and the assembler's report on it."""
    for name, value in {"TO": str(tmp_path), "PTX": "1", "PTXAS": "1"}.items():
        monkeypatch.setenv(f"MOSAIC_GPU_DUMP_{name}", value)
    return tmp_path


@pytest.fixture
def kernels(dumps):
    """Compiles a layer, checks what the assembler says of each kernel, and returns the PTX of each."""

    def compile_kernels(cell, width, dtype, *, train=True, dense=False, **tuning):
        rnn = LAYERS[cell](width, dtype=dtype, implementation="pallas")

        def loss(params, xs, state, flags):
            carry = rnn.initialize_carry(32, **state)
            schedule = {} if dense else {"mask": flags, "resets": ~flags, "reset_to": carry}
            return score(rnn.apply(params, xs, initial_carry=carry, **schedule))

        args = jax.eval_shape(
            lambda: (
                rnn.init(KEY, 16),
                jax.numpy.zeros((32, STEPS, 16)),
                parts(rnn.initialize_carry(32)),
                jax.numpy.zeros((32, STEPS), bool),
            )
        )
        with pallas.tuned(**tuning):
            # The state's gradient needs the same kernels as any other, and none of XLA's matmuls after them.
            compile_for_h100(jax.grad(loss, 2) if train else loss, *args)
        reports = sorted(dumps.glob("*.ptxas"))
        assert len(reports) == 1 + train
        for report in map(pathlib.Path.read_text, reports):
            assert "sm_90a" in report
            assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}, report
            assert "Performance Loss" not in report, report  # Such as a wait after every wgmma.
        return [report.with_suffix(".ptx").read_text() for report in reports]

    return compile_kernels


# Every pair of a cell and a type, and every size of cluster between this test and the next. Registers are
# scarcest at 512 features, where each type takes other code: float32 scales both passes, and float16 one.
@pytest.mark.parametrize(
    ("cell", "dtype", "width"),
    [
        ("lstm", "float32", 512),
        ("lstm", "bfloat16", 512),
        ("lstm", "float16", 512),
        ("gru", "float32", 512),
        ("lstm", "bfloat16", 384),
        ("gru", "float16", 150),
        ("lstm", "float32", 128),
        ("gru", "bfloat16", 64),
    ],
)
def test_both_kernels_fit_in_registers_with_masks_and_resets(kernels, cell, dtype, width):
    operand = "bf16" if dtype == "bfloat16" else "f16"
    for code in kernels(cell, width, dtype):
        assert set(re.findall(r"wgmma\.mma_async\S*?\.(f32\.\w+\.\w+)", code)) == {f"f32.{operand}.{operand}"}
        assert not re.search(r"\b(atom|red)\.", code), "the order of a sum must be fixed"
        # Each of these costs a fence across the whole GPU.
        assert not re.search(r"membar|fence\.(sc|acq_rel)|mbarrier\.arrive\S*\.cluster", code)
        assert "tanh.approx" not in code


@pytest.mark.parametrize(
    ("cell", "width", "dtype", "options"),
    [
        ("lstm", 512, "bfloat16", {"train": False}),
        ("gru", 64, "float32", {"train": False, "dense": True}),
        ("lstm", 448, "float32", {}),
        ("lstm", 512, "float32", {"dense": True}),
        ("lstm", 320, "float32", {"wide_rows": True}),
        ("gru", 448, "bfloat16", {"wide_rows": True}),
        ("lstm", 256, "float16", {"fill_registers": True, "approximate_tanh": True}),
    ],
    ids=str,
)
def test_inference_dense_input_and_each_tuning_fit_in_registers(kernels, cell, width, dtype, options):
    for code in kernels(cell, width, dtype, **options):
        assert ("m64n16k16" in code) == ("wide_rows" in options)
        assert ("tanh.approx" in code) == ("approximate_tanh" in options)


def parameter_order(log):
    """Which argument each of a kernel's pointers is. The compiler lists them in order of first use."""
    launch = log.index("gpu.launch_func")
    host = log[log.rindex("func.func @", 0, launch) : launch]
    numbers = dict(re.findall(r"(%\d+) = llvm\.load .*\n(?s:.*?)from_kernel_arg_idx = (\d+)", host))
    return [
        int(numbers[name])
        for name in re.findall(r"(%\d+) : !llvm\.ptr", log[launch : log.index("\n", launch)])
    ]


@pytest.mark.slow
@pytest.mark.skipif(jax.__version__ != "0.11.2", reason="another compiler may use instructions that it lacks")
@pytest.mark.parametrize(
    ("cell", "width", "dtype", "tuning"),
    [
        ("gru", 150, "bfloat16", {"wide_rows": True}),
        ("lstm", 128, "float32", {"fill_registers": True}),
    ],
    ids=str,
)
def test_the_compiled_ptx_matches_the_oracle_in_an_emulator(dumps, monkeypatch, cell, width, dtype, tuning):
    def emulate(text, order, types, *inputs):
        outputs = [np.full(given.shape, np.nan, given.dtype) for given in types]
        arrays = [*map(np.ascontiguousarray, inputs), *outputs]
        for cluster in range(2):
            ptx.Cluster(text, [arrays[index] for index in order], arrays[0], cluster, seed=cluster).run()
        return outputs

    def call_kernel(kernel, *arrays):
        compile_for_h100(kernel, *arrays)
        text, order = take("*.ptx"), parameter_order(take("*.mlir-passes.log"))
        types = list(jax.eval_shape(kernel, *arrays))
        return jax.pure_callback(functools.partial(emulate, text, order, types), types, *arrays)

    def take(pattern):
        (path,) = dumps.glob(pattern)
        text = path.read_text()
        path.unlink()
        return text

    monkeypatch.setenv("MOSAIC_GPU_DUMP_MLIR_PASSES", "1")
    monkeypatch.setattr(guard, "call_kernel", call_kernel)
    rnn = LAYERS[cell](width, dtype=dtype, reverse=cell == "gru", implementation="pallas")
    batch, steps = 18 if "wide_rows" in tuning else 10, 5  # Two clusters, and a third use of a slot.
    mask, resets = normal(1, batch, steps) < 1, normal(2, batch, steps) > 1
    with pallas.tuned(**tuning):
        compare(cell, rnn, normal(0, batch, steps, 3), mask, resets, None, tolerance=TOLERANCES[dtype])
