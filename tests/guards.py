"""Memory that shows a kernel's overruns: each buffer lies alone, between guard values and pages that fault."""

import contextlib
import ctypes
import itertools
import mmap
import os
import sys

import numpy as np

from darknet_py.backends.cpu.backend import CpuBackend, HostMemory
from darknet_py.jit import pool
from darknet_py.jit.simd import LANES
from darknet_py.plan.executable import Executable

# NaNs, which spoil any result that depends on them. Each buffer has its own, so that a copied one shows too.
GUARDS = itertools.count(0x7FC00001)
PAGE = mmap.PAGESIZE


def forbid_page(address):
    if os.environ.get("LOADS_IGNORE_MASKS"):  # qemu's AVX reads the lanes that a mask leaves out, and would fault
        return
    if sys.platform == "win32":  # 1 is PAGE_NOACCESS
        assert ctypes.windll.kernel32.VirtualProtect(address, ctypes.c_size_t(PAGE), 1, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(address, PAGE, 0) == 0


def bytes_before_a_fault(values):
    """A copy that ends where its page does."""
    size = -(-values.size // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, size + PAGE), np.uint8)
    memory[size - values.size : size] = values.ravel()
    forbid_page(ctypes.c_void_p(memory.ctypes.data + size))
    return memory[size - values.size : size].reshape(values.shape)


class GuardedMemory(HostMemory):
    """A kernel may read one vector past the end, and drop those lanes. It may write nothing there."""

    def __init__(self, count):
        size = -(-4 * (count + LANES) // PAGE) * PAGE
        self._map = mmap.mmap(-1, size + PAGE)
        self._bits = np.frombuffer(self._map, np.uint32, size // 4)
        self._bits[:] = self._guard = next(GUARDS)
        start = (len(self._bits) - count - LANES) // 4 * 4  # a GPU's wide accesses need 16 bytes' alignment
        self._span = slice(start, start + count)
        self._floats = self._bits[self._span].view(np.float32)
        self.address = self._floats.ctypes.data
        forbid_page(ctypes.c_void_p(self._bits.ctypes.data + size))

    def intact(self):
        return (np.delete(self._bits, self._span) == self._guard).all()


@contextlib.contextmanager
def guarded(monkeypatch):
    """Plans and the threads' scratch space get such memory, full of NaN."""
    made, own, locate = [], {}, Executable._locate

    def alone(self, buffer):
        if buffer.persistent:
            return locate(self, buffer)
        if (self, buffer) not in own:
            own[self, buffer] = GuardedMemory(buffer.dtype.floats_for(buffer.size))
        return own[self, buffer], 0

    def scratch(count):
        made.append(memory := GuardedMemory(count))
        return memory._floats

    def one_at_a_time(self, launches, address_of):  # so that each gets only the scratch space that it asked for
        programs = [pool.Program([launch.call], address_of) for launch in launches]
        return lambda: [program() for program in programs]

    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "bind", one_at_a_time)
        patch.setattr(Executable, "_locate", alone)
        patch.setattr(pool, "_scratch", scratch)
        patch.setattr(pool, "usable_cores", lambda: 1)  # so that every task's scratch space ends at the guards
        yield
    assert own and all(memory.intact() for memory in (*own.values(), *made)), "a kernel wrote outside its buffer"
