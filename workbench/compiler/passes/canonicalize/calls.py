"""Opening what some releases of JAX wrap around their own functions, where a loop holds it."""

from dataclasses import replace

from jax.extend.core import jaxpr_as_fun

from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder, if_rewritten
from workbench.compiler.ir.nodes import Loop, Op, Opaque, Region, Value
from workbench.compiler.ir.ops.kept import is_log_sum, is_softmax
from workbench.compiler.rewrite import Context, Pass


def _is_for_pallas(op: Op) -> bool:
    """It has other code for Pallas kernels, which we are never inside."""
    return isinstance(op, Opaque) and op.params.get("branches_platforms") == (("mosaic",), None)


def _opened(b: Builder, op: Op) -> list[Value] | None:
    if _is_for_pallas(op):
        return trace_into(b, jaxpr_as_fun(op.params["branches"][1]), op.args[1:])
    if isinstance(op, Opaque) and is_log_sum(op):
        return trace_into(b, jaxpr_as_fun(op.body), op.args)
    return None


def opened_sums(b: Builder, op: Op) -> list[Value] | None:
    """A log-sum or a softmax as its arithmetic, so that an axis can be followed through it."""
    if isinstance(op, Opaque) and (is_log_sum(op) or is_softmax(op)):
        return trace_into(b, jaxpr_as_fun(op.body), op.args)
    return None


def _in_loop(b: Builder, op: Op) -> list[Value] | None:
    body = if_rewritten(op.body, _opened) if isinstance(op, Loop) else None
    return b.append(replace(op, regions=[body])) if body else None


def _run(region: Region, context: Context) -> Region | None:
    is_any = any(_is_for_pallas(op) or is_log_sum(op) for op in region.walk())
    return if_rewritten(region, _in_loop) if is_any else None


OPENING = Pass("open calls", "Inlines JAX's own wrappers inside loops.", _run)
