"""The IR as text, with each source line beside the operations that it made."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from workbench.compiler.ir.constants import foldable
from workbench.compiler.ir.names import Names
from workbench.compiler.ir.nodes import (
    Branch,
    Loop,
    Op,
    Opaque,
    Program,
    Region,
    Shape,
    Spliced,
    Type,
    Value,
    kind_of,
)

_MARGIN = 64


class Line(NamedTuple):
    text: str
    #: An operation's kind, or "func", "return", "arm", "phi", "entry", "exit", "row" or "stack".
    kind: str
    op: Op | None = None
    defines: Sequence[Value] = ()
    uses: Sequence[Value] = ()


def listing(programs: Iterable[Program]) -> tuple[list[Line], Names]:
    """The lines of programs, and their names for the values. A star marks an active one."""
    printer, lines = _Printer(), list[Line]()
    for program in programs:
        with printer.names.scope():
            lines += printer.function(f"func {program.name}", program.body)
    return lines, printer.names


def annotated(lines: Iterable[tuple[str, str | None]]) -> str:
    """Each line with its comment beside it, unless that is the same as the last one."""
    rows, previous = [], None
    for text, comment in lines:
        if comment is not None and comment != previous:
            text, previous = f"{text:{_MARGIN}}  # {comment}".rstrip(), comment
        rows.append(text)
    return "\n".join(rows)


def _indented(lines: Iterable[Line]) -> Iterator[Line]:
    return (line._replace(text=f"  {line.text}") for line in lines)


def _whole(text: str, kind: str, op: Op) -> Line:
    return Line(text, kind, op, op.results, op.args)


def _parameter(value: Any) -> str:
    return str(value).replace(" ", "").replace(",)", ")")


@lru_cache(4096)
def _digits(data: bytes, dtype: Any, shape: Shape) -> str:
    """NumPy is slow to print, and each stage has much the same constants as the last."""
    text = np.array2string(np.frombuffer(data, dtype).reshape(shape), separator=",", sign="-")
    return text.replace("\n", "").replace(" ", "")


_text_of = lru_cache(4096)(Type.__str__)


class _Printer:
    def __init__(self) -> None:
        self.names = Names()

    def use(self, value: Value) -> str:
        if foldable(value) and value.size <= 6:
            return _digits(value.const.tobytes(), value.const.dtype, value.const.shape)
        return f"const<{value.type}>" if value.is_const else self.names(value)

    def uses(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.use, values))

    def define(self, *values: Value) -> str:
        return ", ".join(f"{self.names(v)}{'*' * v.active}: {_text_of(v.type)}" for v in values)

    def function(self, heading: str, region: Region) -> Iterator[Line]:
        yield Line(f"{heading}({self.define(*region.params)}):", "func", defines=region.params)
        yield from _indented(self.ops(region))
        yield Line(f"  return {self.uses(region.results)}", "return", uses=region.results)

    def ops(self, region: Region) -> Iterator[Line]:
        for op in region.ops:
            if isinstance(op, Loop):
                yield from self.loop(op)
            elif isinstance(op, Branch):
                yield from self.branch(op)
            elif isinstance(op, Spliced):
                text = f"{self.define(*op.results)} = {op.label}({self.uses(op.args)})"
                yield _whole(text, op.kind, op)
                for heading, inner in zip(("primal", "derivative"), op.regions, strict=False):
                    with self.names.scope():
                        yield from _indented(self.function(heading, inner))
            else:
                kind = kind_of(op)
                yield _whole(self.plain(op), "phi" if op.kind == "select" else kind, op)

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
        iterations = f"{loop.length} iterations"
        if loop.length is None:
            iterations = f"while {self.names(loop.body.params[0])}"
        traits = [iterations] + ["reversed"] * loop.reverse + ["checkpointed"] * bool(loop.levels)
        yield Line(f"{loop.site}, {', '.join(traits)}:", "loop", loop)
        entries = [self.define(carry.entry) for carry in loop.carries]
        rows = [
            Line(
                f"  {self.define(row)} = {self.use(array)}[iteration]", "row", loop, [row], [array]
            )
            for array, row in loop.reads
        ]
        body = list(_indented(self.ops(loop.body)))
        for target, (init, entry, next, _) in zip(entries, loop.carries, strict=True):
            text = f"  {target} = φL({self.uses([init, next])})"
            yield Line(text, "entry", loop, [entry], [init, next])
        yield from rows + body
        for init, _, next, exit in loop.carries:
            text = f"{self.define(exit)} = φL'({self.uses([init, next])})"
            yield Line(text, "exit", loop, [exit], [init, next])
        for array, row in loop.writes:
            text = f"{self.define(array)} = stacked {self.use(row)}"
            yield Line(text, "stack", loop, [array], [row])

    def branch(self, branch: Branch) -> Iterator[Line]:
        index = self.use(branch.args[0])
        arms = list(enumerate(branch.regions))
        headings = [f"case {index} = {k}" for k, _ in arms]
        if branch.args[0].dtype == bool:
            arms, headings = arms[::-1], [f"if {index}", "else"]
        yield Line(f"{branch.site}:", "branch", branch)
        for heading, (_, arm) in zip(headings, arms, strict=True):
            yield Line(f"  {heading}:", "arm", branch)
            yield from _indented(_indented(self.ops(arm)))
        for k, result in enumerate(branch.results):
            merged = [arm.results[k] for _, arm in arms]
            text = f"{self.define(result)} = φ[{index}]({self.uses(merged)})"
            yield Line(text, "phi", branch, [result], [branch.args[0], *merged])
