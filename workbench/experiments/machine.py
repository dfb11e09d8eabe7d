"""What a measurement was made on."""

import platform
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil

from workbench import devices
from workbench.version import __version__


@cache
def host() -> str:
    """It leaves out the host's name, since logs and reports are sent to others."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text("utf-8")):
            processor = found[1].strip()
    memory = psutil.virtual_memory().total / 2**30
    return f"{processor}, {devices.cores()} cores, {memory:.0f} GiB, {platform.system()}"


@cache
def versions() -> dict[str, str]:
    return {
        "jax": version("jax"),
        "jaxlib": version("jaxlib"),
        "python": platform.python_version(),
        "workbench": __version__,
    }


def described(count: int = 1) -> dict[str, str]:
    """For work that is spread over `count` devices."""
    device = devices.current()
    kind = f"{count} × " * (count > 1) + device.device_kind
    own = {"device": devices.name_of(device), "device_kind": kind, "machine": host()}
    return own | versions()
