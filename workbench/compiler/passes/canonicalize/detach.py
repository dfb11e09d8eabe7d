"""Cutting off the derivative of values that only steer: a residual tested against a tolerance.

They then need no tangent, stand in the way of no closed form, and cannot send back 0 * inf.
"""

from dataclasses import replace

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import Values
from workbench.compiler.ir.builder import Builder, Env
from workbench.compiler.ir.nodes import Loop, Op, Region, Value
from workbench.compiler.ir.reach import Reach, reach_of
from workbench.compiler.ir.table import is_native
from workbench.compiler.rewrite import Context, Pass

DETACHED = rule("detach", "steering value", "a value that is only compared needs no derivative")


def _steers(value: Value, reach: Reach) -> bool:
    return value.active and not reach[value]


def _detached(b: Builder, region: Region, targets: list[Value], reach: Reach, env: Env) -> Region:
    """A copy of `region`, whose results go to `targets`."""

    def handed(value: Value, steers: bool) -> Value:
        own = env.get(value, value)
        return b.emit("stop_gradient", own) if steers and value.active and reach[value] else own

    env |= {param: param.fresh() for param in region.params}
    for op in region.ops:
        b.source = op.source
        if isinstance(op, Loop):
            steering = [_steers(param, reach) for param in op.body.params]
            receivers = [*op.body.params[: op.carried], *op.results[op.carried :]]
        else:
            steering, receivers = [_only_steers(op, reach)] * len(op.args), op.results
        new = replace(
            op,
            args=list(map(handed, op.args, steering)),
            results=[result.fresh() for result in op.results],
            regions=[_detached(b.nested(), inner, receivers, reach, env) for inner in op.regions],
        )
        for old, value in zip(op.results, b.append(new), strict=True):
            env[old] = value
            value.adopt_name(old.name)
    results = map(handed, region.results, [_steers(target, reach) for target in targets])
    return b.finish([env[param] for param in region.params], list(results))


def _only_steers(op: Op, reach: Reach) -> bool:
    active = [result for result in op.results if result.active]
    return bool(active) and not op.has_effects and not any(reach[result] for result in active)


def _compared(region: Region, reach: Reach) -> Op | None:
    """The last operation that loses a derivative which the program does not stop by itself."""
    ops, stopped = list(region.walk()), set[Value]()
    for op in reversed(ops):
        if op.kind == "stop_gradient" or not stopped.isdisjoint(op.results):
            stopped.update(x for x in op.args if _steers(x, reach))
    losing = (op for op in reversed(ops) if _only_steers(op, reach) and is_native(op))
    return next(
        (
            x
            for x in losing
            if x.result not in stopped and any(y.active and reach[y] for y in x.args)
        ),
        None,
    )


def _run(region: Region, context: Context) -> Region | None:
    reach, env = reach_of(region), Env()
    if not any(_steers(x, reach) for op in region.walk() for x in op.results):
        return None
    detached = _detached(Builder(verbatim=True), region, region.results, reach, env)
    if op := _compared(region, reach):
        before, after = (Values([x], shows_stops=True) for x in (op.result, env[op.result]))
        context.rewrote(DETACHED, op, before, after)
    return detached


DETACHING = Pass(
    "detach",
    "Stops the derivative of values that only steer.",
    _run,
    is_phi_calculus=False,
    is_needed=True,
)
