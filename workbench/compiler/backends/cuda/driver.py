"""Giving PTX to the CUDA driver, and registering with XLA a handler that launches it."""

import ctypes
import hashlib
import threading
from contextlib import ExitStack, suppress
from functools import cache
from importlib import resources
from string import Template
from typing import Any

from workbench.compiler.backends.cpu.loading import load
from workbench.compiler.backends.cpu.machine import host
from workbench.compiler.backends.cuda.render import Grid

_lock = threading.Lock()


class DriverError(RuntimeError):
    """A call of the CUDA driver failed."""


@cache
def library() -> Any:
    """None on a machine with no driver, where a program can be compiled and not run."""
    with suppress(OSError):
        return ctypes.CDLL("libcuda.so.1")
    return None


def _call(function: str, *args: Any) -> None:
    if status := getattr(library(), function)(*args):
        library().cuGetErrorName(status, ctypes.byref(name := ctypes.c_char_p()))
        raise DriverError(f"{function} gave {name.value.decode() if name.value else status}")


def _kernel(ptx: str, ordinal: int) -> int | None:
    """The driver keeps it until the process ends."""
    code, kernel, context, unused = (ctypes.c_void_p() for _ in range(4))
    _call("cuInit", 0)
    _call("cuLibraryLoadData", ctypes.byref(code), ptx.encode(), None, None, 0, None, None, 0)
    _call("cuLibraryGetKernel", ctypes.byref(kernel), code, b"kernel")
    # It would compile the PTX at the first launch, when XLA could no longer take the loop instead.
    _call("cuDeviceGet", ctypes.byref(device := ctypes.c_int()), ordinal)
    with ExitStack() as stack:
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        stack.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
        _call("cuCtxPushCurrent_v2", context)
        stack.callback(_call, "cuCtxPopCurrent_v2", ctypes.byref(unused))
        _call("cuKernelGetFunction", ctypes.byref(unused), kernel)
    return kernel.value


def handler_template() -> str:
    return resources.files(__package__).joinpath("launch.ll").read_text("utf-8")


def register(ptx: str, grid: Grid, buffers: int, ordinal: int) -> str:
    """The name of the target that launches the entry `kernel` on a call's `buffers`.

    It serves any card, and is compiled at once for the one with this `ordinal`.
    """
    digest = hashlib.blake2b(ptx.encode(), digest_size=16).hexdigest()
    figures = {"digest": digest, "count": buffers, "blocks": grid.blocks, "block": grid.block}
    name = load(Template(handler_template()).substitute(figures), host(), "CUDA")

    def variable(symbol: str) -> ctypes.c_void_p:
        return ctypes.c_void_p.from_address(load.address(name, symbol))

    with _lock:
        if library() and not variable("kernel_handle").value:
            for function in ("cuLaunchKernel", "cuGetErrorName"):
                address = ctypes.cast(getattr(library(), function), ctypes.c_void_p).value
                variable(f"{function}_address").value = address
            variable("kernel_handle").value = _kernel(ptx, ordinal)
    return name
