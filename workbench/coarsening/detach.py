"""Cutting off the derivative of values that only steer: a residual tested against a tolerance.

They then need no tangent, stand in the way of no closed form, and cannot send back 0 * inf.
"""

from dataclasses import replace

from workbench.calculus.render import Spelled
from workbench.calculus.rules import rule
from workbench.ir.builder import Builder, Env
from workbench.ir.nodes import Loop, Op, Region, Value
from workbench.ir.reach import Reach, reach_of
from workbench.passes import Context, Pass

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
            if not value.is_const:
                value.name = value.name or old.name
    results = map(handed, region.results, [_steers(target, reach) for target in targets])
    return b.finish([env[param] for param in region.params], list(results))


def _only_steers(op: Op, reach: Reach) -> bool:
    active = [result for result in op.results if result.active]
    return bool(active) and not op.has_effects and not any(reach[result] for result in active)


def _run(region: Region, context: Context) -> Region | None:
    reach = reach_of(region)
    steering = [(op, x) for op in region.walk() for x in op.results if _steers(x, reach)]
    if not steering:
        return None
    op, value = steering[-1]
    context.rewrote(DETACHED, op, Spelled.out(value), "the same, with no derivative")
    return _detached(Builder(verbatim=True), region, region.results, reach, {})


DETACHING = Pass(
    "detach", "Stops the derivative of values that only steer.", _run, is_phi_calculus=False
)
