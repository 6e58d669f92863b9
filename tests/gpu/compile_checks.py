"""Compiles the programs of the hardware check for an H100, with its `deterministic=True`. Nothing is run."""

import jax
import pytest

from tests.gpu import check_device
from tests.gpu.h100 import compile_for_h100


class Compiled(Exception):
    """Ends a check at the point where its program would run."""


PROGRAMS = {
    "oracle": lambda cell, rnn: check_device.compare_with_oracle(cell, rnn, tolerance=0),
    "long run": lambda cell, rnn: check_device.long_run(rnn)(),
    "time_major": lambda cell, rnn: check_device.run_in_layout(rnn, "time_major"),
    "transposed": lambda cell, rnn: check_device.run_in_layout(rnn, "transposed"),
}
CASES = [
    ("oracle", "cudnn lstm tf32 64"),
    ("time_major", "cudnn lstm float32 64"),
    ("transposed", "cudnn lstm float32 64"),
    ("oracle", "xla gru bfloat16 64"),
    ("long run", "reference lstm float32 200"),
    ("oracle", "pallas gru bfloat16 64"),
    ("long run", "pallas lstm tf32 200"),
    ("time_major", "pallas lstm tf32 200"),
]


@pytest.mark.parametrize(("program", "case"), CASES)
def test_a_program_of_the_hardware_check_compiles(program, case, cudnn, monkeypatch):
    if "pallas" in case and jax.__version_info__ < (0, 11, 2):
        pytest.skip("the kernels need JAX 0.11.2")
    if "cudnn" not in case and jax.__version_info__[:2] == (0, 11):
        pytest.skip("this JAX takes deterministic matmuls from cuBLAS, which needs a device to choose them")
    plain_jit = jax.jit

    def jit(*function, compiler_options=None, **options):
        def compile_and_stop(*args):
            assert compiler_options["xla_gpu_deterministic_ops"]
            raise Compiled(compile_for_h100(*function, *args, options=compiler_options))

        return compile_and_stop if compiler_options else plain_jit(*function, **options)

    monkeypatch.setattr(jax, "jit", jit)
    implementation, cell, dtype, width = case.split()
    with pytest.raises(Compiled) as stopped:
        PROGRAMS[program](cell, check_device.layer(implementation, cell, dtype, width))
    assert {"cudnn": "cudnn_rnn_bwd", "pallas": "mosaic_gpu"}.get(implementation, " while(") in str(
        stopped.value
    )
