"""Computing a costly function of the data once for each value that they take."""

from collections.abc import Sequence

import numpy as np

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import side_of
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder, if_rewritten
from workbench.compiler.ir.dataflow import users
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.ir.table import Cost, definition
from workbench.compiler.passes.data.summaries.budget import Declined
from workbench.compiler.passes.data.summaries.elements import Elements, Pick
from workbench.compiler.passes.data.summaries.equal import Equality
from workbench.compiler.passes.data.summaries.known import Known, ancestors, has_data
from workbench.compiler.passes.data.summaries.writing import Writer
from workbench.compiler.rewrite import Context, Pass, switch

DISTINCT = switch("distinct_rows", "value", "Compute a value only for the rows that differ.")
LOOKED_UP = rule("look-up", "table of equal rows", "g(θ, k[i]) = (g(θ, k) for each k)[i]")

_FEWEST_ELEMENTS = 1024
#: At most this share of the elements may differ.
_FEW = 1 / 8
#: Reading an element from a table, and adding to its derivative, in additions in a row.
_LOOK_UP = 4
#: About what is held for each element of a value while the equal ones are found.
_BYTES_PER_ELEMENT = 48


def _is_candidate(op: Op, known: Known) -> bool:
    if len(op.results) != 1 or op.result.size < _FEWEST_ELEMENTS or not op.result.type.is_float:
        return False
    return known.has_data(op.result) and not known.is_fixed(op.result)


def _own_work(x: Value) -> list[Op]:
    """The operations at full length that lead to it."""
    return ancestors([x], lambda y: y.size > _FEW * x.size)


def _note(op: Op, why: Declined, context: Context) -> None:
    context.note(str(op.result.type), op, f"is computed for every row, since {why}")


def _sites(region: Region, known: Known, context: Context) -> set[str]:
    """Those of the last values in which few elements differ, and that are worth a table."""
    ops, on = list(region.walk()), context.target
    if not any(definition(op).cost >= Cost.TRANSCENDENTAL for op in ops):
        return set()
    equality, used_by, found = Equality(Elements(Builder(), known)), users(ops), set()

    def is_few(op: Op) -> bool:
        x = op.result
        try:
            known.budget.afford(_BYTES_PER_ELEMENT * x.size)
        except Declined as error:
            if definition(op).cost is Cost.TRANSCENDENTAL:
                _note(op, error, context)
            return False
        if equality.keys(x) is None:
            return False
        return equality.likely_groups([Pick(x, np.arange(x.size))], x.size) <= _FEW * x.size

    def looking_up(x: Value) -> float:
        return x.size * _LOOK_UP * on.latency + _FEW * estimate.gradient(_own_work(x), on)

    costly = (op for op in ops if _is_candidate(op, known) and not op.regions)
    few = dict.fromkeys(filter(is_few, costly))
    for op in few:
        x = op.result
        if not used_by[x] or any(user not in few for user in used_by[x]):
            old, new = estimate.gradient(_own_work(x), on), looking_up(x)
            if context.weigh(DISTINCT, op, Estimate(old), Estimate(new), fingerprint("rows", [op])):
                found.add(op.site)
    return found


def _run(region: Region, context: Context) -> Region | None:
    known = Known(region, context)
    if not has_data(region) or not (sites := _sites(region, known, context)):
        return None

    def looked_up(b: Builder, op: Op) -> Sequence[Value] | None:
        if op.site not in sites:
            return None
        equality, x = Equality(Elements(b, known)), op.result
        whole, code = Pick(x, np.arange(x.size)), Writer(equality, b)
        equal = equality.table([whole], x.size)
        known.budget.start(x.size)
        try:
            table = b.broadcast(code.built(whole.of(equal.rows)), equal.rows.shape)
        except Declined as error:
            _note(op, error, context)
            return None
        if equal.number > 2 * _FEW * x.size or x.op in ancestors([table]):
            return None
        new = code.taken(table, equal.codes.reshape(x.shape))
        context.rewrote(LOOKED_UP, op, side_of(x), side_of(new), site=fingerprint("rows", [op]))
        return [new]

    return if_rewritten(region, looked_up)


DISTINCT_ROWS = Pass(
    "distinct rows",
    "Computes a costly function once for each value of the data.",
    _run,
    (DISTINCT,),
    is_phi_calculus=False,
)
