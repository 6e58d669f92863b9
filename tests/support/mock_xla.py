"""Calls the native kernels as XLA would, but on guarded buffers and with a thread pool that misbehaves.

A kernel that reads or writes past the end of a buffer, writes to an argument, or touches a buffer after its
call has returned, ends the process with a segmentation fault.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import threading
from unittest import mock

import jax
import numpy as np

from rnnkit.backends import native
from rnnkit.backends.native import calls
from rnnkit.backends.native.codegen import compiler, threads

SCHEDULES = "at once", "one by one", "inline", "late", "refused"
"""The ways in which `Pool` can run its tasks."""

_Function = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64)
_GUARD, _NO_ACCESS = 16 * mmap.PAGESIZE, 0


def _words(address, count):
    return (ctypes.c_uint64 * count).from_address(address)


class _GuardedBuffer:
    """It ends where forbidden pages begin. It is filled with NaN, as is the gap to those before it."""

    def __init__(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        gap = -size % mmap.PAGESIZE
        self._pages = np.frombuffer(mmap.mmap(-1, gap + size + 2 * _GUARD), np.uint8)
        self._inside = self._pages[_GUARD:-_GUARD]
        self._inside[:] = 0xFF
        self.gap, self.array = self._inside[:gap], self._inside[gap:].view(dtype).reshape(shape)
        self.address = self._inside.ctypes.data + gap

    def allow(self, access):
        for pages, protection in (self._pages, _NO_ACCESS), (self._inside, access):
            start, size = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size)
            assert not pages.size or ctypes.CDLL(None).mprotect(start, size, protection) == 0


class Pool:
    """Stands in for XLA's thread pool. `size` and `schedule` may change between calls of one program."""

    def __init__(self, size, schedule="at once"):
        self.size, self.schedule = size, schedule
        self.plans = []
        """The `plan.Plan` of each call."""
        self.helpers = 0
        """How many workers have been handed part of another's loop."""
        self.errors = 0
        """Those that the pool has returned, and no kernel has destroyed."""

    def call(self, name, types, *arrays):
        arguments = [_GuardedBuffer(array.shape, array.dtype) for array in arrays]
        results = [_GuardedBuffer(t.shape, t.dtype) for t in types]
        for buffer, array in zip(arguments, arrays, strict=True):
            buffer.array[...] = array
            buffer.allow(mmap.PROT_READ)
        for buffer in results:
            buffer.allow(mmap.PROT_READ | mmap.PROT_WRITE)
        fields = calls.plan.Plan._fields
        plan = calls.plan.Plan(*_words(arguments[0].address, len(fields)))
        self.plans.append(plan)
        workers = min(self.size, plan.workers)
        late, started = self._run(name, arguments, results, workers)
        assert all((buffer.gap == 0xFF).all() for buffer in results), "the kernel wrote before a buffer"
        found = [buffer.array.copy() for buffer in results]
        for buffer in arguments + results:
            buffer.allow(_NO_ACCESS)
        if late:  # The job lives until its last task has run, and mailboxes keep the last function posted.
            mailboxes = (late[0].args[0] + threads._MAILBOXES + threads._LINE * n for n in range(workers))
            self.helpers += sum(_words(mailbox, 2)[1] != 0 for mailbox in mailboxes)
        for task in late:
            task()
        for thread in started:
            thread.join()
        return found

    def _run(self, name, arguments, results, workers):
        """Calls the handler. Gives the tasks that have not been started, and the threads of the others."""
        tasks, late, started, structs, all_scheduled = [], [], [], [], threading.Event()

        def struct(*words):
            structs.append((ctypes.c_uint64 * len(words))(*words))
            return ctypes.addressof(structs[-1])

        def start(some):
            started.append(threading.Thread(target=lambda: all_scheduled.wait() and [t() for t in some]))
            started[-1].start()

        def schedule(address):
            if self.schedule == "refused":
                self.errors += 1
                return 1
            function, job = _words(address, 5)[3:]
            tasks.append(task := functools.partial(_Function(function), job))
            is_last = len(tasks) == workers - 1
            if self.schedule == "inline":
                task()
            elif self.schedule == "late" or (self.schedule == "at once" and is_last and workers > 2):
                late.append(task)
            elif self.schedule == "at once":
                start([task])
            elif is_last:
                start(tasks)
            if is_last:
                all_scheduled.set()
            return 0

        def count_threads(address):
            _words(_words(address, 4)[3], 1)[0] = self.size
            return 0

        def destroy_error(_):
            self.errors -= 1
            return 0

        def buffers(some):
            addresses = [struct(48, 0, 0, buffer.address, 0, 0) for buffer in some]
            return 40, 0, len(some), 0, struct(*addresses)

        # The layouts are those of XLA_FFI_Api and XLA_FFI_CallFrame in xla/ffi/api/c_api.h.
        functions = {2: _Function(destroy_error), 11: _Function(schedule), 12: _Function(count_threads)}
        table = [ctypes.cast(functions.get(n), ctypes.c_void_p).value or 0 for n in range(13)]
        api = struct(*[0] * 6, *table)
        frame = struct(176, 0, api, 0, 3, *buffers(arguments), *buffers(results), *[0] * 7)
        assert _Function(compiler.HANDLERS[name])(frame) == 0
        return late, started


@contextlib.contextmanager
def _patched(module, **values):
    assert native.unavailable() is None  # The check at first use has to see the real machine.
    jax.clear_caches()
    try:
        with mock.patch.multiple(module, **values):
            yield
    finally:
        jax.clear_caches()


@contextlib.contextmanager
def guarded(workers, schedule="at once"):
    """Programs that are compiled in this block plan for this many workers, and run on the `Pool` it gives."""
    pool = Pool(workers, schedule)

    def run(name, types, *arguments):
        return jax.pure_callback(functools.partial(pool.call, name, types), types, *arguments)

    with _patched(calls, run=run, pool_size=lambda: workers):
        yield pool
    assert pool.plans, "no kernel has run"
    assert pool.errors == 0


def vectors_of(lanes):
    """Kernels that are compiled in this block have the vectors of NEON, AVX2 or AVX-512.

    LLVM splits vectors that are wider than the processor's, so each width runs on any machine.
    """
    target = compiler.host()._replace(lanes=lanes, registers=16 if lanes == 8 else 32)
    if lanes == 8 and target.is_x86:
        features = target.features.replace("+avx512", "-avx512").replace("+avx10", "-avx10")
        target = target._replace(cpu="znver3", features=features)
    return _patched(compiler, host=lambda: target)
