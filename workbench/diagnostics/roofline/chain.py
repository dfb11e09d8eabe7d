"""The critical path: the longest chain of operations of which each waits for the one before.

Each element of a small array has its own time of being ready. A large array has one time, that of
its earliest element, and so has what is read or written at an index that the data decide.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from workbench.compiler.ir.constants import foldable
from workbench.compiler.ir.dataflow import operands, users
from workbench.compiler.ir.nodes import Loop, Op, Region, Value, kind_of
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.ir.table import definition, is_native, likeness
from workbench.diagnostics.roofline.iterations import Runs
from workbench.diagnostics.roofline.operations import (
    ADDITION,
    MULTIPLICATION,
    Unit,
    counts_of,
    precision_of,
)

#: The seconds from an operand to the result, by the unit and the bytes of its numbers.
Latencies = Mapping[tuple[Unit, int], float]
#: One time for a whole array, or an array of its shape.
Times = Any

_LARGEST_FOLLOWED = 4096
#: A loop's pace is taken between these iterations. Their difference is a multiple of the periods
#: that recurrences have as a rule.
_SETTLED, _FOLLOWED = 2, 8
_ALWAYS = -math.inf


def chain_seconds(program: Region, runs: Runs, latencies: Latencies) -> float:
    ready: dict[Value, Times] = dict.fromkeys(program.params, 0.0)
    results = _Path(program, runs, latencies).through(program, ready)
    return max((float(np.max(x, initial=0)) for x in results), default=0.0)


def _earliest(times: Times) -> float:
    return float(times.min(initial=math.inf)) if isinstance(times, np.ndarray) else float(times)


def _each(times: Times, x: Value) -> Times:
    is_whole = isinstance(times, np.ndarray) and times.shape == x.shape
    return times if is_whole else np.broadcast_to(times, x.shape)


def _summed(times: Times, x: Value, axes: Sequence[int], latency: float) -> Times:
    """A tree needs its whole depth after the first term, and one addition after the last."""
    depth = math.ceil(math.log2(max(math.prod(x.shape[k] for k in axes), 1)))
    if not np.ndim(times):
        return times + depth * latency
    each, axes = _each(times, x), tuple(axes)
    return np.maximum(each.min(axes) + depth * latency, each.max(axes) + min(depth, 1) * latency)


def _padded(op: Op, times: Times, padding: Times) -> Times:
    x, found = op.args[0], np.full(op.result.shape, padding)
    spans = zip(op.params["padding_config"], op.result.shape, strict=True)
    found[tuple(slice(low, n - high, gap + 1) for (low, high, gap), n in spans)] = _each(times, x)
    return found


def _moved(op: Op, data: dict[int, Times]) -> Times | None:
    """What moves elements to known places moves their times. `data` lacks only the indices."""
    entry, indices = definition(op), [x for k, x in enumerate(op.args) if k not in data]
    if kind_of(op) == "pad" and np.min(op.params["padding_config"], initial=0) >= 0:
        return _padded(op, *data.values())
    if entry.moves and entry.fold and op.result.type.is_float and all(map(foldable, indices)):
        given = (_each(data[k], x) if k in data else x.const for k, x in enumerate(op.args))
        return entry.fold(*given, **op.params)
    return None


class _Path:
    def __init__(self, program: Region, runs: Runs, latencies: Latencies) -> None:
        self._runs, self._latencies = runs, latencies
        self._users = users(op for op in program.walk() if not op.regions)
        self._delays: dict[Op, float] = {}
        self._paces: dict[Loop, list[Times]] = {}

    def through(self, region: Region, ready: dict[Value, Times]) -> list[Times]:
        """When its results are ready. A value that is not in `ready` is never waited for."""
        for op in region.ops:
            if isinstance(op, Loop):
                start = max((_earliest(ready.get(x, _ALWAYS)) for x in operands(op)), default=0)
                iterations = self._runs[op.body] / (self._runs[region] or math.inf)
                found = [start + iterations * pace for pace in self._pace(op)]
            elif op.regions:
                taken = [x for x in op.regions if self._runs[x]] or op.regions
                arms = zip(*(self.through(x, ready) for x in taken), strict=True)
                found = [reduce(np.minimum, times) for times in arms]
            elif any(x in ready for x in op.args) and all(x.size for x in (*op.args, *op.results)):
                found = [self._result(op, [ready.get(x, _ALWAYS) for x in op.args])]
                found *= len(op.results)
            else:
                continue
            ready |= dict(zip(op.results, found, strict=True))
        return [ready.get(x, _ALWAYS) for x in region.results]

    def _pace(self, loop: Loop) -> list[Times]:
        """How much later each result is for each iteration, once the loop has settled."""
        if loop not in self._paces:
            history: list[list[Times]] = [[0.0] * loop.carried]
            for _ in range(_FOLLOWED):
                state = dict(zip(loop.body.params[: loop.carried], history[-1], strict=False))
                history.append(self.through(loop.body, state))
            paces = [
                np.maximum(np.subtract(late, np.maximum(early, 0)), 0) / (_FOLLOWED - _SETTLED)
                for early, late in zip(history[_SETTLED], history[-1], strict=True)
            ]
            # A stacked result is ready when its last row is.
            self._paces[loop] = paces[: loop.carried] + list(map(_earliest, paces[loop.carried :]))
        return self._paces[loop]

    def _result(self, op: Op, times: list[Times]) -> Times:
        entry = likeness(op)
        is_large = any(x.size > _LARGEST_FOLLOWED for x in (*op.args, *op.results))
        times = list(map(_earliest, times)) if is_large else times
        if entry.kind == "select":
            # It may become a branch, which does not wait for the operand that it passes over.
            return _each_or_one(np.maximum(times[0], reduce(np.minimum, times[1:])), op.result)
        if entry.elementwise:
            return _each_or_one(reduce(np.maximum, times), op.results[0]) + self._delay(op)
        if is_native(op) and entry.combines:
            return _summed(times[0], op.args[0], op.params["axes"], self._addition(op))
        if op.kind == "dot":
            return self._product(op, times)
        data = {k: times[k] for k, x in enumerate(op.args) if x.dtype == op.args[0].dtype}
        moved = None if is_large else _moved(op, data)
        return min(map(_earliest, data.values())) if moved is None else moved

    def _product(self, op: Op, times: list[Times]) -> Times:
        *sides, out = subscripts_of(op)
        found = []
        for own, x, indices in zip(times, op.args, sides, strict=True):
            summed = [k for k, index in enumerate(indices) if index not in out]
            rest = _summed(own, x, summed, self._addition(op))
            if np.ndim(rest):
                kept = [index for index in indices if index in out]
                ordered = np.transpose(rest, [kept.index(k) for k in out if k in kept])
                rest = np.expand_dims(ordered, [k for k, i in enumerate(out) if i not in kept])
            found.append(rest)
        return _each_or_one(np.maximum(*found), op.result)

    def _addition(self, op: Op) -> float:
        return self._latencies[ADDITION, precision] if (precision := precision_of(op)) else 0

    def _delay(self, op: Op) -> float:
        """That of its slowest unit. A product that is fused with a sum adds none."""
        if op not in self._delays:
            precision = precision_of(op)
            units = {unit for unit, count in (counts_of(op) or {}).items() if count}
            if MULTIPLICATION in units and self._is_added(op.results[0]):
                units.remove(MULTIPLICATION)
            if len(units) > 1 and kind_of(op) == "div":
                units = {MULTIPLICATION}
            own = (self._latencies[unit, precision] for unit in units if precision)
            self._delays[op] = max(own, default=0)
        return self._delays[op]

    def _is_added(self, x: Value) -> bool:
        return any(
            len(likeness(op).signs) > 1
            or likeness(op).combines == "add"
            or ((op.kind == "neg" or definition(op).moves) and self._is_added(op.result))
            for op in self._users.get(x, ())
        )


def _each_or_one(times: Times, x: Value) -> Times:
    return _each(times, x) if np.ndim(times) else times
