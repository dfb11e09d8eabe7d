"""The code for a whole sum, from its parts."""

from collections.abc import Sequence
from functools import partial, reduce

import jax
import numpy as np

from workbench.ir.constants import constant
from workbench.ir.nodes import INDEX, Value
from workbench.summaries import library
from workbench.summaries.analysis import Analysis
from workbench.summaries.known import Array
from workbench.summaries.parts import Counted, Part
from workbench.summaries.products import as_constant, products_of


def _counted(analysis: Analysis, part: Counted) -> tuple[Value, Array]:
    weights, steps, outputs = part.summed
    groups = analysis.equality.groups([part.term, *steps], len(weights), outputs)
    term = analysis.elements.built(part.term.of(groups.rows))
    totals = as_constant(groups.totals(weights), term.dtype, "totals")
    return analysis.elements.b.emit("mul", totals, term), groups.rows


def total_of(analysis: Analysis, parts: Sequence[Part], like: Value) -> Value:
    """It has the type of `like`."""
    b, totals = analysis.elements.b, []
    for part in parts:
        with np.errstate(all="ignore"):
            if isinstance(part, Counted):
                pieces = [_counted(analysis, part)]
            else:
                pieces = list(products_of(analysis, part))
        for terms, rows in pieces:
            for step in part.summed.steps:
                terms = analysis.elements.built(step.of(rows), terms)
            terms, outputs = b.broadcast(terms, rows.shape), part.summed.outputs[rows]
            totals.append(_added_up(analysis, terms, outputs, like.size))
    total = reduce(partial(b.emit, "add"), totals, b.full(like.type.with_shape([like.size]), 0))
    return b.reshape(total, like.shape)


def _added_up(analysis: Analysis, terms: Value, outputs: Array, size: int) -> Value:
    b, each = analysis.elements.b, len(outputs) // size
    if size == 1:
        return b.reshape(b.emit("sum", terms, axes=(0,)), (1,))
    if np.array_equal(outputs, np.arange(size).repeat(each)):
        return b.emit("sum", b.reshape(terms, (size, each)), axes=(1,))
    add = partial(jax.ops.segment_sum, num_segments=size)
    return library.called(b, add, [terms, constant(outputs, INDEX)])
