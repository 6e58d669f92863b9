"""Measures the most float32 arithmetic that the cores can do: fused multiply-adds on registers alone."""

import concurrent.futures
import ctypes
import os
import time

from benchmarks import timing

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_ITERATIONS = 5_000_000
_seconds: list[float] = []


def flops_per_second() -> float:
    """The best run so far in this process, on all cores at once. It shares no code with the kernels."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    # There are enough independent sums to hide the instruction's latency, and all fit in registers.
    lanes, sums = (16, 24) if features.get("avx512f") else (8, 12) if features.get("avx") else (4, 24)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), features.flatten(), jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_loop(lanes, sums)), machine)
    engine.finalize_object()
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("loop"))  # It frees the GIL.
    buffers = [(ctypes.c_float * lanes)(*[0.7] * lanes) for _ in range(CORES)]
    timing.wait_until_idle()
    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(loop, buffers))
            _seconds.append(time.perf_counter() - start)
    return 2 * lanes * sums * _ITERATIONS * CORES / min(_seconds)


def _loop(lanes: int, sums: int) -> str:
    """LLVM IR for `sum += x * x` on each sum. Volatile loads and stores keep LLVM from merging the sums."""
    vector, fma = f"<{lanes} x float>", f"@llvm.fma.v{lanes}f32"

    def each(line: str) -> str:
        return "\n".join(line.replace("#", str(number)) for number in range(sums))

    return f"""
        declare {vector} {fma}({vector}, {vector}, {vector})
        define void @loop(ptr %buffer) {{
        entry:
            %x = load volatile {vector}, ptr %buffer, align 4
            {each(f"%first# = load volatile {vector}, ptr %buffer, align 4")}
            br label %body
        body:
            %done = phi i64 [0, %entry], [%count, %body]
            {each(f"%old# = phi {vector} [%first#, %entry], [%new#, %body]")}
            {each(f"%new# = call {vector} {fma}({vector} %x, {vector} %x, {vector} %old#)")}
            %count = add i64 %done, 1
            %more = icmp ult i64 %count, {_ITERATIONS}
            br i1 %more, label %body, label %exit
        exit:
            {each(f"store volatile {vector} %new#, ptr %buffer, align 4")}
            store volatile {vector} %x, ptr %buffer, align 4
            ret void
        }}"""
