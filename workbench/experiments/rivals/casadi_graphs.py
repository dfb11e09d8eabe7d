"""A program as a CasADi graph. A loop is written out, or is a nest of calls of its step."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from workbench.compiler.ir.dataflow import active_positions, free_values
from workbench.compiler.ir.nodes import Branch, Loop, Op, Region, Value
from workbench.compiler.ir.table import definition
from workbench.experiments.rivals.casadi_spellings import column, held, spelled
from workbench.experiments.rivals.portable import Unsupported, block_length

#: The most operations that a step, or a few steps together, may have as a graph of scalars.
_LARGEST_SCALAR_GRAPH = 4000
#: Forward mode wins for up to so many numbers.
_MOST_FORWARD = 8


def scalar_work(region: Region) -> float:
    """The nodes that it would have as a graph of scalars."""

    def work(op: Op) -> float:
        if op.regions:
            times = 1 if not isinstance(op, Loop) else np.inf if op.length is None else op.length
            return times * (1 + sum(map(scalar_work, op.regions)))
        entry = definition(op)
        return op.args[2].size if op.kind == "put" else 0 if entry.moves else entry.units(op)

    return sum(map(work, region.ops))


def suits_forward(loop: Loop) -> bool:
    count = sum(x.size for x in [*loop.args, *free_values(loop.body)] if x.active)
    return 0 < count <= _MOST_FORWARD and not any(x.active for x, _ in loop.reads)


def _ends(columns: Iterable[Any]) -> list[int]:
    return [0, *accumulate(x.numel() for x in columns)]


class _Steps(NamedTuple):
    """`length` iterations: from states, rows and what is shared, to states and written rows."""

    function: Any
    length: int
    states: int
    rows: int


@dataclass(frozen=True)
class Graph:
    #: The calls at each level of a loop's nest; or 0 to write loops out.
    fan: int
    #: The outermost loops carry their derivatives, where those are few.
    is_forward: bool = False
    #: Whether a step may be a graph of scalars, in which `stop_gradient` does nothing.
    has_scalars: bool = True
    #: The most steps that are written out as one graph of scalars.
    unrolled: int = 10

    def run(self, region: Region, args: Sequence[Any], env: dict[Value, Any]) -> list[Any]:
        """`env` has the free values. What is known in advance is a NumPy array."""
        env.update(zip(region.params, args, strict=True))
        for op in region.ops:
            found = self._results(op, [env.get(x, x.const) for x in op.args], env)
            env.update(zip(op.results, found, strict=True))
        return [env.get(x, x.const) for x in region.results]

    def _results(self, op: Op, args: list[Any], env: dict[Value, Any]) -> list[Any]:
        is_known = all(isinstance(x, np.ndarray | np.generic) for x in args)
        if isinstance(op, Branch):
            if is_known:
                return self.run(op.regions[min(max(int(args[0]), 0), len(op.regions) - 1)], [], env)
            found, *others = (map(column, self.run(arm, [], env)) for arm in op.regions)
            for k, own in enumerate(others, 1):
                found = map(ca.if_else, [args[0] >= k] * len(op.results), own, found)
            return list(found)
        if isinstance(op, Loop):
            if op.length is None:
                raise Unsupported("it has a while loop, and a graph has a fixed number of steps")
            if self.fan and op.length:
                return self._folded(op, op.length, list(map(column, args)), env)
            return self._unrolled(op, op.length, args, env)
        if is_known and (fold := definition(op).fold):
            with np.errstate(all="ignore"):
                return [np.asarray(fold(*args, **op.params), op.result.dtype)]
        return spelled(op, list(map(column, args)))

    def _unrolled(
        self, loop: Loop, count: int, args: list[Any], env: dict[Value, Any]
    ) -> list[Any]:
        state, written, step = args[: loop.carried], [], -1 if loop.reverse else 1
        arrays = [
            x if isinstance(x, np.ndarray) else ca.vertsplit(x, row.size)
            for x, (_, row) in zip(args[loop.carried :], loop.reads, strict=True)
        ]
        for k in range(count)[::step]:
            results = self.run(loop.body, [*state, *(x[k] for x in arrays)], env)
            state = results[: loop.carried]
            written.append(results[loop.carried :])
        stacks = ([column(x[k]) for x in written[::step]] for k in range(len(loop.writes)))
        return [*state, *(ca.vertcat(*x) for x in stacks)]

    def _step(self, loop: Loop, shared: list[Value]) -> _Steps:
        """As a graph of scalars if that is small, and can be made."""
        inputs, inner = [*loop.body.params, *shared], replace(self, is_forward=False)

        def step(kind: Any, graph: Graph) -> _Steps:
            symbols = [kind.sym("x", x.size) for x in inputs]
            env, count = dict(zip(inputs, symbols, strict=True)), len(loop.body.params)
            results = [
                ca.densify(kind(column(x))) for x in graph.run(loop.body, symbols[:count], env)
            ]
            flags = [x.active for x in inputs], [x.active for x in loop.results]
            return _Steps(_function(symbols, results, *flags), 1, loop.carried, len(loop.reads))

        if self.has_scalars and scalar_work(loop.body) <= _LARGEST_SCALAR_GRAPH:
            with suppress(Unsupported):
                return step(ca.SX, Graph(0))
        return step(ca.MX, inner)

    def _folded(self, loop: Loop, count: int, args: list[Any], env: dict[Value, Any]) -> list[Any]:
        shared = free_values(loop.body)
        step, args = self._step(loop, shared), [*args, *(column(env[x]) for x in shared)]

        def in_order(rows: Any) -> Any:
            return rows[:, ::-1] if loop.reverse else rows

        for k, (_, row) in enumerate(loop.reads, loop.carried):
            args[k] = in_order(ca.reshape(args[k], row.size, count))
        args, varied = list(map(ca.MX, args)), list(active_positions([*loop.args, *shared]))
        if self.is_forward and suits_forward(loop):
            results, derivatives = self._forward(step, count, args, varied)
            # This is zero, and leads the derivative of what follows to the loop's arguments.
            change = ca.vertcat(*(args[k] - held(args[k]) for k in varied))
            for k, x in derivatives.items():
                gain = change.T @ ca.reshape(held(x), change.numel(), -1)
                results[k] = held(results[k]) + ca.reshape(gain, results[k].shape)
        else:
            # Inlined, the outermost level is not computed again.
            results = self._repeated(step, count).function.call(args, True)
        return [*results[: loop.carried], *(ca.vec(in_order(x)) for x in results[loop.carried :])]

    def _forward(
        self, step: _Steps, count: int, args: list[Any], varied: list[int]
    ) -> tuple[list[Any], dict[int, Any]]:
        """The loop's results; and by their positions, their derivatives by the `varied` arguments.

        CasADi's own forward mode would compute the value again at each level of the nest.
        """
        function, states = step.function, step.states
        kind = ca.SX if function.is_a("SXFunction") else ca.MX
        symbols = [kind.sym("x", function.size1_in(k)) for k in range(function.n_in())]
        results, ends = function.call(symbols, True), _ends(symbols[k] for k in varied)
        seeds = dict(zip(varied, ca.vertsplit(ca.DM.eye(ends[-1]), ends), strict=True))
        changed = [k for k in range(len(results)) if function.is_diff_out(k)]
        moving = [k for k in changed if k < states]
        derivatives = {k: kind.sym("derivatives", symbols[k].numel() * ends[-1]) for k in moving}
        tangents = {k: kind(x) for k, x in seeds.items()}
        tangents |= {k: ca.reshape(x, ends[-1], -1).T for k, x in derivatives.items()}
        by, along = (ca.vertcat(*(x[k] for k in tangents)) for x in (symbols, tangents))
        whole = ca.jtimes(ca.vertcat(*(results[k] for k in changed)), by, along)
        parts = ca.vertsplit(whole, _ends(results[k] for k in changed))
        moved, first = [ca.densify(ca.vec(x.T)) for x in parts], len(moving)
        both = _function(
            [*derivatives.values(), *symbols], [*moved[:first], *results, *moved[first:]]
        )
        zeros = {k: ca.DM.zeros(symbols[k].numel(), ends[-1]) for k in moving}
        starts = [ca.MX(ca.vec(ca.densify((zeros | seeds)[k].T))) for k in moving]
        steps = self._repeated(_Steps(both, 1, first + states, step.rows), count)
        found = steps.function.call(
            [*starts, *(held(x) if k in seeds else x for k, x in enumerate(args))]
        )
        last = first + len(results)
        return found[first:last], dict(zip(changed, found[:first] + found[last:], strict=True))

    def _repeated(self, steps: _Steps, times: int) -> _Steps:
        function = steps.function
        fits = _LARGEST_SCALAR_GRAPH // max(function.n_instructions(), 1)
        is_unrolled = steps.length == 1 and function.is_a("SXFunction") and fits > 1
        fan, kind = (min(fits, self.unrolled), ca.SX) if is_unrolled else (self.fan, ca.MX)
        if times <= fan:
            return _chained([steps] * times, kind)
        fan = block_length(times, fan)
        blocks, rest = divmod(times, fan)
        whole = self._repeated(_chained([steps] * fan, kind), blocks)
        return _chained([whole, _chained([steps] * rest, kind)], ca.MX) if rest else whole


def _function(inputs: list[Any], results: list[Any], *flags: Sequence[bool]) -> Any:
    options = {"cse": True, **dict(zip(("is_diff_in", "is_diff_out"), flags, strict=False))}
    return ca.Function("steps", inputs, results, options)


def _chained(parts: list[_Steps], kind: Any) -> _Steps:
    function, _, states, rows = parts[0]
    if len(parts) == 1:
        return parts[0]
    ends, scanned = [0, *accumulate(x.length for x in parts)], range(states, states + rows)
    symbols = [
        kind.sym("x", function.size1_in(k), ends[-1] if k in scanned else 1)
        for k in range(function.n_in())
    ]
    state, pieces, written = symbols[:states], [ca.horzsplit(symbols[k], ends) for k in scanned], []
    for k, part in enumerate(parts):
        results = part.function.call([*state, *(x[k] for x in pieces), *symbols[scanned.stop :]])
        state = results[:states]
        written.append(results[states:])
    results = [*state, *(ca.horzcat(*x) for x in zip(*written, strict=True))]
    whole = _function(symbols, results, function.is_diff_in(), function.is_diff_out())
    return _Steps(whole, ends[-1], states, rows)
