"""The rates of this machine, which are measured when a process first needs them.

Each is the best of many brief samples on one core, times the cores. Other work can only make a
sample slower, and is unlikely to touch them all; it would slow any sample that needed every core.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import psutil

from workbench import devices
from workbench.compiler.backends.cpu.machine import host
from workbench.diagnostics.roofline.operations import ADDITION, MULTIPLICATION, Unit
from workbench.diagnostics.roofline.probes import PRECISIONS, Probe, probes

_TURNS, _ROUNDS, _SAMPLE_SECONDS = 4, 30, 40e-6
_FEWEST_ITERATIONS, _STATE_BYTES = 256, 2**12
#: One core's part of the data is rounded down to a power of two between these.
_FEWEST_BYTES, _MOST_BYTES = 2**14, 2**26
#: The bytes that one sample reads, and all of them.
_READ_AT_ONCE, _READ_IN_ALL = 2**22, 2**28
_ALIGNMENT = 64
#: The clock may run this much faster for a program than it did for a probe.
_CLOCK_SPREAD = 1.05


@dataclass(frozen=True)
class Rates:
    """Both mappings are in seconds, by the unit and the bytes of its numbers."""

    #: For one operation among many independent ones, with every core at work.
    throughput: Mapping[tuple[Unit, int], float]
    #: From an operand to the result.
    latency: Mapping[tuple[Unit, int], float]
    #: From the size of some data to the bytes of it that all the cores can read in a second.
    bandwidth: Callable[[float], float]


def _cores() -> int:
    """Two threads of one core share its arithmetic units."""
    return min(devices.cores(), psutil.cpu_count(logical=False) or devices.cores())


def _aligned(nbytes: int) -> np.ndarray:
    """It is written to, since pages that never are would all be one page of zeros."""
    data = np.ones(nbytes + _ALIGNMENT, np.uint8)
    return data[-data.ctypes.data % _ALIGNMENT :][:nbytes]


def _seconds(probe: Probe, data: np.ndarray, iterations: int) -> float:
    address, start = data.ctypes.data, time.perf_counter()
    probe.run(address, iterations)
    return (time.perf_counter() - start) / _CLOCK_SPREAD


#: By its unit and precision, the least time that any sample has found for one operation.
_throughput: dict[tuple[Unit, int], float] = {}
_latency: dict[tuple[Unit, int], float] = {}
#: The same for one byte, by the size of the data.
_reading: dict[int, float] = {}


def measured(*, again: bool = False) -> Rates:
    """With `again`, more samples are taken, and each rate is the best of all so far."""
    if again or len(_throughput) < len(probes(host()).throughput):
        # Wide vectors may slow the clock for a while, so the scalar probes have turns of their own.
        for _ in range(_TURNS):
            _sample(probes(host()).latency, _latency)
            _sample(probes(host()).throughput, _throughput)
        for nbytes in list(_reading):
            _reading[nbytes] = min(_reading[nbytes], _seconds_per_byte(nbytes))
    throughput = {key: took / _cores() for key, took in _throughput.items()}
    for size in PRECISIONS:
        # A multiplier can add too.
        keys = (ADDITION, size), (MULTIPLICATION, size)
        throughput[keys[0]] = min(throughput[key] for key in keys)
    return Rates(throughput, dict(_latency), _bandwidth)


def _sample(own: Mapping[tuple[Unit, int], Probe], best: dict[tuple[Unit, int], float]) -> None:
    """The probes alternate, so that a busy moment costs each only a few of its samples."""
    state = _aligned(_STATE_BYTES)
    for key, probe in list(own.items()) * _ROUNDS:
        state.view(f"f{key[1]}")[:] = 1.1
        known = best.get(key, math.inf)
        iterations = max(_FEWEST_ITERATIONS, int(_SAMPLE_SECONDS / (known * probe.work)))
        best[key] = min(known, _seconds(probe, state, iterations) / (iterations * probe.work))


def _bandwidth(nbytes: float) -> float:
    """A program is timed in repeated calls, so its data stay in the nearest cache that they fit."""
    own = min(max(nbytes / _cores(), _FEWEST_BYTES), _MOST_BYTES)
    if (size := 2 ** int(math.log2(own))) not in _reading:
        _reading[size] = _seconds_per_byte(size)
    return _cores() / _reading[size]


def _seconds_per_byte(nbytes: int) -> float:
    probe = probes(host()).reading
    data, best = _aligned(nbytes + probe.work), math.inf
    iterations = _READ_AT_ONCE // probe.work
    for start in range(0, _READ_IN_ALL // probe.work, iterations):
        data.view(np.int64)[:2] = start, nbytes // probe.work - 1
        best = min(best, _seconds(probe, data, iterations))
    return best / _READ_AT_ONCE
