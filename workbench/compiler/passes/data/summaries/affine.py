"""An element as an affine function of data, whose slopes are the same in many rows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.nodes import Op, Opaque, Value
from workbench.compiler.ir.table import definition
from workbench.compiler.passes.data.summaries import places
from workbench.compiler.passes.data.summaries.analysis import Analysis
from workbench.compiler.passes.data.summaries.budget import Declined
from workbench.compiler.passes.data.summaries.elements import Applied, Case, Pick, Term, number
from workbench.compiler.passes.data.summaries.known import Array
from workbench.compiler.passes.data.summaries.separation import separated

MOST_COLUMNS = 256
#: A product is taken apart only if one side has this few groups for each row.
_FEW = 1 / 4
_BYTES_PER_NUMBER = 16


class Addend(NamedTuple):
    """A `column` of data times a `slope`. The offset has no slope."""

    column: Array
    slope: Term | None

    @property
    def nbytes(self) -> int:
        """About what is held for it: its column twice, and its slope's places and groups."""
        arrays = [self.column, *(x.at for x in (self.slope.picks() if self.slope else ()))]
        return sum(_BYTES_PER_NUMBER * len(x) for x in arrays if x.strides[0])


class Block(NamedTuple):
    """A sum, taken through steps. They stay outside it, since its addends may nearly cancel."""

    addends: list[Addend]
    steps: tuple[Applied, ...] = ()


Form = list[Block]


def nbytes_of(form: Form) -> int:
    return sum(x.nbytes for block in form for x in block.addends)


def ones(like: Array) -> Array:
    return np.broadcast_to(1.0, like.shape)


def affine(analysis: Analysis, pick: Pick) -> Form:
    """What is not affine becomes a slope, which then differs from row to row."""
    analysis.visit(pick)
    elements = analysis.elements
    pick, cases = elements.resolved(pick)
    x, at = pick
    if elements.is_known(pick):
        return [Block([Addend(elements.numbers(pick), None)])]
    if (op := x.op) is None or analysis.is_table(x):
        return [Block([Addend(ones(at), pick)])]
    if cases:
        return _sum(analysis, [_in_case(affine(analysis, case.pick), case, at) for case in cases])
    if signs := definition(op).signs:
        forms = zip(signs, (affine(analysis, y) for y in elements.operands(pick)), strict=True)
        return _sum(analysis, [x if sign > 0 else _times(x, np.array(-1.0)) for sign, x in forms])
    if op.kind in ("mul", "div"):
        return _product(analysis, op, elements.operands(pick))
    if op.kind in ("sum", "dot"):
        return _over_terms(analysis, op, at)
    if isinstance(op, Opaque) and (product := _solve_as_product(analysis, op)):
        return affine(analysis, Pick(product, at))
    ratio, term = separated(analysis.equality, pick)
    return [Block([Addend(ones(at) if ratio is None else ratio, term)])]


def _sum(analysis: Analysis, forms: Sequence[Form]) -> Form:
    blocks = [block for form in forms for block in form]
    plain = [x for block in blocks if not block.steps for x in block.addends]
    addends = [x for x in plain if x.slope]
    if offsets := [x.column.astype(float) for x in plain if not x.slope]:
        addends.append(Addend(sum(offsets[1:], offsets[0]), None))
    found = [Block(addends)] * bool(addends) + [block for block in blocks if block.steps]
    if sum(len(block.addends) for block in found) > MOST_COLUMNS:
        raise Declined(f"its terms have more than {MOST_COLUMNS} columns of data")
    analysis.budget.afford(nbytes_of(found))
    return found


def _times(form: Form, ratio: Array) -> Form:
    return [
        Block([Addend(places.product(column, ratio), slope) for column, slope in addends], steps)
        for addends, steps in form
    ]


def _in_case(form: Form, case: Case, at: Array) -> Form:
    """Zero in the other rows. Those have the slopes of one of its own, which are used anyway."""
    assert case.rows is not None
    rows, is_own = np.zeros(len(at), np.intp), np.zeros(len(at), bool)
    rows[case.rows], is_own[case.rows] = np.arange(len(case.rows)), True
    return [
        Block(
            [
                Addend(np.where(is_own, x.column[rows], 0), x.slope and x.slope.of(rows))
                for x in own
            ],
            tuple(step.of(rows) for step in steps),
        )
        for own, steps in form
    ]


def _product(analysis: Analysis, op: Op | str, sides: list[Pick]) -> Form:
    inner, ratio, step, groups = analysis.scaled(op, sides)
    if groups > _FEW * analysis.terms:
        raise Declined("a product in its terms differs from row to row on both sides")
    form = affine(analysis, inner)
    form = form if ratio is None else _times(form, ratio)
    if step is None:
        return form
    blocks = []
    for addends, steps in form:
        if steps or (len(addends) > 1 and any(not x.slope for x in addends)):
            blocks.append(Block(addends, (*steps, step)))
        else:
            one = number(1, inner.value.dtype, inner.at)
            blocks.append(Block([Addend(x.column, step.around(x.slope or one)) for x in addends]))
    return _sum(analysis, [blocks])


def _over_terms(analysis: Analysis, op: Op, at: Array) -> Form:
    if (width := places.width_of(op)) > MOST_COLUMNS:
        raise Declined(f"its terms have more than {MOST_COLUMNS} columns of data")
    reduced = places.terms_of(op, at)
    varying = sum(len(at) for own in reduced if any(own.starts.strides))
    analysis.budget.afford(_BYTES_PER_NUMBER * width * varying)
    forms = []
    for k in range(width):
        sides = [Pick(x, own.term(k)) for x, own in zip(op.args, reduced, strict=True)]
        is_dot = op.kind == "dot"
        forms.append(_product(analysis, "mul", sides) if is_dot else affine(analysis, sides[0]))
        # An addend may be a sum itself, so the first tells more than the shapes do.
        analysis.budget.afford(width * nbytes_of(forms[0]))
    return _sum(analysis, forms)


def _solve_as_product(analysis: Analysis, op: Opaque) -> Value | None:
    """A solve with one small triangular matrix for many rows, as a product with its inverse."""
    if op.primitive != "triangular_solve" or not analysis.is_table(matrix := op.args[0]):
        return None

    def product(a: jnp.ndarray, b: jnp.ndarray) -> list[jnp.ndarray]:
        identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=a.dtype), a.shape)
        inverse = lax.linalg.triangular_solve(a, identity, **op.params)
        return [inverse @ b if op.params["left_side"] else b @ inverse]

    analysis.elements.equals += trace_into(analysis.elements.b, product, op.args)
    return analysis.elements.equals[-1]
