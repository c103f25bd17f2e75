"""The threads that run kernels: whichever thread XLA calls from, and a helper for each other core.

Numba's `prange` will not do. XLA calls from a different thread each time; OpenMP gives each of those a team of its
own and then stops them spinning, which makes a decode step twice as slow.

A task is posted on the *board* as a number of shares, which the threads claim one at a time. The caller claims them
too, so a helper that is asleep or has no core delays nothing.
"""

import os
import threading
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from akvjax.cpu.simd import inner

THREADS: int = numba.config.NUMBA_NUM_THREADS

# The board's words. Those that threads wait on have cache lines to themselves.
_WORKER, _FRAME, _PHASE, _SHARES, _CALLERS, _ASLEEP, _ALARM = range(7)
_UNCLAIMED, _UNFINISHED, _WORDS = 16, 32, 48
_PATIENCE = 20_000  # looks at an empty board before a helper sleeps: a few milliseconds, which outlasts a step's gaps

_yield_core = types.ExternalFunction("sched_yield", types.intc())
_write = types.ExternalFunction("write", types.intp(types.intc, types.intp, types.intp))


@cache
def start() -> tuple[np.ndarray, Any]:
    """Start the helpers. Gives the board, and their compiled code; both must be kept for good."""
    board, (alarm_out, alarm_in) = np.zeros(_WORDS, np.int64), os.pipe()
    board[_ASLEEP], board[_ALARM] = THREADS - 1, alarm_in
    compiled = numba.cfunc(types.void(types.intp), cache=True)(_help)

    def helper() -> None:
        while os.read(alarm_out, 1):
            compiled.ctypes(board.ctypes.data)

    for _ in range(THREADS - 1):
        threading.Thread(target=helper, name="akvjax-kernels", daemon=True).start()
    return board, compiled


@inner
def run(address: int, worker: int, frame: int, phases: int, shared: int, shares: int) -> None:
    """Call `worker(frame, phase, share, shares)` for each share of each phase, finishing a phase before the next.

    A phase has just one share unless its bit is set in `shared`.
    """
    board = words(address)
    if _atomic_add(board, _CALLERS, 1):  # another computation has the helpers
        shared = 0
    elif board[_ASLEEP]:
        _write(board[_ALARM], address, _atomic_swap(board, _ASLEEP, 0))  # any byte wakes one helper
    for phase in range(phases):
        if not shared >> phase & 1:
            _call(worker, frame, phase, 0, 1)
        else:
            board[_WORKER], board[_FRAME], board[_PHASE], board[_SHARES] = worker, frame, phase, shares
            board[_UNFINISHED] = shares
            _atomic_swap(board, _UNCLAIMED, shares)
            while _do_a_share(board):
                pass
            while _atomic_load(board, _UNFINISHED):
                _yield_core()
    _atomic_add(board, _CALLERS, -1)


def _help(address: int) -> None:
    board, looks = words(address), 0
    while looks < _PATIENCE:
        if _do_a_share(board):
            looks = 0
        else:
            looks += 1
            _yield_core()
    _atomic_add(board, _ASLEEP, 1)


@inner
def _do_a_share(board: Any) -> bool:
    if _atomic_load(board, _UNCLAIMED) <= 0:
        return False
    left = _atomic_add(board, _UNCLAIMED, -1)
    if left > 0:  # the task cannot change now until this share is finished
        _call(board[_WORKER], board[_FRAME], board[_PHASE], board[_SHARES] - left, board[_SHARES])
        _atomic_add(board, _UNFINISHED, -1)
    return left > 0


@intrinsic
def words(_: Any, address: Any) -> Any:
    """The 8-byte words at an address, to be indexed."""
    pointer = types.CPointer(types.intp)
    return pointer(address), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(pointer)
    )


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(_: Any, pointer: Any, index: Any, value: Any) -> Any:
        """Change `pointer[index]`, and give what it held."""

        def emit(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> Any:
            return builder.atomic_rmw(operation, builder.gep(values[0], values[1:2]), values[2], "acq_rel")

        return types.intp(pointer, types.intp, types.intp), emit

    return update


_atomic_add, _atomic_swap = _atomic("add"), _atomic("xchg")


@intrinsic
def _atomic_load(_: Any, pointer: Any, index: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> Any:
        return builder.load_atomic(builder.gep(values[0], values[1:]), "acquire", 8)

    return types.intp(pointer, types.intp), emit


@intrinsic
def take_turn(_: Any, counter: Any) -> Any:
    """Add one to the array's first element atomically, and give what it held."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, context.get_constant(counter.dtype, 1), "monotonic")

    return counter.dtype(counter), emit


@intrinsic
def _call(_: Any, worker: Any, frame: Any, phase: Any, share: Any, shares: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: list[Any]) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.intp_t] * 4)
        builder.call(builder.inttoptr(values[0], signature.as_pointer()), values[1:])

    return types.void(*[types.intp] * 5), emit
