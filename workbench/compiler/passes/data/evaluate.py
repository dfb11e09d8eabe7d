"""Doing at compile time the work that depends on constant data alone."""

from collections.abc import Iterator
from typing import Any

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import side_of
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.names import is_users
from workbench.compiler.ir.nodes import BOOL, Op, Region, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.passes.data.summaries.budget import Declined
from workbench.compiler.passes.data.summaries.known import Known, ancestors, has_data, is_data
from workbench.compiler.rewrite import Context, Pass, switch

EVALUATE = switch("evaluate_data", "value", "Compute once what depends on the data alone.")
EVALUATED = rule("data", "work on the data alone", "g(data) is computed once, and kept")

#: Evaluating costs a compilation, which a smaller gain in each call does not repay.
_LEAST_GAIN = 1e-6
#: A constant is held about this many times over while a program is compiled.
_COPIES = 4


def _frontier(region: Region, known: Known) -> Iterator[Value]:
    """The values of data alone that other work reads."""
    for op in region.ops:
        if not op.results or not known.is_fixed(op.results[0]):
            yield from filter(known.is_fixed, op.args)
            for inner in () if op.is_settled else op.regions:
                yield from _frontier(inner, known)
    yield from filter(known.is_fixed, region.results)


def _chosen(region: Region, known: Known, context: Context) -> list[Value]:
    """An array that is quicker to compute than to read stays, and its operands are asked."""
    on, due, seen, chosen = context.target, list(_frontier(region, known)), set[Value](), []
    for x in due:
        if (op := x.op) is None or x in seen or not known.has_data(x):
            continue
        seen.add(x)
        ops = ancestors([x])
        read = sum(y.type.nbytes for y in {y for own in ops for y in own.args if y.is_const})
        old = estimate.work(ops, on) + min(read, x.type.nbytes) * on.byte
        new = x.type.nbytes * on.byte
        # XLA makes a select of a product with a flag, which drops a NaN that a number would keep.
        is_view = op.kind == "broadcast" or (op.kind == "convert" and op.args[0].dtype == BOOL)
        is_worthwhile = not is_view and old >= new + _LEAST_GAIN and x.type.is_plain
        if not is_worthwhile or not _is_affordable(x, op, known, context):
            due += op.args
        elif context.weigh(EVALUATE, op, Estimate(old), Estimate(new, x.type.nbytes), _site(x, op)):
            known.budget.hold(_COPIES * x.type.nbytes)
            chosen.append(x)
    return chosen


def _is_affordable(x: Value, op: Op, known: Known, context: Context) -> bool:
    try:
        known.budget.afford(_COPIES * x.type.nbytes)
    except Declined as error:
        context.note(str(x.type), op, f"is computed in every call, since {error}")
        return False
    return True


def _site(x: Value, op: Op) -> str:
    return fingerprint(f"data{op.results.index(x) or ''}", [op])


def _as_constant(x: Value, numbers: Any) -> Value:
    plain, name = constant(numbers), x.name if is_users(x.name) else "stored"
    return constant(plain.const, name=name) if is_data(plain) else plain


def _run(region: Region, context: Context) -> Region | None:
    known = Known(region, context)
    if not has_data(region) or not (chosen := _chosen(region, known, context)):
        return None
    known.evaluate(chosen)
    constants = {x: _as_constant(x, known[x]) for x in chosen}
    for x, new in constants.items():
        assert x.op is not None
        context.rewrote(EVALUATED, x.op, side_of(x), side_of(new), site=_site(x, x.op))
    params, b = [x.fresh() for x in region.params], Builder()
    env = _Keeping(constants, zip(region.params, params, strict=True))
    return b.finish(params, region.results, b.copy(region.ops, env))


class _Keeping(Env):
    """A renaming in which the copy of an operation does not displace its constant."""

    def __init__(self, constants: Env, others: Iterator[tuple[Value, Value]]) -> None:
        super().__init__([*constants.items(), *others])
        self._kept = constants

    def __setitem__(self, old: Value, new: Value) -> None:
        super().__setitem__(old, self._kept.get(old, new))


EVALUATION = Pass(
    "evaluate data",
    "Computes once what depends on constant data alone.",
    _run,
    (EVALUATE,),
    is_phi_calculus=False,
)
