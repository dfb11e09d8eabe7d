"""Running a kernel apart from its program, on the operands that the program gave it.

One small executable, the relay, passes XLA's context on to any kernel's handler. So a kernel runs
on XLA's own threads, from the same machine code as in a program, and XLA compiles nothing for it.
"""

import ctypes
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np

from workbench.compiler.backends.cpu.kernel import Kernel
from workbench.compiler.backends.cpu.loading import load
from workbench.compiler.backends.cpu.machine import Machine
from workbench.compiler.backends.kernel.memory import ALIGNMENT
from workbench.compiler.ir.nodes import Type

#: Its operand holds the address of a handler, that of a call frame, and how often to call the one
#: with the other. The byte offsets are those of `runtime.ll`.
_RELAY = """
declare ptr @team_handle(ptr, ptr, ptr, ptr, i64)
define internal void @nothing(ptr %list, ptr %team) {
  ret void
}
define ptr @handler(ptr %frame) {
entry:
  %list = alloca [2 x ptr]
  store ptr null, ptr %list
  %error = call ptr @team_handle(ptr %frame, ptr @handler, ptr @nothing, ptr %list, i64 1)
  %job = load ptr, ptr %list
  %is_query = icmp eq ptr %job, null
  br i1 %is_query, label %out, label %start
start:
  %fields = load { ptr, ptr, i64 }, ptr %job, align 4
  %target = extractvalue { ptr, ptr, i64 } %fields, 0
  %own = extractvalue { ptr, ptr, i64 } %fields, 1
  %repeats = extractvalue { ptr, ptr, i64 } %fields, 2
  %from = getelementptr i8, ptr %frame, i64 16  ; XLA_FFI_CallFrame.api and .ctx
  %to = getelementptr i8, ptr %own, i64 16
  %context = load { ptr, ptr }, ptr %from
  store { ptr, ptr } %context, ptr %to
  br label %again
again:
  %k = phi i64 [0, %start], [%k.next, %again]
  call ptr %target(ptr %own)
  %k.next = add i64 %k, 1
  %more = icmp ult i64 %k.next, %repeats
  br i1 %more, label %again, label %out
out:
  ret ptr %error
}"""
#: In words of 8 bytes: the size of a call frame, and where it has its buffers and their number.
_FRAME, _BUFFERS, _COUNT = 15, 9, 7
#: The same for a buffer, and its data.
_BUFFER, _DATA = 4, 3


@dataclass
class Recording:
    """What a program did with a kernel: the operands of its first run, and the number of runs."""

    kernel: Kernel
    operands: list[np.ndarray]
    runs: int = 0


#: By the address of its handler, each kernel that is being recorded.
_recordings: dict[int, Recording] = {}
_recording_lock, _run_lock = threading.Lock(), threading.Lock()


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def _listener(handler: int, buffers: Any) -> None:
    with _run_lock:
        if recording := _recordings.get(handler):
            for k, x in enumerate(() if recording.runs else recording.operands):
                ctypes.memmove(x.ctypes.data, buffers[k], x.nbytes)
            recording.runs += 1


def recorded(program: Callable[[], Any], kernels: Iterable[Kernel]) -> dict[str, Recording]:
    """Run a compiled program once. The recordings are by the name that `Kernel.load` gives."""
    found = {x.load(): Recording(x, list(map(_aligned, x.operands))) for x in kernels}
    slot = ctypes.c_void_p.from_address(load.address("runtime", "team_listener"))
    with _recording_lock:
        _recordings.update({load.address(name, "handler"): x for name, x in found.items()})
        slot.value = ctypes.cast(_listener, ctypes.c_void_p).value
        try:
            jax.block_until_ready(program())
        finally:
            slot.value = None
            _recordings.clear()
    return found


def _aligned(type: Type, values: Any = None) -> np.ndarray:
    """An array that is aligned as XLA's are."""
    memory = np.empty(type.nbytes + ALIGNMENT, np.uint8)
    first = -memory.ctypes.data % ALIGNMENT
    array: np.ndarray = np.ndarray(type.shape, type.dtype, memory, first)
    if values is not None:
        array[...] = values
    return array


@cache
def _relay(machine: Machine) -> Callable[[jax.Array], jax.Array]:
    call = jax.ffi.ffi_call(load(_RELAY, machine), jax.ShapeDtypeStruct((), np.uint8))
    relay: Callable[[jax.Array], jax.Array] = jax.jit(call).lower(_job(0, 0, 0)).compile()
    return relay


def _job(*fields: int) -> jax.Array:
    """In 32-bit halves, since JAX would narrow the fields while x64 is off."""
    job: jax.Array = jax.device_put(
        np.array(fields, np.uint64).view(np.uint32), jax.devices("cpu")[0]
    )
    return job


class Harness:
    """Each call runs the kernel `repeats` times, and gives the same arrays with its results."""

    def __init__(self, kernel: Kernel, operands: Sequence[np.ndarray], repeats: int = 1) -> None:
        given = [Type(x.shape, x.dtype) for x in operands]
        if given != kernel.operands or not all(x.flags.c_contiguous for x in operands):
            raise TypeError(f"the kernel takes contiguous {', '.join(map(str, kernel.operands))}")
        # An element that the kernel fails to write must not look right by chance.
        self._results = [_aligned(x, math.nan if x.is_float else 1) for x in kernel.results]
        constants = [_aligned(x.type, x.const) for x in kernel.constants]
        self._arrays = [*operands, *constants, *self._results]
        self._scratch_bytes = kernel.scratch_bytes
        self._buffers = np.zeros((len(self._arrays) + 1, _BUFFER), np.uint64)
        self._buffers[:-1, _DATA] = [x.ctypes.data for x in self._arrays]
        self._list = np.array([row.ctypes.data for row in self._buffers], np.uint64)
        self._frame = np.zeros(_FRAME, np.uint64)
        self._frame[_BUFFERS], self._frame[_COUNT] = self._list.ctypes.data, len(self._list)
        handler = load.address(kernel.load(), "handler")
        self._relay = _relay(kernel.machine)
        self._job = _job(handler, self._frame.ctypes.data, repeats)

    def __call__(self) -> list[np.ndarray]:
        # XLA allocates scratch memory for each call, and a large block's fresh pages take time.
        scratch = np.empty(self._scratch_bytes + ALIGNMENT, np.uint8)
        self._buffers[-1, _DATA] = -(-scratch.ctypes.data // ALIGNMENT) * ALIGNMENT
        running = self._relay(self._job)
        try:
            running.block_until_ready()
        except KeyboardInterrupt:
            # The kernel is still using the memory.
            running.block_until_ready()
            raise
        return self._results
