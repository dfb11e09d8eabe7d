"""Sharing the time of a call among the lines that its kernels come from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from workbench.compiler.backends.kernel.pairs import part_types
from workbench.compiler.backends.xla.events import Events, Times
from workbench.compiler.backends.xla.hlo import FREE, Computation, Instruction, Module, work_of
from workbench.compiler.cost import estimate
from workbench.compiler.cost.target import Target
from workbench.compiler.frontend.python.source import is_own_file
from workbench.compiler.ir.dataflow import cone
from workbench.compiler.ir.nodes import Loop, Op, Region, Source
from workbench.diagnostics.profile.labels import Labels

#: The profiler takes some microseconds and a few hundred bytes for each run of a kernel.
_MOST_RUNS, _PROFILER_SECONDS = 40_000, 10e-6
#: Few kernels are quicker than the first. The profiler distorts any that is under the second.
_QUICKEST, _BRIEF = 200e-9, 10e-6
_MOST_CALLS, _BUDGET_SECONDS, _MANY_RUNS = 10, 0.3, 50
_DIVISIONS = ("divide", "sqrt", "rsqrt", "remainder")


class Place(NamedTuple):
    source: Source
    #: The lines of the loops that it runs in.
    loops: tuple[Source, ...]


class Sample(NamedTuple):
    place: Place
    seconds: float
    is_forward: bool
    #: Its kernel was not timed, or is a loop, or has much work of other lines too.
    is_estimate: bool
    #: What it was timed as a part of: a kernel, or "" for all those that are too brief to time.
    group: str


class _Node(NamedTuple):
    """An instruction of the HLO, with those that it runs."""

    instruction: Instruction
    place: Place
    #: How often a call runs it, as far as the HLO says; and the estimate for a run of it alone.
    runs: float
    seconds: float
    is_forward: bool
    inner: list["_Node"]
    #: It is in an arm that has a loop, beside one that has none.
    is_fallback: bool = False

    @property
    def name(self) -> str:
        return self.instruction.name

    def walk(self) -> Iterator["_Node"]:
        yield self
        for node in self.inner:
            yield from node.walk()

    def parts(self) -> dict[tuple[Place, bool], float]:
        """The estimated seconds of one run, by place and by whether it is of the forward pass."""
        found = defaultdict[tuple[Place, bool], float](float)
        for node in self.walk():
            found[node.place, node.is_forward] += node.seconds * (node.runs / self.runs)
        return found


def _kernels(nodes: Iterable[_Node], is_whole: Callable[[_Node], bool]) -> Iterator[_Node]:
    for node in nodes:
        is_kernel = node.instruction.opcode not in ("while", "call", "conditional")
        yield from [node] if is_kernel or is_whole(node) else _kernels(node.inner, is_whole)


class Shares:
    """An executable's kernels. Those that its first `values` results need are the forward pass."""

    def __init__(self, hlo: str, labels: Labels, on: Target, values: int) -> None:
        self._module, self._labels, self._on = Module(hlo), labels, on
        entry, self._has_open_loop = self._module.entry, False
        root = list(entry.values())[-1]
        forward = set(root.operands[:values] if root.opcode == "tuple" else [root.name])
        for x in reversed(entry.values()):
            forward.update(x.operands if x.name in forward else ())
        self._forward = forward
        self._nodes = [
            self._node(x, entry, Place(source, ()), 1, x.name in forward)
            for x, source in self._located(entry, None)
        ]

    def measured(self, call: Callable[[], Any], seconds: float) -> list[Sample]:
        """They add up to the `seconds` that a call takes with no profiler."""
        kernels, events = self._profiled(call, seconds)
        parts = {x.name: x.parts() for x in kernels}
        guessed = {
            name: events.runs[name] * (self._on.launch + sum(own.values()))
            for name, own in parts.items()
            if events.seconds.get(name, 0) < _BRIEF * events.runs[name]
        }
        times = {name: guessed.get(name) or events.seconds[name] for name in parts}
        # What is not accounted for is most likely in the loops that run a kernel at a time.
        repeated = {name: took for name, took in guessed.items() if events.runs[name] >= _MANY_RUNS}
        stretch = 1 + max(0, seconds - sum(times.values())) / (sum(repeated.values()) or 1)
        times |= {name: stretch * took for name, took in repeated.items()}
        scale, samples = seconds / (sum(times.values()) or 1), []
        for x in kernels:
            total, is_loop = sum(parts[x.name].values()), any(map(_is_loop, x.walk()))
            group = "" if x.name in guessed else x.name
            for (place, is_forward), part in parts[x.name].items():
                is_estimate = x.name in guessed or is_loop or part < 0.9 * total
                took = scale * times[x.name] * part / total
                samples += [Sample(place, took, is_forward, is_estimate, group)] * (took > 0)
        return samples

    def _profiled(self, call: Callable[[], Any], seconds: float) -> tuple[list[_Node], Times]:
        """The kernels that run. If they run too often to be profiled, none has a time."""
        kernels = list(_kernels(map(_usual, self._nodes), self._is_one_kernel))
        is_open = self._has_open_loop and any(x.runs > 1 for x in kernels)
        runs = min(float("inf") if is_open else sum(x.runs for x in kernels), seconds / _QUICKEST)
        if runs > max(_MOST_RUNS, min(10 * _MOST_RUNS, seconds / _BRIEF)):
            return kernels, Times({}, {x.name: x.runs for x in kernels})
        calls = max(
            1, min(_MOST_CALLS, int(_BUDGET_SECONDS / (seconds + runs * _PROFILER_SECONDS)))
        )
        events = Events.of(call, calls)

        def is_whole(node: _Node) -> bool:
            return all(x.name not in events for inner in node.inner for x in inner.walk())

        kernels = [_usual(x) for x in _kernels(self._nodes, is_whole) if x.name in events]
        return kernels, events.times(x.name for x in kernels)

    def _is_one_kernel(self, node: _Node) -> bool:
        """XLA marks some calls that it then does not compile whole."""
        x = node.instruction
        if x.opcode != "call" or "xla_cpu_small_call" not in x.attributes:
            return False
        calls = (y.instruction for y in node.walk() if y.instruction.opcode != "fusion")
        inside = (own for y in calls for own in self._module.called(y))
        return all(self._module.is_in_order(own, self._on.facts["stream_bytes"]) for own in inside)

    def _located(
        self, own: Computation, outer: Source | None
    ) -> Iterator[tuple[Instruction, Source]]:
        """One that XLA made, such as a copy, has the line of its reader, or of what it reads."""
        found = {x.name: self._labelled(x) for x in own.values()}
        for x in reversed(own.values()):
            found |= {name: found[x.name] for name in x.operands if not found.get(name)}
        for x in own.values():
            read = filter(None, map(found.get, x.operands))
            if source := found[x.name] or next(read, outer):
                found[x.name] = source
                yield from [(x, source)] * (x.opcode not in FREE)

    def _labelled(self, x: Instruction) -> Source | None:
        """Its own line, or else the last of those that it runs."""
        inside = (y for each in self._module.called(x) for y in reversed(each.values()))
        ours = region.walk() if (region := self._region(x)) else ()
        own = self._labels.source_in(x.attributes) or next(filter(None, map(_line, ours)), None)
        return own or next(filter(None, map(self._labelled, inside)), None)

    def _region(self, x: Instruction) -> Region | None:
        """What it computes, if it calls a kernel of ours."""
        return self._labels.kernels.get(x.attribute(r'custom_call_target="(\w+)"') or "")

    def _node(
        self, x: Instruction, own: Computation, at: Place, runs: float, is_forward: bool
    ) -> _Node:
        if region := self._region(x):
            forward = self._forward_ops(x, own, region) if is_forward else set()
            nodes = list(self._in_kernel(x, region, at, runs, forward.__contains__))
            return _Node(x, at, runs, self._on.flop, is_forward, nodes)
        arms, loops = self._module.called(x), at.loops
        times = 1 / max(len(arms), 1)
        if x.opcode == "while":
            known, loops = (
                x.trip_count or self._labels.iterations_in(x.attributes),
                (*loops, at.source),
            )
            times, self._has_open_loop = (
                known or estimate.ASSUMED_ITERATIONS,
                self._has_open_loop or not known,
            )
        inner = [
            [
                self._node(y, arm, Place(source, loops), runs * times, is_forward)
                for y, source in self._located(arm, at.source)
            ]
            for arm in arms
        ]
        nodes = _joined(inner)
        operands = [own[k] for k in x.operands if k in own]
        seconds = self._on.flop if nodes else self._seconds(x, operands)
        return _Node(x, at, runs, seconds, is_forward, nodes)

    def _forward_ops(self, call: Instruction, own: Computation, region: Region) -> set[Op]:
        """A kernel of ours may hold both passes. Its results tell them apart."""
        results = [x for x in region.results for _ in part_types(x.type)]
        taken = (x for x in own.values() if x.operands == [call.name] and x.name in self._forward)
        wanted = [results[int(k)] for x in taken if (k := x.attribute(r"index=(\d+)"))]
        return set(cone(region.ops, wanted or results))

    def _in_kernel(
        self,
        call: Instruction,
        region: Region,
        at: Place,
        runs: float,
        is_forward: Callable[[Op], bool],
    ) -> Iterator[_Node]:
        for op in region.ops:
            place = at._replace(source=_line(op) or at.source)
            inside, times, own = place, 1 / max(len(op.regions), 1), is_forward(op)
            if isinstance(op, Loop):
                inside, times = (
                    Place(place.source, (*at.loops, place.source)),
                    estimate.trip_count(op),
                )
            arms = [
                list(self._in_kernel(call, arm, inside, runs * times, partial(_always, own)))
                for arm in op.regions
            ]
            seconds = 0 if arms else estimate.work([op], self._on.in_kernels)
            stand_in = call._replace(name="", opcode="while" if isinstance(op, Loop) else op.kind)
            yield _Node(stand_in, place, runs, seconds, own, _joined(arms))

    def _seconds(self, x: Instruction, operands: list[Instruction]) -> float:
        on = self._on
        if x.opcode == "custom-call":
            return on.library_call + float(x.size**1.5) * on.multiply_add
        rates = {
            "costly": on.division if x.opcode in _DIVISIONS else on.transcendental,
            "products": on.multiply_add,
            "transposed": on.column_sum,
            "updated": on.column_sum,
            "moved": on.flop / 10,
            "in": 0,
        }
        work = work_of(x, operands).items()
        seconds = sum(rates.get(kind.split()[0], on.flop) * count for kind, count in work)
        # A sort takes a few comparisons for each element and each level.
        seconds *= 20 * x.size.bit_length() if x.opcode == "sort" else 1
        return (seconds or on.flop) * (1 + (on.vector_length - 1) / max(x.size, 1))


def _line(op: Op) -> Source | None:
    return op.source if op.source and not is_own_file(op.source.file) else None


def _always(answer: bool, _: Op) -> bool:
    return answer


def _joined(arms: list[list[_Node]]) -> list[_Node]:
    looping = [any(_is_loop(y) for node in arm for y in node.walk()) for arm in arms]
    return [
        node._replace(is_fallback=has_loop and not all(looping))
        for arm, has_loop in zip(arms, looping, strict=True)
        for node in arm
    ]


def _is_loop(node: _Node) -> bool:
    return node.instruction.opcode == "while"


def _usual(node: _Node) -> _Node:
    """Without the fallbacks, which are taken not to run where they are not seen to."""
    inner = (x for x in node.inner if not x.is_fallback)
    return node._replace(inner=list(map(_usual, inner)))
