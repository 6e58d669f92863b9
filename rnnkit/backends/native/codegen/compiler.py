"""Compiles IR for this processor, and hands kernels to XLA. Compiled code lasts as long as the process."""

import ctypes
import functools
import hashlib
import threading

import jax
from llvmlite import binding as llvm

from rnnkit.backends.native.codegen import matmul, threads
from rnnkit.backends.native.codegen.builder import Code, Target

_lock = threading.Lock()
HANDLERS: dict[str, int] = {}
"""The address of each kernel, by its name in XLA."""


@functools.cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features, is_x86 = llvm.get_host_cpu_features(), llvm.get_process_triple().startswith("x86_64")
    lanes, registers = (16, 32) if features.get("avx512f") else (8, 16) if is_x86 else (4, 32)
    return Target(llvm.get_host_cpu_name(), features.flatten(), is_x86, lanes, registers)


def register(code: Code) -> str:
    """Compiles a module with a function `handler`, and gives its name for `jax.ffi.ffi_call`.

    The name is a hash of the code, so JAX's persistent cache cannot take one kernel for another.
    """
    with _lock:
        library, text = _library(code.target), str(code.module)
        name = "rnnkit_" + hashlib.sha256((library.text + text).encode()).hexdigest()[:24]
        if name not in HANDLERS:
            library.add(text.replace('@"handler"', f'@"{name}"'))
            HANDLERS[name] = library.engine.get_function_address(name)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(HANDLERS[name])), "cpu")
        return name


class _Library:
    """The routines that all kernels call, in an engine that the kernels are then added to.

    It has an LLVM context of its own and defines no symbol for the process, so numba is undisturbed.
    """

    def __init__(self, target: Target) -> None:
        code = Code(target)
        threads.define(code)
        matmul.define(code)
        self.text, self._context = f"; {target}\n{code.module}", llvm.create_context()
        self._machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            target.cpu, target.features, opt=2, jit=True
        )
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", self._context), self._machine)
        self.add(self.text)

    def add(self, text: str) -> None:
        module = llvm.parse_assembly(text, self._context)
        module.verify()
        # The code is written as it should run, so only variables and loops need tidying. No pass here, and
        # no flag on any instruction, lets LLVM change the result of a float operation.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(1)))
        self.engine.add_module(module)
        self.engine.finalize_object()


_library = functools.cache(_Library)
