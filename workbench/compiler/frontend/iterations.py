"""Which iteration of which of Python's loops made each operation. JAX's name scopes carry that."""

import re
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.extend import core

from workbench import compat
from workbench.compiler.frontend.jaxprs import Reader
from workbench.compiler.frontend.primitives import type_of
from workbench.compiler.frontend.variables import Name
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.dataflow import mark_activity
from workbench.compiler.ir.nodes import Region, Source, Value
from workbench.compiler.ir.ops.kept import CHECKPOINTS

_SCOPE = re.compile(r"\bloop_(\d+)_(iteration|from)_(\d+)\b")
#: The `for` and `while` statements that have run, by the numbers that their scopes have.
_statements: dict[int, Source] = {}


def _scope(statement: Source | None, part: str) -> AbstractContextManager[Any]:
    if statement is None:
        return nullcontext()
    _statements[key := zlib.crc32(ascii(statement).encode())] = statement
    return jax.named_scope(f"loop_{key}_{part}")


def in_iteration(statement: Source | None, number: int) -> AbstractContextManager[Any]:
    """Within this, Python runs that iteration of a loop."""
    return _scope(statement, f"iteration_{number}")


def from_iteration(statement: Source | None, number: int) -> AbstractContextManager[Any]:
    """A loop that is traced within this runs that iteration and the rest."""
    return _scope(statement, f"from_{number}")


class Scope(NamedTuple):
    statement: Source
    iteration: int
    #: It is for that iteration and the rest, as one of JAX's loops.
    is_kept: bool


def _scopes(eqn: core.JaxprEqn) -> tuple[Scope, ...]:
    found = _SCOPE.findall(compat.scopes_of(eqn))
    return tuple(Scope(_statements[int(key)], int(k), part == "from") for key, part, k in found)


@dataclass
class PythonLoop:
    """A `for` or a `while` that made operations."""

    source: Source
    #: The statements that it is inside, the outermost first.
    around: tuple[Source, ...]
    #: Its iterations in each of the times that it was traced. None is for a number not yet known.
    counts: list[int | None] = field(default_factory=list)
    lines: set[Source] = field(default_factory=set)

    @property
    def iterations(self) -> int | None:
        return self.counts[0] if len(set(self.counts)) == 1 else None


def python_loops(jaxpr: Any) -> list[PythonLoop]:
    """Each before those inside it."""
    found: dict[Source, PythonLoop] = {}
    latest: dict[Source, tuple[tuple[Scope, ...], int]] = {}

    def walk(jaxpr: Any, outer: tuple[Scope, ...], line: Source | None) -> None:
        own = compat.open_jaxpr(jaxpr)[0]
        for eqn in own.eqns:
            path = outer + _scopes(eqn)
            frame = path and not (line and compat.is_jax_own(own)) and compat.user_frame(eqn)
            source = Source(frame.file_name, frame.start_line) if frame else line
            for depth, (statement, number, is_kept) in enumerate(path):
                around = tuple(x.statement for x in path[:depth])
                loop = found.setdefault(statement, PythonLoop(statement, around))
                loop.lines.update(filter(None, [source]))
                is_loop = eqn.primitive.name in ("scan", "while")
                if depth >= len(outer) and (is_loop or not is_kept):
                    before, last = latest.get(statement, (None, 0))
                    latest[statement], length = (path[:depth], number), eqn.params.get("length")
                    is_anew = before != path[:depth] or number < last
                    count = (length and number + length) if is_kept else number + 1
                    loop.counts[len(loop.counts) - (not is_anew) :] = [count]
            for inner in core.jaxprs_in_params(eqn.params):
                walk(inner, path, source)

    walk(jaxpr, (), None)
    return [loop for loop in found.values() if loop.counts]


class Step(Source):
    """A line, at one of the times that it was traced."""

    #: Those of Python's loops that it is in, within its own region.
    scopes: tuple[Scope, ...] = ()


def capture_iterations(
    jaxpr: Any, names: Sequence[Name], active: Sequence[bool], *, keeps_rules: bool
) -> Region:
    """Its sources are `Step`s. Unless it `keeps_rules`, calls with a custom derivative are open."""
    pairs = zip(jaxpr.in_avals, names, active, strict=True)
    params = [Value(type_of(aval), name=name, active=flag) for aval, name, flag in pairs]
    reader = _IterationReader(Builder(verbatim=True), keeps_rules)
    mark_activity(body := reader.b.finish(params, reader.read(jaxpr, params)))
    return body


class _IterationReader(Reader):
    def __init__(self, builder: Builder, keeps_rules: bool) -> None:
        super().__init__(builder, located=True)
        self.keeps_rules = keeps_rules

    def source(self, eqn: core.JaxprEqn, own: Source, outer: Source | None) -> Source:
        step = Step(*own)
        step.scopes = getattr(outer, "scopes", ()) + _scopes(eqn)
        return step

    def inner(self) -> Reader:
        reader = super().inner()
        reader.b.source = self.b.source and Step(*self.b.source)
        return reader

    def equation(self, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in CHECKPOINTS:
            return self.read(params["jaxpr"], args)
        has_rule = name in ("custom_jvp_call", "custom_vjp_call")
        if has_rule and not self.keeps_rules:
            code = params["call_jaxpr"]
            if not compat.is_jax_own(compat.open_jaxpr(code)[0]):
                return self.read(code, args)
        return super().equation(eqn, args)
