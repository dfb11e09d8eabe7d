"""Making run-time checks cheap: a loop has one fallback, and nothing is done ahead for that."""

from dataclasses import replace

from workbench.compiler.ir.builder import Builder, each_region, if_rewritten
from workbench.compiler.ir.dataflow import users
from workbench.compiler.ir.nodes import Branch, Op, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import is_native
from workbench.compiler.rewrite import Context, Pass


def _is_guard(op: Op | None) -> bool:
    return isinstance(op, Branch) and op.is_guard and not op.regions[1].ops


def _joined(region: Region, _: str) -> Region | None:
    """The outer guard's loop gives the same results as the inner one's."""
    used_by = users(region.ops)
    private = {
        op.site
        for op in filter(_is_guard, region.ops)
        if all(x not in region.results and all(map(_is_guard, used_by[x])) for x in op.results)
    }

    def join(b: Builder, op: Op) -> list[Value] | None:
        if not _is_guard(op):
            return None
        (trusted,), fast = op.args, []
        for value in op.regions[1].results:
            if (inner := value.op) and _is_guard(inner) and inner.site in private:
                trusted = b.emit("and", trusted, inner.args[0])
                value = inner.regions[1].results[inner.results.index(value)]
            fast.append(value)
        if fast == op.regions[1].results:
            return None
        return b.append(replace(op, args=[trusted], regions=[op.regions[0], Region([], [], fast)]))

    return if_rewritten(region, join, deep=False) if private else None


def _sunk(region: Region, _: str) -> Region | None:
    """What only a fallback needs is computed in it."""
    used_by, home = users(region.ops), dict[Op, Op]()
    for op in reversed(region.ops):
        if is_native(op) and op.result not in region.results:
            guards = {home.get(user, user) for user in used_by[op.result]}
            if len(guards) == 1 and _is_guard(guard := guards.pop()):
                is_private = op.result not in (*guard.args, *guard.regions[1].results)
                home |= {op: guard} if is_private else {}
    if not home:
        return None
    for guard in set(home.values()):
        guard.regions[0].ops[:0] = [op for op in region.ops if home.get(op) is guard]
    return Region(region.params, [op for op in region.ops if op not in home], region.results)


def _run(region: Region, context: Context) -> Region | None:
    if not (count := sum(map(_is_guard, region.walk()))):
        return None
    joined = each_region(region, _joined) if count > 1 else None
    return each_region(pruned(joined) if joined else region, _sunk) or joined


GUARDS = Pass(
    "guards", "Gives a loop one check at run time, and keeps work for its fallback there.", _run
)
