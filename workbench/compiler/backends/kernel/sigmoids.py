"""One exponential for `logaddexp` or `softplus` and for the sigmoids that are its derivatives.

They are all functions of exp(-|x|), which JAX's rules would compute up to three times.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from workbench.compiler.backends.kernel.editing import made
from workbench.compiler.ir.constants import constant, uniform
from workbench.compiler.ir.dataflow import cone
from workbench.compiler.ir.nodes import BOOL, Op, Region, Type, Value


def _magnitude(x: Value) -> Hashable:
    """It is the same for values that differ only in their signs."""
    while op := x.made_by("neg", "abs"):
        x = op.args[0]
    return frozenset(op.args) if (op := x.made_by("sub")) else x


def argument(op: Op) -> Value | None:
    """The x of logistic(x) or of exp(-|x|)."""
    if op.kind != "exp":
        return op.args[0] if op.kind == "logistic" else None
    if (minus := op.args[0].made_by("neg")) and (size := minus.args[0].made_by("abs")):
        return size.args[0]
    if choice := op.args[0].made_by("select"):
        test, minus, x = choice.args[0].made_by("gt"), choice.args[1].made_by("neg"), choice.args[2]
        if test and minus and test.args[0] is minus.args[0] is x and uniform(test.args[1]) == 0:
            return x if x.shape == op.result.shape else None
    return None


def _decay(ops: list[Op], x: Value) -> Value:
    return made(ops, "exp", [made(ops, "neg", [made(ops, "abs", [x], x.type)], x.type)], x.type)


def _halves(ops: list[Op], decay: Value) -> list[Value]:
    """The sigmoids of -|x| and of |x|."""
    type, one = decay.type, constant(1, decay.dtype)
    high = made(ops, "div", [one, made(ops, "add", [decay, one], type)], type)
    return [made(ops, "mul", [decay, high], type), high]


def with_shared_exponentials(region: Region) -> Region:
    """`region` is spent. A sigmoid that shares its argument with nothing is quicker as it is."""
    arguments = {op: x for op in region.ops if (x := argument(op))}
    keys = {op: _magnitude(x) for op, x in arguments.items()}
    counts, ops = Counter(keys.values()), list[Op]()
    decays, halves = dict[Hashable, Value](), dict[Hashable, list[Value]]()
    for op in region.ops:
        key = keys.get(op)
        if op.regions:
            ops.append(replace(op, regions=list(map(with_shared_exponentials, op.regions))))
        elif op.kind == "logistic" and counts[key] > 1:
            x = arguments[op]
            decays[key] = decays.get(key) or _decay(ops, x)
            halves[key] = halves.get(key) or _halves(ops, decays[key])
            is_low = made(ops, "lt", [x, constant(0, x.dtype)], Type(x.shape, BOOL))
            ops.append(Op(kind="select", args=[is_low, *halves[key]], results=op.results))
        else:
            decays |= {key: op.result} if op in keys and op.kind == "exp" else {}
            ops.append(op)
    return Region(region.params, cone(ops, region.results) if halves else ops, region.results)
