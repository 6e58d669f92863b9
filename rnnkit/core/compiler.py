"""XLA's GPU options under names that say what they do."""

from typing import Any

from rnnkit.core import validation

# XLA takes no addition to its default list, so this is that list and WHILE.
_CAPTURED = (
    "FUSION",
    "CUBLAS",
    "CUBLASLT",
    "CUDNN",
    "CUSTOM_CALL",
    "CONDITIONAL",
    "DYNAMIC_SLICE_FUSION",
    "WHILE",
)


def compiler_options(
    *,
    deterministic: bool = False,
    autotune: bool | None = None,
    capture_loops: bool = False,
    cudnn_matmuls: bool = False,
) -> dict[str, Any]:
    """Options for the outermost `jax.jit(..., compiler_options=...)`. JAX refuses or ignores them further in.

    With no arguments the result is empty. The options affect GPUs only, and set nothing process-wide.

    Args:
        deterministic: The same bits on every run and in every process, on one kind of GPU with the same
            libraries. It excludes kernels that add atomically, and turns autotuning off.
        autotune: Whether XLA times several kernels for each matmul while compiling. None leaves its default.
        capture_loops: Records whole loops as CUDA graphs, which saves launches and lengthens compilation.
        cudnn_matmuls: Lets the autotuner pick cuDNN's fused kernels for matmuls, where they are fastest.
    """
    for name, flag in {
        "deterministic": deterministic,
        "capture_loops": capture_loops,
        "cudnn_matmuls": cudnn_matmuls,
    }.items():
        validation.check_flag(name, flag)
    if autotune is not None:
        validation.check_flag("autotune", autotune)
    if deterministic and (autotune or cudnn_matmuls):
        name = "autotune" if autotune else "cudnn_matmuls"
        raise ValueError(f"{name}=True picks kernels by timing them, which deterministic=True rules out")
    if cudnn_matmuls and autotune is not None and not autotune:
        raise ValueError("cudnn_matmuls=True needs the autotuner, which autotune=False turns off")

    options: dict[str, Any] = {}
    if deterministic:
        options |= {"xla_gpu_deterministic_ops": True, "xla_gpu_exclude_nondeterministic_ops": True}
    if deterministic or autotune is not None:
        options["xla_gpu_autotune_level"] = 4 if autotune else 0
    if capture_loops:
        options["xla_gpu_enable_command_buffer"] = ",".join(_CAPTURED)
        options["xla_gpu_command_buffer_unroll_loops"] = True
    if cudnn_matmuls:
        options["xla_gpu_cudnn_gemm_fusion_level"] = 2
    return options
