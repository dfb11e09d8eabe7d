"""Gates at the points where a slope is zero in the limit, and JAX's formula for it is 0 * inf."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.ir.builder import Builder
from workbench.ir.constants import foldable, uniform
from workbench.ir.nodes import Op, Opaque, Value
from workbench.passes.simplify.stable import is_shifted

_IN_LOG_SPACE = ("custom_jvp:logaddexp", "custom_jvp:logaddexp2", "cumlogsumexp")


def _is_shifted_sum(x: Value, depth: int = 6) -> bool:
    """A sum that is zero only if all its terms are impossible, since the largest is shifted to 1."""
    if power := x.made_by("exp"):
        return is_shifted(power.args[0])
    op = x.made_by("sum", "add", "abs", "reshape", "select") if depth else None
    terms = [y for y in op.args[op.kind == "select" :] if uniform(y) != 0] if op else []
    return bool(terms) and all(_is_shifted_sum(term, depth - 1) for term in terms)


def _has_no_zero(x: Value) -> bool:
    return uniform(x) not in (None, 0) or (foldable(x) and bool(x.const.all()))


def gated_at_limits(b: Builder, op: Op) -> Sequence[Value] | None:
    """An impossible term of a sum in log space has no slope, and nor has x ** 0."""
    if op.kind == "log" and op.args[0].active and _is_shifted_sum(x := op.args[0]):
        return [b.emit("log", b.emit("gate", b.emit("ne", x, 0), x))]
    if op.kind == "pow" and op.args[0].active and not _has_no_zero(op.args[1]):
        has_slope = b.emit("or", *(b.emit("ne", x, 0) for x in op.args))
        return [b.emit("pow", b.emit("gate", has_slope, op.args[0]), op.args[1])]
    is_plain = all(x.type.is_float for x in op.args) and any(x.active for x in op.args)
    if isinstance(op, Opaque) and op.primitive in _IN_LOG_SPACE and is_plain:
        args = [b.emit("gate", b.emit("ne", x, -np.inf), x) if x.active else x for x in op.args]
        return b.append(replace(op, args=args))
    return None
