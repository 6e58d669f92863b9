"""Compiles the "xla" path and the kernels for an H100 on a machine with no GPU. Nothing is run.

It needs the `cross-compile` extra, so pytest collects it only by name:

    python run.py test --extras test,cross-compile tests/gpu/compile_for_h100.py
"""

import functools
import os
import pathlib
import re

import jax
import numpy as np
import nvidia.cu13
import pytest
from jax.experimental import topologies

import rnnkit
from rnnkit.backends import pallas
from rnnkit.backends.pallas import guard
from tests.backends.test_pallas_interpreted import TOLERANCES
from tests.support import ptx
from tests.support.conformance import compare
from tests.support.helpers import KEY, LAYERS, normal, parts, score

# The figures of an H100 SXM, in the text form of XLA's GpuTargetConfigProto.
H100 = """
device_description_str: "NVIDIA H100 80GB HBM3"
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.19.0"
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 85000000000
  memory_bandwidth: 3350000000000
}
"""
STEPS, UNROLL = 64, 8
HLO_NAMES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


@pytest.fixture(scope="module")
def h100():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(pathlib.Path(nvidia.cu13.__path__[0], "bin")), prepend=os.pathsep)
        yield topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices[0]


def compile_for(device, function, args, options=None):
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    return jax.jit(function).lower(*args).compile(options).as_text()


def compiled(device, rnn, train, options=None):
    def outputs(params, xs, lengths):
        return rnn.apply(params, xs, seq_lengths=lengths, key=KEY)

    args = jax.eval_shape(
        lambda: (rnn.init(KEY, 128), jax.numpy.zeros((32, STEPS, 128)), jax.numpy.zeros(32, int))
    )
    function = jax.grad(lambda *args: score(outputs(*args)), (0, 1)) if train else outputs
    return compile_for(device, function, args, options)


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


@pytest.mark.parametrize("train", [False, True], ids=["forward", "training"])
@pytest.mark.parametrize("dtype", HLO_NAMES)
@pytest.mark.parametrize("cell", ["lstm", "gru", "gru_before", "tanh"])
def test_matmuls_take_the_layers_dtype_and_accumulate_in_float32(h100, cell, dtype, train):
    program = compiled(h100, LAYERS[cell](256, dtype=dtype), train)
    found, products = matmuls(program), 2 if cell == "gru_before" else 1
    assert {result for _, result in found} == {"f32"}
    narrow = [operands for operands, _ in found if operands == {HLO_NAMES[dtype]}]
    assert len(narrow) >= 1 + products * UNROLL
    if not (train and dtype == "float16"):  # Its cotangents stay float32.
        assert len(narrow) == len(found)
    launches = launches_in_each_loop(program)
    assert len(launches) == 1 + train
    assert max(launches) / UNROLL <= 1.5 + 2 * products


# deterministic=True makes XLA call cuBLAS, which cannot choose its kernels without a device.
@pytest.mark.parametrize(
    "option", [{"autotune": False}, {"capture_loops": True}, {"cudnn_matmuls": True}], ids=str
)
def test_training_with_dropout_compiles_with_each_option(h100, option):
    rnn = rnnkit.GRU(128, input_dropout_rate=0.1, dtype="bfloat16")
    program = compiled(h100, rnn, True, rnnkit.compiler_options(**option))
    assert {result for _, result in matmuls(program)} == {"f32"}


@pytest.fixture
def dumps(tmp_path, monkeypatch):
    """The folder that gets each kernel's PTX, and the assembler's report on it."""
    for name, value in {"TO": str(tmp_path), "PTX": "1", "PTXAS": "1"}.items():
        monkeypatch.setenv(f"MOSAIC_GPU_DUMP_{name}", value)
    return tmp_path


@pytest.fixture
def kernels(h100, dumps):
    """Compiles a layer, checks what the assembler says of each kernel, and returns the PTX of each."""

    def compile_kernels(cell, width, dtype, *, train=True, dense=False, **tuning):
        rnn = LAYERS[cell](width, dtype=dtype, implementation="pallas")
        # A width that is padded to another would give the same kernel, which is compiled only once.
        steps = STEPS + -width % 64

        def loss(params, xs, state, flags):
            carry = rnn.initialize_carry(32, **state)
            schedule = {} if dense else {"mask": flags, "resets": ~flags, "reset_to": carry}
            return score(rnn.apply(params, xs, initial_carry=carry, **schedule))

        args = jax.eval_shape(
            lambda: (
                rnn.init(KEY, 16),
                jax.numpy.zeros((32, steps, 16)),
                parts(rnn.initialize_carry(32)),
                jax.numpy.zeros((32, steps), bool),
            )
        )
        with pallas.tuned(**tuning):
            # The state's gradient needs the same kernels as any other, and none of XLA's matmuls after them.
            compile_for(h100, jax.grad(loss, 2) if train else loss, args)
        reports = sorted(dumps.glob("*.ptxas"))
        assert len(reports) == 1 + train
        for report in map(pathlib.Path.read_text, reports):
            assert "sm_90a" in report
            assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}, report
            assert "Performance Loss" not in report, report  # Such as a wait after every wgmma.
        return [report.with_suffix(".ptx").read_text() for report in reports]

    return compile_kernels


@pytest.mark.parametrize("width", [64, 128, 200, 256, 384, 512])
@pytest.mark.parametrize("dtype", HLO_NAMES)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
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


@pytest.mark.skipif(jax.__version__ != "0.11.2", reason="another compiler may use instructions that it lacks")
@pytest.mark.parametrize(
    ("cell", "width", "dtype", "tuning"),
    [
        ("gru", 150, "bfloat16", {"wide_rows": True}),
        ("lstm", 128, "float32", {"fill_registers": True}),
    ],
    ids=str,
)
def test_the_compiled_ptx_matches_the_oracle_in_an_emulator(
    h100, dumps, monkeypatch, cell, width, dtype, tuning
):
    def emulate(text, order, types, *inputs):
        outputs = [np.full(given.shape, np.nan, given.dtype) for given in types]
        arrays = [*map(np.ascontiguousarray, inputs), *outputs]
        for cluster in range(2):
            ptx.Cluster(text, [arrays[index] for index in order], arrays[0], cluster, seed=cluster).run()
        return outputs

    def call_kernel(kernel, *arrays):
        compile_for(h100, kernel, arrays)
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
