"""Checking that a program is well formed."""

from collections.abc import Sequence

from workbench.compiler.ir.nodes import BOOL, Branch, Loop, Op, Region, Spliced, Type, Value
from workbench.compiler.ir.table import ALL, definition


class InvalidIR(Exception):
    """A pass made a program that breaks a rule of the IR."""


def verify(region: Region) -> None:
    """Raise `InvalidIR` unless each value is defined once, before its uses, and types agree."""
    _verify_region(region, set(), set())


def _require(condition: bool, op: Op, problem: str) -> None:
    if not condition:
        where = f" at {op.source.file}:{op.source.line}" if op.source else ""
        raise InvalidIR(f"{op.kind}{where}: {problem}")


def _verify_region(region: Region, visible: set[Value], seen: set[Value]) -> None:
    own: list[Value] = []

    def define(values: Sequence[Value]) -> None:
        for value in values:
            if value in seen or value.is_const:
                raise InvalidIR(f"{value.name or 'a value'} is defined twice")
            seen.add(value)
            visible.add(value)
            own.append(value)

    def use(values: Sequence[Value]) -> None:
        for value in values:
            if value not in visible and not value.is_const:
                raise InvalidIR(f"{value.name or 'a value'} is used where it is not defined")

    define(region.params)
    for op in region.ops:
        use(op.args)
        for inner in op.regions:
            _verify_region(inner, set() if isinstance(op, Spliced) else visible, seen)
        _verify_types(op)
        _require(all(result.op is op for result in op.results), op, "a result names another source")
        define(op.results)
    use(region.results)
    visible.difference_update(own)


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _verify_types(op: Op) -> None:
    if infer := (entry := definition(op)).infer:
        expected = infer(*_types(op.args), **op.params)
        _require(op.result.type == expected, op, f"gives {expected}, not {op.result.type}")
        mixed = op.args[1:] if entry.is_flagged else op.args
        if entry.elementwise or entry.scales or entry.linear == ALL:
            _require(len({arg.dtype for arg in mixed}) == 1, op, "operands differ in dtype")
    elif isinstance(op, Loop):
        inputs, outputs = len(op.body.params), len(op.body.results)
        _require((inputs, outputs) == (len(op.args), len(op.results)), op, "wrong number of values")
        for carry in op.carries:
            _require(len(set(_types(carry))) == 1, op, f"{carry.entry.name} changes type")
        for array, row in op.reads + op.writes:
            stacked = array.shape == (op.length, *row.shape) and array.dtype == row.dtype
            _require(stacked, op, f"{array.type} is not {op.length} rows of {row.type}")
        if op.length is None:
            _require(_types(op.args[:1]) == [Type((), BOOL)], op, "it has no flag to end it")
    elif isinstance(op, Branch):
        for arm in op.regions:
            _require(_types(arm.results) == _types(op.results), op, "arms differ in type")
    elif isinstance(op, Spliced):
        primal = op.regions[0]
        _require(_types(primal.params) == _types(op.args), op, "operands differ in type")
        _require(_types(primal.results) == _types(op.results), op, "results differ in type")
