"""What is known of the back end: a few rates, and a few facts that are probed from XLA.

The rates are fixed for each kind of device, and no probe is timed, so the defaults are repeatable.
"""

import hashlib
import json
import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jaxlib.version
import platformdirs

from workbench import devices
from workbench.compiler.backends.cpu.machine import Machine, host
from workbench.compiler.backends.cuda.card import H100, Card
from workbench.compiler.cost.probes import PROBES

#: It is part of a cache file's name, and changes whenever a probe does.
_PROBES_VERSION = 3
NANOSECOND = 1e-9
#: About the threads that a large card runs at once, with each waiting for its last instruction.
_CARD_LANES = 2**15


class Facts(Mapping[str, Any]):
    """Each fact is probed when it is first needed, and then kept in a file."""

    def __init__(self, path: Path | None) -> None:
        self.path, self._lock = path, threading.Lock()
        self._known: dict[str, Any] = {}
        # A cache that is missing, damaged or read-only costs only the probes.
        with suppress(OSError, ValueError, AttributeError):
            stored = json.loads(path.read_bytes() if path else "{}").items()
            self._known = {name: x for name, x in stored if isinstance(x, int | float)}

    def __getitem__(self, name: str) -> Any:
        with self._lock:
            if name not in self._known:
                self._known[name] = PROBES[name]()
                with suppress(OSError):
                    self._save()
            return self._known[name]

    def _save(self) -> None:
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps(self._known), "utf-8")

    def __iter__(self) -> Iterator[str]:
        return iter(PROBES)

    def __len__(self) -> int:
        return len(PROBES)


@dataclass(frozen=True, eq=False)
class Target:
    """The rates are in seconds. `probes` says what each of the `facts` means."""

    #: "cpu", "gpu" or "tpu".
    platform: str
    #: Starting a kernel; and a small array's kernel inside a loop that is one kernel.
    launch: float
    inlined_launch: float
    #: A conditional, or the test of a while loop, whose flag an accelerator's host must wait for.
    stall: float
    #: What a product or a factorisation costs on top if a library does it.
    library_call: float
    #: What a call costs on top if XLA hands it to other threads, which then halve its time.
    hand_over: float
    #: A byte that goes to memory and comes back, as one of a tape does.
    byte: float
    #: The same in a tape far over `cached_bytes`; and in one of over `pooled_bytes`, which the
    #: system maps afresh for each call.
    far_byte: float
    cached_bytes: float
    fresh_byte: float
    pooled_bytes: float
    #: For one element of a long array.
    flop: float
    division: float
    transcendental: float
    multiply_add: float
    #: From an addition's operands to its result.
    latency: float
    #: An element that is read and added, by a product with a vector and by a sum down the rows.
    vector_product: float
    column_sum: float
    #: Compiling an operation and its derivative, shared among the calls of a long job.
    compiling: float
    #: An operation on one number takes as long as one on this many.
    vector_length: int
    #: An executable with fewer operations, with each loop's body counted once, is not handed over.
    inline_operations: int
    facts: Mapping[str, Any] = field(repr=False)
    #: The processor that kernels of our own are made for, if they are.
    machine: Machine | Card | None = field(default=None, repr=False)
    #: These are the rates inside such a kernel.
    is_kernel: bool = field(default=False, repr=False)

    @property
    def lowering(self) -> str:
        """The platform by the name that JAX lowers for."""
        return self.platform if self.platform != "gpu" else "cuda" if self.machine else "rocm"

    @property
    def fuses_arrays(self) -> bool:
        """Whether kernels of our own also take code with no loop. On a GPU, XLA's do that well."""
        return isinstance(self.machine, Machine)

    @cached_property
    def in_kernels(self) -> "Target":
        """The rates inside a kernel of our own, where nothing is launched.

        They are those of one of a CPU's threads; or of all of a GPU's, taken as a vector's lanes.
        """
        assert self.machine is not None
        inside = replace(
            self, is_kernel=True, launch=0, inlined_launch=0, stall=0, library_call=0, hand_over=0
        )
        if isinstance(self.machine, Card):
            rates = _arithmetic(2 * NANOSECOND / _CARD_LANES, _CARD_LANES)
            return replace(inside, latency=4 * NANOSECOND, **rates)
        width = self.machine.vector_bytes // 8
        rates = _arithmetic(0.15 * NANOSECOND / width, width)
        return replace(
            inside,
            byte=0.03 * NANOSECOND,
            far_byte=0.12 * NANOSECOND,
            latency=0.8 * NANOSECOND,
            **rates,
        )

    def taping(self, nbytes: float) -> float:
        """For a byte of a tape of this size."""
        if nbytes > self.pooled_bytes:
            return self.fresh_byte
        return self.byte + (self.far_byte - self.byte) * (
            1 - min(1, 2 * self.cached_bytes / max(nbytes, 1))
        )

    def described(self) -> dict[str, Any]:
        own = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        return {name: "any" if x == math.inf else x for name, x in {**own, **self.facts}.items()}


def _arithmetic(instruction: float, width: int) -> dict[str, Any]:
    """A kernel's rates, from the time of an instruction for one of its `width` lanes."""
    counts = {"flop": 1, "division": 8, "transcendental": 30, "multiply_add": 1}
    counts |= {"vector_product": 2, "column_sum": 2}
    return {name: n * instruction for name, n in counts.items()} | {"vector_length": width}


def cpu(facts: Mapping[str, Any]) -> Target:
    return Target(
        "cpu",
        launch=100 * NANOSECOND,
        inlined_launch=2.5 * NANOSECOND,
        stall=0,
        library_call=400 * NANOSECOND,
        hand_over=80_000 * NANOSECOND,
        byte=0.1 * NANOSECOND,
        far_byte=0.5 * NANOSECOND,
        cached_bytes=2**20,
        fresh_byte=0.6 * NANOSECOND,
        pooled_bytes=2**25,
        flop=0.07 * NANOSECOND,
        division=0.35 * NANOSECOND,
        transcendental=2 * NANOSECOND,
        multiply_add=0.05 * NANOSECOND,
        latency=1 * NANOSECOND,
        vector_product=0.2 * NANOSECOND,
        column_sum=0.4 * NANOSECOND,
        compiling=50 * NANOSECOND,
        vector_length=4,
        inline_operations=1000,
        facts=facts,
        machine=host(),
    )


def accelerator(platform: str, card: Card | None = H100) -> Target:
    """Orders of magnitude for a GPU or TPU, where each kernel of each iteration is launched.

    A GPU that is not NVIDIA's has no `card`.
    """
    facts = {"kernel_bytes": 0, "stream_bytes": math.inf, "keeps_barriers": True}
    return Target(
        platform,
        launch=5000 * NANOSECOND,
        inlined_launch=0,
        # A TPU runs its own control flow.
        stall=20_000 * NANOSECOND * (platform == "gpu"),
        library_call=5000 * NANOSECOND,
        hand_over=0,
        byte=0.002 * NANOSECOND,
        far_byte=0.002 * NANOSECOND,
        cached_bytes=2**25,
        fresh_byte=0.002 * NANOSECOND,
        pooled_bytes=math.inf,
        flop=0.001 * NANOSECOND,
        division=0.002 * NANOSECOND,
        transcendental=0.004 * NANOSECOND,
        multiply_add=0.0001 * NANOSECOND,
        latency=0,
        vector_product=0.005 * NANOSECOND,
        column_sum=0.005 * NANOSECOND,
        compiling=50 * NANOSECOND,
        vector_length=1000,
        inline_operations=0,
        facts=dict.fromkeys(PROBES, False) | facts,
        machine=card if platform == "gpu" else None,
    )


@cache
def _of(device: Any) -> Target:
    platform, kind = device.platform, device.device_kind
    if devices.lowering_platform(device) == "cuda":
        capability = round(10 * float(device.compute_capability))
        return accelerator(platform, Card(kind, capability, device.local_hardware_id or 0))
    if platform != "cpu":
        return accelerator(platform, None)
    # XLA's flags, and whether it has more than one thread, change what it does too.
    setting = _PROBES_VERSION, kind, os.environ.get("XLA_FLAGS"), devices.cores() > 1
    digest = hashlib.blake2b(repr(setting).encode(), digest_size=4).hexdigest()
    name = f"jaxlib-{jaxlib.version.__version__}-{platform}-{digest}.json"
    folder = _cache_folder()
    return cpu(Facts(folder and folder / name))


def _cache_folder() -> Path | None:
    """None for a user who has no home, as in some containers."""
    with suppress(RuntimeError, KeyError):
        folder = platformdirs.user_cache_path("phi-workbench")
        return folder if folder.is_absolute() else None
    return None


_assumed: ContextVar[Target | None] = ContextVar("target", default=None)


def current() -> Target:
    """That of JAX's default device, unless another is assumed."""
    return _assumed.get() or _of(devices.current())


def for_lowering(platform: str) -> Target:
    """That of a platform that JAX is lowering for, whether or not it has such a device."""
    own = (x for x in devices.present().values() if devices.lowering_platform(x) == platform)
    if device := next(own, None):
        return _of(device)
    if platform == "cpu":
        return cpu(accelerator(platform).facts)
    kind = "gpu" if platform in ("cuda", "rocm") else platform
    return accelerator(kind, H100 if platform == "cuda" else None)


@contextmanager
def assuming(target: Target) -> Iterator[None]:
    """Within this, the defaults are those for `target`. The code still runs on the real device."""
    token = _assumed.set(target)
    try:
        yield
    finally:
        _assumed.reset(token)
