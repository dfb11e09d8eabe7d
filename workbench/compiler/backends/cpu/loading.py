"""Loading kernels into the process, and registering them with XLA.

XLA cannot unregister a target, so code stays until the process ends. Only the machine code is kept.
"""

import hashlib
import re
import threading
from importlib import resources

import jax
import llvmlite.binding as llvm

from workbench.compiler.backends.cpu.machine import Machine

#: The most that `runtime.ll` has room for.
MOST_THREADS = 64
#: The name of each of our FFI targets starts with this.
TARGET_PREFIX = "workbench_kernel_"


def with_handler(kernel: str, buffers: int, threads: int) -> str:
    """A module that defines `@kernel`, with the entry point that XLA calls."""
    return f"""{kernel}
declare void @team_fork(ptr, ptr, ptr, i64, i64)
declare ptr @team_handle(ptr, ptr, ptr, ptr, i64)
define ptr @handler(ptr %frame) {{
  %list = alloca [{buffers} x ptr]
  %error = call ptr @team_handle(ptr %frame, ptr @handler, ptr @kernel, ptr %list, i64 {threads})
  ret ptr %error
}}"""


def runtime() -> str:
    return resources.files(__package__).joinpath("runtime.ll").read_text("utf-8")


def _exported(source: str) -> list[str]:
    """The names of its public functions and variables."""
    return re.findall(r"^(?:define (?!internal)[^@]*|(?=@\w+ = global))@(\w+)", source, re.M)


class _Loader:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jit: llvm.LLJIT | None = None
        self._libraries: dict[str, llvm.ResourceTracker] = {}

    def _link(self, name: str, code: bytes, *exports: str) -> None:
        library = llvm.JITLibraryBuilder().add_object_img(code)
        if "runtime" in self._libraries:
            library.add_jit_library("runtime")
        library.add_current_process()
        for symbol in exports:
            library.export_symbol(symbol)
        self._libraries[name] = library.link(self._jit, name)
        # A helper thread may still be on its way out of the code when Python shuts down.
        self._libraries[name].detach()

    def __call__(self, source: str, machine: Machine, platform: str = "cpu") -> str:
        """The name of the target. JAX's persistent cache holds only that, so it is a digest.

        The `source` is the host's code, and its `@handler` is called for XLA's `platform`.
        """
        digest = hashlib.blake2b(f"{machine}{source}".encode(), digest_size=16).hexdigest()
        name = TARGET_PREFIX + digest
        with self._lock:
            if self._jit is None:
                code = machine.object_code(runtime())
                # The other linker aborts if it has mapped code and constants over 2 GB apart.
                self._jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
                self._link("runtime", code, *_exported(runtime()))
            if name not in self._libraries:
                self._link(name, machine.object_code(source), *_exported(source))
                # Until the back ends exist, a registration is only queued.
                jax.devices()
                handler = jax.ffi.pycapsule(self.address(name, "handler"))
                jax.ffi.register_ffi_target(name, handler, platform)
        return name

    def address(self, name: str, symbol: str) -> int:
        """That of a symbol which a loaded target exports, or "runtime" does."""
        return int(self._libraries[name][symbol])


load = _Loader()
