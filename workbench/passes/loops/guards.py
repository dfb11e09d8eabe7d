"""Joining the run-time checks of two rewrites of one loop, so that it has one fallback."""

from dataclasses import replace

from workbench.driver import Context, Pass
from workbench.ir.analysis import users
from workbench.ir.builder import Builder, each_region, if_rewritten
from workbench.ir.nodes import Branch, Op, Region, Value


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


def _run(region: Region, context: Context) -> Region | None:
    return each_region(region, _joined) if sum(map(_is_guard, region.walk())) > 1 else None


GUARDS = Pass("guards", "Gives a loop that is rewritten twice one check at run time.", _run)
