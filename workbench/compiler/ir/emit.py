"""Writing a program as Python. This is the code that runs, so what is shown is what is timed."""

import hashlib
import linecache
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from workbench.compiler.ir.constants import foldable, uniform
from workbench.compiler.ir.dataflow import free_values
from workbench.compiler.ir.expressions import (
    ATOM,
    Code,
    dropped_axes,
    expression,
    indexed,
    tuple_of,
    typed_literal,
)
from workbench.compiler.ir.names import Names, is_users
from workbench.compiler.ir.nodes import (
    Branch,
    Loop,
    Op,
    Opaque,
    Program,
    Region,
    Source,
    Spliced,
    Value,
)
from workbench.compiler.ir.prune import passive_positions
from workbench.compiler.ir.table import Cost, definition, is_native

_HEADER = """\
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workbench import runtime as rt
"""
#: While the code is written, it parts a line from the number of its operation.
_MARK = "\0"
_FILE = "<coarsened"
_LONGEST_INLINE = 48
_LARGEST_WRITTEN_CONSTANT = 1024


@dataclass(frozen=True)
class Module:
    """Source that defines the function `entry`, given the names in `namespace`.

    The namespace holds what has no readable source code: opaque primitives and large constants.
    """

    source: str
    entry: str
    namespace: dict[str, Any]
    #: By the number of a line of `source`, the operation that it comes from.
    ops: dict[int, Op]

    @cached_property
    def file(self) -> str:
        text = self.source + repr([op.source for op in self.ops.values()])
        digest = hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
        return f"{_FILE} {self.entry} {digest}>"

    def op_at(self, source: Source | None) -> Op | None:
        return self.ops.get(source.line) if source and source.file == self.file else None

    def load(self, *, keep_source: bool = True) -> Callable[..., tuple[Any, ...]]:
        """Run the source. With `keep_source`, tracebacks can quote it."""
        file = self.file
        _origins(file).update({line: op.source for line, op in self.ops.items()})
        if keep_source:
            linecache.cache[file] = (len(self.source), None, self.source.splitlines(True), file)
        scope = dict(self.namespace)
        exec(compile(self.source, file, "exec"), scope)
        function: Callable[..., tuple[Any, ...]] = scope[self.entry]
        return function


@lru_cache(1024)
def _origins(file: str) -> dict[int, Source | None]:
    """For the modules that were loaded last, the user's line for each of theirs."""
    return {}


def origin_of(source: Source | None) -> Source | None:
    """The user's line for a line of generated code. Any other stays as it is."""
    if source is None or not is_generated(source):
        return source
    return _origins(source.file).get(source.line)


def is_generated(source: Source | None) -> bool:
    """Whether it is no line of a user's."""
    return source is None or source.file.startswith(_FILE)


def emit(program: Program) -> Module:
    """The program as a function that takes its parameters and returns a tuple of its results."""
    writer = _Writer(program.body)
    entry = writer.names.fresh(program.name, is_global=True)
    main = writer.function(entry, program.body)
    blocks = [
        _HEADER.rstrip(),
        "\n".join(writer.constants),
        *map("\n".join, [*writer.closed, main]),
    ]
    lines = [line.split(_MARK) for line in "\n\n\n".join(filter(None, blocks)).split("\n")]
    ops = {k: writer.ops[int(line[1])] for k, line in enumerate(lines, 1) if line[1:]}
    return Module("".join(f"{line[0]}\n" for line in lines), entry, writer.namespace, ops)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


class _Writer:
    def __init__(self, body: Region) -> None:
        self.names = Names()
        self.namespace: dict[str, Any] = {}
        self.constants: list[str] = []
        self.ops: list[Op] = []
        self.closed: list[list[str]] = []
        self._code: dict[Value, Code] = {}
        self._uses: Counter[Value] = Counter()
        self._used_at: dict[Value, Source | None] = {}
        self._count_uses(body)

    def _count_uses(self, region: Region) -> None:
        """A use from a nested region counts twice, so that no work moves into it."""
        self._uses.update(region.results)
        for last in region.ops[-1:]:
            self._used_at |= dict.fromkeys(region.results, last.source)
        for op in region.ops:
            self._uses.update(op.args)
            self._used_at |= dict.fromkeys(op.args, op.source)
            for inner in op.regions:
                self._uses.update(free_values(inner))
                self._count_uses(inner)

    def code(self, value: Value) -> Code:
        if value.is_const and value not in self._code:
            self._code[value] = Code(self._constant(value))
        return self._code.get(value) or Code(self.names(value))

    def _constant(self, value: Value) -> str:
        if foldable(value) and not value.shape:
            return typed_literal(value)
        name = self.names(value)
        if foldable(value) and (
            value.size <= _LARGEST_WRITTEN_CONSTANT or uniform(value) is not None
        ):
            self.constants.append(f"{name} = {typed_literal(value)}")
        else:
            self.namespace[name] = value.const
            self.constants.append(f"# {name}, of type {value.type}, is in the namespace")
        return name

    def listed(self, values: Sequence[Value]) -> str:
        return ", ".join(self.code(value).text for value in values)

    def tupled(self, values: Sequence[Value]) -> str:
        return tuple_of([self.code(value).text for value in values])

    def function(
        self,
        name: str,
        region: Region,
        groups: dict[str, Sequence[Value]] | None = None,
        returned: Callable[[list[Value]], str] | None = None,
    ) -> list[str]:
        """A `def`. With `groups`, each argument is a tuple of values."""
        header, unpacking = self.listed(region.params), []
        if groups is not None:
            named = {self.names.fresh(group): values for group, values in groups.items()}
            header = ", ".join(named)
            unpacking = [f"{self.tupled(vs)} = {group}" for group, vs in named.items() if vs]
        body = [self._marked(line, op) for op in region.ops for line in self.statement(op)]
        result = f"return {(returned or self.tupled)(region.results)}"
        body.append(self._marked(result, region.ops[-1]) if region.ops else result)
        return [f"def {name}({header}):", *_indented([*unpacking, *body])]

    def _marked(self, line: str, op: Op) -> str:
        if not line:
            return line
        self.ops.append(op)
        return f"{line}{_MARK}{len(self.ops) - 1}"

    def statement(self, op: Op) -> Iterator[str]:
        if is_native(op):
            yield from self._known(op)
        elif isinstance(op, Loop):
            yield from self._loop(op)
        elif isinstance(op, Branch):
            is_for_a_loop = op.is_guard and any(isinstance(x, Loop) for x in op.regions[0].walk())
            is_for_a_loop &= not op.regions[1].ops
            yield from self._guard(op) if is_for_a_loop else self._branch(op)
        elif isinstance(op, Spliced):
            yield self._assigned(op, f"{self._spliced(op)}({self.listed(op.args)})")
        elif isinstance(op, Opaque):
            name = self.names.fresh(f"opaque_{op.primitive}", is_global=True)
            self.namespace[name] = op.apply
            yield self._assigned(op, f"{name}({self.listed(op.args)})")
        else:
            yield self._assigned(op, expression(op, self.code).text)

    def _assigned(self, op: Op, call: str) -> str:
        return f"{self.tupled(op.results)} = {call}" if op.results else call

    def _known(self, op: Op) -> Iterator[str]:
        sliced = op.args[0].op if op.kind == "reshape" and op.args[0] in self._code else None
        if sliced is not None and (dropped := dropped_axes(op)):
            code = indexed(self.code(sliced.args[0]), sliced, dropped)
        else:
            code = expression(op, self.code)
        if op.args and all(arg.is_const for arg in op.args) and code.precedence < ATOM:
            # An operator on constants alone would be NumPy's, which rounds and warns differently.
            code = expression(op, lambda value: Code(f"jnp.asarray({self.code(value).text})"))
        # A line here stands for one of the user's, so that a profile can tell them apart.
        is_near = self._used_at.get(op.result) == op.source or (
            definition(op).cost is Cost.FREE and not any(x in self._code for x in op.args)
        )
        short = len(code.text) <= _LONGEST_INLINE
        if self._uses[op.result] == 1 and short and is_near and not is_users(op.result.name):
            self._code[op.result] = code
        else:
            yield f"{self.names(op.result)} = {code.text}"

    def _loop(self, loop: Loop) -> Iterator[str]:
        count, body, name = loop.carried, loop.body, self.names.fresh("step")
        state = {"state": body.params[:count]}
        init, rows = self.tupled(loop.args[:count]), self.tupled(loop.args[count:])

        def paired(results: list[Value]) -> str:
            return f"{self.tupled(results[:count])}, {self.tupled(results[count:])}"

        if loop.levels:
            shared = free_values(body)
            groups = {"shared": shared, **state, "rows": body.params[count:]}
            lines = self.function(name, body, dict(groups), paired)
            call = f"rt.checkpointed({name}, {self.tupled(shared)}, {init}, {rows}"
            options = f", length={loop.length}, levels={loop.levels}"
            more = loop.stacking._asdict() if loop.stacking else {}
            more["passive"] = passive_positions(loop)
            options += "".join(f", {key}={own}" for key, own in more.items() if own)
        elif loop.length is None:
            yield from self._nested(self.function(name, body, dict(state)))
            yield self._assigned(loop, f"lax.while_loop(lambda state: state[0], {name}, {init})")
            return
        else:
            lines = self.function(name, body, {**state, "rows": body.params[count:]}, paired)
            step = name if loop.stores == "all" else f"rt.recomputing({name}, {loop.stores!r})"
            scan = "rt.blocked_scan" if loop.retaped else "lax.scan"
            call = f"{scan}({step}, {init}, {rows}"
            options = f", length={loop.length}" + f", unroll={loop.unroll}" * (loop.unroll != 1)
            options += f", block={loop.retaped}, retaped=True" * bool(loop.retaped)
        yield from self._nested(lines)
        yield f"{paired(loop.results)} = {call}{options}{', reverse=True' * loop.reverse})"

    def _guard(self, guard: Branch) -> Iterator[str]:
        (slow, fast), name = guard.regions, self.names.fresh("by_loop")
        free = free_values(slow)
        yield from self._nested(self.function(name, Region(free, slow.ops, slow.results)))
        args = (
            f"{self.listed(guard.args)}, {self.tupled(fast.results)}, {name}, {self.tupled(free)}"
        )
        yield self._assigned(guard, f"rt.guarded({args})")

    def _branch(self, branch: Branch) -> Iterator[str]:
        (index,) = branch.args
        stems = ("otherwise", "then") if index.dtype == bool else ("case",) * len(branch.regions)
        stems = ("by_rows", "by_summary") if branch.is_guard else stems
        arms = [self.names.fresh(stem) for stem in stems]
        for name, arm in zip(arms, branch.regions, strict=True):
            yield from self._nested(self.function(name, arm))
        if index.dtype == bool:
            yield self._assigned(branch, f"lax.cond({self.code(index).text}, {arms[1]}, {arms[0]})")
        else:
            yield self._assigned(
                branch, f"lax.switch({self.code(index).text}, [{', '.join(arms)}])"
            )

    def _spliced(self, op: Spliced) -> str:
        """Define the operation at the top level, with names of its own, and return its name."""
        is_segment = op.kind == "segment"
        name = self.names.fresh(op.label, is_global=True)
        primal = self.names.fresh(f"{name}_primal", is_global=True)
        with self.names.scope():
            first = self.function(primal, op.regions[0])
        if len(op.regions) == 1:
            self.closed += [first, [f"{name} = rt.{op.kind}({primal})"]]
            return name
        derivative = self.names.fresh(
            f"{name}_{'derivative' if is_segment else 'jacobian'}", is_global=True
        )
        width = len(op.varying)

        def with_columns(values: list[Value]) -> str:
            starts = range(len(op.results), len(values), width)
            columns = ", ".join(self.tupled(values[k : k + width]) for k in starts)
            return f"{self.tupled(values[: len(op.results)])}, [{columns}]"

        with self.names.scope():
            second = self.function(
                derivative, op.regions[1], None, None if is_segment else with_columns
            )
        splice = "rt.spliced" if is_segment else "rt.with_jacobian"
        self.closed += [
            first,
            second,
            [
                f"{name} = {splice}({primal}, {derivative}, "
                f"active={op.active}, varying={op.varying})"
            ],
        ]
        return name

    @staticmethod
    def _nested(lines: list[str]) -> list[str]:
        return [*lines, ""]


def as_function(
    ops: Sequence[Op], params: Sequence[Value], results: Sequence[Value]
) -> Callable[..., Any]:
    """Some operations as a JAX function, for a pass to transform and capture again."""
    region = Region(list(params), list(ops), list(results))
    return emit(Program("piece", region)).load(keep_source=False)
