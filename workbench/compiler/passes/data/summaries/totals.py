"""The code for a whole sum, from its parts."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import numpy as np

from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.dataflow import free_values, mark_activity, may_fail
from workbench.compiler.ir.nodes import INDEX, Branch, Op, Region, Spliced, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.passes.data.summaries import library
from workbench.compiler.passes.data.summaries.analysis import Analysis
from workbench.compiler.passes.data.summaries.budget import on_one_thread
from workbench.compiler.passes.data.summaries.cancellation import LEAST_LEFT, may_cancel
from workbench.compiler.passes.data.summaries.known import Array, ancestors
from workbench.compiler.passes.data.summaries.parts import Counted, Part
from workbench.compiler.passes.data.summaries.products import as_constant, products_of
from workbench.compiler.passes.data.summaries.writing import DOUBLE, WideWriter


class Summary(NamedTuple):
    #: What replaces the sum.
    value: Value
    #: The same, with no call or check around it.
    formula: Value


def summary_of(
    analysis: Analysis, parts: Sequence[Part], total: Value, prepared: Callable[[Region], Region]
) -> Summary:
    """Later passes do not look into a call, so its code is `prepared` here."""
    b, is_sealed = analysis.elements.b, not jax.enable_x64.value
    inner = Builder() if is_sealed else b
    with np.errstate(all="ignore"), on_one_thread():
        writer = WideWriter(analysis.equality, total)
        is_checked = may_cancel(analysis.equality, parts)
        results = writer.finished(inner, _results(writer, parts, total, is_checked))
    formula = results[0]
    if is_sealed:
        results = _called(b, "in_64_bits", inner.ops, results, prepared)
    if not is_checked:
        return Summary(results[0], formula)

    def is_by_row(x: Value) -> bool:
        is_movable = x.op is not None and not x.op.is_pinned and not may_fail([x.op])
        return is_movable and (x is total or not analysis.is_table(x))

    slow = b.nested()
    by_rows = _called(slow, "recomputed", ancestors([total], is_by_row), [total], prepared)
    guard = Branch(
        args=[b.emit("everywhere", results[1])],
        regions=[slow.finish([], by_rows), Region([], [], results[:1])],
        results=[total.fresh()],
        is_guard=True,
        is_settled=True,
    )
    mark_activity(Region([], [guard], []))
    return Summary(b.append(guard)[0], formula)


def _results(
    writer: WideWriter, parts: Sequence[Part], like: Value, is_checked: bool
) -> list[Value]:
    """The sum; and if it `is_checked`, whether enough of its addends is left in each element."""
    b, addends = writer.b, []
    for part in parts:
        if isinstance(part, Counted):
            pieces = [_counted(writer, part)]
        else:
            pieces = list(products_of(writer, part))
        for terms, rows in pieces:
            for step in part.summed.steps:
                terms = writer.built(step.of(rows), terms)
            addends.append((b.broadcast(terms, rows.shape), part.summed.outputs[rows]))

    def added(pairs: Sequence[tuple[Value, Array]]) -> Value:
        sums = (_added_up(b, x, outputs, like.size) for x, outputs in pairs)
        return reduce(partial(b.emit, "add"), sums, constant(np.zeros(like.size), DOUBLE))

    total = added(addends)
    results = [b.convert(b.reshape(total, like.shape), like.dtype)]
    if is_checked:
        size = added([(b.emit("abs", b.emit("stop_gradient", x)), own) for x, own in addends])
        left = b.emit("abs", b.emit("stop_gradient", total))
        results.append(b.emit("ge", left, b.emit("mul", LEAST_LEFT[like.dtype], size)))
    return results


def _counted(writer: WideWriter, part: Counted) -> tuple[Value, Array]:
    weights, steps, outputs, _ = part.summed
    groups = writer.equality.table([part.term, *steps], len(weights), outputs)
    term = writer.built(part.term.of(groups.rows))
    return writer.b.emit("mul", as_constant(groups.totals(weights), "totals"), term), groups.rows


def _added_up(b: Builder, terms: Value, outputs: Array, size: int) -> Value:
    each = len(outputs) // size
    if size == 1:
        return b.reshape(b.emit("sum", terms, axes=(0,)), (1,))
    if np.array_equal(outputs, np.arange(size).repeat(each)):
        return b.emit("sum", b.reshape(terms, (size, each)), axes=(1,))
    add = partial(jax.ops.segment_sum, num_segments=size)
    return library.called(b, add, [terms, constant(outputs, INDEX)])


def _called(
    b: Builder,
    kind: str,
    ops: list[Op],
    results: list[Value],
    prepared: Callable[[Region], Region],
) -> list[Value]:
    """Append a call of a copy of `ops`, by the function of the runtime that `kind` names."""
    code = pruned(Region([], ops, results))
    args, inner = free_values(code), Builder()
    params = [x.fresh() for x in args]
    env = inner.copy(code.ops, dict(zip(args, params, strict=True)))
    call = Spliced(
        kind=kind,
        args=args,
        results=[x.fresh() for x in results],
        regions=[pruned(prepared(inner.finish(params, results, env)))],
        active=(),
        varying=(),
        label="summary" if kind == "in_64_bits" else "rows",
    )
    mark_activity(Region([], [call], []))
    return b.append(call)
