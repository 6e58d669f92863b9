"""A kernel's entry point for XLA, and the sharing of its work among the threads of XLA's pool.

A call is a list of tasks in three phases. Workers claim tasks in order, and a task starts when the earlier
phases are finished. A worker that has to wait offers itself as a helper, and a running task may then hand
it part of a loop. Nobody ever waits for work that has not started, so the pool may run its threads late,
inline or one by one.
"""

import enum
import itertools
import mmap
import sys
from collections.abc import Callable

from llvmlite import ir

from rnnkit.backends.native.codegen import ffi
from rnnkit.backends.native.codegen.builder import INT32, VOID, WORD, Code, Int, Integer, Variable
from rnnkit.backends.native.plan import Plan

# The job is one allocation, which lives until the last thread lets go of it. These are offsets into it. What
# threads write is on separate cache lines.
_USERS, _TASK, _WORKERS, _PHASE_ENDS, _BUFFERS = 0, 8, 16, 24, 48
_ARRIVED, _CLAIMED, _FINISHED, _MAILBOXES, _LINE = 128, 136, 256, 384, 128
_LARGE = 2**19  # Bytes. Such arrays may make up a huge page with their neighbours.
_PIECES = 6  # A loop is cut into this many while its helpers are still waking.
_SPINS = 200  # After this many looks, a waiting thread lets others have its core between looks.


class _Mailbox(enum.IntEnum):
    """The first word of a worker's mailbox. The next four are a function and its three arguments."""

    AWAY = 0  # The worker has not arrived, runs a task, or has left.
    IDLE = 1
    RESERVED = 2  # From here on it belongs to one task, and only that task makes it idle again.
    POSTED = 3
    RUNNING = 4
    DONE = 5


def define(code: Code) -> None:
    """The library's part."""
    _define_pause(code)
    _define_wait(code)
    _define_work(code)
    _define_run(code)
    _define_share(code)


def define_handler(code: Code, task: Callable[[Int, Int, Int], None]) -> None:
    """Defines a kernel that calls `task(job, number, worker)` for each task of its plan."""
    with code.function("task", 3, private=True) as arguments:
        task(*arguments)
    with code.function("handler", 1) as (frame,):
        with code.when(ffi.answers_query(code, frame)):
            code.leave()
        with code.when(result := code.call("run", frame, code.address_of("task"))):
            code.leave(result)


def define_pool_probe(code: Code) -> None:
    """Defines a kernel that writes the size of XLA's pool into its one result."""
    with code.function("handler", 1) as (frame,), code.when(ffi.answers_query(code, frame) == 0):
        size = code.emit.trunc(code.raw(ffi.pool_size(code, frame)), INT32)
        code.store(ffi.buffer(code, frame, ffi.RESULTS, 0), size)


def buffer(code: Code, job: Int, index: int) -> Int:
    """The address of an array of the call. Arguments come before results, and the plan is the first."""
    return code.word(code.word(job + _BUFFERS) + 8 * index)


def share(code: Code, job: Int, count: Int, parts: Int, body: Callable[[Int, Int], None]) -> None:
    """Calls `body(first, stop)` on up to `parts` ranges that cover `count`, on idle workers and this one.

    While workers are still on their way, there may be more ranges, and some may be empty.
    """
    function, captured = code.closure(body, 2)
    with code.either(parts > 1) as (shared, alone):
        with shared:
            code.call("share", job, function, captured, count, code.minimum(parts, count))
        with alone:
            code.call(function, captured, 0, count)


def _define_pause(code: Code) -> None:
    with code.function("pause", 1, private=True) as (looks,), code.either(looks < _SPINS) as (brief, long):
        with brief:
            if code.target.is_x86:
                code.intrinsic("llvm.x86.sse2.pause", VOID)
            else:
                code.intrinsic("llvm.aarch64.hint", VOID, INT32(1))  # The instruction `yield`.
        with long:
            code.call("SwitchToThread" if sys.platform == "win32" else "sched_yield")


def _define_wait(code: Code) -> None:
    # Helps others until `wanted` tasks are finished.
    with code.function("wait", 3, private=True) as (job, worker, wanted):
        with code.when(_read(code, job + _FINISHED) >= wanted):
            code.leave()
        mailbox, looks = job + _MAILBOXES + worker * _LINE, Variable(code, 0)
        _write(code, mailbox, _Mailbox.IDLE)
        with code.repeat(lambda: looks.value >= 0):
            with code.when(_change(code, mailbox, _Mailbox.POSTED, _Mailbox.RUNNING)):
                _run_mail(code, mailbox)
                _write(code, mailbox, _Mailbox.DONE)
                looks.value = 0
            with code.when(_read(code, job + _FINISHED) >= wanted):  # noqa: SIM117
                with code.when(_change(code, mailbox, _Mailbox.IDLE, _Mailbox.AWAY)):
                    code.leave()
            code.call("pause", looks.value)
            looks.value += 1


def _define_work(code: Code) -> None:
    with code.function("work", 1, private=True) as (job,):
        restore = _flush_subnormals(code)
        worker, ticket = _add(code, job + _ARRIVED, 1), Variable(code, _add(code, job + _CLAIMED, 1))
        first, second, total = (code.word(job + _PHASE_ENDS + 8 * phase) for phase in range(3))
        with code.repeat(lambda: ticket.value < total):
            earlier = code.select(ticket.value < first, 0, code.select(ticket.value < second, first, second))
            code.call("wait", job, worker, earlier)
            code.call(code.word(job + _TASK), job, ticket.value, worker)
            _add(code, job + _FINISHED, 1)
            ticket.value = _add(code, job + _CLAIMED, 1)
        # A thread that arrives after the call has returned gets here at once, and has touched only the job.
        code.call("wait", job, worker, total)
        restore()
        _release(code, job)


def _define_run(code: Code) -> None:
    with code.function("run", 2) as (frame, task):
        plan = ffi.buffer(code, frame, ffi.ARGUMENTS, 0)
        wanted, *phase_ends = (
            code.word(plan + 8 * Plan._fields.index(name)) for name in ("workers", "packs", "runs", "tasks")
        )
        workers = code.minimum(ffi.pool_size(code, frame), wanted)
        arguments, results = (ffi.count(code, frame, kind) for kind in (ffi.ARGUMENTS, ffi.RESULTS))
        size = _MAILBOXES + workers * _LINE
        job = code.call("calloc", 1, size + 8 * (arguments + results))
        with code.when(job == 0):
            code.leave(ffi.out_of_memory(code, frame))
        fields = {_USERS: workers, _TASK: task, _WORKERS: workers, _BUFFERS: job + size}
        for offset, value in *fields.items(), *zip(itertools.count(_PHASE_ENDS, 8), phase_ends):
            code.store(job + offset, value)
        for kind, count, first in (ffi.ARGUMENTS, arguments, 0), (ffi.RESULTS, results, arguments):
            with code.loop(0, count) as at:
                code.store(job + size + 8 * (at + first), ffi.buffer(code, frame, kind, at))
        if sys.platform == "linux":
            with code.loop(0, results) as at:
                _ask_for_huge_pages(code, ffi.buffer(code, frame, ffi.RESULTS, at), ffi.size(code, frame, at))
        with code.loop(1, workers), code.when(ffi.schedule(code, frame, code.address_of("work"), job) == 0):
            _release(code, job)
        code.call("work", job)


def _define_share(code: Code) -> None:
    with code.function("share", 5) as (job, function, captured, count, parts):
        # The helpers form a list, linked through the sixth word of their mailboxes.
        head, helpers, done = (Variable(code, 0) for _ in range(3))

        def worth_working_alone() -> Int:
            with code.loop(0, code.word(job + _WORKERS)) as worker, code.when(helpers.value + 1 < parts):
                mailbox = job + _MAILBOXES + worker * _LINE
                with code.when(_change(code, mailbox, _Mailbox.IDLE, _Mailbox.RESERVED)):
                    code.store(mailbox + 40, head.value)
                    head.value, helpers.value = mailbox, helpers.value + 1
            expected = _read(code, job + _ARRIVED) < code.word(job + _WORKERS)
            return (helpers.value == 0) & expected & (count - done.value > 2 * piece)

        # A thread takes microseconds to wake. Until one has, this worker looks again after each piece.
        piece = (count + _PIECES - 1) // _PIECES
        with code.repeat(worth_working_alone):
            code.call(function, captured, done.value, done.value + piece)
            done.value += piece
        start, rest, sharers, each = (
            done.value,
            count - done.value,
            helpers.value + 1,
            Variable(code, head.value),
        )
        with code.loop(1, sharers) as part:
            first, stop = start + part * rest // sharers, start + (part + 1) * rest // sharers
            for index, value in enumerate((function, captured, first, stop)):
                code.store(each.value + 8 * (1 + index), value)
            _write(code, each.value, _Mailbox.POSTED)
            each.value = code.word(each.value + 40)
        code.call(function, captured, start, start + rest // sharers)
        # A part that its helper has not started is taken back, since that thread may have lost its core.
        with code.repeat(lambda: head.value):
            mailbox, looks = head.value, Variable(code, 0)
            with code.either(_change(code, mailbox, _Mailbox.POSTED, _Mailbox.RESERVED)) as (unread, taken):
                with unread:
                    _run_mail(code, mailbox)
                with taken, code.repeat(lambda: _read(code, mailbox) != _Mailbox.DONE):
                    code.call("pause", looks.value)
                    looks.value += 1
            head.value = code.word(mailbox + 40)
            _write(code, mailbox, _Mailbox.IDLE)


def _ask_for_huge_pages(code: Code, address: Int, size: Int) -> None:
    """A large array is often new memory, and faulting it in by small pages takes longer than filling it."""
    with code.when(size >= _LARGE):
        code.call("madvise", address & -mmap.PAGESIZE, size + address % mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def _run_mail(code: Code, mailbox: Int) -> None:
    code.call(*(code.word(mailbox + 8 * index) for index in range(1, 5)))


def _release(code: Code, job: Int) -> None:
    with code.when(_add(code, job + _USERS, -1) == 1):
        code.intrinsic("free", VOID, job)


def _flush_subnormals(code: Code) -> Callable[[], object]:
    """Gives this thread the float mode of XLA's own kernels, and returns the function that undoes that."""
    # On both processors, that is rounding to nearest, with subnormal operands and results taken as 0.
    if not code.target.is_x86:
        before = code.intrinsic("llvm.aarch64.get.fpcr", WORD)
        code.intrinsic("llvm.aarch64.set.fpcr", VOID, 1 << 24)
        return lambda: code.intrinsic("llvm.aarch64.set.fpcr", VOID, before)
    before, wanted = code.pointer(code.stack(4)), code.pointer(code.words([0x9FC0]))
    code.intrinsic("llvm.x86.sse.stmxcsr", VOID, before)
    code.intrinsic("llvm.x86.sse.ldmxcsr", VOID, wanted)
    return lambda: code.intrinsic("llvm.x86.sse.ldmxcsr", VOID, before)


def _read(code: Code, address: Int) -> Int:
    return Int(code, code.emit.load_atomic(code.pointer(address), "acquire", 8, typ=WORD))


def _write(code: Code, address: Int, value: Integer) -> None:
    code.emit.store_atomic(code.raw(value), _typed(code, address), "release", 8)


def _add(code: Code, address: Int, amount: int) -> Int:
    """Adds atomically, and gives the value from before."""
    return Int(code, code.emit.atomic_rmw("add", code.pointer(address), WORD(amount), "acq_rel"))


def _change(code: Code, address: Int, old: int, new: int) -> Int:
    """Whether the value was `old`, and has been replaced. It looks first, since that is cheaper."""
    changed = Variable(code, 0)
    with code.when(_read(code, address) == old):
        pair = code.emit.cmpxchg(_typed(code, address), code.raw(old), code.raw(new), "acq_rel", "acquire")
        changed.value = Int(code, code.emit.zext(code.emit.extract_value(pair, 1), WORD))
    return changed.value


def _typed(code: Code, address: Int) -> ir.Value:
    """llvmlite's atomic store and exchange take no opaque pointer."""
    return code.emit.inttoptr(code.raw(address), WORD.as_pointer())
