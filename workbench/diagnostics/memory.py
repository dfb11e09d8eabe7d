"""The peak memory of a call that is not XLA's, which has no count of its own."""

import ctypes
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def peak_growth(call: Callable[[], T]) -> tuple[T, int | None]:
    """The result, and the most bytes by which the process grew meanwhile. Only Linux tells that."""
    before = None
    with suppress(OSError, AttributeError):
        if sys.platform == "linux":
            # Otherwise the call would use what an earlier one freed, and seem to need nothing.
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_bytes(b"5")
            before = _peak()
    return call(), None if before is None else max(_peak() - before, 0)


def _peak() -> int:
    return int(re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())[0]) * 1024
