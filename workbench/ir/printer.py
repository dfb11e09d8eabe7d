"""The IR as text, with each source line beside the operations that it made."""

import linecache
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.ir.constants import foldable
from workbench.ir.names import Names
from workbench.ir.nodes import Branch, Loop, Op, Opaque, Program, Region, Source, Spliced, Value

_MARGIN = 64


class Line(NamedTuple):
    text: str
    source: Source | None = None


def print_program(program: Program) -> str:
    """A star marks an active value."""
    rows, previous = [], None
    for text, source in _Printer().program(program):
        if source is not None and source != previous:
            quoted = linecache.getline(source.file, source.line).strip()
            text, previous = f"{text:{_MARGIN}}  # {source.line}: {quoted}".rstrip(), source
        rows.append(text)
    return "\n".join(rows)


def _indented(lines: Iterator[Line]) -> Iterator[Line]:
    return (Line(f"  {text}", source) for text, source in lines)


def _parameter(value: Any) -> str:
    return str(value).replace(" ", "").replace(",)", ")")


class _Printer:
    def __init__(self) -> None:
        self.names = Names()

    def use(self, value: Value) -> str:
        if foldable(value) and value.size <= 6:
            return (
                np.array2string(value.const, separator=",", sign="-")
                .replace("\n", "")
                .replace(" ", "")
            )
        return f"const<{value.type}>" if value.is_const else self.names(value)

    def uses(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.use, values))

    def define(self, *values: Value) -> str:
        return ", ".join(f"{self.names(v)}{'*' * v.active}: {v.type}" for v in values)

    def program(self, program: Program) -> Iterator[Line]:
        yield from self.function(f"func {program.name}", program.body)

    def function(self, heading: str, region: Region) -> Iterator[Line]:
        yield Line(f"{heading}({self.define(*region.params)}):")
        yield from _indented(self.ops(region))
        yield Line(f"  return {self.uses(region.results)}")

    def ops(self, region: Region) -> Iterator[Line]:
        for op in region.ops:
            if isinstance(op, Loop):
                yield from self.loop(op)
            elif isinstance(op, Branch):
                yield from self.branch(op)
            elif isinstance(op, Spliced):
                yield Line(
                    f"{self.define(*op.results)} = {op.label}({self.uses(op.args)})", op.source
                )
                for heading, inner in zip(("primal", "derivative"), op.regions, strict=True):
                    with self.names.scope():
                        yield from _indented(self.function(heading, inner))
            else:
                yield Line(self.plain(op), op.source)

    def plain(self, op: Op) -> str:
        target = f"{self.define(*op.results)} = " if op.results else ""
        if op.kind == "select":
            return f"{target}φ[{self.use(op.args[0])}]({self.uses(op.args[1:])})"
        if isinstance(op, Opaque):
            return f"{target}opaque {op.primitive} {self.uses(op.args)}"
        shown = {k: v for k, v in op.params.items() if k not in ("shape", "dtype", "exact")}
        params = "".join(f" {key}={_parameter(value)}" for key, value in shown.items())
        return f"{target}{op.kind} {self.uses(op.args)}{params}"

    def loop(self, loop: Loop) -> Iterator[Line]:
        trips = f"{loop.length} trips"
        if loop.length is None:
            trips = f"while {self.names(loop.body.params[0])}"
        traits = [trips] + ["reversed"] * loop.reverse + ["checkpointed"] * bool(loop.levels)
        yield Line(f"{loop.site}, {', '.join(traits)}:", loop.source)
        entries = [self.define(carry.entry) for carry in loop.carries]
        rows = [
            Line(f"  {self.define(row)} = {self.use(array)}[trip]") for array, row in loop.reads
        ]
        body = list(_indented(self.ops(loop.body)))
        for entry, carry in zip(entries, loop.carries, strict=True):
            yield Line(f"  {entry} = φL({self.uses([carry.init, carry.next])})")
        yield from rows + body
        for carry in loop.carries:
            yield Line(f"{self.define(carry.exit)} = φL'({self.uses([carry.init, carry.next])})")
        for array, row in loop.writes:
            yield Line(f"{self.define(array)} = stacked {self.use(row)}")

    def branch(self, branch: Branch) -> Iterator[Line]:
        index = self.use(branch.args[0])
        arms = list(enumerate(branch.regions))
        headings = [f"case {index} = {k}" for k, _ in arms]
        if branch.args[0].dtype == bool:
            arms, headings = arms[::-1], [f"if {index}", "else"]
        yield Line(f"{branch.site}:", branch.source)
        for heading, (_, arm) in zip(headings, arms, strict=True):
            yield Line(f"  {heading}:")
            yield from _indented(_indented(self.ops(arm)))
        for k, result in enumerate(branch.results):
            merged = self.uses([arm.results[k] for _, arm in arms])
            yield Line(f"{self.define(result)} = φ[{index}]({merged})")
