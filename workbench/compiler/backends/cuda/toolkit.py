"""The two files of NVIDIA's toolkit that are used: libdevice, and `ptxas` for its report."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

#: Where NVIDIA's wheels put the toolkit, for CUDA 13 and later, and for CUDA 12.
_IN_WHEELS = "nvidia/cu[0-9]*", "nvidia/cuda_nvcc"
_VARIABLES = "CUDA_ROOT", "CUDA_HOME", "CUDA_PATH"


def _roots() -> Iterator[Path]:
    """The wheels come first, as they do for JAX."""
    for folder in filter(None, sys.path):
        yield from (root for pattern in _IN_WHEELS for root in Path(folder).glob(pattern))
    yield from (Path(root) for root in map(os.environ.get, _VARIABLES) if root)
    if ptxas := shutil.which("ptxas"):
        yield Path(ptxas).resolve().parents[1]
    yield from (Path(sys.prefix), Path("/usr/local/cuda"))


def _found(file: str) -> Path | None:
    return next((root / file for root in _roots() if (root / file).is_file()), None)


def libdevice() -> Path | None:
    return _found("nvvm/libdevice/libdevice.10.bc")


def ptxas() -> Path | None:
    return _found("bin/ptxas")


class Resources(NamedTuple):
    """What one thread of a kernel takes."""

    registers: int
    #: The bytes of the stores that spill registers to memory, and of the loads that fill them.
    spill_stores: int
    spill_loads: int


def resources(ptx: str, capability: int) -> Resources | None:
    """By assembling it for a card of this compute capability. None if there is no `ptxas`."""
    if (program := ptxas()) is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx, "utf-8")
        command = [str(program), "--verbose", f"--gpu-name=sm_{capability}", "kernel.ptx"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"ptxas refuses the kernel: {run.stderr.strip()}")
    patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes spill loads"
    return Resources(*(sum(map(int, re.findall(x, run.stderr))) for x in patterns))
