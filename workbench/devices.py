"""The device that programs are compiled for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax

#: "cpu", "gpu" or "tpu", with an optional number as in "gpu:1"; or one of `jax.devices()`.
DeviceLike = Any

_SUPPORT = {"cpu": "jax", "gpu": '"jax[cuda13]"', "tpu": '"jax[tpu]"'}
PLATFORMS = tuple(_SUPPORT)
_POOL_FRACTIONS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


class DeviceError(ValueError):
    """The device that was asked for is not there."""


def present() -> dict[str, Any]:
    """Each device of this process, by the name that selects it."""
    found = {}
    for platform in PLATFORMS:
        with suppress(RuntimeError):
            for k, device in enumerate(jax.local_devices(backend=platform)):
                found[f"{platform}:{k}" if k else platform] = device
    return found


def current() -> Any:
    """JAX's default device, which `jax.default_device` may have set for this thread."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def backend() -> str:
    return str(current().platform)


def lowering_platform(device: Any) -> str:
    """The name that JAX lowers for. A GPU's is "cuda" or "rocm"."""
    if device.platform != "gpu":
        return str(device.platform)
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_bytes(device: Any, *, is_for_another_process: bool = False) -> int | None:
    """What is left of an accelerator's own memory. None for a device that uses the host's.

    This process draws on a pool, which by default takes three quarters of a card from the start.
    Another has only what is outside that.
    """
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return None
    own: int = stats["bytes_limit"] - stats["bytes_in_use"]
    if not is_for_another_process:
        return own
    fraction = next(filter(None, map(os.environ.get, _POOL_FRACTIONS)), 0.75)
    card = int(stats["bytes_limit"] / float(fraction))
    return max(0, min(own, card - int(stats.get("pool_bytes", stats["bytes_limit"]))))


def name_of(device: Any) -> str:
    return next((name for name, each in present().items() if each == device), str(device.platform))


def resolved(device: DeviceLike) -> Any:
    if device is None or isinstance(device, jax.Device):
        return device or current()
    name, found = str(device).lower().removesuffix(":0"), present()
    if name in found:
        return found[name]
    platform = name.partition(":")[0]
    message = f"there is no device {device!r}; this machine has: {', '.join(found)}"
    if platform in _SUPPORT and platform not in found:
        message += (
            f". If it has a {platform.upper()}, add support with: pip install "
            f"{_SUPPORT[platform]}, and see that JAX_PLATFORMS does not leave it out"
        )
    raise DeviceError(message)


@contextmanager
def using(device: DeviceLike) -> Iterator[None]:
    """Within this, `device` is the default one. None leaves the default as it is."""
    if device is None:
        yield
        return
    with jax.default_device(resolved(device)):
        yield
