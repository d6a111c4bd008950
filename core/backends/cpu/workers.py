"""Threads that help with large kernels. They run outside the interpreter from start to end.

A kernel posts its range in parts, and then takes parts itself like any worker. So it never waits
for a worker to wake, and the results do not depend on who did what. Each thread starts on its own
stretch of the parts, where the last kernel has left its data in that thread's cache.
"""

import atexit
import ctypes
import os
import threading

import numpy as np

from headrace.core.backends.cpu.machine_code import RAW, Native, compile_source

# The board is int64 cells.
_CELLS = [
    "THREADS",
    "BELL",  # A pipe; a byte in it wakes a worker.
    "STOP",
    "BUSY",
    "TASK",
    "WORDS",
    "COUNT",
    "PARTS",
    "UNCLAIMED",
    "UNFINISHED",
    "ASLEEP",
    "SLOTS",  # And the cells after it. Each is 0, or one more than the number of an unclaimed part.
]
_SLOTS_EACH = 4
_LAYOUT = f"{', '.join(_CELLS)} = range(0, {8 * len(_CELLS)}, 8)\nEACH = {_SLOTS_EACH}\n"

_TAKE_PART = """
def take_part(board, thread):
    if atomic_read(board + UNCLAIMED) <= 0:
        return False
    if atomic_add(board + UNCLAIMED, -1) > 0:  # The task cannot end before this part does.
        slot, slots, part = thread * EACH, read(board + THREADS) * EACH, 0
        while not part:
            part, slot = atomic_swap(board + SLOTS + 8 * slot, 0), (slot + 1) % slots
        count, parts = read(board + COUNT), read(board + PARTS)
        first, last = count * (part - 1) // parts, count * part // parts
        run_entry(read(board + TASK), read(board + WORDS), first, last)
        atomic_add(board + UNFINISHED, -1)
    return True
"""
_SHARE = """
def share(board, task, words, count, parts):
    if atomic_swap(board + BUSY, 1):  # Another thread's kernel has the workers.
        return 0
    slots = read(board + THREADS) * EACH
    parts = minimum(parts, slots)
    write(board + TASK, task)
    write(board + WORDS, words)
    write(board + COUNT, count)
    write(board + PARTS, parts)
    write(board + UNFINISHED, parts)
    for part in range(parts):
        write(board + SLOTS + 8 * (part * slots // parts), part + 1)
    atomic_swap(board + UNCLAIMED, parts)
    for _ in range(atomic_swap(board + ASLEEP, 0)):
        ring(atomic_read(board + BELL))
    while atomic_read(board + UNFINISHED):
        if not take_part(board, 0):
            yield_core()
    atomic_swap(board + BUSY, 0)
    return 1
"""
_WORK = """
def work(board, bell, thread):
    swap_denormal_flags(FLUSH_DENORMALS)
    idle = PATIENCE
    while not atomic_read(board + STOP):
        if take_part(board, thread):
            idle = 0
        elif idle < PATIENCE:
            idle += 1
            yield_core()
        else:
            atomic_add(board + ASLEEP, 1)
            wait_for_ring(bell)
            idle = 0
"""
_PATIENCE = (
    "PATIENCE = 4000  # Polls before sleeping: a few milliseconds, to bridge small kernels.\n"
)


def compile_share() -> Native:
    """It returns 0 if the caller must do the work itself."""
    return compile_source("share", _LAYOUT + _SHARE, ("int64",) * 5, _callees())


def _callees() -> dict[str, Native]:
    return {"take_part": compile_source("take_part", _LAYOUT + _TAKE_PART, ("int64",) * 2)}


class Workers:
    def __init__(self, count: int) -> None:
        self.address = 0  # What kernels are given. With 0, they do all the work themselves.
        if count < 1:
            return
        native = compile_source("work", _LAYOUT + _PATIENCE + _WORK, RAW, _callees())
        work = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(native.address)

        listening, self._bell = os.pipe()
        self._board = np.zeros(len(_CELLS) + _SLOTS_EACH * (count + 1), np.int64)
        self._board[:2] = count + 1, self._bell
        self.address = self._board.ctypes.data
        self._threads = [
            threading.Thread(target=work, args=(self.address, listening, k + 1), daemon=True)
            for k in range(count)
        ]
        for thread in self._threads:
            thread.start()
        self._owner = os.getpid()
        atexit.register(self._stop)

    def _stop(self) -> None:
        """They must be out of compiled code before the interpreter frees it."""
        if os.getpid() == self._owner:
            self._board[_CELLS.index("STOP")] = 1
            os.write(self._bell, bytes(len(self._threads)))
            for thread in self._threads:
                thread.join()
