"""Questions about data flow: what is used, what depends on what, and what is active."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from workbench.compiler.ir.nodes import Branch, Loop, Op, Region, Spliced, Value
from workbench.compiler.ir.table import calls_host, carries_derivative, is_elementwise

_LONGEST_ROW = 64


def operands(op: Op) -> list[Value]:
    """All that `op` reads: its arguments, and what its regions use from outside."""
    if not op.regions:
        return op.args
    return [*op.args, *(value for region in op.regions for value in free_values(region))]


def inputs_of(ops: Sequence[Op], results: Sequence[Value] = ()) -> list[Value]:
    """The values, other than constants, that `ops` and `results` need from elsewhere."""
    return free_values(Region([], list(ops), list(results)))


def free_values(region: Region) -> list[Value]:
    """The values, other than constants, that `region` uses but does not define."""
    defined = set(region.params)
    used: dict[Value, None] = {}
    for op in region.ops:
        used.update(dict.fromkeys(operands(op)))
        defined.update(op.results)
    used.update(dict.fromkeys(region.results))
    return [value for value in used if value not in defined and not value.is_const]


def users(ops: Iterable[Op]) -> dict[Value, list[Op]]:
    """The operations that read each value, once for each time that they do."""
    found = defaultdict(list)
    for op in ops:
        for value in operands(op):
            found[value].append(op)
    return found


def cone(ops: Sequence[Op], values: Iterable[Value], stop: Collection[Value] = ()) -> list[Op]:
    """Those of `ops` that `values` need, in order, if the values in `stop` are given."""
    needed, found = set(values), []
    for op in reversed(ops):
        if any(result in needed and result not in stop for result in op.results):
            found.append(op)
            needed.update(operands(op))
    return found[::-1]


def needs(ops: Sequence[Op], values: Collection[Value]) -> set[Value]:
    """`values`, and every value that they are computed from within `ops`."""
    return {*values, *(value for op in cone(ops, values) for value in operands(op))}


def dependents(ops: Iterable[Op], sources: Iterable[Value]) -> set[Value]:
    """`sources`, and every result of `ops` that depends on one of them."""
    found = set(sources)
    for op in ops:
        if not found.isdisjoint(operands(op)):
            found.update(op.results)
    return found


def active_positions(values: Iterable[Value]) -> tuple[int, ...]:
    return tuple(k for k, value in enumerate(values) if value.active)


def mark_activity(region: Region) -> None:
    """Set `active` on every value that `region` defines, from its parameters and free values."""
    for op in region.ops:
        if isinstance(op, Loop):
            _mark_loop(op)
        elif isinstance(op, Branch):
            for arm in op.regions:
                mark_activity(arm)
            for k, result in enumerate(op.results):
                result.active = any(arm.results[k].active for arm in op.regions)
        elif isinstance(op, Spliced):
            primal = op.regions[0]
            for param, arg in zip(primal.params, op.args, strict=True):
                param.active = arg.active
            mark_activity(primal)
            for result, inner in zip(op.results, primal.results, strict=True):
                result.active = inner.active
        else:
            for result in op.results:
                # What is written to a mutable array is not followed, so it counts as active.
                is_handle = result.dtype is None
                result.active = is_handle or carries_derivative(op.kind, op.args, result.type)


def _mark_loop(loop: Loop) -> None:
    for param, arg in zip(loop.body.params, loop.args, strict=True):
        param.active = arg.active
    while True:
        mark_activity(loop.body)
        woken = [c.entry for c in loop.carries if c.next.active and not c.entry.active]
        if not woken:
            break
        for entry in woken:
            entry.active = True
    for carry in loop.carries:
        carry.exit.active = carry.entry.active
    for array, row in loop.writes:
        array.active = row.active


def may_fail(ops: Iterable[Op]) -> bool:
    """Whether `ops` could hang or raise on data that the program keeps from them."""
    return any(
        (isinstance(op, Loop) and op.length is None) or calls_host(op)
        for op in Region([], list(ops), []).walk()
    )


def plain_flag(flag: Value, wanted: bool) -> tuple[Value, bool]:
    """The test that `flag` is `wanted`, without its negations and reshapes."""
    while view := flag.made_by("reshape", "not"):
        flag, wanted = view.args[0], wanted != (view.kind == "not")
    return flag, wanted


def conjuncts(flag: Value) -> list[Value]:
    """Flags that all hold where this one does."""
    op = flag.made_by("and")
    return [x for arg in op.args for x in conjuncts(arg)] if op else [flag]


def is_scalar_code(ops: Sequence[Op]) -> bool:
    """Whether `ops` only compute with single numbers, which they may take from or put in rows."""

    def is_scalar(op: Op) -> bool:
        if op.kind == "segment":
            return is_scalar_code(op.regions[0].ops)
        moves = op.kind in ("slice", "reshape", "concat") and op.result.size <= _LONGEST_ROW
        return moves or (is_elementwise(op) and op.result.size == 1)

    return all(map(is_scalar, ops))
