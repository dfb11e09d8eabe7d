"""A stand-in for a card and its driver, which runs a CUDA kernel's threads on the CPU.

Everything up to the driver is real: the passes, the LLVM IR, the PTX, the handler and XLA's call of
it. A launch then runs that LLVM IR, compiled for the host, once for each thread in a random order.
"""

import ctypes
import random
import re
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import NamedTuple
from unittest import mock

import jax
import llvmlite.binding as llvm
import pytest

from workbench.compat import calls
from workbench.compiler.backends.call import KernelCall
from workbench.compiler.backends.cpu.loading import load
from workbench.compiler.backends.cpu.machine import host
from workbench.compiler.backends.cuda import driver, toolkit
from workbench.compiler.backends.cuda.card import H100
from workbench.compiler.backends.cuda.kernel import CudaKernel
from workbench.compiler.backends.cuda.render import LIBDEVICE_PREFIX
from workbench.compiler.backends.kernel.decompose import decomposed
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.cost import target

needs_toolkit = pytest.mark.skipif(
    not (toolkit.libdevice() and toolkit.ptxas()), reason="it needs nvidia-cuda-nvcc"
)
STREAM = 0x57BEA0
#: In words of 8 bytes: a call frame, where that has XLA's API, and where that has Stream_Get.
_FRAME, _API, _STREAM_GET = 21, 2, 10
_NAMES = {
    2: b"CUDA_ERROR_OUT_OF_MEMORY",
    218: b"CUDA_ERROR_INVALID_PTX",
    700: b"CUDA_ERROR_ILLEGAL_ADDRESS",
}
_kept = []


@cache
def _jit():
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


#: A card faults on an access that is not aligned, or is outside every buffer. `%limits` has a flag
#: for that, and then the start and end of each buffer, up to a zero.
_CHECKED = """
define internal void @checked(ptr %limits, ptr %pointer, i64 %size) noinline {
entry:
  %first = ptrtoint ptr %pointer to i64
  %last = add i64 %first, %size
  %odd = urem i64 %first, %size
  %aligned = icmp eq i64 %odd, 0
  br i1 %aligned, label %look, label %fault
look:
  %k = phi i64 [1, %entry], [%next, %compare]
  %at = getelementptr i64, ptr %limits, i64 %k
  %start = load i64, ptr %at
  %none = icmp eq i64 %start, 0
  br i1 %none, label %fault, label %compare
compare:
  %end.at = getelementptr i64, ptr %at, i64 1
  %end = load i64, ptr %end.at
  %after = icmp uge i64 %first, %start
  %before = icmp ule i64 %last, %end
  %inside = and i1 %after, %before
  %next = add i64 %k, 2
  br i1 %inside, label %out, label %look
fault:
  store i64 1, ptr %limits
  br label %out
out:
  ret void
}"""


@cache
def _compiled(source):
    head = re.search(r"define ptx_kernel void @kernel\((.*)\) .*", source)
    count, more = head[1].count("ptr"), "ptr %limits, i32 %b, i32 %t"
    text = source.replace(head[0], f"define void @kernel({head[1]}, {more}) #0 {{")
    for register, name in (("ctaid", "%b"), ("tid", "%t")):
        reading = f"call i32 @llvm.nvvm.read.ptx.sreg.{register}.x()"
        text = text.replace(reading, f"freeze i32 {name}")
    text = re.sub(
        r"(?m)^.*\b(?:load|store) .*, (ptr \S+), align (\d+)$",
        r"call void @checked(ptr %limits, \1, i64 \2)\n\g<0>",
        text,
    )
    loads = "".join(
        f"%at{k} = getelementptr ptr, ptr %p, i64 {k}\n%x{k} = load ptr, ptr %at{k}\n"
        for k in range(count)
    )
    given = ", ".join(f"ptr %x{k}" for k in range(count))
    text += f"{_CHECKED}\ndefine void @run(ptr %p, {more}) {{\n{loads}"
    text += f"call void @kernel({given}, {more})\nret void\n}}"
    code = host().object_code(text.replace("@" + LIBDEVICE_PREFIX, "@"))
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    _kept.append(library := builder.export_symbol("run").link(_jit(), f"thread{len(_kept)}"))
    library.detach()
    return CFUNCTYPE(None, c_void_p, c_void_p, c_uint, c_uint)(library["run"])


def run_threads(kernel, buffers, threads):
    """Run these threads on the buffers at these addresses, and say whether a card would fault."""
    types = [*kernel.operands, *(x.type for x in kernel.constants), *kernel.results]
    sizes = [*(x.nbytes for x in types), kernel.scratch_bytes]
    ends = [x for start, n in zip(buffers, sizes, strict=True) for x in (start, start + n)]
    pointers, limits = (c_void_p * len(buffers))(*buffers), (c_void_p * (len(ends) + 2))(0, *ends)
    run = _compiled(kernel.source)
    for k in threads:
        run(pointers, limits, *divmod(k, kernel.grid.block))
    return bool(limits[0])


class Launch(NamedTuple):
    kernel: CudaKernel
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    extra: int
    buffers: list


class Driver:
    """Its functions have the signatures in cuda.h. Those named in `failures` return that status."""

    def __init__(self):
        self.kernels, self._loaded = {}, []
        self.reset()
        out, sizes = POINTER(c_void_p), [c_uint] * 7
        options = [c_void_p, c_void_p, c_uint]
        for name, function, types in [
            ("cuInit", lambda flags: None, [c_uint]),
            ("cuLibraryLoadData", self._load, [out, c_char_p, *options, *options]),
            ("cuLibraryGetKernel", self._get, [out, c_void_p, c_char_p]),
            ("cuDeviceGet", lambda device, ordinal: None, [c_void_p, c_int]),
            ("cuDevicePrimaryCtxRetain", lambda context, device: None, [out, c_int]),
            ("cuDevicePrimaryCtxRelease_v2", lambda device: None, [c_int]),
            ("cuCtxPushCurrent_v2", lambda context: None, [c_void_p]),
            ("cuCtxPopCurrent_v2", lambda context: None, [out]),
            (
                "cuKernelGetFunction",
                lambda function, kernel: 400 * (kernel <= 1000),
                [out, c_void_p],
            ),
            ("cuLaunchKernel", self._launch, [c_void_p, *sizes, c_void_p, out, c_void_p]),
            ("cuGetErrorName", self._name, [c_int, POINTER(c_char_p)]),
        ]:
            setattr(self, name, CFUNCTYPE(c_int, *types)(self._logged(name, function)))

    def reset(self):
        self.calls, self.launches, self.failures, self.built = [], [], {}, []

    def _logged(self, name, function):
        def call(*args):
            self.calls.append(name)
            return self.failures.get(name) or function(*args) or 0

        return call

    def _load(self, library, ptx, *options):
        self._loaded.append(self.kernels[ptx.decode()])
        library[0] = len(self._loaded)
        return any(options)

    def _get(self, kernel, library, name):
        kernel[0] = 1000 + library
        return 500 * (f".entry {name.decode()}(" not in self._loaded[library - 1].ptx)

    def _name(self, status, name):
        name[0] = _NAMES.get(status)

    def _launch(self, handle, *args):
        kernel, (*sizes, shared, stream, params, extra) = self._loaded[handle - 1001], args
        buffers = [c_void_p.from_address(x).value for x in params[: len(kernel.orders) + 1]]
        grid, block = tuple(sizes[:3]), tuple(sizes[3:])
        self.launches.append(Launch(kernel, grid, block, shared, stream, extra, buffers))
        ctypes.memset(buffers[-1], 255, kernel.scratch_bytes)
        threads = random.Random(len(self.launches)).sample(range(n := grid[0] * block[0]), n)
        return 700 * run_threads(kernel, buffers, threads)


DRIVER = Driver()


def in_one_thread(region, unrolled=4):
    """A call of a kernel that leaves nothing to XLA."""
    schedule = Schedule(1, H100.registers, unrolled, is_threaded=False, block=32)
    return KernelCall(region, lambda _: (decomposed(region), schedule), None, H100)


@CFUNCTYPE(c_void_p, POINTER(c_void_p))
def _stream_get(request):
    request[3] = STREAM


@cache
def _register_for_the_cpu(name):
    """XLA's CPU calls the real handler, with an API in which it has a stream."""
    handler = CFUNCTYPE(c_void_p, c_void_p)(load.address(name, "handler"))

    @CFUNCTYPE(c_void_p, POINTER(c_void_p))
    def relay(frame):
        if frame[1]:
            return handler(frame)
        own = (c_void_p * _FRAME)(*frame[:_FRAME])
        api = (c_void_p * (_STREAM_GET + 1)).from_buffer_copy(
            ctypes.string_at(frame[_API], 8 * (_STREAM_GET + 1))
        )
        api[_STREAM_GET], own[_API] = ctypes.cast(_stream_get, c_void_p), ctypes.addressof(api)
        return handler(own)

    _kept.append(relay)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(relay))


@contextmanager
def stand_in():
    """Within this, programs are compiled as for an H100, and run on the CPU."""
    real_load, real_destination = CudaKernel.load, calls._destination

    def loaded(kernel):
        DRIVER.kernels[kernel.ptx] = kernel
        DRIVER.built += [kernel] * (kernel not in DRIVER.built)
        _register_for_the_cpu(name := real_load(kernel))
        return name

    DRIVER.reset()
    with (
        jax.default_device(jax.devices("cpu")[0]),
        target.assuming(target.accelerator("gpu")),
        mock.patch.object(driver, "library", lambda: DRIVER),
        mock.patch.object(CudaKernel, "load", loaded),
        mock.patch.object(
            calls, "_destination", lambda x: real_destination(x)._replace(platforms=("cuda",))
        ),
    ):
        yield DRIVER
