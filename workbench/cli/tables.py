"""Measurements as text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

_BENCH = "{:<16} {:<7} {:>9} {:>9} {:>9} {:>9} {:>13} {:>19} {:>7}"
BENCH_HEADER = _BENCH.format(
    "program",
    "size",
    "eager",
    "jit(grad)",
    "no phi",
    "with phi",
    "compile, s",
    "temporary memory",
    "error",
)


def _scaled(x: float | None, units: Sequence[str], step: int) -> str:
    if x is None or math.isnan(x):
        return "-"
    for unit in units:
        if x < 999.5 or unit == units[-1]:
            break
        x /= step
    return f"{x:.3g} {unit}" if x < 999.5 else f"{x:.0f} {unit}"


def duration(seconds: float | None) -> str:
    return _scaled(None if seconds is None else seconds * 1e6, ("us", "ms", "s"), 1000)


def memory(size: float | None) -> str:
    return _scaled(size, ("B", "kB", "MB", "GB"), 1000)


def times(ratio: float) -> str:
    return (
        f"{ratio:.2f}x" if ratio < 9.995 else f"{ratio:.1f}x" if ratio < 99.95 else f"{ratio:.0f}x"
    )


def comparison(table: pd.DataFrame) -> str:
    columns = {
        "variant": table.variant,
        "time": table.time_s.map(duration),
        "speedup": table.speedup.map(times),
        "95% interval": table.speedup_low.map(times) + " to " + table.speedup_high.map(times),
        "compile": table.compile_s.map(duration),
        "temporary memory": table.temp_bytes.map(memory),
        "error": table.error.map("{:.0e}".format),
    }
    return str(pd.DataFrame(columns).to_string(index=False))


def bench_row(row: Mapping[str, Any]) -> str:
    return _BENCH.format(
        row["program"],
        row["size"],
        duration(row["eager_s"]),
        duration(row["jit_s"]),
        times(row["without_phi"]),
        times(row["with_phi"]),
        f"{row['jit_compile_s']:.1f} -> {row['compile_s']:.1f}",
        f"{memory(row['jit_temp_bytes'])} -> {memory(row['temp_bytes'])}",
        f"{row['error']:.0e}",
    )
