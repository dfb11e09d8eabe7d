"""Calls and short loops, written out in operations that the rules can see into."""

from jax.extend.core import jaxpr_as_fun

from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Loop, Op, Opaque, Value
from workbench.compiler.ir.ops.kept import is_log_sum

_MOST_OPERATIONS = 400


def opened(b: Builder, op: Op) -> list[Value] | None:
    """Values that equal the results of `op`, with their derivatives."""
    if op.is_pinned:
        return None
    if isinstance(op, Loop):
        return _unrolled(b, op)
    if not isinstance(op, Opaque):
        return None
    if is_log_sum(op):
        return trace_into(b, jaxpr_as_fun(op.body), op.args)
    if op.primitive == "polynomial" and not any(op.params.values()):
        x, *lower, total = op.args
        for coefficient in reversed(lower):
            total = b.emit("add", b.emit("mul", total, x), coefficient)
        return [b.broadcast(total, op.result.shape)]
    return None


def _unrolled(b: Builder, loop: Loop) -> list[Value] | None:
    if not loop.length or loop.length * len(loop.body.ops) > _MOST_OPERATIONS or loop.is_settled:
        return None
    state, written = loop.args[: loop.carried], {}
    for iteration in range(loop.length)[:: -1 if loop.reverse else 1]:
        results = b.inline(loop.body, [*state, *(b.row(x, iteration) for x, _ in loop.reads)])
        state, written[iteration] = results[: loop.carried], results[loop.carried :]
    return [*state, *map(b.stack, zip(*(written[k] for k in sorted(written)), strict=True))]
